//! The installer under live engines, and beside the distributions that bring their own.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use gpukit_e2e::*;

use crate::install_fixture::*;

const BUSYBOX: &str = "localhost/busybox:test";
const DROP_IN: &str = "/etc/containerd/conf.d/99-nvidia.toml";
const INSTALLER: &str = "RUNTIME=containerd NVIDIA_DRIVER_ROOT=/ nvidia-toolkit";

/// The program of the default handler, by containerd's own reading of its config.
fn containerds_runtime() -> String {
    sh("containerd config dump >/run/dump.toml").ok();
    let dump = toml("/run/dump.toml");
    let mut sections = dump["plugins"].as_object().unwrap().values();
    let table = sections
        .find_map(|section| section.get("containerd"))
        .unwrap();
    let handler = &table["runtimes"][table["default_runtime_name"].as_str().unwrap()];
    let program = handler["options"]["BinaryName"]
        .as_str()
        .filter(|name| !name.is_empty());
    program.unwrap_or("runc").to_owned()
}

fn run_on_containerd(runtime: &str) -> Outcome {
    Engine::Containerd.run(&["--runc-binary", runtime], BUSYBOX, &["true"])
}

#[test]
fn an_uninstall_leaves_containerd_the_handler_that_a_pod_restarts_by() {
    sandboxed(Sandbox::plain().suite(Part::Forky).systemd(), || {
        let containerd = Engine::Containerd.start();
        let site = read(CONTAINERD_CONFIG);
        unpack_releases();
        call("new", "gpukit install --engine=containerd --set-as-default").ok();
        let runtime = containerds_runtime();
        let pod = "--annotation=io.kubernetes.cri.sandbox-namespace=team \
                   --annotation=io.kubernetes.cri.sandbox-name=train";
        sh(&format!(
            "ctr run -d --cpu-shares 0 --runc-binary {runtime} {pod} {BUSYBOX} job sleep 600"
        ))
        .ok();

        let said = call("new", "gpukit uninstall").ok();
        assert!(said.contains("deleted the pod team/train"), "{said}");
        assert_eq!(containerds_runtime(), "runc");
        assert!(read("/run/dump.toml").contains(&runtime));

        containerd.call(&["tasks", "delete", "--force", "job"]).ok();
        call("new", "gpukit uninstall").ok();
        assert_eq!(read(CONTAINERD_CONFIG), site);
        assert!(!Path::new(&runtime).exists() && !Path::new(DROP_IN).exists());
    });
}

