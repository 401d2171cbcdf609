//! After one `gpukit install`, every route works and keeps working.

use std::path::Path;

use gpukit_e2e::*;

use crate::common::*;
use crate::container_cli::unprivileged;
use crate::install_fixture::{DAEMON_JSON, TOOLKIT, call, pid_of, unpack_releases};
use crate::packages_fixture::Manager;
use crate::routes_fixture::*;

const REFRESH: &str = "nvidia-cdi-refresh.service";
const ENABLED: &str = "/etc/systemd/system/multi-user.target.wants";
const NEW_DRIVER: &str = "580.65.06";

fn gpukit(line: &str) -> Outcome {
    call("new", &format!("gpukit {line}"))
}

fn files() -> String {
    sh(
        "find /etc/systemd/system /etc/udev /etc/docker /etc/containerd /usr/local /opt /run/cdi \
        ! -type d 2>/dev/null | sort",
    )
    .ok()
}

/// Nothing runs at the boot but the units that are enabled.
fn reboot(node: &mut Simulation) {
    let enabled = sh(&format!("ls {ENABLED} | xargs")).ok();
    sh(&format!("systemctl stop {enabled}")).ok();
    node.reboot();
    sh(&format!(
        "systemctl daemon-reload; systemctl start {enabled}"
    ))
    .ok();
}

fn upgrade_driver(node: &mut Simulation) {
    node.change(|node| node.upgrade(NEW_DRIVER));
    write(modules_dep(), NEW_DRIVER);
    eventually("the spec has the new driver", || {
        read(NODE_SPEC).contains(NEW_DRIVER)
    });
}

fn by_cli() -> Report {
    let enroot = "--user configure --no-cgroups --device=1 --compute --utility";
    unprivileged(enroot, &format!("{PROBE} libcuda.so.1")).report()
}

#[test]
fn every_route_works_through_a_reboot_and_upgrades_until_the_uninstall() {
    sandboxed(with_every_engine(), || {
        let mut node = Node::default().with_gpus(3).install();
        sh("mkdir -p /etc/udev/rules.d").ok();
        let engines = Engines::start();
        let before = files();
        let check = |node: &Node| {
            engines.assert_every_route_works(node);
            assert!(has_gpu_1(&by_cli(), node));
            sh("gpukit status; gpukit raw --uri /healthz").ok();
        };

        assert_has(
            &gpukit("install --enable-agent --dry-run").ok(),
            &["would enable gpukit-agent"],
        );
        assert_eq!(files(), before);
        call("old", "gpukit install --enable-agent").ok();
        check(&node);
        let agent = pid_of("gpukit-agent");
        assert_has(&call("old", "gpukit install").ok(), &["nothing to change"]);
        assert_eq!(pid_of("gpukit-agent"), agent);
        // The directory that it was installed from is no longer needed.
        sh("rm -r /srv/old; systemctl stop docker containerd").ok();

        reboot(&mut node);
        Engine::Containerd.start();
        Engine::Docker.start();
        check(&node);

        let agent = pid_of("gpukit-agent");
        let steps = [
            "would write /var/run/cdi/nvidia.yaml",
            "would restart gpukit-agent",
        ];
        assert_has(&gpukit("install --dry-run").ok(), &steps);
        gpukit("install").ok();
        assert!(![&*agent, "0"].contains(&&*pid_of("gpukit-agent")));
        sh("systemctl stop gpukit-agent").ok();
        assert_has(&gpukit("doctor").ok(), &["enabled but not running"]);
        sh("systemctl start gpukit-agent").ok();
        gpukit("install --enable-agent=false").ok();
        assert_eq!(pid_of("gpukit-agent"), "0");
        upgrade_driver(&mut node);
        gpukit("install --enable-agent").ok();
        check(&node);

        assert_has(&gpukit("uninstall").ok(), &["Uninstalled."]);
        assert_eq!(files(), before);
        assert_eq!(
            sh("systemctl list-units --no-legend 'gpukit*' 'nvidia*'").ok(),
            ""
        );
    });
}

