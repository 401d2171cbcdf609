//! The device plugin as a service of `gpukit agent`.

use std::fs;

use gpukit_e2e::*;

use crate::common::CONFIG;
use crate::plugin_kubelet::{Daemon, GPU, Kubelet, PLUGIN_CONFIG, configure, readiness_is};

const UNIT: &str = "/usr/lib/systemd/system/nvidia-k8s-device-plugin.service";

#[test]
fn the_settings_drive_the_plugin_unless_another_one_runs() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().install();
        let kubelet = Kubelet::start();
        let agent =
            Daemon::start("gpukit agent --health-quiet-period 1s --health-probe-interval 200ms");
        readiness_is(true, "the device plugin is switched off");

        let other = Daemon::start("nvidia-device-plugin");
        kubelet.sees(&[(GPU, 8, 8)]);
        let set = |pair: &str| sh(&format!("gpukit set kubelet-device-plugins.nvidia.{pair}")).ok();
        set("device-list-strategy=volume-mounts");
        readiness_is(false, "another device plugin is serving nvidia.com/gpu");
        assert_eq!(kubelet.registrations(), 1);
        other.stop();
        readiness_is(true, "nvidia.com/gpu has 8 of 8 allocatable");

        set("device-sharing-strategy=time-slicing");
        let shared = "nvidia.com/gpu.shared";
        kubelet.sees(&[(shared, 16, 16)]);
        // A transient fault.
        node.raise_xid(2, 39, None);
        kubelet.sees(&[(shared, 14, 16)]);
        kubelet.sees(&[(shared, 16, 16)]);
        node.change(|node| node.gpus[3].lost = true);
        readiness_is(true, "has 14 of 16");
        let id = [format!("{}::0", node.gpus[4].uuid)];
        assert!(
            kubelet.allocate(shared, &id).unwrap().mounts[0]
                .container_path
                .ends_with("/4")
        );

        node.change(|node| node.driver.version = "580.65.06".into());
        readiness_is(false, "580.65.06");
        kubelet.sees(&[(shared, 0, 16)]);

        set("enabled=false");
        kubelet.sees(&[]);
        set("enabled=true");
        readiness_is(false, "580.65.06");
        write(UNIT, "#".repeat(20 << 20));
        agent.says(UNIT);
        readiness_is(false, "580.65.06");
        write(UNIT, "[Service]\nExecStart=/usr/bin/nvidia-device-plugin\n");
        agent.says("leaving the device plugin to its own systemd unit");
        readiness_is(true, "the device plugin is switched off");
    });
}

#[test]
fn any_failed_service_fails_readiness() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().with_gpus(2).install();
        let agent = Daemon::start("gpukit agent --health-probe-interval 200ms");
        readiness_is(true, "the CDI refresh is serving");
        write(CONFIG, "[");
        readiness_is(false, "the CDI refresh is not serving");
        write(CONFIG, "disable-require = false\n");
        readiness_is(true, "the CDI refresh is serving");
        agent.stop();
    });
}

#[test]
fn a_daemon_logs_time_and_level_from_the_chosen_level_up() {
    sandboxed(Sandbox::plain(), || {
        sh("GPUKIT_LOG=loud timeout 10 gpukit agent").fails(&["GPUKIT_LOG", "debug"]);
        for (level, shows_info) in [("", true), ("warn", false)] {
            let agent = Daemon::start(&format!("GPUKIT_LOG={level} gpukit agent --nri"));
            agent.says("Z warning: the NRI plugin is not serving");
            assert_eq!(
                agent.log().contains("Z info: the API is serving"),
                shows_info
            );
            agent.stop();
        }
    });
}

fn agent_with_cdi(flags: &str) -> Daemon {
    configure("flags: {plugin: {deviceListStrategy: cdi-cri, nvidiaCTKPath: /opt/bin/hook}}");
    Daemon::start(&format!(
        "gpukit agent --device-plugin-config {PLUGIN_CONFIG} {flags}"
    ))
}

