//! How faults begin, hold and end.

use gpukit_e2e::*;

use crate::common::{asking, assert_has, minors};
use crate::health_common::*;

#[test]
fn a_transient_xid_clears_by_itself_and_a_fatal_one_is_remembered() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().install();
        node.raise_xid(1, 48, None);
        let held = "1 unhealthy reset-gpu";
        let agent = Agent::start(FAST);
        assert_eq!(
            faults(&agent.report()),
            [held],
            "an XID from before the start"
        );

        for xid in [13, 31, 43, 45, 68] {
            node.raise_xid(0, xid, None);
        }
        agent.awaits_event("XID 68");
        assert_eq!(faults(&agent.report()), [held], "an application's faults");

        for _ in 0..2 {
            node.raise_xid(2, 39, None);
            agent.reaches(&[held, "2 unhealthy wait"]);
            agent.reaches(&[held]);
        }
        node.raise_xid(2, 39, None);
        node.raise_xid(3, 95, None);
        node.raise_xid(4, 79, None);
        let all = [
            held,
            "2 unhealthy reset-gpu",
            "3 unhealthy reset-gpu",
            "4 unhealthy reboot",
        ];
        let before = agent.reaches(&all);
        assert_has(
            &before["devices"][2]["reason"].to_string(),
            &["XID 39", "3 times"],
        );

        // The kernel's log is a ring, so only the stored state can be relied on.
        drop(agent);
        let log = read("/dev/kmsg");
        write("/dev/kmsg", "");
        let agent = Agent::start(FAST);
        assert_eq!(agent.report()["devices"], before["devices"]);
        drop(agent);
        write("/dev/kmsg", log);

        let agent = Agent::start(FAST);
        let table = run("gpukit", &["health"]).stdout;
        assert_has(
            &table,
            &[
                "XID 48: a double-bit memory error",
                "To fix 4: drain the node",
                "XID 79",
            ],
        );
        let cleared = run("gpukit", &["health", "clear", &node.gpus[1].uuid]).ok();
        assert_eq!(cleared, "Cleared: XID 48: a double-bit memory error");
        assert_eq!(faults(&health()), all[1..]);
        run("gpukit", &["health", "clear", "8"]).fails(&["\"8\"", "give an index"]);

        eventually("the energy counters are noted", || {
            read(LEDGER).matches("\"energy_mark\":[").count() == 2
        });
        node.change(|node| node.gpus[3].sensors.millijoules = 1000);
        agent.reaches(&[all[1], all[3]]);
        agent.awaits_event("cleared by a reset: XID 95");
        node.log_kernel("NVRM: loading NVIDIA UNIX x86_64 Kernel Module");
        agent.reaches(&[all[3]]);

        drop(agent);
        assert_eq!(faults(&health()), [all[3]]);
        node.reboot();
        assert_eq!(faults(&Agent::start(FAST).report()), [""; 0]);
    });
}

#[test]
fn a_lost_gpu_keeps_its_name_and_the_other_seven_are_served() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().install();
        let agent = Agent::start(FAST);
        let uuid = node.gpus[3].uuid.clone();
        let spec = || std::fs::read_to_string("/var/run/cdi/nvidia.yaml").unwrap_or_default();
        eventually("the spec is there", || spec().contains(&uuid));

        node.change(|node| node.gpus[3].lost = true);
        agent.reaches(&["3 unhealthy reboot"]);
        eventually("the spec leaves it out", || !spec().contains(&uuid));
        assert_eq!(
            asking("all").probe(&[]).gpu_minors(),
            minors(&node, [0, 1, 2, 4, 5, 6, 7])
        );
        let outcome = run("gpukit", &["health", "clear", "3"]);
        assert_eq!(outcome.code, Some(1));
        assert_has(&outcome.stdout, &["Still there: the GPU is lost"]);

        // With nothing stored, the kernel still knows who it is.
        drop(agent);
        sh("rm -r /var/lib/gpukit/health /run/gpukit").ok();
        let alone = health();
        let agent = Agent::start(FAST);
        for report in [alone, agent.report()] {
            assert_eq!(faults(&report), ["3 unhealthy reboot"]);
            assert_eq!(report["devices"][3]["uuid"], uuid);
        }

        node.change(|node| node.gpus[3].lost = false);
        agent.reaches(&[]);
        eventually("the spec has it again", || spec().contains(&uuid));
    });
}

