//! The installed toolkit itself: flags, generations, damage and repair.

use std::os::unix::net::UnixListener;
use std::path::Path;

use gpukit_e2e::*;

use crate::install_fixture::*;

const ALONE: &str = "NO_RUNTIME_CONFIG=true NVIDIA_DRIVER_ROOT=/ nvidia-ctk-installer";
const RUNTIMES: [&str; 3] = [
    "nvidia-container-runtime",
    "nvidia-container-runtime.cdi",
    "nvidia-container-runtime.legacy",
];

fn install(release: &str, flags: &str) -> String {
    let outcome = call(release, &format!("{ALONE} -n {flags}"));
    outcome.ok();
    outcome.stderr
}

fn installed(name: &str) -> String {
    format!("{TOOLKIT}/{name}")
}

fn gpukit(line: &str) -> Outcome {
    call("new", &format!("gpukit {line}"))
}

#[test]
fn the_installer_takes_nvidias_flags_and_refuses_bad_ones_before_it_writes() {
    sandboxed(Sandbox::plain(), || {
        unpack_releases();
        for (line, words) in [
            (
                "RUNTIME=none nvidia-toolkit",
                &["--runtime (RUNTIME)", "--no-runtime-config"][..],
            ),
            (
                "ENABLE_NRI_PLUGIN=perhaps nvidia-toolkit",
                &["ENABLE_NRI_PLUGIN", "true or false"],
            ),
            ("nvidia-toolkit --pid-file=/run/other.pid", &["toolkit.pid"]),
            (
                "nvidia-toolkit --on-gpu-failure=ignore",
                &["--on-gpu-failure", "start-without-gpu"],
            ),
            (
                "NVIDIA_CONTAINER_RUNTIME_MODE=fast nvidia-toolkit",
                &["_MODE", "jit-cdi"],
            ),
            (
                "nvidia-toolkit -r crio --restart-mode signal",
                &["systemd or none"],
            ),
            ("nvidia-toolkit --restart-timeout=soon", &["seconds"]),
            (
                "nvidia-toolkit --enable-cdi --cdi-kind=gpu",
                &["VENDOR/CLASS"],
            ),
            ("nvidia-toolkit --config-source=guess", &["file=PATH"]),
        ] {
            call("new", line).fails(words);
        }
        assert!(!Path::new("/usr/local/nvidia").exists());

        // A flag beats a variable, and the first variable the second. No engine need be valid.
        write(DAEMON_JSON, "not JSON");
        let line = "RUNTIME=none NO_RUNTIME_CONFIG=1 TOOLKIT_INSTALL_DIR=/opt/gpu/ ROOT=/elsewhere NO_DAEMON=true \
            NVIDIA_CONTAINER_RUNTIME_MODE=legacy NVIDIA_CONTAINER_RUNTIME_RUNTIMES=crun,runc \
            ACCEPT_NVIDIA_VISIBLE_DEVICES_AS_VOLUME_MOUNTS=true NVIDIA_CONTAINER_RUNTIME_LOG_LEVEL= \
            nvidia-toolkit -nvidia-container-runtime-mode cdi --opt-in-features=ignore-imex-channel-requests \
            --toolkit-source-root /artifacts/deb --accept-nvidia-visible-devices-envvar-when-unprivileged=false";
        let printed = call("new", line).ok();
        let path = format!("/opt/gpu/toolkit/{CONFIG}");
        assert_eq!(printed, read(&path).trim_end());
        let config = toml(&path);
        for (key, value) in [
            (
                "/accept-nvidia-visible-devices-as-volume-mounts",
                json!(true),
            ),
            (
                "/accept-nvidia-visible-devices-envvar-when-unprivileged",
                json!(false),
            ),
            ("/features/ignore-imex-channel-requests", json!(true)),
            ("/nvidia-container-cli/root", json!("/run/nvidia/driver")),
            (
                "/nvidia-container-cli/path",
                json!("/opt/gpu/toolkit/nvidia-container-cli"),
            ),
            ("/nvidia-container-runtime/mode", json!("cdi")),
            ("/nvidia-container-runtime/log-level", json!("info")),
            (
                "/nvidia-container-runtime/runtimes",
                json!(["crun", "runc"]),
            ),
            (
                "/nvidia-container-runtime-hook/skip-mode-detection",
                json!(true),
            ),
        ] {
            assert_eq!(config.pointer(key), Some(&value), "{key}");
        }
        assert_eq!(read(DAEMON_JSON), "not JSON");
        // An installed program reads its own config, whatever the environment names.
        let shown =
            sh("NVIDIA_CTK_CONFIG_FILE_PATH=/dev/null /opt/gpu/toolkit/nvidia-ctk config").ok();
        assert_eq!(shown, printed);

        let before = stamps("/opt/gpu");
        assert!(call("new", line).stderr.contains("nothing was changed"));
        assert_eq!(stamps("/opt/gpu"), before);
    });
}

