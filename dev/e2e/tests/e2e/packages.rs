//! The deb and the rpm under real apt and dnf, in a clean Debian root with systemd and Docker.

use std::path::Path;

use gpukit_dist::{PROGRAMS, VERSION};
use gpukit_e2e::*;

use crate::common::{CONFIG, assert_has};
use crate::install_fixture::{CONTAINERD_CONFIG, DAEMON_JSON, pid_of, stamps};
use crate::packages_fixture::*;

const SPEC: &str = "/var/run/cdi/nvidia.yaml";
const RUNTIME: &str = "/usr/bin/nvidia-container-runtime";
const SLEEPER: &str = "docker run -d --name sleeper --network none --runtime nvidia \
                       localhost/busybox:test sleep 600";

const NVIDIA_AS_DOCKERS_DEFAULT: &str = r#"sed -i /etc/docker/daemon.json -e \
    's|^{|{"default-runtime": "nvidia", "runtimes": {"nvidia": {"path": "nvidia-container-runtime"}},|'"#;

/// A node with GPUs and a package manager.
fn on_a_clean_node(manager: Manager, test: impl FnOnce(&Node)) {
    sandboxed(Sandbox::plain().suite(Part::Forky).clean_root(), || {
        let node = Node::default().with(|node| node.modify_device_files = false);
        let node = node.install();
        manager.set_up();
        test(&node);
    });
}

fn gpukit(line: &str) -> Outcome {
    sh(&format!("gpukit {line}"))
}

/// By the hook, by the shim, and by the spec that the package's unit writes.
#[track_caller]
fn assert_serves_gpus(node: &Node, image: &str) {
    eventually("the unit has written the spec", || Path::new(SPEC).exists());
    for flags in [
        &[
            "--runtime=runc",
            "--gpus",
            "device=2",
            "-e",
            "NVIDIA_DRIVER_CAPABILITIES=all",
        ][..],
        &["--runtime=nvidia", "-e", "NVIDIA_VISIBLE_DEVICES=2"],
        &["--runtime=runc", "--device=nvidia.com/gpu=2"],
    ] {
        let report = Engine::Docker.probe(flags, image, &["libcuda.so.1"]);
        assert_eq!(report.gpu_minors(), [node.gpus[2].minor], "{flags:?}");
        assert!(report.loads("libcuda.so.1"), "{flags:?}");
    }
    for (name, aliases) in PROGRAMS {
        for alias in aliases {
            run(
                "cmp",
                &[&format!("/usr/bin/{name}"), &format!("/usr/bin/{alias}")],
            )
            .ok();
        }
    }
    sh("systemctl is-active nvidia-cdi-refresh.path").ok();
    // A boot would start them too.
    assert_has(
        &sh("systemctl show -p Wants multi-user.target").ok(),
        &["nvidia-cdi-refresh.path", "nvidia-cdi-refresh.service"],
    );
    assert_has(&gpukit("status").ok(), &["from its package"]);
}

fn leftovers() -> String {
    sh("find /usr /etc/systemd /var/lib/gpukit/package /run/cdi -xdev \\( -name '*gpukit*' -o -name 'nvidia-c[dot]*' \
        -o -name package -o -name nvidia.yaml \\) -not -path '*/python3/*' 2>/dev/null | sort | xargs")
    .ok()
}