#[test]
fn each_sensor_gives_its_fault_and_takes_it_back() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_nvswitches().install();
        node.change(|node| node.gpus[6].sensors.fabric = Fabric::Joined);
        node.change(|node| node.gpus[7].sensors.supported = false);
        let sound = node.gpus.clone();
        let agent = Agent::start(FAST);
        assert_eq!(faults(&agent.report()), [""; 0]);

        node.change(|node| {
            node.gpus[0].sensors.uncorrected_ecc_errors = 2;
            node.gpus[1].sensors.remap_pending = true;
            node.gpus[2].sensors.remap_failed = true;
            node.gpus[3].sensors.thermal_slowdown = true;
            node.gpus[4].sensors.celsius = 93;
            node.gpus[5].nvlinks[3] = Link::Down;
            node.gpus[6].sensors.fabric = Fabric::Joining;
        });
        let report = agent.reaches(&[
            "0 unhealthy reset-gpu",
            "1 unhealthy reset-gpu",
            "2 unhealthy inspect-hardware",
            "3 degraded check-cooling",
            "4 degraded check-cooling",
            "5 degraded reset-gpu",
            "6 unhealthy check-fabric-manager",
        ]);
        assert_eq!(
            report["devices"][5]["reason"],
            "only 11 of 12 NVLinks are up"
        );

        node.change(|node| {
            node.gpus[1..].clone_from_slice(&sound[1..]);
            node.gpus[2].sensors.supported = false;
        });
        agent.reaches(&["0 unhealthy reset-gpu", "2 unhealthy inspect-hardware"]);
        node.change(|node| node.gpus[2].sensors.supported = true);
        agent.reaches(&["0 unhealthy reset-gpu"]);
        run("gpukit", &["health", "clear"]).ok();

        let sxid = "nvidia-nvswitch0: SXid (PCI:0000:c1:00.0):";
        node.log_kernel(&format!(
            "{sxid} 22013, Non-fatal, Link 57 Minion Link DLREQ interrupt"
        ));
        agent.awaits_event("SXID 22013");
        assert_eq!(
            faults(&agent.report()),
            [""; 0],
            "the counter is still up, but was cleared"
        );
        node.log_kernel(&format!("{sxid} 12028, Non-fatal, Link 32 PRIV error"));
        agent.awaits_event("cleared by a good probe: SXID 12028");
        agent.reaches(&[]);
        node.log_kernel(&format!("{sxid} 20034, Fatal, Link 30 LTSSM Fault Up"));
        agent.awaits_event("SXID 20034");
        assert_eq!(faults(&agent.report()).len(), 8);
        run("gpukit", &["health", "clear", "0000:C1:00.0"]).ok();
        assert_eq!(faults(&agent.report()), [""; 0]);
    });
}

#[test]
fn nvml_alone_finds_the_mig_device_that_an_xid_hit() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default()
            .with_gpus(2)
            .with_mig(0, &[3, 2])
            .with_mig(1, &[3, 3])
            .install();
        sh("umount /dev/kmsg && rm /dev/kmsg").ok();
        let agent = Agent::start(FAST);
        assert_has(
            &agent.report()["warnings"].to_string(),
            &["cannot read /dev/kmsg"],
        );

        node.raise_xid(0, 48, Some(&node.gpus[0].mig_devices()[1]));
        agent.reaches(&["0 degraded reset-gpu", "0:1 unhealthy reset-gpu"]);
        // The bad memory is now part of the one large instance.
        node.change(|node| node.gpus[0].set_mig(&[7]));
        agent.reaches(&["0 unhealthy reset-gpu", "0:0 unhealthy reset-gpu"]);
        run("gpukit", &["health", "clear", "0"]).ok();

        node.raise_xid(1, 95, Some(&node.gpus[1].mig_devices()[0]));
        agent.reaches(&[
            "1 unhealthy reset-gpu",
            "1:0 unhealthy reset-gpu",
            "1:1 unhealthy reset-gpu",
        ]);
    });
}

#[test]
fn two_monitors_share_their_faults_and_each_has_its_own_exceptions() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_gpus(3).install();
        let env = [
            ("DP_DISABLE_HEALTHCHECKS", " 48,x"),
            ("DP_ENABLE_HEALTHCHECKS", "31"),
        ];
        let flags = "--health-probe-interval 200ms";
        let (plain, picky) = (
            Agent::start(flags),
            Agent::start_at("/run/b.sock", flags, &env),
        );
        for (index, xid) in [48, 31, 95].into_iter().enumerate() {
            node.raise_xid(index, xid, None);
        }
        node.log_kernel("NVRM: Xid (PCI:0000:1a:00): 45, in the log alone");
        plain.awaits_event("XID 45");
        plain.reaches(&["0 unhealthy reset-gpu", "2 unhealthy reset-gpu"]);
        picky.reaches(&["1 unhealthy wait", "2 unhealthy reset-gpu"]);
        assert_has(&plain.get("/metrics"), &["xid=\"95\"} 1\n"]);

        run("gpukit", &["health", "clear", "2"]).ok();
        picky.reaches(&["1 unhealthy wait"]);
        run("gpukit", &["health", "release"]).ok();
        assert_eq!(nvml_users(), [0; 0]);
    });
}