#[test]
fn the_installer_takes_the_other_names_of_its_flags_and_variables() {
    sandboxed(Sandbox::plain(), || {
        unpack_releases();
        let path = format!("/opt/gpu/toolkit/{CONFIG}");
        for line in [
            "ROOT=/opt/gpu PID_FILE=/run/a/toolkit.pid DRIVER_ROOT=/srv/driver DEV_ROOT=/srv/dev \
             DOCKER_CONFIG=/srv/docker.json DOCKER_RUNTIME_NAME=gpu DOCKER_SET_AS_DEFAULT=false \
             NVIDIA_CONTAINER_RUNTIME_DEBUG=/srv/log NVIDIA_CONTAINER_RUNTIME_LOG_LEVEL=debug \
             NVIDIA_CONTAINER_RUNTIME_MODES_CDI_ANNOTATION_PREFIXES=a/,b/ TOOLKIT_DEBUG=true \
             nvidia-toolkit -n --restart-mode=none",
            "nvidia-toolkit --no-daemon --restart-mode=none --root=/opt/gpu --pid-file=/run/a/toolkit.pid \
             --nvidia-driver-root=/srv/driver --dev-root=/srv/dev --config=/srv/docker.json \
             --runtime-class=gpu --set-as-default=false --nvidia-container-runtime-debug=/srv/log \
             --nvidia-container-runtime-debug-log-level=debug --debug \
             --nvidia-container-runtime.modes.cdi.annotation-prefixes=a/,b/",
        ] {
            sh("rm -rf /opt/gpu /run/a /srv/docker.json").ok();
            call("new", line).ok();
            let (config, docker) = (toml(&path), sh("cat /srv/docker.json").json());
            let runtime = &config["nvidia-container-runtime"];
            assert_eq!(config["nvidia-container-cli"]["root"], "/srv/driver");
            assert!(read(&path).contains("\"/srv/dev\"") && Path::new("/run/a").exists());
            assert!(runtime["debug"] == "/srv/log" && runtime["log-level"] == "debug");
            let prefixes = &runtime["modes"]["cdi"]["annotation-prefixes"];
            assert_eq!(*prefixes, json!(["a/", "b/"]));
            assert!(docker["runtimes"]["gpu"].is_object() && docker["default-runtime"].is_null());
        }
        let hook = "RUNTIME=crio CRIO_CONFIG_MODE=hook CRIO_HOOKS_DIR=/srv/hooks CRIO_HOOK_FILENAME=gpu.json";
        call("new", &format!("{hook} nvidia-toolkit -n")).ok();
        assert!(read("/srv/hooks/gpu.json").contains(TOOLKIT));

        // With NRI, the runtimes of the last install beat even the flag.
        let flag = "--nvidia-container-runtime.runtimes";
        install("new", &format!("{flag}=/srv/crun"));
        install("new", &format!("{flag}=runc -p --nri-namespace=gpu"));
        let config = toml(installed(CONFIG));
        let runtimes = &config["nvidia-container-runtime"]["runtimes"];
        assert_eq!(*runtimes, json!(["/srv/crun"]));
    });
}

#[test]
fn a_directory_that_is_only_named_toolkit_is_neither_taken_over_nor_removed() {
    sandboxed(Sandbox::plain(), || {
        unpack_releases();
        write("/opt/toolkit/bin/compiler", "the site's");
        gpukit("install --no-runtime-config --root=/opt")
            .fails(&["/opt/toolkit", "no container toolkit"]);
        gpukit("uninstall --root=/opt").ok();
        assert_eq!(read("/opt/toolkit/bin/compiler"), "the site's");
    });
}