fn install_upgrade_and_remove(manager: Manager) {
    on_a_clean_node(manager, |node| {
        let docker = Engine::Docker.start();
        let (site, image) = (read(DAEMON_JSON), docker.load(&Image::debian(), &[]));
        let (before, first) = (leftovers(), pid_of("docker"));

        let install = format!("install {}", manager.pack(VERSION));
        manager.run(&install);
        manager.verify();
        assert_eq!((read(DAEMON_JSON), pid_of("docker")), (site.clone(), first));
        assert_has(&gpukit("doctor").stdout, &["does not offer --gpus"]);
        gpukit("install --on-gpu-failure=refuse").fails(&["gpukit set"]);
        assert_has(
            &gpukit("install --set-as-default").ok(),
            &["restart docker"],
        );
        assert!(!Path::new("/usr/local/nvidia").exists());
        assert_serves_gpus(node, &image);
        assert!(!gpukit("doctor").ok().contains("gpukit install"));
        gpukit("rollback").fails(&["earlier package"]);

        for (page, words) in [
            ("gpukit install", "--set-as-default"),
            ("nvidia-ctk cdi-generate", "--output"),
            ("nvidia-container-runtime", "NVIDIA_VISIBLE_DEVICES"),
            ("nvidia-toolkit", "--no-daemon"),
        ] {
            assert_has(&sh(&format!("man {page}")).ok(), &[words]);
        }
        let complete = ". /usr/share/bash-completion/completions/gpukit
            COMP_WORDS=(gpukit ''); COMP_CWORD=1; _gpukit gpukit '' gpukit; echo ${COMPREPLY[@]}";
        let offered = run("bash", &["-c", complete]).ok();
        assert!(
            offered.contains(" uninstall ") && !offered.contains("worker"),
            "{offered}"
        );

        // An upgrade restarts the agent and nothing else, and keeps the administrator's config.
        sh("systemctl enable --now gpukit-agent").ok();
        sh(SLEEPER).ok();
        write(CONFIG, read(CONFIG) + "# the site's\n");
        let kept = || {
            (
                stamps("/etc/docker /etc/nvidia-container-runtime"),
                pid_of("docker"),
            )
        };
        let (unchanged, agent) = (kept(), pid_of("gpukit-agent"));
        manager.run(&format!("install {}", manager.pack(NEXT_VERSION)));
        manager.verify();
        sh(&format!("cmp {RUNTIME} /srv/next/gpukit-runtime")).ok();
        assert_has(
            &gpukit("install").ok(),
            &["--set-as-default", "nothing to change"],
        );
        assert_eq!(kept(), unchanged);
        assert!(![&*agent, "0"].contains(&&*pid_of("gpukit-agent")));
        assert_serves_gpus(node, &image);

        // The running container needs its handler, and a program by that name.
        assert_has(
            &manager.run("remove gpukit"),
            &[RUNTIME, "taken its place", "the container sleeper"],
        );
        assert!(!read(DAEMON_JSON).contains("default-runtime"));
        assert_eq!(pid_of("docker"), unchanged.1);
        sh("docker exec sleeper true && docker restart -t 0 sleeper && docker rm -f sleeper").ok();
        docker.probe(&[], &image, &[]);
        let doctor = run(build_product().join("gpukit"), &["doctor"]);
        assert_has(&doctor.stdout, &["is a placeholder"]);

        // With no container left, nothing is.
        manager.run(&install);
        Engine::Containerd.start();
        let containerds = read(CONTAINERD_CONFIG);
        gpukit("install").ok();
        assert_has(&sh("containerd config dump").ok(), &[RUNTIME]);
        assert_serves_gpus(node, &image);
        manager.run(if manager == Manager::Apt {
            "purge gpukit"
        } else {
            "remove gpukit"
        });
        assert_eq!((leftovers(), read(DAEMON_JSON)), (before, site));
        assert_eq!(read(CONTAINERD_CONFIG), containerds);
        assert!(!sh("containerd config dump").ok().contains(RUNTIME));
        assert!(read(CONFIG).ends_with("# the site's\n"));
        docker.probe(&[], &image, &[]);
    });
}

