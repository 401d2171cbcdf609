//! The checks of links, memory and the GPU count, and the harmless cases that look like their faults.

use gpukit_e2e::*;

use crate::common::assert_has;
use crate::health_common::{Agent, FAST, faults, health};
use crate::plugin_kubelet::{GPU, Kubelet, PLUGIN_CONFIG, configure};

const PORT: &str = "/sys/class/infiniband/mlx5_0/ports/1";

/// Waits until the agent has read the node anew.
fn settle(node: &mut Simulation, agent: &Agent) {
    for _ in 0..2 {
        let celsius = node.gpus[0].sensors.celsius + 1;
        node.change(|node| node.gpus[0].sensors.celsius = celsius);
        eventually("a probe", || {
            let metrics = agent.get("/metrics");
            metrics.lines().any(|line| {
                line.starts_with("gpukit_gpu_temperature_celsius")
                    && line.ends_with(&format!(" {celsius}"))
            })
        });
    }
}

#[track_caller]
fn has_metric(agent: &Agent, name: &str, value: &str) {
    let metrics = agent.get("/metrics");
    let mut lines = metrics
        .lines()
        .filter(|line| line.starts_with(&format!("gpukit_{name}{{")));
    assert!(
        lines.any(|line| line.ends_with(&format!("}} {value}"))),
        "{name}: {metrics}"
    );
}

#[test]
fn each_fault_of_a_gpu_has_a_reason_an_action_and_a_metric() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_gpus(2).with_nvlink_pairs().install();
        let agent = Agent::start("--health-probe-interval 100ms --health-quiet-period 500ms");
        type Case = (
            fn(&mut Sensors),
            &'static str,
            &'static str,
            [&'static str; 2],
        );
        let cases: [Case; 8] = [
            (
                |it| it.memory_celsius = 96,
                "memory-heat",
                "degraded check-cooling",
                ["gpu_memory_temperature_celsius", "96"],
            ),
            (
                |it| it.is_sram_worn = true,
                "sram-threshold",
                "unhealthy inspect-hardware",
                ["gpu_sram_threshold_exceeded", "1"],
            ),
            (
                |it| it.recovery_action = 1,
                "recovery-action",
                "unhealthy reset-gpu",
                ["gpu_recovery_action", "1"],
            ),
            (
                |it| it.recovery_action = 2,
                "recovery-action",
                "unhealthy reboot",
                ["gpu_recovery_action", "2"],
            ),
            (
                |it| (it.pcie_width, it.utilization_percent) = (8, 90),
                "pcie-width",
                "degraded check-links",
                ["gpu_pcie_lanes", "8"],
            ),
            (
                |it| it.pcie_replays = 82,
                "pcie-replays",
                "degraded check-links",
                ["gpu_pcie_replays_total", "82"],
            ),
            (
                |it| it.nvlink_errors = 6002,
                "nvlink-errors",
                "degraded check-links",
                ["gpu_nvlink_errors_total", "6002"],
            ),
            (
                |it| it.nvlink_recoveries = 4,
                "nvlink-errors",
                "degraded check-links",
                ["gpu_nvlink_recoveries_total", "4"],
            ),
        ];
        for (plant, fault, result, [metric, value]) in cases {
            node.change(|node| node.gpus[1].sensors = Sensors::default());
            agent.reaches(&[]);
            // The step that begins a counter's rise does not count.
            node.change(|node| {
                let sensors = &mut node.gpus[1].sensors;
                (
                    sensors.pcie_replays,
                    sensors.nvlink_errors,
                    sensors.nvlink_recoveries,
                ) = (1, 1, 1);
            });
            settle(&mut node, &agent);
            node.change(|node| plant(&mut node.gpus[1].sensors));
            let report = agent.reaches(&[&format!("1 {result}")]);
            assert_eq!(report["devices"][1]["fault"], fault);
            has_metric(&agent, metric, value);
        }
    });
}