#[test]
fn another_directory_is_taken_where_the_usual_one_will_not_do() {
    for (setup, why) in [
        (
            "mount -t tmpfs -o ro tmpfs /usr/local/nvidia",
            "is read-only",
        ),
        (
            "mount -t tmpfs -o noexec tmpfs /usr/local/nvidia",
            "is mounted noexec",
        ),
        (
            "install -D /usr/bin/nvidia-smi /usr/local/nvidia/bin/nvidia-smi",
            "holds the driver",
        ),
    ] {
        sandboxed(Sandbox::plain().systemd(), || {
            let mut node = Node::default().with_gpus(2).install();
            unpack_releases();
            sh(&format!("mkdir -p /usr/local/nvidia; {setup}")).ok();
            let usual = || sh("find /usr/local/nvidia").ok();
            let before = usual();
            assert_has(&gpukit("install").ok(), &["Directory: /opt/gpukit", why]);
            assert_has(&call("old", "gpukit install").ok(), &["/opt/gpukit"]);
            reboot(&mut node);
            assert_has(&read(NODE_SPEC), &["/opt/gpukit/toolkit/nvidia-cdi-hook"]);
            assert!(has_gpu_1(&asking("1").probe(&["libcuda.so.1"]), &node));
            sh("gpukit status; gpukit uninstall").ok();
            assert!(usual() == before && !Path::new("/opt/gpukit/toolkit").exists());
        });
    }
}

#[test]
fn a_directory_with_a_space_or_a_percent_sign_still_gives_working_units() {
    sandboxed(Sandbox::plain().systemd(), || {
        let mut node = Node::default().with_gpus(2).install();
        unpack_releases();
        sh("/srv/new/gpukit install --enable-agent --root '/opt/100% gpu'").ok();
        reboot(&mut node);
        assert_has(&read(NODE_SPEC), &["/opt/100% gpu/toolkit/nvidia-cdi-hook"]);
        sh("gpukit raw --uri /healthz; gpukit uninstall").ok();
    });
}

#[test]
fn a_masked_service_or_a_narrowed_spec_means_no_spec_of_every_gpu() {
    sandboxed(Sandbox::plain().systemd(), || {
        let _node = Node::default().with_gpus(2).install();
        unpack_releases();
        write_program("/usr/local/bin/podman", "#!/bin/sh\n");
        sh(&format!("systemctl mask {REFRESH}")).ok();
        for command in ["install", "doctor"] {
            assert_has(&gpukit(command).ok(), &["is masked"]);
        }
        assert!(!Path::new(NODE_SPEC).exists());
        gpukit("uninstall").ok();
        sh(&format!(
            "test -L /etc/systemd/system/{REFRESH}; systemctl unmask {REFRESH}"
        ))
        .ok();

        gpukit("cdi generate --device-id=1 --output=/etc/cdi/nvidia.yaml").ok();
        gpukit("install").ok();
        assert!(!Path::new(NODE_SPEC).exists());
        gpukit("uninstall").ok();

        sh("rm -r /etc/cdi").ok();
        gpukit(&format!(
            "cdi generate --nvidia-cdi-hook-path=/bin/true --output={NODE_SPEC}"
        ))
        .ok();
        sh(&format!(
            "sed -i '/^#/d' {NODE_SPEC}; /srv/new/gpukit install
            gpukit cdi generate --device-id=1 --output={NODE_SPEC}"
        ))
        .ok();
        let narrowed = read(NODE_SPEC);
        assert_has(&gpukit("uninstall").ok(), &["names the toolkit's hook"]);
        assert_eq!(read(NODE_SPEC), narrowed);
    });
}

#[test]
fn the_administrators_own_service_alone_writes_the_spec() {
    sandboxed(Sandbox::plain().suite(Part::Forky).systemd(), || {
        let _node = Node::default().with_gpus(2).install();
        unpack_releases();
        Engine::Docker.start();
        let unit = format!("/etc/systemd/system/{REFRESH}");
        let own = format!(
            "[Service]\nType=oneshot\nExecStart={TOOLKIT}/nvidia-ctk cdi generate --device-id=1 --output={NODE_SPEC}\n"
        );
        write(&unit, &own);
        for _ in 0..2 {
            sh(&format!("rm -f {NODE_SPEC}; /srv/new/gpukit install")).ok();
            let names = gpukit("cdi list").ok();
            assert!(
                names.contains("gpu=1") && !names.contains("gpu=0"),
                "{names}"
            );
        }
        sh("docker run -d --name web --network none --device nvidia.com/gpu=1 --stop-timeout 0 localhost/busybox:test sleep 600").ok();
        assert_has(&gpukit("uninstall").ok(), &["web, made with CDI devices"]);
        sh("docker restart web; docker rm -f web; gpukit uninstall").ok();
        assert!(read(&unit) == own && !Path::new(&format!("{unit}.d")).exists());

        // Its program is gone now, and systemd remembers the failure after the file is removed.
        sh(&format!(
            "systemctl start {REFRESH} || rm {unit} {NODE_SPEC}; systemctl daemon-reload"
        ))
        .ok();
        gpukit("install").ok();
        sh("systemctl is-active nvidia-cdi-refresh.path").ok();
    });
}

