//! No command stops or strands a container unless it is told to.

use std::path::Path;

use gpukit_e2e::*;

use crate::common::assert_has;
use crate::install_fixture::*;

const DETACHED: &str = "docker run -d --network none --stop-timeout 0";
const SLEEP: &str = "localhost/busybox:test sleep 600";
const BY_RUNTIME: [&str; 3] = ["--runtime=nvidia", "-e", "NVIDIA_VISIBLE_DEVICES=all"];
const PACKAGED_HOOK: &str = "/usr/bin/nvidia-container-runtime-hook";
const INSTALLER: &str = "RUNTIME=containerd NVIDIA_DRIVER_ROOT=/ nvidia-toolkit";

fn gpukit(line: &str) -> Outcome {
    call("new", &format!("gpukit {line}"))
}

/// `test` gets the name of an image with the probe.
fn on_docker(suite: Part, setup: &str, test: impl FnOnce(&str)) {
    sandboxed(Sandbox::plain().suite(suite).systemd(), || {
        let node = Node::default().with(|node| node.modify_device_files = false);
        let _node = node.install();
        unpack_releases();
        let docker = Engine::Docker.start_after(setup);
        test(&docker.load(&Image::debian(), &[]));
    });
}

fn start(name: &str, flags: &str) {
    sh(&format!("{DETACHED} --name {name} {flags} {SLEEP}")).ok();
}

fn process_of(container: &str) -> String {
    sh(&format!(
        "docker inspect -f '{{{{.State.Pid}}}}' {container}"
    ))
    .ok()
}

fn gpus(flags: &[&str], image: &str) -> usize {
    Engine::Docker.probe(flags, image, &[]).gpu_minors().len()
}

/// Under cgroup v1 a frozen process cannot be killed, so a test that failed would never end.
struct RemoveFrozen;

impl Drop for RemoveFrozen {
    fn drop(&mut self) {
        let _ = sh("docker rm -f frozen");
    }
}

fn a_busy_docker_is_only_reloaded(suite: Part) {
    on_docker(suite, "", |image| {
        start("job", "--rm");
        start("frozen", "");
        sh("docker pause frozen").ok();
        let _cleanup = RemoveFrozen;
        let state = || {
            (
                pid_of("docker"),
                process_of("job"),
                sh("docker ps -aq").ok(),
            )
        };
        let before = state();
        for command in [
            "install --dry-run",
            "install",
            "install",
            "status",
            "doctor",
        ] {
            let outcome = gpukit(command);
            let is_check = ["status", "doctor"].contains(&command);
            assert_eq!(outcome.succeeded(), !is_check, "{command}");
            let said = outcome
                .stdout
                .split_whitespace()
                .collect::<Vec<_>>()
                .join(" ");
            let advice = ["frozen, job", &BY_RUNTIME.join(" "), "install --restart"];
            assert_has(&said, &advice);
            assert_eq!(state(), before, "{command}");
        }
        assert_eq!(gpus(&BY_RUNTIME, image), 8);

        sh("docker rm -f job").ok();
        assert_has(
            &gpukit("install").ok(),
            &["would stop the container frozen"],
        );
        assert_eq!(pid_of("docker"), before.0);
        sh("docker unpause frozen").ok();
        assert_has(
            &gpukit("install --restart").ok(),
            &["stops the container frozen"],
        );
        assert_eq!(gpus(&["--gpus=all"], image), 8);
        gpukit("status").ok();
    });
}

#[test]
fn a_busy_docker_20_is_only_reloaded_until_a_restart_is_asked_for() {
    a_busy_docker_is_only_reloaded(Part::Bookworm);
}

#[test]
fn a_busy_docker_28_is_only_reloaded_until_a_restart_is_asked_for() {
    a_busy_docker_is_only_reloaded(Part::Forky);
}