fn replace_nvidias_and_go_back(manager: Manager) {
    on_a_clean_node(manager, |node| {
        manager.run("install nvidia-docker2 site-stack");
        let nvidias = manager.installed();
        write(CONFIG, "disable-require = true # the site's\n");
        write(REFRESH_ENV, "# the site's\n");
        write(
            DAEMON_JSON,
            r#"{"bridge": "none", "iptables": false, "ip6tables": false, "default-runtime": "nvidia",
                "runtimes": {"nvidia": {"path": "nvidia-container-runtime"}}}"#,
        );
        let hook_file = "/usr/share/containers/oci/hooks.d/oci-nvidia-hook.json";
        write(
            hook_file,
            r#"{"hook": {"path": "/usr/bin/nvidia-container-runtime-hook"}}"#,
        );
        let docker = Engine::Docker.start();
        let image = docker.load(&Image::debian(), &[]);
        sh(SLEEPER).ok();
        let site = || {
            (
                [CONFIG, REFRESH_ENV, DAEMON_JSON].map(read),
                pid_of("docker"),
            )
        };
        let (before, ours) = (site(), manager.pack(VERSION));
        let runs_nvidias = || {
            sh(&format!("rm -f {NVIDIAS_RAN}; docker exec sleeper true")).ok();
            docker.probe(&[], &image, &[]);
            Path::new(NVIDIAS_RAN).exists()
        };
        let is_replaced = || {
            assert_eq!(manager.installed(), "gpukit site-stack");
            manager.verify();
            assert_serves_gpus(node, &image);
            assert!(!runs_nvidias());
            assert_has(&gpukit("install").ok(), &["nothing to change"]);
            assert_eq!(site(), before);
        };
        assert!(runs_nvidias());
        manager.run(&format!("install {ours}"));
        is_replaced();

        manager.run(match manager {
            Manager::Apt => "install nvidia-container-toolkit nvidia-docker2",
            Manager::Dnf => "swap gpukit nvidia-docker2",
        });
        assert_eq!((manager.installed(), site()), (nvidias, before.clone()));
        assert!(runs_nvidias() && !Path::new(SPEC).exists());
        let units = "systemctl is-enabled nvidia-cdi-refresh.path nvidia-cdi-refresh.service";
        assert_eq!(sh(units).ok(), "enabled\nenabled");
        assert_eq!(
            sh("find /usr/bin /etc -name 'gpukit*' -o -name '*.nvidia*'").ok(),
            ""
        );
        sh("test -L /usr/bin/nvidia-container-toolkit -a -x /usr/bin/nvidia-container-toolkit")
            .ok();

        // dpkg, unlike apt, unpacks ours before it removes theirs.
        let low_level = if manager == Manager::Apt {
            "dpkg -i"
        } else {
            "rpm -U"
        };
        sh(&format!("{low_level} {ours}")).ok();
        is_replaced();
        if manager == Manager::Apt {
            assert_has(
                &manager.run("purge '~c'"),
                &["Purging configuration files for nvidia-docker2"],
            );
            sh("systemctl daemon-reload").ok();
            manager.verify();
            assert_serves_gpus(node, &image);
            assert_eq!(site(), before);
        }

        // The administrator's config stays, and its default runtime goes on starting containers.
        manager.run("remove gpukit site-stack");
        assert_eq!(
            (manager.installed(), site()),
            (String::new(), before.clone())
        );
        assert!(!runs_nvidias());
        run("nvidia-container-runtime-hook", &["prestart"]).ok();
        assert_eq!(sh("dpkg-divert --list gpukit").ok(), "");

        // `gpukit uninstall` takes out the administrator's handler too, and then no placeholder is needed.
        manager.run(&format!("install {ours}"));
        sh(&format!("docker rm -f sleeper; rm {hook_file}")).ok();
        gpukit("uninstall").ok();
        assert!(!read(DAEMON_JSON).contains("nvidia"));
        manager.run("remove gpukit");
        assert_eq!(sh("find /usr/bin -name 'nvidia-c[dot]*'").ok(), "");
        docker.probe(&[], &image, &[]);
    });
}

#[test]
fn the_deb_installs_upgrades_and_goes() {
    install_upgrade_and_remove(Manager::Apt);
}

#[test]
fn the_rpm_installs_upgrades_and_goes() {
    install_upgrade_and_remove(Manager::Dnf);
}

#[test]
fn the_deb_replaces_nvidias_packages_and_gives_way_to_them_again() {
    replace_nvidias_and_go_back(Manager::Apt);
}

#[test]
fn the_rpm_replaces_nvidias_packages_and_gives_way_to_them_again() {
    replace_nvidias_and_go_back(Manager::Dnf);
}