#[test]
fn a_flood_of_xids_neither_fills_the_disk_nor_hides_a_fatal_one() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_gpus(2).install();
        let agent = Agent::start("");
        let line = |bus: &str, code| format!("NVRM: Xid (PCI:0000:{bus}:00): {code}, pid=1\n");
        let mut flood = line("21", 79);
        flood += &line("1a", 13).repeat(20_000);
        flood.extend((1000..3000).map(|code| line("1a", code)));
        node.log_kernel(&(flood + &line("1a", 31).repeat(5000) + &line("1a", 45)));
        agent.awaits_event("XID 45");

        let report = agent.reaches(&["0 unhealthy wait", "1 unhealthy reboot"]);
        assert_eq!(report["events"].as_array().unwrap().len(), 200);
        assert_eq!(report["events"][198]["count"], 5000);
        assert!(read(LEDGER).len() < 500_000);
    });
}

#[test]
fn without_an_agent_what_health_shows_can_be_cleared() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_gpus(2).install();
        node.change(|node| {
            node.gpus[0].sensors.uncorrected_ecc_errors = 2;
            node.gpus[1].sensors.remap_pending = true;
        });
        let both = ["0 unhealthy reset-gpu", "1 unhealthy reset-gpu"];
        assert_eq!(faults(&health()), both);
        run("gpukit", &["health", "clear", "0"]).ok();
        assert_eq!(run("gpukit", &["health", "clear", "1"]).code, Some(1));
        assert_eq!(faults(&health()), both[1..]);

        // As when MIG is switched on: no probe can take the fault back any more.
        node.change(|node| node.gpus[1].sensors.supported = false);
        assert_eq!(faults(&health()), both[1..]);
        run("gpukit", &["health", "clear", "1"]).ok();
        assert_eq!(faults(&health()), [""; 0]);
    });
}

#[test]
fn doctor_only_warns_of_a_transient_fault_and_never_sends_the_user_to_itself() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_gpus(1).install();
        let check = || {
            let report = run("gpukit", &["doctor", "--json"]).stdout;
            let report: Value = serde_json::from_str(&report).unwrap();
            let mut checks = report["checks"].as_array().unwrap().iter();
            let found = checks.find(|check| check["name"] == "gpu-health");
            found.unwrap().to_string()
        };
        run("gpukit", &["refresh"]).ok();
        node.raise_xid(0, 39, None);
        assert_has(&check(), &["\"warn\"", "XID 39"]);

        node.change(|node| node.nvml = Nvml::Hung);
        let hung = check();
        assert_has(&hung, &["\"fail\"", "GPU 0: NVML hangs", "dmesg"]);
        assert!(!hung.contains("gpukit doctor"), "{hung}");
    });
}

#[test]
fn a_transient_xid_clears_although_the_logs_clock_is_ahead() {
    sandboxed(Sandbox::plain(), || {
        Node::default().with_gpus(1).install();
        let record = "4,0,9000000000000000,-;NVRM: Xid (PCI:0000:1a:00): 39, pid=1\n";
        write("/dev/kmsg", record);
        Agent::start(FAST).awaits_event("cleared by a good probe: XID 39");
    });
}

#[test]
fn without_an_agent_a_check_changes_nothing() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_gpus(2).install();
        node.raise_xid(1, 119, None);
        let files = || sh("find /run /var/lib/gpukit /dev 2>/dev/null | sort").ok();
        let before = files();
        assert_eq!(faults(&health()), ["1 unhealthy reset-gpu"]);
        assert_eq!(files(), before);

        run("gpukit", &["health", "clear"]).ok();
        assert_eq!(faults(&health()), [""; 0]);

        node.raise_xid(1, 119, None);
        sh("chmod 600 /dev/kmsg").ok();
        let _agent = Agent::start(FAST);
        let outcome = sh("setpriv --reuid 65534 --regid 65534 --clear-groups gpukit health");
        assert_has(&outcome.stdout, &["XID 119"]);
        outcome.fails(&["cannot read /dev/kmsg", SOCKET]);
    });
}