#[test]
fn containerd_is_restarted_only_for_a_change_and_gets_its_config_back_if_it_fails() {
    sandboxed(Sandbox::plain().suite(Part::Forky).systemd(), || {
        unpack_releases();
        // Stands in for configs that parse, and yet stop containerd or only its CRI plugin.
        let real = sh("readlink -f /usr/local/bin/containerd").ok();
        write_program("/usr/local/bin/containerd", format!(
            "#!/bin/sh
            case $* in *dump*) ! cat $2 {DROP_IN} 2>/dev/null | grep -q unparsed || {{ echo no such shim >&2; exit 1; }};; esac
            [ $# = 0 ] || exec {real} \"$@\"
            ! grep -qs fatal {DROP_IN} || exit 1
            ! grep -qs nocri {DROP_IN} || exec {real} --config /srv/no-cri.toml
            exec {real}\n"
        ));
        write(
            "/srv/no-cri.toml",
            "version = 3\ndisabled_plugins = ['io.containerd.grpc.v1.cri']\n",
        );
        write(
            "/etc/systemd/system/containerd.service.d/limit.conf",
            "[Unit]\nStartLimitIntervalSec=0\n[Service]\nRestartSec=300ms\n",
        );
        Engine::Containerd.start();
        let site = read(CONTAINERD_CONFIG);
        let line = format!("{INSTALLER} -n");

        // Killed between the edit and the restart.
        let first = pid_of("containerd");
        let edited = |_: &Call| (read(CONTAINERD_CONFIG) != site).then_some(Signal::SIGKILL);
        assert_eq!(traced(&mut command("new", &line), edited).code, None);
        assert_eq!(pid_of("containerd"), first);
        assert!(
            call("new", "gpukit status")
                .stdout
                .contains("yet to be restarted")
        );
        // Killed again, after the restart: no second one follows.
        let restarted = |_: &Call| (pid_of("containerd") != first).then_some(Signal::SIGKILL);
        assert_eq!(traced(&mut command("new", &line), restarted).code, None);
        let second = pid_of("containerd");
        call("new", &line).ok();
        assert_eq!(
            containerds_runtime(),
            format!("{TOOLKIT}/nvidia-container-runtime")
        );

        // Neither a restart of the installer nor an upgrade of it touches the engine.
        let configured = stamps("/etc/containerd");
        Daemon::start(command("new", INSTALLER)).stop();
        Daemon::start(command("old", INSTALLER)).stop();
        assert_eq!(
            (pid_of("containerd"), stamps("/etc/containerd")),
            (second.clone(), configured)
        );

        let good = read(DROP_IN);
        call("old", &format!("{line} --runtime-name=unparsed"))
            .fails(&["rejects the new config", "no such shim"]);
        assert_eq!(pid_of("containerd"), second);
        for (flags, cause) in [
            ("--runtime-name=fatal", "did not come back"),
            (
                "--runtime-name=nocri --restart-mode=systemd",
                "does not serve Kubernetes",
            ),
        ] {
            let failed = call("old", &format!("{line} {flags} --restart-timeout=6"));
            failed.fails(&[cause, "old config is restored"]);
            assert_eq!(read(DROP_IN), good);
            eventually("a container starts", || {
                run_on_containerd(&containerds_runtime()).succeeded()
            });
            call("old", "gpukit status").ok();
        }
        let unreachable =
            format!("{line} --runtime-name=other --socket=/run/absent.sock --restart-timeout=1");
        call("old", &unreachable).fails(&["/run/absent.sock", "--socket"]);
        sh("env -i unshare --pid --fork /srv/old/nvidia-toolkit -n -r containerd --driver-root=/ --runtime-name=other")
            .fails(&["outside this PID namespace", "hostPID"]);
        assert_eq!(read(DROP_IN), good);

        // containerd needs the toolkit to stop a container that it started with it.
        call("old", &line).ok();
        sh(&format!(
            "ctr run -d --null-io --runc-binary {} {BUSYBOX} sleeper sleep 600",
            containerds_runtime()
        ))
        .ok();
        write(
            CONTAINERD_CONFIG,
            read(CONTAINERD_CONFIG) + "# added since\n",
        );
        assert!(
            call("old", "gpukit uninstall")
                .ok()
                .contains("have ended (1 now)")
        );
        assert_eq!(read(CONTAINERD_CONFIG), site + "# added since\n");
        sh("ctr task rm -f sleeper").ok();
        call("old", "gpukit uninstall").ok();
        assert!(!Path::new("/usr/local/nvidia").exists());
        run_on_containerd(&containerds_runtime()).ok();
    });
}

#[test]
fn containers_keep_starting_on_containerd_through_50_upgrades() {
    sandboxed(Sandbox::plain().suite(Part::Trixie), || {
        Node::default().install();
        unpack_releases();
        Engine::Containerd.start();
        call("old", &format!("{INSTALLER} -n --restart-mode=none")).ok();
        let install = |release| call(release, &format!("{INSTALLER} -n --no-runtime-config")).ok();
        let (runtime, done) = (containerds_runtime(), AtomicBool::new(false));
        assert!(runtime.starts_with(TOOLKIT));
        let keep_starting = |devices: &str| {
            let request = format!("NVIDIA_VISIBLE_DEVICES={devices}");
            let flags = ["--runc-binary", &runtime, "--env", &request];
            let check = format!(
                "test {} -e /dev/nvidiactl",
                if devices == "void" { "!" } else { "" }
            );
            let starts = std::iter::repeat_with(|| {
                Engine::Containerd
                    .run(&flags, BUSYBOX, &["sh", "-c", &check])
                    .ok()
            });
            starts.take_while(|_| !done.load(Ordering::Relaxed)).count()
        };
        std::thread::scope(|scope| {
            let loops = ["void", "0"].map(|devices| scope.spawn(move || keep_starting(devices)));
            let upgrades = scope.spawn(|| {
                for release in ["new", "old"].into_iter().cycle().take(50) {
                    install(release);
                    assert_eq!(release_in(TOOLKIT), Some(release));
                }
            });
            let upgraded = upgrades.join();
            done.store(true, Ordering::Relaxed);
            let [ordinary, gpu] = loops.map(|starts| starts.join().unwrap());
            upgraded.unwrap();
            println!("{ordinary} ordinary and {gpu} GPU containers started");
            assert!(ordinary > 1 && gpu > 1);
        });
    });
}