#[test]
fn an_install_by_hand_does_not_widen_the_operators_rules() {
    sandboxed(Sandbox::plain(), || {
        unpack_releases();
        let key = "accept-nvidia-visible-devices-envvar-when-unprivileged";
        install("new", &format!("--{key}=false"));
        gpukit("install --no-runtime-config").fails(&[key, "any container take GPUs"]);
        write(crate::common::CONFIG, format!("{key} = false"));
        gpukit("install --no-runtime-config").ok();
        // From here on the rule is the administrator's, to keep or to drop.
        write(crate::common::CONFIG, format!("{key} = true"));
        gpukit("install --no-runtime-config").ok();
    });
}

#[test]
fn the_programs_stay_for_an_engine_that_listens_but_does_not_answer() {
    sandboxed(Sandbox::plain(), || {
        unpack_releases();
        write(CONTAINERD_CONFIG, "version = 2\n");
        gpukit("install --engine=containerd --set-as-default").ok();
        sh("mkdir -p /run/containerd").ok();
        let engine = UnixListener::bind("/run/containerd/containerd.sock").unwrap();
        std::thread::spawn(move || engine.incoming().for_each(drop));
        assert!(gpukit("uninstall").ok().contains("does not answer"));
        assert_eq!(release_in(TOOLKIT), Some("new"));

        sh("rm /run/containerd/containerd.sock").ok();
        assert!(gpukit("uninstall").ok().ends_with("Uninstalled."));
        assert_eq!(read(CONTAINERD_CONFIG), "version = 2\n");
    });
}

#[test]
fn the_daemon_leaves_a_rollback_to_nvidias_toolkit_for_as_long_as_that_is_whole() {
    sandboxed(Sandbox::plain(), || {
        unpack_releases();
        lay_out_nvidias_toolkit(TOOLKIT);
        let daemon = Daemon::start(command("new", &format!("{ALONE} --debug")));
        let checks = || daemon.log().matches("Toolkit: nothing to repair").count();
        eventually("it has looked once", || checks() == 1);
        gpukit("rollback").ok();
        eventually("it has looked again", || checks() > 1);
        assert_eq!(release_in(TOOLKIT), None);

        sh(&format!("rm {TOOLKIT}/{CONFIG}")).ok();
        eventually("ours is back", || release_in(TOOLKIT) == Some("new"));
        daemon.stop();
    });
}

#[test]
fn one_earlier_generation_is_kept_and_a_starting_container_outlives_its_own() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().install();
        unpack_releases();
        gpukit("rollback").fails(&["no earlier generation"]);
        assert_eq!(gpukit("status").code, Some(1));

        // This runtime is between the shim and runc while the shim's generation is removed.
        let flags = "--nvidia-container-runtime.runtimes=/srv/slow-runc";
        let upgrade = |level| {
            format!(
                "env -i /srv/new/nvidia-toolkit -n --no-runtime-config --driver-root=/ {flags} --nvidia-container-runtime.log-level={level} >/dev/null"
            )
        };
        let script = format!(
            "#!/bin/sh -e\n{}\n{}\nexec runc \"$@\"\n",
            upgrade("warning"),
            upgrade("error")
        );
        write_program("/srv/slow-runc", script);
        install("old", flags);
        let bundle = Bundle::new(&Image::debian())
            .runtime(&installed(RUNTIMES[0]))
            .gpus("1");
        let report = bundle.probe(&["libcuda.so.1"]);
        assert_eq!(report.gpu_minors(), [node.gpus[1].minor]);
        assert!(report.loads("libcuda.so.1"));
        assert_eq!(sh("ls /usr/local/nvidia/.gpukit/generations").ok(), "2\n3");

        install("old", "");
        gpukit("rollback --dry-run").ok();
        assert_eq!(release_in(TOOLKIT), Some("old"));
        gpukit("rollback").ok();
        assert_eq!(release_in(TOOLKIT), Some("new"));
        assert!(read(installed(CONFIG)).contains("log-level = \"error\""));
        gpukit("rollback").fails(&["no earlier generation"]);

        // Programs that do not run are never switched to.
        sh("cp -a /srv/new /srv/bad; truncate -s 4096 /srv/bad/gpukit-runtime").ok();
        call("bad", &format!("{ALONE} -n")).fails(&["do not run", "nothing was switched"]);
        assert!(gpukit("status").ok().contains("generation 3"));
        assert_eq!(sh("ls /usr/local/nvidia/.gpukit/generations").ok(), "3");
    });
}

