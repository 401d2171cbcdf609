//! The stored faults: damage, exceptions, a node without an agent, and the GPU Operator's pod.

use std::path::Path;

use gpukit_e2e::*;
use gpukit_node::faults::fatal;

use crate::common::assert_has;
use crate::health_common::*;
use crate::plugin_kubelet::{Daemon, GPU, Kubelet};

/// Runs a command with the one mount that tells it that it is in the plugin's pod.
const IN_POD: &str = "unshare -m sh -c \
    'mount --bind /var/lib/kubelet/device-plugins /var/lib/kubelet/device-plugins && exec \"$@\"' sh";

/// The addresses of the GPUs from which containers are kept.
fn blocked() -> Vec<String> {
    let faults = fatal().unwrap().into_iter();
    faults.map(|fault| fault.address.unwrap()).collect()
}

#[test]
fn a_damaged_ledger_makes_no_gpu_healthy_until_it_is_cleared() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_gpus(2).install();
        node.raise_xid(1, 119, None);
        let aside = LEDGER.replace(".json", ".unreadable");
        for (damage, agent_clears) in [("{\"format\":1,\"boo", true), ("", false)] {
            write(LEDGER, damage);
            assert_has(&fatal().unwrap_err().remedy, &["gpukit health clear"]);
            let alone = health();
            let agent = Agent::start(FAST);
            for report in [alone, agent.report()] {
                assert_eq!(faults(&report)[0], "0 unhealthy check-ledger");
                assert_has(&report["warnings"].to_string(), &[LEDGER]);
            }
            assert_has(
                &run("gpukit", &["health"]).stdout,
                &["run `gpukit health clear`"],
            );
            run("gpukit", &["health", "clear", "0"]).fails(&["is damaged"]);
            assert_eq!(read(LEDGER), damage);

            let _agent = agent_clears.then_some(agent);
            let cleared = run("gpukit", &["health", "clear"]).stdout;
            assert_has(&cleared, &["Cleared: the record", "Still there: XID 119"]);
            assert_eq!(faults(&health()), ["1 unhealthy reset-gpu"]);
            assert_eq!(blocked(), [&*node.gpus[1].bus_id]);
            assert_eq!(read(&aside), damage);
        }

        let agent = Agent::start(FAST);
        write("/dev/kmsg", "");
        write(LEDGER, "rubbish");
        agent.awaits_event("is damaged: expected value");
        assert_eq!(
            blocked(),
            [&*node.gpus[1].bus_id],
            "a running agent still knows"
        );
    });
}

#[test]
fn a_newer_releases_ledger_is_left_alone() {
    sandboxed(Sandbox::plain(), || {
        Node::default().with_gpus(1).install();
        write(LEDGER, "{\"format\":2}");
        let agent = Agent::start(FAST);
        assert_eq!(faults(&agent.report()), ["0 unhealthy check-ledger"]);
        run("gpukit", &["health", "clear"]).fails(&["has format 2"]);
        assert_eq!(read(LEDGER), "{\"format\":2}");

        sh(fatal().unwrap_err().remedy.split('`').nth(1).unwrap()).ok();
        agent.reaches(&[]);
    });
}

#[test]
fn a_monitors_exceptions_hold_without_its_variables_until_it_starts_without_them() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_gpus(2).install();
        node.raise_xid(0, 48, None);
        node.raise_xid(1, 95, None);
        drop(Agent::start_at(
            SOCKET,
            FAST,
            &[("DP_DISABLE_HEALTHCHECKS", "48")],
        ));
        assert_eq!(blocked(), [&*node.gpus[1].bus_id]);
        assert_eq!(faults(&health()), ["1 unhealthy reset-gpu"]);

        drop(Agent::start(FAST));
        assert_eq!(blocked().len(), 2);

        // Those of a plugin that has not run since the reboot hide nothing.
        let mut departed = run("cat", &[LEDGER]).json();
        let filter =
            json!({"disabled": {"all": true, "codes": []}, "enabled": {"all": false, "codes": []}});
        departed["exceptions"] =
            json!([{"monitor": "nvidia-device-plugin", "boot": "earlier", "filter": filter}]);
        write(
            format!("{}/ledger.json", gpukit_node::faults::POD_DIRECTORY),
            departed.to_string(),
        );
        assert_eq!((blocked().len(), faults(&health()).len()), (2, 2));
    });
}