#[test]
fn nothing_is_offered_while_pods_would_start_without_their_gpus() {
    sandboxed(Sandbox::plain().suite(Part::Bookworm), || {
        let _node = Node::default().install();
        Engine::Containerd.start();
        let (kubelet, _agent) = (Kubelet::start(), agent_with_cdi(""));
        readiness_is(false, "upgrade to containerd 1.7.2");
        assert_eq!(kubelet.registrations(), 0);
    });
    sandboxed(Sandbox::plain().suite(Part::Trixie), || {
        let _node = Node::default().install();
        Engine::Containerd.start_after("sed -i /enable_cdi/d /etc/containerd/config.toml");
        let (kubelet, agent) = (Kubelet::start(), agent_with_cdi(""));
        readiness_is(false, "has enable_cdi off");
        Engine::Containerd
            .start_after("nvidia-ctk runtime configure --runtime=containerd --cdi.enabled");
        readiness_is(false, "need a hook on the host, which has no /opt/bin/hook");
        write_program("/opt/bin/hook", "#!/bin/sh\n");
        readiness_is(false, "/opt/bin/hook is not gpukit's");
        assert_eq!(kubelet.registrations(), 0);

        agent.stop();
        let hook = "/var/lib/hooks/nvidia-cdi-hook";
        let _agent = agent_with_cdi(&format!("--install-hook {hook}"));
        kubelet.sees(&[(GPU, 8, 8)]);
        assert!(read("/run/cdi/k8s.device-plugin.nvidia.com-gpu.json").contains(hook));
        fs::remove_file(hook).unwrap();
        eventually("the hook", || {
            run("cmp", &[hook, "/usr/bin/gpukit-runtime"]).succeeded()
        });
        run(hook, &["--help"]).ok();
    });
}

#[test]
fn settings_that_are_committed_reach_the_plugin_only_once_they_are_applied() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().with_gpus(2).install();
        let group = "kubelet-device-plugins.nvidia";
        sh(&format!(
            "gpukit set {group}.enabled=true {group}.time-slicing.rename-by-default=false"
        ))
        .ok();
        let (kubelet, _agent) = (Kubelet::start(), Daemon::start("gpukit agent"));
        kubelet.sees(&[(GPU, 2, 2)]);
        let pairs = [
            format!("{group}.device-sharing-strategy=time-slicing"),
            format!("{group}.time-slicing.replicas=3"),
        ];
        let body = json!({"request_payload": pairs}).to_string();
        run(
            "gpukit",
            &["raw", "-m", "PATCH", "-u", "/settings/keypair", "-d", &body],
        )
        .ok();
        sh("gpukit raw -m POST -u /tx/commit").ok();
        // The agent reads the store every two seconds.
        std::thread::sleep(std::time::Duration::from_secs(4));
        assert_eq!(kubelet.most_healthy(GPU), 2);
        sh("gpukit raw -m POST -u /tx/apply").ok();
        kubelet.sees(&[(GPU, 6, 6)]);
    });
}

#[test]
fn an_agent_whose_only_gpu_is_lost_is_ready_and_outlives_a_hangup() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_gpus(1);
        let _node = node.with(|node| node.gpus[0].lost = true).install();
        let agent = Daemon::start("gpukit agent");
        readiness_is(true, "waiting for a usable GPU");
        agent.signal("HUP");
        readiness_is(true, "waiting for a usable GPU");
        agent.stop();
    });
}

#[test]
fn an_agent_stands_by_for_another_programs_plugin_also_through_a_restart_of_the_kubelet() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().install();
        let mut kubelet = Kubelet::start();
        let socket = "/var/lib/kubelet/device-plugins/nvidiaGPU-1.sock";
        let listen = || std::os::unix::net::UnixListener::bind(socket).unwrap();
        let other = listen();
        configure("version: v1");
        let _agent = Daemon::start(&format!(
            "gpukit agent --hand-over --device-plugin-config {PLUGIN_CONFIG}"
        ));
        readiness_is(
            true,
            "stands by until the device plugin at nvidiaGPU-1.sock",
        );

        kubelet.restart();
        std::thread::sleep(std::time::Duration::from_secs(2));
        assert_eq!(kubelet.registrations(), 0);
        drop(other);
        let other = listen();
        std::thread::sleep(std::time::Duration::from_millis(300));

        // That plugin's pod keeps its GPU, although the two name it differently.
        kubelet.runs_pod_with(Some((GPU, &format!("nvidia{}", node.gpus[3].minor))));
        drop(other);
        kubelet.sees(&[(GPU, 7, 8)]);
        readiness_is(true, "device 3 is withheld until pod default/old ends");
    });
}

#[test]
fn a_setting_makes_xids_harmless_without_a_restart() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_gpus(3).install();
        let kubelet = Kubelet::start();
        sh("gpukit set kubelet-device-plugins.nvidia.disable-health-checks=48 kubelet-device-plugins.nvidia.enabled=true").ok();
        let agent = Daemon::start("gpukit agent --health-probe-interval 200ms");
        kubelet.sees(&[(GPU, 3, 3)]);
        node.raise_xid(0, 48, None);
        node.raise_xid(1, 64, None);
        kubelet.sees(&[(GPU, 2, 3)]);
        assert_eq!(kubelet.devices(GPU)[0].health, "Healthy");

        sh("gpukit unset kubelet-device-plugins.nvidia.disable-health-checks").ok();
        agent.says("the XID filter is switched off");
        node.raise_xid(2, 48, None);
        eventually("the XID counts", || {
            kubelet.devices(GPU)[2].health == "Unhealthy"
        });
    });
}