#[test]
fn a_takeover_serves_a_running_wrapper_and_can_be_rolled_back() {
    sandboxed(Sandbox::plain(), || {
        unpack_releases();
        lay_out_nvidias_toolkit(TOOLKIT);
        let theirs = Snapshot::of(TOOLKIT);
        let mut wrapper = std::process::Command::new(installed("nvidia-container-runtime.cdi"));
        let mut wrapper = wrapper
            .arg("--version")
            .env("GATE", "/run/gate")
            .spawn()
            .unwrap();
        eventually("the wrapper waits", || Path::new("/run/gate").exists());
        assert!(install("new", "").contains("take over"));
        sh("rm /run/gate").ok();
        assert!(wrapper.wait().unwrap().success());

        gpukit("rollback").ok();
        assert_eq!(Snapshot::of(TOOLKIT), theirs);
        gpukit("uninstall").ok();
        assert_eq!(Snapshot::of(TOOLKIT), theirs);

        // As a reboot in the middle of NVIDIA's own reinstall leaves it.
        sh(&format!("rm -r {TOOLKIT}/.config")).ok();
        let bundle = Bundle::new(&Image::distroless()).runtime(&installed(RUNTIMES[0]));
        assert!(!bundle.run(&[PROBE]).succeeded());
        install("new", "");
        run_through(bundle, &installed(RUNTIMES[0]));
        gpukit("rollback").fails(&["no earlier generation"]);

        // NVIDIA's installer overwrote Docker's default, and only its config recalls the program.
        gpukit("uninstall").ok();
        lay_out_nvidias_toolkit(TOOLKIT);
        write(
            installed(CONFIG),
            "nvidia-container-runtime.runtimes = ['/srv/crun', 'runc']",
        );
        let runtimes =
            json!({"site": {"path": "/srv/crun"}, "nvidia": {"path": installed(RUNTIMES[0])}});
        write(
            DAEMON_JSON,
            json!({"default-runtime": "nvidia", "runtimes": runtimes}).to_string(),
        );
        for _ in 0..2 {
            let config = call("new", "nvidia-toolkit -n --restart-mode=none").ok();
            assert!(
                config.contains(r#"runtimes = ["/srv/crun", "runc", "crun"]"#),
                "{config}"
            );
        }
    });
}

#[test]
fn without_its_config_a_toolkit_starts_ordinary_containers_on_the_engines_own_runtime() {
    sandboxed(Sandbox::plain().podman().cgroup_v2(), || {
        Node::default().install();
        unpack_releases();
        // Neither runtime is in PATH, and the default config must not stand in for the lost one.
        sh(r#"printf '#!/bin/sh\necho >>/run/crun-calls\nexec %s "$@"\n' "$(readlink -f /usr/local/bin/crun)" >/srv/crun
              chmod +x /srv/crun; mv /usr/local/bin/runc /srv; rm /usr/local/bin/crun"#).ok();
        write("/etc/nvidia-container-runtime/config.toml", "");
        write(
            DAEMON_JSON,
            r#"{"default-runtime": "site", "runtimes": {"site": {"path": "/srv/crun"}}}"#,
        );
        let install = |flags: &str| {
            call(
                "new",
                &format!("nvidia-toolkit -n --restart-mode=none --driver-root=/ {flags}"),
            )
            .ok()
        };
        let (image, hook) = (Image::debian(), installed("nvidia-container-runtime-hook"));
        let by_hook = || {
            Bundle::new(&image)
                .runtime("/srv/runc")
                .hook("prestart", &[&hook, "prestart"])
        };
        let by_shim = |name| Bundle::new(&image).runtime(&installed(name));

        for damage in [
            "rm -r .config",
            &format!(": >{CONFIG}"),
            &format!("echo '[' >{CONFIG}"),
        ] {
            // No container has run since the install, so only the installer's record is there.
            install("");
            sh(&format!("cd {TOOLKIT}; {damage}; : >/run/crun-calls")).ok();
            for name in RUNTIMES {
                run_through(by_shim(name), &installed(name));
                by_shim(name)
                    .gpus("0")
                    .run(&[PROBE])
                    .fails(&["config.toml", "To fix"]);
            }
            by_hook().probe(&[]);
            by_hook()
                .gpus("0")
                .run(&[PROBE])
                .fails(&["config.toml", "To fix"]);
            assert_eq!(read("/run/crun-calls").len(), RUNTIMES.len());
            let status = gpukit("status");
            assert!(
                status.code == Some(1) && status.stdout.contains("config.toml"),
                "{status:?}"
            );
        }

        // What the runtime recorded under one install does not outlive the next.
        for flags in [
            "--on-gpu-failure=start-without-gpu",
            "--accept-nvidia-visible-devices-envvar-when-unprivileged=false",
        ] {
            install("");
            assert_eq!(
                by_shim(RUNTIMES[0]).gpus("0").probe(&[]).gpu_minors().len(),
                1
            );
            install(flags);
            sh(&format!("rm -r {TOOLKIT}/.config")).ok();
            // As under podman. Docker's `--gpus` is refused where the variable is ignored.
            let by_hook = by_hook().annotation("io.container.manager", "libpod");
            for bundle in [by_shim(RUNTIMES[0]), by_hook] {
                assert_eq!(bundle.gpus("all").probe(&[]).gpu_minors(), [0u32; 0]);
            }
        }

        // The hook cannot tell which of the runtimes the engine has, and must not narrow the choice.
        install("--nvidia-container-runtime.runtimes=absent,/srv/crun");
        by_hook().probe(&[]);
        sh(&format!("rm -r {TOOLKIT}/.config")).ok();
        run_through(by_shim(RUNTIMES[0]), &installed(RUNTIMES[0]));
    });
}

#[test]
fn the_daemon_repairs_damage_keeps_rivals_out_and_leaves_the_install_when_stopped() {
    sandboxed(Sandbox::plain(), || {
        Node::default().install();
        unpack_releases();
        let site = "{\"log-level\": \"warn\"}\n";
        write(DAEMON_JSON, site);
        let line = "NVIDIA_DRIVER_ROOT=/ CDI_ENABLED=true RUNTIME_RESTART_MODE=none nvidia-toolkit";
        let is_ready = || call("new", "nvidia-toolkit --check-ready").succeeded();
        call("old", &format!("{line} -n")).ok();
        assert!(!is_ready());
        let mut daemon = Daemon::start(command("new", line));
        assert!(is_ready());

        let before = stamps("/usr/local/nvidia/toolkit/ /etc/docker");
        for rival in [
            format!("{line} -n"),
            format!("{line} -n --pid-file=/run/toolkit.pid"),
            "gpukit uninstall".into(),
        ] {
            call("old", &rival).fails(&["another installer is running"]);
        }
        assert_eq!(read(PID_FILE).trim(), daemon.child.id().to_string());
        assert_eq!(stamps("/usr/local/nvidia/toolkit/ /etc/docker"), before);

        // It does not undo a rollback, even when it repairs.
        gpukit("rollback").ok();
        sh(&format!("rm {TOOLKIT}/{CONFIG}")).ok();
        eventually("the config is back", || gpukit("status").succeeded());
        assert_eq!(release_in(TOOLKIT), Some("old"));

        let spec = "/var/run/cdi/management.nvidia.com-gpu.yaml";
        for damage in [
            "truncate -s 100 gpukit-runtime",
            "rm -r .config nvidia-container-runtime; touch .config; chmod 644 gpukit",
            "rm .manifest.json",
            "rm /usr/local/nvidia/toolkit",
            &format!("rm {spec}; printf '{site}' >{DAEMON_JSON}"),
        ] {
            sh(&format!("cd {TOOLKIT}; {damage}")).ok();
            eventually(damage, || {
                gpukit("status").succeeded() && Path::new(spec).exists()
            });
        }
        assert_eq!(release_in(TOOLKIT), Some("new"));

        // A config that it cannot edit: it backs off and is not ready, yet still repairs the toolkit.
        write(DAEMON_JSON, "{,}");
        eventually("it is not ready", || !is_ready());
        assert!(
            daemon.log().contains("trying again in 4 s"),
            "{}",
            daemon.log()
        );
        sh(&format!("rm {TOOLKIT}/{CONFIG}")).ok();
        eventually("the config is back", || {
            Path::new(&installed(CONFIG)).exists()
        });
        write(DAEMON_JSON, site);
        eventually("it is ready again", is_ready);

        daemon.child.kill().unwrap();
        daemon.child.wait().unwrap();
        assert!(!is_ready());
        let before = stamps("/usr/local/nvidia /etc/docker /run/cdi");
        Daemon::start(command("new", line)).stop();
        assert_eq!(stamps("/usr/local/nvidia /etc/docker /run/cdi"), before);
        assert!(!Path::new(PID_FILE).exists());

        Daemon::start(command("new", &format!("{line} --cleanup-on-exit"))).stop();
        assert_eq!(read(DAEMON_JSON), site);
        assert!(Path::new(spec).exists() && release_in(TOOLKIT).is_some());
    });
}