#[test]
fn without_an_agent_a_fault_ends_with_a_clear_or_a_reboot() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_gpus(3).install();
        let addresses: Vec<_> = node.gpus.iter().map(|gpu| gpu.bus_id.clone()).collect();
        node.change(|node| node.gpus[0].sensors.remap_pending = true);
        node.raise_xid(1, 48, None);
        node.raise_xid(2, 54, None);
        assert_has(
            &health()["warnings"].to_string(),
            &["containers are not kept from"],
        );
        drop(Agent::start(FAST));
        assert_eq!(blocked().len(), 3);
        sh(&format!(
            "setpriv --reuid 65534 --regid 65534 --clear-groups cat {LEDGER}"
        ))
        .ok();

        node.change(|node| node.gpus[0].sensors.remap_pending = false);
        let remedy = health()["warnings"][0]["remedy"].to_string();
        sh(remedy.split('`').nth(1).unwrap()).ok();
        assert_eq!(blocked(), addresses[1..]);

        node.reboot();
        assert_eq!(blocked(), addresses[2..]);
        sh(fatal().unwrap()[0].remedy.split('`').nth(1).unwrap()).ok();
        assert_eq!(blocked(), [""; 0]);
    });
}

#[test]
fn the_operators_plugin_pod_shares_its_faults_with_its_successor_and_the_host() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_gpus(3).install();
        let mut kubelet = Kubelet::start();
        let pod = || Daemon::start(&format!("{IN_POD} nvidia-device-plugin"));
        let plugin = pod();
        kubelet.sees(&[(GPU, 3, 3)]);
        node.raise_xid(0, 48, None);
        node.raise_xid(1, 95, None);
        kubelet.sees(&[(GPU, 1, 3)]);
        assert!(!Path::new(LEDGER).exists());
        sh(&format!("{IN_POD} gpukit health clear 0")).ok();
        plugin.stop();

        // The kernel's log has lost the fault that holds, and still has the one that was cleared.
        write("/dev/kmsg", read("/dev/kmsg").replace("): 95,", "): 13,"));
        kubelet.restart();
        let _plugin = pod();
        kubelet.sees(&[(GPU, 2, 3)]);
        assert_eq!(faults(&health()), ["1 unhealthy reset-gpu"]);
        assert_eq!(blocked(), [&*node.gpus[1].bus_id]);

        run("gpukit", &["health", "release"]).ok();
        assert_eq!(nvml_users(), [0; 0]);
        run("gpukit", &["health", "clear", "1"]).ok();
        run("gpukit", &["health", "resume"]).ok();
        assert_eq!(blocked(), [""; 0]);
        kubelet.sees(&[(GPU, 3, 3)]);

        // An agent on the host keeps a second ledger, and one command clears both.
        let agent = Agent::start(FAST);
        assert_eq!(faults(&agent.report()), [""; 0]);
        node.raise_xid(2, 119, None);
        agent.reaches(&["2 unhealthy reset-gpu"]);
        kubelet.sees(&[(GPU, 2, 3)]);
        let read_only_host =
            "mkdir -p /host && mount --rbind / /host && mount -o remount,bind,ro /host";
        let clear = "mount -t tmpfs tmpfs /run/gpukit && gpukit health clear 2";
        let in_pod = sh(&format!("{IN_POD} sh -c '{read_only_host} && {clear}'"));
        assert_has(&in_pod.stdout, &["Cleared: XID 119", "on the host too"]);
        sh("rmdir /host").ok();
        run("gpukit", &["health", "clear", "2"]).ok();
        assert_eq!(blocked(), [""; 0]);
    });
}