#[test]
fn gpukit_install_beside_nvidias_packages_is_undone_whole() {
    on_a_clean_node(Manager::Apt, |node| {
        Manager::Apt.run("install nvidia-container-toolkit");
        let docker = Engine::Docker.start_after(&format!(
            r#"sed -i 's|^{{|{{"runtimes": {{"nvidia": {{"path": "nvidia-container-runtime"}}}},|' {DAEMON_JSON}"#
        ));
        let drop_in = "/etc/containerd/conf.d/99-nvidia.toml";
        write(
            drop_in,
            format!(
                "version = 3\n[plugins.'io.containerd.cri.v1.runtime'.containerd]\n\
                 default_runtime_name = 'nvidia'\n\
                 [plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.nvidia]\n\
                 runtime_type = 'io.containerd.runc.v2'\noptions.BinaryName = '{RUNTIME}'\n"
            ),
        );
        Engine::Containerd.start_after(&format!(
            "sed -i \"/^version/a imports = ['/etc/containerd/conf.d/*.toml']\" {CONTAINERD_CONFIG}"
        ));
        let image = docker.load(&Image::debian(), &[]);
        let site = || {
            (
                [DAEMON_JSON, CONTAINERD_CONFIG, drop_in].map(read),
                pid_of("docker"),
            )
        };
        let before = site();

        run(build_product().join("gpukit"), &["install"]).ok();
        let dump = sh("containerd config dump").ok();
        assert_has(
            &dump,
            &[
                "default_runtime_name = 'nvidia'",
                "/usr/local/nvidia/toolkit/",
            ],
        );
        assert_has(&gpukit("install").ok(), &["nothing to change"]);
        sh(&format!("rm -f {NVIDIAS_RAN}")).ok();
        for flags in [
            ["--runtime=runc", "--gpus=device=2"],
            ["--runtime=nvidia", "-eNVIDIA_VISIBLE_DEVICES=2"],
        ] {
            assert_eq!(
                docker.probe(&flags, &image, &[]).gpu_minors(),
                [node.gpus[2].minor]
            );
        }
        assert!(!Path::new(NVIDIAS_RAN).exists());
        gpukit("uninstall").ok();
        assert_eq!(site(), before);
        docker.probe(&["--runtime=nvidia"], &image, &[]);
        assert!(Path::new(NVIDIAS_RAN).exists());
    });
}

#[test]
fn the_package_and_an_install_directory_can_go_one_after_the_other() {
    on_a_clean_node(Manager::Apt, |node| {
        let docker = Engine::Docker.start();
        Engine::Containerd.start();
        let image = docker.load(&Image::debian(), &[]);
        let configs = || (read(DAEMON_JSON), sh("containerd config dump").ok());
        let built = build_product().join("gpukit");
        Manager::Apt.run(&format!("install {}", Manager::Apt.pack(VERSION)));
        gpukit("install --set-as-default").ok();
        run(&built, &["install", "--set-as-default"]).ok();

        let served = configs();
        Manager::Apt.run("remove gpukit");
        assert_eq!(configs(), served);
        let report = docker.probe(&["-eNVIDIA_VISIBLE_DEVICES=2"], &image, &[]);
        assert_eq!(report.gpu_minors(), [node.gpus[2].minor]);

        run(&built, &["uninstall"]).ok();
        docker.probe(&[], &image, &[]);
        let (dockers, containerds) = configs();
        assert!(!dockers.contains("nvidia") && !containerds.contains("nvidia"));
    });
}

#[test]
fn an_uninstall_gives_back_no_default_runtime_that_has_been_removed() {
    on_a_clean_node(Manager::Apt, |_| {
        Manager::Apt.run("install nvidia-container-toolkit");
        let docker = Engine::Docker.start_after(NVIDIA_AS_DOCKERS_DEFAULT);
        let cri = "plugins.'io.containerd.cri.v1.runtime'.containerd";
        write(
            CONTAINERD_CONFIG,
            format!(
                "version = 3\n[{cri}]\ndefault_runtime_name = 'nvidia'\n[{cri}.runtimes.nvidia]\n\
                 runtime_type = 'io.containerd.runc.v2'\noptions.BinaryName = '{RUNTIME}'\n"
            ),
        );
        let image = docker.load(&Image::debian(), &[]);
        run(build_product().join("gpukit"), &["install"]).ok();
        Manager::Apt.run("remove nvidia-container-toolkit-base");

        let said = gpukit("uninstall").ok();
        docker.probe(&[], &image, &[]);
        assert_has(
            &said,
            &["docker's former default", "containerd's former default"],
        );
        assert!(!sh("containerd config dump").ok().contains("nvidia"));
    });
}

#[test]
fn a_removal_whose_preparation_fails_leaves_the_runtime() {
    on_a_clean_node(Manager::Apt, |_| {
        Manager::Apt.run(&format!("install {}", Manager::Apt.pack(VERSION)));
        let docker = Engine::Docker.start_after(NVIDIA_AS_DOCKERS_DEFAULT);
        let image = docker.load(&Image::debian(), &[]);
        sh("mount -t tmpfs -o ro,X-mount.mkdir none /var/lib/gpukit").ok();
        let said = sh("dpkg --remove gpukit 2>&1").ok();
        docker.probe(&[], &image, &[]);
        assert_has(&said, &["Read-only", &format!("{RUNTIME} stays")]);
        assert_eq!(sh("find /usr/bin -name '*gpukit*'").ok(), "");
    });
}