fn gpukit_install_serves_docker(suite: Part) {
    sandboxed(Sandbox::plain().suite(suite).systemd(), || {
        let node = Node::default()
            .with(|node| node.modify_device_files = false)
            .install();
        unpack_releases();
        write(
            "/etc/nvidia-container-runtime/config.toml",
            "disable-require = true # the site's\n",
        );
        let docker = Engine::Docker.start();
        let (site, image) = (read(DAEMON_JSON), docker.load(&Image::debian(), &[]));
        let gpukit = |line: &str| call("new", &format!("gpukit {line}"));
        let default = || docker.call(&["info", "-f", "{{.DefaultRuntime}}"]).ok();
        let everything = "/etc/docker /usr/local";

        let (first, before) = (pid_of("docker"), stamps(everything));
        let shown = gpukit("install --dry-run").ok();
        for words in [
            &*format!("Driver: {}", node.driver.version),
            "Engine: docker",
            "+++ /etc/docker/daemon.json",
            "would restart docker",
        ] {
            assert!(shown.contains(words), "{shown}");
        }
        gpukit("install --no-runtime-config --engine=docker").fails(&["cannot be used with"]);
        gpukit("install --engine=crio").fails(&["crio was not found"]);
        assert_eq!(
            (pid_of("docker"), stamps(everything)),
            (first.clone(), before)
        );

        assert!(
            gpukit("install --no-restart")
                .ok()
                .contains("must be restarted")
        );
        assert_eq!(gpukit("status").code, Some(1));
        for check in ["status", "doctor"] {
            assert!(
                gpukit(check).stdout.contains("restart the engine"),
                "{check}"
            );
        }
        gpukit("install").ok();
        let report = docker.probe(&["--gpus", "all"], &image, &["libcuda.so.1"]);
        assert!(report.gpu_minors().len() == 8 && report.loads("libcuda.so.1"));
        let config = toml(crate::common::CONFIG);
        assert!(
            config["disable-require"] == true && config["nvidia-container-cli"]["root"].is_null()
        );

        let (second, before) = (pid_of("docker"), stamps(everything));
        assert!(gpukit("install").ok().contains("nothing to change"));
        assert_eq!(stamps(everything), before);
        // A reload is enough from here on, also for taking the default back.
        gpukit("install --set-as-default").ok();
        assert_eq!(default(), "nvidia");
        let report = docker.probe(&["-e", "NVIDIA_VISIBLE_DEVICES=2"], &image, &[]);
        assert_eq!(report.gpu_minors(), [node.gpus[2].minor]);
        assert!(gpukit("status").ok().contains("nvidia (default)"));
        // A repair or an upgrade changes no choice.
        gpukit("install --on-gpu-failure=start-without-gpu").ok();
        let again = gpukit("install").ok();
        assert!(again.contains("As before: --set-as-default --on-gpu-failure=start-without-gpu"));
        assert!(again.contains("nothing to change") && default() == "nvidia");
        gpukit("install --reset --no-runtime-config").ok();
        assert!(!gpukit("install").ok().contains("Engine") && default() == "nvidia");
        assert!(toml(crate::common::CONFIG)["gpukit"]["on-gpu-failure"].is_null());
        gpukit("install --reset").ok();
        assert_eq!(default(), "runc");
        gpukit("install --set-as-default").ok();
        assert!(gpukit("uninstall").ok().ends_with("Uninstalled."));
        assert_eq!(
            (default(), pid_of("docker"), read(DAEMON_JSON)),
            ("runc".into(), second, site)
        );
        assert_eq!(sh("find /usr/local -name '*nvidia*'").ok(), "");
        docker.probe(&[], &image, &[]);
    });
}

#[test]
fn gpukit_install_leaves_gpus_all_working_on_docker_20() {
    gpukit_install_serves_docker(Part::Bookworm);
}

#[test]
fn gpukit_install_leaves_gpus_all_working_on_docker_28() {
    gpukit_install_serves_docker(Part::Forky);
}

