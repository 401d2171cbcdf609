//! The NVML worker, and the unusual answers that `nvml.h` allows a driver to give.

use std::process::{Command, Stdio};

use gpukit_e2e::*;

use crate::common::{CONFIG, asking, assert_has, info};
use crate::health_common::*;

const NO_PERMISSION: u32 = 4;
const IRQ_ISSUE: u32 = 11;
const OPERATING_SYSTEM: u32 = 17;

/// The value of a metric for the first GPU.
fn metric(agent: &Agent, name: &str) -> f64 {
    let metrics = agent.get("/metrics");
    let line = metrics
        .lines()
        .find(|line| line.starts_with(&format!("gpukit_{name}{{")));
    let line = line.unwrap_or_else(|| panic!("no {name} in {metrics}"));
    line.rsplit(' ').next().unwrap().parse().unwrap()
}

#[test]
fn only_a_worker_loads_nvml_and_a_hung_one_never_outlives_its_command() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default()
            .with(|node| node.nvml = Nvml::Hung)
            .install();
        for line in [
            "gpukit info",
            "gpukit refresh",
            "gpukit health",
            "gpukit health clear 0",
            "gpukit doctor",
            "nvidia-ctk cdi generate",
            "nvidia-container-cli info",
        ] {
            write(CONFIG, "gpukit.discovery-timeout-seconds = 2");
            let (program, arguments) = line.split_once(' ').unwrap();
            let arguments: Vec<_> = arguments.split(' ').collect();
            assert!(!run(program, &arguments).succeeded(), "{line}");
            eventually(line, || nvml_users().is_empty());

            // Through the cache, a child discovers for all who wait, and ends by its own deadline.
            let is_cached = matches!(line, "gpukit refresh" | "nvidia-container-cli info");
            let seconds = if is_cached { 4 } else { 300 };
            write(
                CONFIG,
                format!("gpukit.discovery-timeout-seconds = {seconds}"),
            );
            let mut command = Command::new(program);
            command.args(arguments).stdout(Stdio::null());
            let killed = Background(command.spawn().unwrap());
            eventually(line, || !nvml_users().is_empty());
            let name = |pid| read(format!("/proc/{pid}/comm")).trim().to_owned();
            let names: Vec<_> = nvml_users().into_iter().map(name).collect();
            assert_eq!(names, ["gpukit-nvml"], "{line}");
            drop(killed);
            eventually(line, || nvml_users().is_empty());
        }
    });
}

#[test]
fn a_worker_is_started_after_an_upgrade_has_replaced_the_executable() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().with_gpus(1).install();
        sh("mkdir -p /opt/old; cp $(command -v gpukit) /opt/old").ok();
        let agent = Agent::start_at(SOCKET, FAST, &[("PATH", "/opt/old:/usr/bin:/bin")]);
        let first = nvml_users()[0];
        sh(&format!(
            "rm /opt/old/gpukit; cp /bin/false /opt/old/gpukit; kill -KILL {first}"
        ))
        .ok();
        eventually("there is a new worker", || {
            nvml_users().iter().any(|pid| *pid != first)
        });
        agent.reaches(&[]);
    });
}

#[test]
fn a_gpu_that_may_not_be_opened_is_not_called_lost() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().install();
        let agent = Agent::start(FAST);
        node.change(|node| {
            node.gpus[1].refusal = Some(NO_PERMISSION);
            node.gpus[2].refusal = Some(OPERATING_SYSTEM);
        });
        let expected = ["1 unhealthy check-access", "2 unhealthy check-access"];
        agent.reaches(&expected);
        drop(agent);
        assert!(!read(LEDGER).contains("no-answer"));
        assert_eq!(asking("1").probe(&[]).gpu_minors(), [node.gpus[1].minor]);

        sh("rm -r /var/lib/gpukit/health /run/gpukit").ok();
        assert_eq!(faults(&health()), expected);
        assert_eq!(info()["lost_gpus"][0]["forbidden"], true);
        let refused = asking("1").run(&[PROBE]);
        assert_has(
            &refused.stderr,
            &["GPU 1 is forbidden", "may open /dev/nvidia*"],
        );
        assert!(!refused.stderr.contains("reboot"), "{refused:?}");

        node.change(|node| node.gpus[2].refusal = Some(IRQ_ISSUE));
        assert_eq!(
            faults(&health()),
            [expected[0], "2 unhealthy inspect-hardware"]
        );
    });
}

#[test]
fn a_driver_off_the_loaders_path_tells_its_cuda_version() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().with_driver_container().install();
        assert_eq!(info()["driver"]["cuda_version"], "12.8");
    });
}

#[test]
fn sensors_are_read_from_a_driver_before_their_functions_or_after() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default()
            .with(|node| node.upgrade("470.256.02"))
            .install();
        node.change(|node| node.gpus[0].sensors.memory_used_mib = 3);
        assert_eq!(info()["gpus"][0]["memory_mib"], 81920);
        assert_eq!(
            metric(&Agent::start(FAST), "gpu_memory_used_bytes"),
            3_145_728.0
        );

        node.change(|node| {
            node.upgrade("580.65.06");
            node.nvml = Nvml::WithoutDeprecated;
            node.gpus[0].sensors.celsius = 93;
            node.gpus[1].sensors.thermal_slowdown = true;
            node.gpus[2].sensors.fabric = Fabric::Joining;
        });
        let expected = [
            "0 degraded check-cooling",
            "1 degraded check-cooling",
            "2 degraded check-fabric-manager",
        ];
        assert_eq!(faults(&health()), expected);
    });
}

#[test]
fn nvlinks_count_when_they_are_many_asleep_or_behind_a_gap() {
    sandboxed(Sandbox::plain(), || {
        let pairs = Node::default().with_nvlink_pairs().with(|node| {
            for (index, gpu) in node.gpus[..2].iter_mut().enumerate() {
                gpu.nvlinks = vec![Link::Gpu(index ^ 1); 36];
                (gpu.nvlinks[1], gpu.nvlinks_asleep) = (Link::Absent, true);
            }
            // Their partners' links lead to no GPU in the inventory, but not to a switch either.
            (node.gpus[3].lost, node.gpus[5].lost) = (true, true);
        });
        let _node = pairs.install();
        let links = |from: usize, to: u32| {
            let info = info();
            let mut peers = info["gpus"][from]["peers"].as_array().unwrap().iter();
            peers.find(|peer| peer["index"] == to).unwrap()["nvlinks"].clone()
        };
        assert_eq!([links(0, 1), links(2, 4)], [35, 0]);
        assert_eq!(metric(&Agent::start(FAST), "gpu_nvlinks_up"), 35.0);
    });
}

#[test]
fn one_gpu_that_spoils_the_event_set_does_not_silence_the_others() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default()
            .with(|node| node.gpus[4].spoils_events = true)
            .install();
        // Only NVML's events are left to tell.
        sh("umount /dev/kmsg && rm /dev/kmsg").ok();
        let agent = Agent::start(FAST);
        node.raise_xid(1, 119, None);
        agent.reaches(&["1 unhealthy reset-gpu"]);
    });
}
