//! GPUs that are lost, missing after a reboot, or that the driver cannot start.

use gpukit_e2e::*;

use crate::common::assert_has;
use crate::health_common::*;
use crate::plugin_kubelet::{Daemon, GPU, Kubelet};

const THIRD: &str = "0000:3b:00.0";

/// Gives the kernel a GPU that NVML does not count.
fn add_uncounted_gpu() {
    let information = "Model: \t\t Unknown\nGPU UUID: \t GPU-????????-????\nDevice Minor: \t 9\n";
    write(
        format!("/proc/driver/nvidia/gpus/{THIRD}/information"),
        information,
    );
}

#[test]
fn a_lost_gpu_still_counts_towards_the_nodes_capacity() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().install();
        let (kubelet, plugin) = (Kubelet::start(), Daemon::start("nvidia-device-plugin"));
        kubelet.sees(&[(GPU, 8, 8)]);
        plugin.stop();

        node.change(|node| node.gpus[3].lost = true);
        run("gpukit", &["refresh"]).ok();
        let plugin = Daemon::start("nvidia-device-plugin");
        kubelet.sees(&[(GPU, 7, 8)]);
        let lost = [node.gpus[3].uuid.clone()];
        assert_has(
            &kubelet.allocate(GPU, &lost).unwrap_err(),
            &["does not answer"],
        );
        plugin.stop();
        kubelet.sees(&[]);

        node.change(|node| _ = node.gpus.remove(3));
        node.reboot();
        let _plugin = Daemon::start("nvidia-device-plugin");
        kubelet.sees(&[(GPU, 7, 8)]);
    });
}

#[test]
fn a_gpu_that_is_gone_after_a_reboot_is_missing_until_it_is_cleared_or_returns() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_gpus(3).install();
        let all = node.gpus.clone();
        node.raise_xid(1, 79, None);
        Agent::start(FAST).reaches(&["1 unhealthy reboot"]);

        let missing = "- unhealthy inspect-hardware";
        node.change(|node| node.gpus.truncate(1));
        for _ in 0..2 {
            node.reboot();
            for report in [health(), Agent::start(FAST).report()] {
                assert_eq!(faults(&report), [missing; 2]);
                assert_eq!(report["devices"][1]["uuid"], all[1].uuid);
                assert_has(&report["devices"][1]["reason"].to_string(), &["missing"]);
            }
        }
        assert_has(
            &run("gpukit", &["health", "clear", &all[1].uuid]).ok(),
            &["missing"],
        );
        assert_eq!(faults(&health()), [missing]);

        node.change(|node| node.gpus.push(all[2].clone()));
        node.reboot();
        assert_eq!(faults(&Agent::start(FAST).report()), [""; 0]);

        // A virtual machine that starts on another server has as many GPUs, but other ones.
        node.change(|node| node.gpus = vec![Gpu::new(5), Gpu::new(6)]);
        node.reboot();
        assert_eq!(faults(&health()), [""; 0]);
    });
}

#[test]
fn a_fault_that_outlasts_a_reboot_follows_its_gpu_to_another_slot() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_gpus(2).install();
        node.raise_xid(0, 54, None);
        Agent::start(FAST).reaches(&["0 unhealthy inspect-hardware"]);
        node.change(|node| {
            let [first, second] = &mut node.gpus[..] else {
                panic!()
            };
            std::mem::swap(&mut first.uuid, &mut second.uuid);
        });
        node.reboot();
        assert_eq!(faults(&health()), ["1 unhealthy inspect-hardware"]);
    });
}

#[test]
fn a_gpu_that_the_driver_cannot_start_is_unhealthy() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_gpus(2).install();
        add_uncounted_gpu();
        assert_eq!(
            faults(&health()),
            [""; 0],
            "it may be hidden from this process"
        );

        sh("mknod /dev/nvidia9 c 195 9").ok();
        assert_eq!(
            faults(&health()),
            ["- unhealthy reboot"],
            "without the kernel's line"
        );
        sh("rm /dev/nvidia9").ok();

        // The first GPU started at the second attempt.
        for address in [&node.gpus[0].bus_id, THIRD] {
            node.log_kernel(&format!(
                "NVRM: GPU {address}: RmInitAdapter failed! (0x22:0x56:897)"
            ));
        }
        let doctor = run("gpukit", &["doctor"]);
        assert_eq!(doctor.code, Some(1));
        assert_has(
            &doctor.stdout,
            &[THIRD, "RmInitAdapter", "2 of 3 GPUs healthy"],
        );
        for report in [health(), Agent::start(FAST).report()] {
            assert_eq!(faults(&report), ["- unhealthy reboot"]);
            assert_has(&report["devices"][2].to_string(), &[THIRD, "RmInitAdapter"]);
        }
    });
}

#[test]
fn the_codes_of_a_newer_driver_are_faults() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_gpus(5).install();
        for (index, xid) in [167, 173, 175].into_iter().enumerate() {
            node.raise_xid(index, xid, None);
        }
        let advise = |index: usize, action: &str| {
            let address = &node.gpus[index].bus_id;
            node.log_kernel(&format!(
                "NVRM: Xid (PCI:{address}): 154, GPU recovery action changed from 0x0 (None) to {action}"
            ));
        };
        advise(3, "0x2a (Something New)");
        advise(4, "0x5 (Recover IMEX Domain)");
        let fatal: Vec<_> = (0..4)
            .map(|index| format!("{index} unhealthy reset-gpu"))
            .collect();
        let found = faults(&health());
        assert_eq!(found[..found.len().min(4)], fatal);
        assert_eq!(found[4..], ["4 degraded check-fabric-manager"]);
        advise(4, "0x0 (None)");
        assert_eq!(faults(&health()), fatal);
    });
}
