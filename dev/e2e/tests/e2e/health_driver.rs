//! The agent and a driver that is late, changes, hangs or is to be unloaded.

use std::path::Path;

use gpukit_e2e::*;

use crate::common::{CONFIG, asking, assert_has, minors};
use crate::health_common::*;

const SPEC: &str = "/var/run/cdi/nvidia.yaml";

#[track_caller]
fn spec_gets(words: &str) {
    eventually(words, || {
        std::fs::read_to_string(SPEC).is_ok_and(|spec| spec.contains(words))
    });
}

#[test]
fn a_late_upgraded_or_repartitioned_driver_is_followed() {
    sandboxed(Sandbox::plain(), || {
        let ready = Node::default().with_gpus(2).with_driver_container();
        let absent = |node: &mut Node| (node.driver.files, node.modules) = (Files::Absent, vec![]);
        let mut node = ready.clone().with(absent).install();
        let agent = Agent::start(FAST);
        assert!(health()["problem"]["remedy"].is_string());
        assert_has(&agent.get("/metrics"), &["gpukit_driver_up 0"]);

        node.change(|node| *node = ready);
        spec_gets(&format!("libcuda.so.{}", node.driver.version));
        agent.reaches(&[]);

        node.change(|node| node.driver.version = "590.44.01".into());
        let report = agent.reaches(&["0 unhealthy check-driver", "1 unhealthy check-driver"]);
        assert_has(
            &report["problem"].to_string(),
            &["590.44.01", &node.module_version],
        );
        assert_eq!(nvml_users(), [0; 0], "the old driver must be free to go");
        node.change(|node| node.upgrade("590.44.01"));
        spec_gets("libcuda.so.590.44.01");
        assert_eq!(agent.reaches(&[])["driver_version"], "590.44.01");

        node.change(|node| node.gpus[1].set_mig(&[3, 2]));
        let uuid = &node.gpus[1].mig_devices()[1].uuid;
        spec_gets(uuid);
        assert_eq!(agent.reaches(&[])["devices"][3]["uuid"], *uuid);
        let starts = node.nvml_starts();
        assert_eq!(asking(uuid).probe(&[]).gpu_minors(), minors(&node, [1]));
        assert_eq!(
            node.nvml_starts(),
            starts,
            "the shim's inventory was current"
        );
        assert_eq!(node.modprobe_calls(), [""; 0]);

        write(CONFIG, "[nvidia-container-cli]\nroot = \"/opt/none\"\n");
        agent.awaits_event("/opt/none");
    });
}

#[test]
fn a_hung_nvml_is_a_fault_and_blocks_nothing_else() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_gpus(2).install();
        write(CONFIG, "[gpukit]\ndiscovery-timeout-seconds = 3\n");
        let agent = Agent::start(FAST);
        agent.reaches(&[]);

        node.change(|node| node.nvml = Nvml::Hung);
        node.raise_xid(1, 119, None);
        let hung = ["0 unhealthy check-driver", "1 unhealthy reset-gpu"];
        assert_has(
            &agent.reaches(&hung)["devices"][0].to_string(),
            &["NVML hangs"],
        );
        assert_eq!(agent.get("/healthz"), "ok");
        assert_eq!(agent.get("/tx/list"), "[]");
        assert!(!agent.get("/metrics").contains("gpukit_gpu_power_watts{"));

        drop(agent);
        eventually("the hung worker has gone with the agent", || {
            nvml_users().is_empty()
        });
        assert_eq!(faults(&health()), hung);

        sh("rm /run/gpukit/inventory-*").ok();
        let agent = Agent::start(FAST);
        assert_eq!(faults(&agent.report()), hung);
        node.change(|node| node.nvml = Nvml::Sound);
        agent.reaches(&hung[1..]);
    });
}

#[test]
fn a_released_driver_can_be_unloaded_and_is_not_loaded_again() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_gpus(1).install();
        let agent = Agent::start(FAST);
        let [worker] = nvml_users()[..] else {
            panic!("{:?} have NVML loaded", nvml_users());
        };
        assert_ne!(worker, agent.process.0.id());
        sh(&format!("kill -KILL {worker}")).ok();
        eventually("there is a new worker", || {
            nvml_users().iter().any(|pid| *pid != worker)
        });
        agent.reaches(&[]);

        run("gpukit", &["health", "release", "--for", "soon"]).fails(&["such as 30s"]);
        run("gpukit", &["health", "release"]).ok();
        let starts = node.nvml_starts();
        drop(agent);
        let agent = Agent::start(FAST);
        assert_has(
            &agent.report()["warnings"].to_string(),
            &["gpukit health resume"],
        );
        assert_eq!((nvml_users(), node.nvml_starts()), (vec![], starts));

        node.change(|node| node.modules.clear());
        run("gpukit", &["health", "resume"]).ok();
        eventually("the agent has resumed", || {
            agent.report()["warnings"] == json!([])
        });
        agent.reaches(&["0 unhealthy check-driver"]);
        assert_eq!(node.modprobe_calls(), [""; 0]);

        node.change(|node| node.modules = Module::ALL.into());
        agent.reaches(&[]);
        run("gpukit", &["health", "release", "--for", "2s"]).ok();
        eventually("the release has run out", || !nvml_users().is_empty());
    });
}

#[test]
fn a_sound_node_is_healthy_in_every_layout_and_from_a_container() {
    sandboxed(Sandbox::plain(), || {
        let gpus = vec![Gpu::new(0), Gpu::geforce(1)];
        let mut node = Node {
            gpus,
            ..Node::default()
        }
        .install();
        let is_sound = |report: Value| {
            assert_eq!(report["devices"].as_array().unwrap().len(), 2, "{report:#}");
            assert_eq!(faults(&report), [""; 0], "{report:#}");
            assert_eq!(
                (&report["warnings"], &report["events"]),
                (&json!([]), &json!([]))
            );
        };
        for layout in Layout::ALL {
            node.change(|node| node.driver.layout = layout);
            is_sound(health());
            is_sound(Agent::start("--no-cdi-spec").report());
        }
        node.change(|node| {
            node.driver.layout = Node::default().driver.layout;
            (node.driver.root, node.dev_root) = ("/host".into(), "/host".into());
        });
        write("/.dockerenv", "");
        let agent = Agent::start("");
        is_sound(agent.report());
        eventually("the agent has logged the driver", || {
            read("/run/agent.log").matches("GPUs: 2").count() > Layout::ALL.len()
        });
        is_sound(health());
        assert!(!Path::new(SPEC).exists());
    });
}

#[test]
fn a_spec_that_the_administrator_has_narrowed_is_left_alone() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_gpus(2).install();
        let settings = "/etc/nvidia-container-toolkit/nvidia-cdi-refresh.env";
        write(settings, "NVIDIA_CTK_CDI_GENERATE_DEVICE_IDS=0\n");
        let agent = Agent::start(FAST);
        node.raise_xid(0, 39, None);
        agent.awaits_event("cleared by a good probe");
        assert!(!Path::new(SPEC).exists());

        write(
            settings,
            "\u{feff}# NVIDIA_CTK_CDI_GENERATE_DEVICE_IDS=0\r\n",
        );
        spec_gets(&node.gpus[1].uuid);
        assert_eq!(
            read(SPEC).trim_end(),
            run("nvidia-ctk", &["cdi", "generate"]).ok()
        );
    });
}
