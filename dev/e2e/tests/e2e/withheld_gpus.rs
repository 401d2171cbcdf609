//! With `ModifyDeviceFiles: 0`, the administrator withholds a GPU by removing its node.

use std::path::Path;

use gpukit_e2e::*;

use crate::common::*;
use crate::doctor_common::{doctor, without_engines};
use crate::health_common::{Agent, FAST, faults, health};
use crate::plugin_kubelet::{Daemon, GPU, Kubelet, readiness_is};

fn frozen_node() -> Simulation {
    let node = Node::default().with_gpus(3);
    node.with(|node| node.modify_device_files = false).install()
}

#[test]
fn a_gpu_whose_node_was_removed_is_neither_handed_out_nor_reported_as_faulty() {
    without_engines(Sandbox::plain(), || {
        let node = frozen_node();
        let withheld = &node.gpus[1];
        // It is in the cached inventory and known to health before it goes.
        assert_eq!(asking("all").probe(&[]).gpu_minors().len(), 3);
        assert_eq!(
            Agent::start(FAST).report()["devices"]
                .as_array()
                .unwrap()
                .len(),
            3
        );
        std::fs::remove_file(withheld.node()).unwrap();

        let report = asking("all").probe(&[]);
        assert_eq!(
            (report.gpu_minors(), &*report.stderr),
            (minors(&node, [0, 2]), "")
        );
        asking(&withheld.uuid)
            .run(&[PROBE])
            .fails(&["unknown device"]);
        let name = format!("nvidia{}\n", withheld.minor);
        for command in [
            "gpukit cdi generate",
            "gpukit cdi generate --mode=management",
            "nvidia-container-cli --load-kmods list",
            "gpukit refresh",
        ] {
            assert!(!sh(command).ok().contains(&name), "{command}");
        }

        let agent = Agent::start(FAST);
        for report in [health(), agent.report()] {
            assert_eq!(report["devices"].as_array().unwrap().len(), 2, "{report:#}");
            assert_eq!(faults(&report), [""; 0], "{report:#}");
        }
        readiness_is(true, "the CDI refresh is serving");
        assert_has(
            &doctor().ok(),
            &[&format!("withheld: {}", withheld.bus_id), " 1 warn"],
        );
        drop(agent);
        let (kubelet, _plugin) = (Kubelet::start(), Daemon::start("nvidia-device-plugin"));
        kubelet.sees(&[(GPU, 2, 2)]);
        assert!(!Path::new(&withheld.node()).exists());

        sh(&format!(
            "mknod -m 666 /dev/nvidia{0} c 195 {0}",
            withheld.minor
        ))
        .ok();
        assert_eq!(asking("all").probe(&[]).gpu_minors().len(), 3);
    });
}

#[test]
fn a_withheld_gpu_that_nvml_cannot_open_is_not_lost() {
    sandboxed(Sandbox::plain(), || {
        const NO_PERMISSION: u32 = 4;
        let mut node = frozen_node();
        node.change(|node| node.gpus[1].refusal = Some(NO_PERMISSION));
        std::fs::remove_file(node.gpus[1].node()).unwrap();
        assert_eq!(info()["lost_gpus"], json!([]));
        assert_eq!(faults(&health()), [""; 0]);
    });
}

#[test]
fn only_the_nodes_of_uvm_are_made_unasked() {
    sandboxed(Sandbox::plain(), || {
        let _node = frozen_node();
        sh("cd /dev; rm nvidia-uvm nvidia-modeset nvidia-caps/*; mknod nvidia-uvm c 499 0").ok();
        assert!(asking("0").probe(&[]).opens("/dev/nvidia-uvm"));
        assert_eq!(
            sh("ls /dev/nvidia-caps /dev/nvidia-modeset 2>/dev/null || :").ok(),
            "/dev/nvidia-caps:"
        );
        let nodes = || sh("stat -c '%n %t:%T' /dev/nvidia* /dev/nvidia-caps/* 2>&1 || :").ok();
        let before = nodes();
        // If the module's parameters cannot be read, no device node may be made.
        let fail = |read: &FileRead| read.path.ends_with("params").then_some(Errno::EIO);
        with_failed_reads(fail, || sh("gpukit refresh")).fails(&["/proc/driver/nvidia/params"]);
        assert_eq!(nodes(), before);

        sh("nvidia-ctk system create-device-nodes --control-devices").ok();
        assert_has(&sh("gpukit cdi generate").ok(), &["/dev/nvidia-modeset\n"]);
    });
}

#[test]
fn a_known_gpu_that_is_withheld_and_that_nvml_no_longer_finds_is_no_fault() {
    sandboxed(Sandbox::plain(), || {
        const NOT_FOUND: u32 = 6;
        let mut node = frozen_node();
        let count = |report: Value| report["devices"].as_array().unwrap().len();
        assert_eq!(count(Agent::start(FAST).report()), 3);
        node.change(|node| node.gpus[1].refusal = Some(NOT_FOUND));
        std::fs::remove_file(node.gpus[1].node()).unwrap();

        let agent = Agent::start(FAST);
        assert_eq!(count(agent.reaches(&[])), 2);
        assert_eq!(faults(&health()), [""; 0]);
    });
}
