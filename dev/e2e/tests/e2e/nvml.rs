//! What `nvml.h` allows a driver to answer, besides what a sound one of today does.

use gpukit_e2e::*;

use crate::common::{asking, assert_has, info};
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