/// From 29.2 on, Docker serves `--gpus` from the spec. No such Docker can be had for the tests, so a
/// script gives its version.
#[test]
fn the_cdi_route_is_taken_over_from_nvidias_packages_and_handed_back() {
    sandboxed(Sandbox::plain().clean_root(), || {
        let mut node = Node::default().with_gpus(2).install();
        install_product("/srv/new");
        Manager::Apt.set_up();
        Manager::Apt.run("install nvidia-container-toolkit");
        write_program(
            "/usr/bin/dockerd",
            "#!/bin/sh\necho 'Docker version 29.2.1, build 6bc6209'\n",
        );
        let nvidias_spec = || {
            let hook = "--nvidia-cdi-hook-path=/usr/bin/nvidia-cdi-hook";
            gpukit(&format!("cdi generate {hook} --output={NODE_SPEC}")).ok();
            sh(&format!("sed -i '/^#/d' {NODE_SPEC}; cat {NODE_SPEC}")).ok()
        };
        let route = || {
            let report: Value = serde_json::from_str(&gpukit("doctor --json").stdout).unwrap();
            let details = report["checks"]
                .as_array()
                .unwrap()
                .iter()
                .map(|check| check["detail"].to_string());
            Vec::from_iter(details.filter(|detail| detail.contains("docker run --gpus"))).concat()
        };
        let unit = || sh(&format!("systemctl show --value -p FragmentPath {REFRESH}")).ok();
        let (theirs, their_unit) = (nvidias_spec(), unit());
        assert_has(&route(), &["NVIDIA's CDI spec"]);

        gpukit("install").ok();
        assert_has(&route(), &["gpukit's CDI spec"]);
        gpukit("uninstall").ok();
        assert_eq!((read(NODE_SPEC), unit()), (theirs + "\n", their_unit));

        gpukit("install").ok();
        reboot(&mut node);
        assert_has(&route(), &["gpukit's CDI spec"]);
        sh("systemctl stop nvidia-cdi-refresh.path").ok();
        nvidias_spec();
        assert_has(
            &route(),
            &["NVIDIA's CDI spec", "gpukit's rules do not apply"],
        );
    });
}

#[test]
fn docker_26_gets_cdi_and_doctor_fails_until_it_has_been_restarted() {
    sandboxed(Sandbox::plain().suite(Part::Trixie).systemd(), || {
        let node = Node::default().with_gpus(2).install();
        let docker = Engine::Docker.start();
        unpack_releases();
        let image = docker.load(&Image::debian(), &[]);
        let by_cdi = || {
            docker.run(
                &["--device=nvidia.com/gpu=1"],
                &image,
                &[PROBE, "libcuda.so.1"],
            )
        };
        sh("docker run -d --name job --network none localhost/busybox:test sleep 600").ok();

        assert_has(&gpukit("install").ok(), &["would stop the container job"]);
        by_cdi().fails(&["cdi"]);
        let doctor = gpukit("doctor");
        assert_has(
            &doctor.stdout,
            &["fail  routes", "docker run --device", "install --restart"],
        );
        let as_user = "setpriv --reuid 65534 --regid 65534 --clear-groups gpukit doctor";
        assert!(!sh(as_user).stdout.contains("docker run"));
        sh("docker rm -f job").ok();
        gpukit("install").ok();
        assert!(has_gpu_1(&by_cdi().report(), &node));
        assert_has(
            &gpukit("doctor --smoke").ok(),
            &["asked by docker run --device"],
        );

        // Docker would not start with features in both places.
        gpukit("uninstall").ok();
        write(
            "/etc/systemd/system/docker.service.d/flags.conf",
            "[Service]\nExecStart=\nExecStart=dockerd --feature containerd-snapshotter\n",
        );
        sh("systemctl daemon-reload; /srv/new/gpukit install --no-restart").ok();
        assert!(!read(DAEMON_JSON).contains("features"));
    });
}