#[test]
fn docker_is_restarted_under_live_restore_as_the_running_daemon_has_it() {
    on_docker(Part::Forky, "", |image| {
        start("job", "--rm");
        let (dockerd, job) = (pid_of("docker"), process_of("job"));
        sh(&format!(
            r#"sed -i 's/^{{/{{"live-restore": true,/' {DAEMON_JSON}"#
        ))
        .ok();
        assert_has(&gpukit("install").ok(), &["would stop the container job"]);
        assert_eq!(pid_of("docker"), dockerd);

        // The reload has turned it on. But such a unit would be restarted along with Docker.
        sh(
            "systemd-run --unit=stack -p Requires=docker.service -p 'ExecStop=docker rm -f job' \
            --remain-after-exit true",
        )
        .ok();
        assert_has(&gpukit("install").ok(), &["would stop the container job"]);
        sh("sed -i /^ExecStop/d /run/systemd/transient/stack.service
            systemctl daemon-reload; systemctl stop stack")
        .ok();
        assert_has(&gpukit("install").ok(), &["systemctl restart docker"]);
        assert_eq!(gpus(&["--gpus=all"], image), 8);
        assert_eq!(process_of("job"), job);
    });
}

#[test]
fn a_docker_that_offers_gpus_is_not_restarted_whatever_becomes_of_the_hook() {
    let setup = format!("install /bin/true {PACKAGED_HOOK}");
    on_docker(Part::Forky, &setup, |image| {
        let dockerd = pid_of("docker");
        for change in [
            setup.clone(),
            format!("rm {PACKAGED_HOOK}"),
            "rm /usr/local/bin/nvidia-container-runtime-hook".to_owned(),
        ] {
            sh(&format!("{change}; rm -f /run/gpukit/docker-*")).ok();
            for command in ["install --dry-run", "install", "status", "doctor"] {
                let said = gpukit(command).ok();
                assert!(!said.contains("restart"), "{change}: {said}");
            }
        }
        assert_eq!(
            (pid_of("docker"), sh("docker ps -aq").ok()),
            (dockerd, String::new())
        );
        assert_eq!(gpus(&["--gpus=all"], image), 8);
    });
}

#[test]
fn an_uninstall_keeps_the_hook_of_a_spec_that_containers_use() {
    on_docker(Part::Forky, "", |_| {
        gpukit("install").ok();
        gpukit("cdi generate --output=/etc/cdi/nvidia.yaml --nvidia-cdi-hook-path=/usr/local/nvidia/toolkit/nvidia-cdi-hook").ok();
        start("web", "--device nvidia.com/gpu=0");
        assert_has(&gpukit("uninstall").ok(), &["web, made with CDI devices"]);
        sh("docker restart web && docker rm -f web").ok();
        assert_has(&gpukit("uninstall").ok(), &["Uninstalled"]);
    });
}

#[test]
fn an_uninstall_keeps_what_dockers_containers_need_to_start_again() {
    on_docker(Part::Forky, "", |_| {
        let site = read(DAEMON_JSON);
        gpukit("install --set-as-default").ok();
        start("web", "");
        start("stopped", "");
        sh("docker stop stopped").ok();
        for command in ["uninstall --dry-run", "uninstall", "uninstall"] {
            assert_has(
                &gpukit(command).ok(),
                &["keeps the runtime nvidia", "stopped, web"],
            );
        }
        sh("docker restart web stopped").ok();
        assert_eq!(sh("docker info -f {{.DefaultRuntime}}").ok(), "runc");
        assert!(!read(DAEMON_JSON).contains("nvidia-cdi"));

        sh("docker rm -f web; docker stop stopped; systemctl stop docker").ok();
        assert_has(&gpukit("uninstall").ok(), &["keeps the runtime nvidia"]);
        Engine::Docker.start();
        sh(&format!(
            "docker start stopped && docker rm -f stopped &&
             docker create --name trainer --network none --gpus all {SLEEP}"
        ))
        .ok();
        assert_has(&gpukit("uninstall").ok(), &["trainer, made with --gpus"]);
        sh("docker start trainer && docker rm -f trainer").ok();
        assert!(gpukit("uninstall").ok().ends_with("Uninstalled."));
        assert_eq!(read(DAEMON_JSON), site);
    });
}

#[test]
fn containerd_is_restarted_unless_systemd_would_kill_its_containers() {
    sandboxed(Sandbox::plain().suite(Part::Forky).systemd(), || {
        unpack_releases();
        Engine::Containerd.start();
        sh("ctr run -d --null-io localhost/busybox:test job sleep 600").ok();
        let kill_mode = |mode: &str| {
            let unit = format!("[Unit]\nStartLimitIntervalSec=0\n[Service]\nKillMode={mode}\n");
            write("/etc/systemd/system/containerd.service.d/kill.conf", unit);
            sh("systemctl daemon-reload").ok();
        };
        let state = || (pid_of("containerd"), sh("ctr task ls").ok());
        let (containerd, tasks) = state();

        kill_mode("control-group");
        for command in ["install --engine=containerd", "status", "doctor"] {
            assert_has(&gpukit(command).stdout, &["would stop the container job"]);
        }
        let daemon = Daemon::start(command("new", INSTALLER));
        call("new", "nvidia-toolkit --check-ready").fails(&["waits to restart"]);
        assert_has(&daemon.log(), &["would stop the container job"]);
        assert_eq!(state(), (containerd.clone(), tasks.clone()));

        // The daemon makes the restart as soon as that is harmless.
        kill_mode("process");
        eventually("the installer is ready", || {
            call("new", "nvidia-toolkit --check-ready").succeeded()
        });
        daemon.stop();
        let restarted = state();
        assert!(restarted.0 != containerd && restarted.1 == tasks);

        kill_mode("mixed");
        assert_has(&gpukit("uninstall").ok(), &["uninstall --restart"]);
        assert!(state() == restarted && Path::new(TOOLKIT).exists());
        call("new", &format!("{INSTALLER} -n --restart-mode=systemd")).ok();
        assert_ne!(pid_of("containerd"), restarted.0);
    });
}

#[test]
fn containerd_is_not_restarted_if_a_busy_docker_would_be_restarted_with_it() {
    sandboxed(Sandbox::plain().suite(Part::Forky).systemd(), || {
        unpack_releases();
        Engine::Containerd.start();
        write(
            "/etc/systemd/system/docker.service.d/needs.conf",
            "[Unit]\nRequires=containerd.service\nAfter=containerd.service\n",
        );
        Engine::Docker.start();
        start("job", "--rm");
        let state = || (pid_of("containerd"), pid_of("docker"), process_of("job"));
        let before = state();
        assert_has(
            &gpukit("install").ok(),
            &["containerd must be restarted", "container job"],
        );
        let installer = call("new", &format!("{INSTALLER} -n"));
        assert_has(&installer.stderr, &["would stop the container job"]);

        sh("mv /run/docker.sock /run/elsewhere.sock").ok();
        assert_has(
            &gpukit("install --engine=containerd").ok(),
            &["cannot be listed"],
        );
        sh("mv /run/elsewhere.sock /run/docker.sock").ok();
        assert_eq!(state(), before);

        sh("docker rm -f job").ok();
        gpukit("install").ok();
        assert_ne!(pid_of("containerd"), before.0);
    });
}