#[test]
fn harmless_cases_raise_no_alarm() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_gpus(4).with_nvlink_pairs().install();
        // What the counters have gathered over months is no storm.
        node.change(|node| {
            (
                node.gpus[1].sensors.pcie_replays,
                node.gpus[1].sensors.nvlink_errors,
            ) = (90_000, 1 << 40)
        });
        let agent = Agent::start(FAST);
        fn narrow(gpu: &mut Gpu) {
            (gpu.sensors.pcie_width, gpu.sensors.utilization_percent) = (4, 100);
        }
        type Case = (&'static str, fn(&mut Node));
        let cases: [Case; 8] = [
            ("a few errors", |node| {
                node.gpus[1].sensors.pcie_replays += 80
            }),
            ("idle", |node| {
                (
                    node.gpus[1].sensors.pcie_width,
                    node.gpus[1].sensors.pcie_generation,
                ) = (4, 1)
            }),
            ("all narrow", |node| node.gpus.iter_mut().for_each(narrow)),
            ("a narrow slot", |node| {
                narrow(&mut node.gpus[1]);
                node.gpus[1].sensors.pcie_max_width = 4;
            }),
            ("virtual", |node| {
                narrow(&mut node.gpus[1]);
                node.gpus[1].sensors.is_virtual = true;
            }),
            ("no sensors", |node| node.gpus[1].sensors.supported = false),
            ("a margin for a limit", |node| {
                node.gpus[1].sensors.memory_limit_celsius = 5
            }),
            ("desktop", |node| {
                node.upgrade("580.65.06");
                node.gpus
                    .iter_mut()
                    .for_each(|gpu| gpu.brand = Brand::GeForce);
                narrow(&mut node.gpus[1]);
            }),
        ];
        let sound = node.gpus.clone();
        for (name, change) in cases {
            node.change(|node| {
                node.gpus.clone_from(&sound);
                change(node);
            });
            settle(&mut node, &agent);
            assert_eq!(faults(&agent.report()), [""; 0], "{name}");
        }
    });
}

#[test]
fn a_port_that_was_up_and_a_module_that_was_in_use_are_missed() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_gpus(1).install();
        sh("mount -t tmpfs tmpfs /sys/class").ok();
        let port = |path: &str, layer: &str, state: &str, downs: u32| {
            for (name, value) in [
                ("link_layer", layer),
                ("phys_state", state),
                ("counters/link_downed", &downs.to_string()),
            ] {
                write(format!("{path}/new"), value);
                write(format!("{path}/counters/.keep"), "");
                std::fs::rename(format!("{path}/new"), format!("{path}/{name}")).unwrap();
            }
        };
        let others = |state| {
            port("/sys/class/infiniband/mlx5_1/ports/1", "Ethernet", state, 0);
            port(
                "/sys/class/infiniband/mlx5_2/ports/1",
                "InfiniBand",
                state,
                0,
            );
        };
        write("/sys/class/infiniband/mlx5_2/device/physfn", "");
        others("5: LinkUp");
        port(
            "/sys/class/infiniband/mlx5_3/ports/1",
            "InfiniBand",
            "2: Polling",
            0,
        );
        port(PORT, "InfiniBand", "5: LinkUp", 40);
        let agent = Agent::start(FAST);
        others("2: Polling");
        settle(&mut node, &agent);
        assert_eq!(faults(&agent.report()), [""; 0]);

        let reason =
            || agent.reaches(&["0 degraded check-links"])["devices"][0]["reason"].to_string();
        port(PORT, "InfiniBand", "2: Polling", 41);
        assert_has(&reason(), &["mlx5_0/1 was up, and is down"]);
        has_metric(&agent, "infiniband_port_downs_total", "41");
        port(PORT, "InfiniBand", "3: Disabled", 41);
        settle(&mut node, &agent);
        assert_has(&reason(), &["is down"]);
        port(PORT, "InfiniBand", "5: LinkUp", 41);
        agent.reaches(&[]);
        port(PORT, "InfiniBand", "5: LinkUp", 44);
        assert_has(&reason(), &["3 times or more"]);
        sh("gpukit health clear mlx5_0/1").ok();
        agent.reaches(&[]);

        write("/sys/module/nvidia_peermem/refcnt", "2\n");
        settle(&mut node, &agent);
        drop(agent);
        sh("rm -r /sys/module/nvidia_peermem").ok();
        node.reboot();
        let agent = Agent::start(FAST);
        agent.reaches(&["0 degraded check-driver"]);
        has_metric(&agent, "peermem_loaded", "0");
        assert_has(&sh("gpukit health").stdout, &["modprobe nvidia-peermem"]);
        sh("gpukit health clear nvidia-peermem").ok();
        settle(&mut node, &agent);
        assert_eq!(faults(&health()), [""; 0]);
    });
}

#[test]
fn an_expected_gpu_that_was_never_there_is_listed_as_faulty() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().with_gpus(3).install();
        configure("version: v1");
        let kubelet = Kubelet::start();
        let agent = Agent::start(&format!(
            "{FAST} --expected-gpus 4 --device-plugin-config {PLUGIN_CONFIG}"
        ));
        agent.reaches(&["- unhealthy inspect-hardware"]);
        kubelet.sees(&[(GPU, 3, 4)]);
        has_metric(&agent, "node_expected_gpus", "4");
        assert_has(&sh("gpukit health").stdout, &["3 of the 4 GPUs", "lspci"]);
        drop(agent);
        Agent::start("--expected-gpus 3").reaches(&[]);
    });
}