#[test]
fn k3s_is_left_to_find_the_runtime_itself_and_its_template_is_never_edited() {
    sandboxed(Sandbox::plain().suite(Part::Trixie).systemd(), || {
        unpack_releases();
        // A stand-in that, like k3s, writes containerd's config at each start.
        let directory = "/var/lib/rancher/k3s/agent/etc/containerd";
        let (template, text) = (
            format!("{directory}/config.toml.tmpl"),
            "{{ template \"base\" . }}\n# the site's\n",
        );
        write(&template, text);
        write_program(
            "/srv/k3s",
            format!(
                r#"#!/bin/sh
            runtime={TOOLKIT}/nvidia-container-runtime
            echo >>/run/k3s-starts
            {{ echo '# File generated by k3s. DO NOT EDIT.'; echo 'version = 2'
              for name in runc $(test -e $runtime && echo nvidia); do
                echo "[plugins.'io.containerd.grpc.v1.cri'.containerd.runtimes.$name]"
                echo "runtime_type = 'io.containerd.runc.v2'"
                [ $name = runc ] || echo "options.BinaryName = '$runtime'"
              done; }} >{directory}/config.toml
            exec containerd -c {directory}/config.toml -a /run/k3s/containerd/containerd.sock"#
            ),
        );
        write(
            "/etc/systemd/system/k3s.service",
            "[Service]\nType=notify\nExecStart=/srv/k3s\nRestart=always\n",
        );
        sh("rm /usr/local/bin/dockerd; systemctl start k3s").ok();
        let state = || {
            (
                read("/run/k3s-starts").len(),
                read(format!("{directory}/config.toml")).contains(TOOLKIT),
            )
        };

        for _ in 0..2 {
            assert!(call("new", "gpukit install").ok().contains("Engine: k3s"));
            assert_eq!(state(), (2, true));
        }
        call("new", "gpukit uninstall").ok();
        assert_eq!(state(), (3, false));
        // As users of the GPU Operator set it up.
        for config in ["config.toml", "config.toml.tmpl"] {
            let variables = format!(
                "CONTAINERD_CONFIG={directory}/{config} CONTAINERD_SOCKET=/run/k3s/containerd/containerd.sock"
            );
            let line = format!("{variables} {INSTALLER} -n");
            // A run that may not restart it does not use up the one restart.
            call("new", &format!("{line} --restart-mode=none")).ok();
            call("new", &line).ok();
            assert_eq!(state(), (4, true));
        }
        assert_eq!(read(&template), text);
        assert!(!Path::new("/etc/containerd").exists());
    });
}

#[test]
fn the_configs_of_microk8s_rke2_and_crio_are_edited_and_put_back() {
    sandboxed(Sandbox::plain(), || {
        unpack_releases();
        let cri = "version = 2\n[plugins.'io.containerd.grpc.v1.cri'.containerd]\n";
        let files = [
            (
                "/var/snap/microk8s/current/args/containerd-template.toml",
                format!("{cri}snapshotter = \"${{SNAPSHOTTER}}\"\n"),
            ),
            (
                "/var/lib/rancher/rke2/agent/etc/containerd/config.toml.tmpl",
                format!("{cri}snapshotter = 'native'\n"),
            ),
            (
                "/etc/crio/crio.conf",
                "[crio.runtime]\ndefault_runtime = 'crun'\n".to_owned(),
            ),
            // As Docker's packages leave it.
            (CONTAINERD_CONFIG, "disabled_plugins = ['cri']\n".to_owned()),
        ];
        files.iter().for_each(|(path, text)| write(path, text));
        call("new", "gpukit install --root /opt/gpu").ok();
        let crio_drop_in = "/etc/crio/crio.conf.d/99-nvidia.toml";
        for path in [files[0].0, files[1].0, crio_drop_in] {
            assert!(read(path).contains("/opt/gpu/toolkit/nvidia-container-runtime.legacy"));
        }
        assert!(read(files[0].0).starts_with(&files[0].1));
        assert_eq!(read(CONTAINERD_CONFIG), files[3].1);

        let hook = "/usr/share/containers/oci/hooks.d/oci-nvidia-hook.json";
        call(
            "new",
            "RUNTIME=crio CRIO_CONFIG_MODE=hook ROOT=/opt/gpu nvidia-toolkit -n",
        )
        .ok();
        assert!(read(hook).contains("/opt/gpu/toolkit/nvidia-container-runtime-hook"));
        let config = toml(format!("/opt/gpu/toolkit/{CONFIG}"));
        assert_eq!(config["nvidia-container-runtime"]["runtimes"][0], "crun");

        // An engine that the administrator has pointed at the toolkit, in a file that is broken now.
        write(
            DAEMON_JSON,
            r#"{"runtimes": {"gpu": {"path": "/opt/gpu/toolkit/nvidia-container-runtime"}},}"#,
        );
        call("new", "gpukit uninstall").fails(&[DAEMON_JSON, "programs stay"]);
        write(DAEMON_JSON, "{}");
        write(
            "/etc/cdi/site.yaml",
            "path: /opt/gpu/toolkit/nvidia-cdi-hook",
        );
        assert!(
            call("new", "gpukit uninstall")
                .ok()
                .contains("site.yaml names the toolkit's hook")
        );
        files
            .iter()
            .for_each(|(path, text)| assert_eq!(read(path), *text));
        assert!(
            [hook, crio_drop_in, "/opt/gpu"]
                .iter()
                .all(|path| !Path::new(path).exists())
        );
    });
}
