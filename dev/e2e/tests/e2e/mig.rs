//! `gpukit mig`, and the agent that keeps its layout.

use gpukit_e2e::*;

use crate::common::{asking, assert_has, capability_minors};
use crate::holders_fixture::{GENERATE, host_process, id_of};
use crate::plugin_kubelet::{Daemon, GPU, Kubelet, PLUGIN_CONFIG, configure, readiness_is};

const SMALL: &str = "nvidia.com/mig-1g.10gb";
const LARGE: &str = "nvidia.com/mig-3g.40gb";

pub(crate) fn h100s(count: u32) -> Node {
    Node::default().with_models(count, Gpu::h100)
}

fn state() -> Value {
    sh("gpukit mig --json").json()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

fn devices(gpu: &Value) -> impl Iterator<Item = &Value> {
    items(&gpu["instances"])
        .iter()
        .flat_map(|it| items(&it["devices"]))
}

/// For each GPU `off`, or the profiles of its MIG devices in their sorted order.
pub(crate) fn layouts() -> Vec<String> {
    let layout = |gpu: &Value| {
        let mut names = Vec::from_iter(devices(gpu).map(|it| it["profile"].as_str().unwrap()));
        names.sort_unstable();
        if gpu["mig_enabled"] == true {
            names.join(" ")
        } else {
            "off".to_owned()
        }
    };
    items(&state()["gpus"]).iter().map(layout).collect()
}

/// Those of one profile, on all GPUs.
fn uuids(profile: &str) -> Vec<String> {
    let state = state();
    let all = items(&state["gpus"])
        .iter()
        .flat_map(devices)
        .filter(|it| it["profile"] == profile);
    all.map(|it| it["uuid"].as_str().unwrap().to_owned())
        .collect()
}

pub(crate) fn times(count: usize, profile: &str) -> String {
    vec![profile; count].join(" ")
}

fn mixed_agent() -> Daemon {
    configure("flags: {migStrategy: mixed}");
    Daemon::start(&format!(
        "gpukit agent --health-probe-interval 200ms --device-plugin-config {PLUGIN_CONFIG}"
    ))
}

#[test]
fn a_layout_is_planned_first_and_one_that_does_not_fit_changes_nothing() {
    sandboxed(Sandbox::plain(), || {
        let node = h100s(3)
            .with(|node| node.gpus[2] = Gpu::geforce(2))
            .install();
        assert_has(
            &sh("gpukit mig").ok(),
            &["unsupported", "1g.10gb", "No layout is declared"],
        );
        assert_has(
            &sh("gpukit mig apply all-balanced --dry-run").ok(),
            &["GPU 1: turn MIG on; make 1 x 3g.40gb, 1 x 2g.20gb, 2 x 1g.10gb"],
        );
        for (layout, words) in [
            ("3g.40gb=2 1g.10gb=1", &["GPU 0", "fit"][..]),
            ("all-1g.5gb", &["no profile", "1g.10gb"]),
            ("all-balancd", &["balanced"]),
            ("1g.10gb=many", &["like 1g.10gb=4"]),
            ("all-1g.10gb --gpus 0,2", &["GPU 2", "has no MIG"]),
            ("all-1g.10gb --gpus 9", &["no GPU 9"]),
        ] {
            sh(&format!("gpukit mig apply {layout}")).fails(words);
        }
        sh("setpriv --reuid 4321 --regid 4321 --clear-groups gpukit mig apply all-balanced")
            .fails(&["as root"]);
        assert_eq!((node.changes(), &state()["declared"]), (0, &Value::Null));

        sh("gpukit mig apply 3g.40gb=1 1g.10gb=2 --gpus 1").ok();
        assert_eq!(layouts(), ["off", "1g.10gb 1g.10gb 3g.40gb", "off"]);
        let state = state();
        let free = |name| {
            &items(&state["gpus"][1]["profiles"])
                .iter()
                .find(|it| it["name"] == name)
                .unwrap()["free"]
        };
        assert_eq!(["1g.10gb", "2g.20gb", "3g.40gb"].map(free), [2, 1, 0]);
        // The next container has the new device at once.
        let report = asking(&uuids("3g.40gb")[0]).probe(&[]);
        assert_eq!(
            (report.gpu_minors(), capability_minors(&report).len()),
            (vec![node.gpus[1].minor], 2)
        );

        let changes = node.changes();
        sh("gpukit mig apply").ok();
        assert_eq!(node.changes(), changes);
        sh(GENERATE).ok();
        sh("gpukit mig apply 1c.3g.40gb=3 --gpus 0").ok();
        assert_has(&sh("gpukit cdi list").ok(), &[&uuids("1c.3g.40gb")[2]]);
        assert_eq!(
            layouts(),
            [&times(3, "1c.3g.40gb"), "1g.10gb 1g.10gb 3g.40gb", "off"]
        );
        sh("gpukit mig apply all-disabled").ok();
        assert_eq!(layouts(), ["off"; 3]);
    });
}

#[test]
fn work_goes_on_where_it_matches_and_holds_up_its_gpu_where_it_does_not() {
    sandboxed(Sandbox::plain(), || {
        let mut node = h100s(2).install();
        let pid = host_process();
        node.change(|node| node.gpus[0].processes = vec![GpuProcess::new(pid, 100, 50)]);
        sh("gpukit mig apply 3g.40gb=1 2g.20gb=2").fails(&["GPU 0", &format!("{pid}")]);
        assert_eq!(layouts(), ["off", "2g.20gb 2g.20gb 3g.40gb"]);
        node.change(|node| node.gpus[0].processes.clear());
        sh("gpukit mig apply").ok();

        let (large, middle) = (uuids("3g.40gb"), uuids("2g.20gb"));
        let (kept, doomed) = (asking(&large[0]), asking(&middle[0]));
        let (running, in_the_way) = (kept.start(), doomed.start());
        let holder = &id_of(&doomed)[..8];
        assert_has(
            &sh("gpukit mig apply 3g.40gb=1 1g.10gb=4 --dry-run").ok(),
            &["keep 1 x 3g.40gb", "This waits", holder],
        );
        sh("gpukit mig apply 3g.40gb=1 1g.10gb=4").fails(&[holder, "let that work end"]);
        let wanted = format!("{} 3g.40gb", times(4, "1g.10gb"));
        assert_eq!(layouts(), ["2g.20gb 2g.20gb 3g.40gb", &wanted]);
        // Newcomers would keep the GPU from ever being free.
        asking(&middle[1])
            .run(&["true"])
            .fails(&["declared MIG layout"]);
        asking(&large[0]).run(&["true"]).ok();
        assert_has(&sh("gpukit doctor").stdout, &["see `gpukit mig`"]);

        let agent = Daemon::start("gpukit agent");
        readiness_is(true, "it waits");
        agent.says(holder);
        drop(in_the_way);
        eventually("the agent goes on", || layouts() == [&*wanted; 2]);
        assert_eq!(uuids("3g.40gb"), large);
        assert_eq!(capability_minors(&running.probe(&[])).len(), 2);
        eventually("the new devices are in use", || {
            asking(&uuids("1g.10gb")[0]).run(&["true"]).succeeded()
        });
    });
}

#[test]
fn the_next_run_finishes_after_a_failure_or_a_kill_at_any_change() {
    sandboxed(Sandbox::plain(), || {
        let mut node = h100s(1).install();
        let layouts_in_turn = [
            ("3g.40gb=1 2g.20gb=1", "2g.20gb 3g.40gb"),
            ("1c.3g.40gb=2 1g.10gb=1", "1c.3g.40gb 1c.3g.40gb 1g.10gb"),
            ("all-disabled", "off"),
        ];
        let mut mishaps = 0;
        for mishap in [Mishap::Failure, Mishap::Kill] {
            for step in 1.. {
                let before = mishaps;
                for (layout, expected) in layouts_in_turn {
                    let point = node.changes() + step;
                    node.change(|node| node.mishap = Some((point, mishap)));
                    let first = sh(&format!("gpukit mig apply {layout}"));
                    assert_eq!(
                        first.succeeded(),
                        node.changes() < point,
                        "{layout}, {mishap:?} {step}"
                    );
                    mishaps += u32::from(!first.succeeded());
                    node.change(|node| node.mishap = None);
                    sh("gpukit mig apply").ok();
                    assert_eq!(layouts(), [expected], "{mishap:?} {step}");
                    let instances = state()["gpus"][0]["instances"].clone();
                    assert!(
                        items(&instances)
                            .iter()
                            .all(|it| it["devices"] != json!([]))
                    );
                    assert_eq!(asking("0").probe(&[]).gpu_minors().len(), 1);
                    // No monitor is left waiting for the driver.
                    sh("test ! -e /var/lib/gpukit/health/release.json").ok();
                }
                if mishaps == before {
                    break;
                }
            }
        }
        assert!(mishaps > 30, "{mishaps}");
    });
}

#[test]
fn a_layout_is_back_after_a_reboot_before_any_gpu_is_offered() {
    sandboxed(Sandbox::plain(), || {
        let mut node = h100s(2).install();
        let mut kubelet = Kubelet::start();
        let agent = mixed_agent();
        kubelet.sees(&[(GPU, 2, 2)]);
        assert_eq!(node.changes(), 0);

        // A pod that has only been admitted has no process yet.
        kubelet.runs_pod_with(Some((GPU, &node.gpus[0].uuid)));
        sh("gpukit mig apply 3g.40gb=1 1g.10gb=2").fails(&["default/old"]);
        kubelet.sees(&[(GPU, 0, 1), (SMALL, 2, 2), (LARGE, 1, 1)]);
        kubelet.runs_pod_with(None);
        kubelet.sees(&[(SMALL, 4, 4), (LARGE, 2, 2)]);
        // These get their places before the large one, and so the lower indices.
        sh("gpukit mig apply 1g.10gb=2; gpukit mig apply 3g.40gb=1 1g.10gb=2").ok();
        kubelet.sees(&[(SMALL, 4, 4), (LARGE, 2, 2)]);
        let (before, small) = (state(), uuids("1g.10gb"));

        // A pod's agent has no start that the kubelet waits for.
        let mut agent = Some(agent);
        for flags in ["", "--hand-over"] {
            agent.take().unwrap().stop();
            drop(kubelet);
            node.reboot();
            assert_eq!(layouts(), ["off"; 2]);
            kubelet = Kubelet::start();
            kubelet.runs_pod_with(Some((SMALL, &small[0])));
            agent = Some(Daemon::start(&format!(
                "gpukit agent {flags} --device-plugin-config {PLUGIN_CONFIG}"
            )));
            kubelet.sees(&[(SMALL, 4, 4), (LARGE, 2, 2)]);
            assert_eq!(kubelet.most_healthy(GPU), 0, "{flags}");
            assert_eq!(state(), before);
        }

        sh("gpukit mig forget").ok();
        agent.take().unwrap().stop();
        drop(kubelet);
        node.reboot();
        let (kubelet, _agent) = (Kubelet::start(), mixed_agent());
        kubelet.sees(&[(GPU, 2, 2)]);
        assert_eq!(node.changes(), 0);
    });
}

#[test]
fn an_ampere_gpu_is_reset_only_on_request() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default()
            .with_gpus(2)
            .with(|node| node.gpus[1] = Gpu::a30(1))
            .install();
        let agent = Daemon::start("gpukit agent");
        readiness_is(true, "the health monitor is serving");
        sh("gpukit mig apply all-balanced").fails(&["GPU 1 needs a reset", "--reset", "reboot"]);
        assert_has(&sh("gpukit mig").ok(), &["off, on after a reset"]);
        readiness_is(false, "needs a reset");
        asking("0").run(&["true"]).fails(&["declared MIG layout"]);

        agent.stop();
        node.reboot();
        let _agent = Daemon::start("gpukit agent");
        readiness_is(true, "all-balanced");
        assert_eq!(
            layouts(),
            ["1g.10gb 1g.10gb 2g.20gb 3g.40gb", "1g.6gb 1g.6gb 2g.12gb"]
        );
        sh("gpukit mig apply all-disabled --reset").ok();
        assert_eq!(layouts(), ["off"; 2]);
        assert_eq!(asking("all").probe(&[]).gpu_minors().len(), 2);

        // On bare metal the driver may do it by itself. A change that is called off stays off.
        node.change(|node| node.gpus[0].resets_itself = true);
        sh("gpukit mig apply all-balanced").fails(&["GPU 1 needs a reset"]);
        sh("gpukit mig forget").ok();
        let pending = |index: usize| state()["gpus"][index]["mig_pending"].clone();
        assert_eq!([0, 1].map(pending), [true, false]);
    });
}

#[test]
fn bottlerockets_keys_declare_a_layout_that_outranks_a_commands() {
    sandboxed(Sandbox::plain(), || {
        let _node = h100s(2).install();
        let (kubelet, _agent) = (Kubelet::start(), Daemon::start("gpukit agent"));
        let key = "kubelet-device-plugins.nvidia";
        write(
            "/run/mig.toml",
            format!(
                "[settings.{key}]\ndevice-partitioning-strategy = \"mig\"\n\n[settings.{key}.mig.profile]\n\"h100.80gb\" = \"3\"\n\"a100.40gb\" = \"1g.5gb\"\n"
            ),
        );
        sh("gpukit apply /run/mig.toml").ok();
        kubelet.sees(&[(GPU, 6, 6)]);
        assert_eq!(layouts(), [&*times(3, "2g.20gb"); 2]);
        sh("gpukit mig apply all-disabled").fails(&["device-partitioning-strategy", "gpukit set"]);
        sh("gpukit mig forget").fails(&["gpukit unset"]);
        sh(&format!("gpukit set {key}.mig.profile.h100.80gb=5")).fails(&["1, 2, 3, 4 or 7"]);

        // The devices must be alike, and the GPU that waits does not take the other out of service.
        kubelet.runs_pod_with(Some((GPU, &uuids("2g.20gb")[0])));
        sh(&format!("gpukit set {key}.mig.profile.h100.80gb=1g.10gb")).ok();
        kubelet.sees(&[(GPU, 7, 7)]);
        kubelet.runs_pod_with(None);
        kubelet.sees(&[(GPU, 14, 14)]);
        assert_has(
            &sh(&format!("gpukit get {key}.mig")).ok(),
            &["a100.40gb", "1g.10gb"],
        );
        sh(&format!(
            "gpukit set {key}.device-partitioning-strategy=none"
        ))
        .ok();
        kubelet.sees(&[(GPU, 2, 2)]);
        assert_eq!(layouts(), ["off"; 2]);
        sh(&format!("gpukit unset {key}.device-partitioning-strategy")).ok();
        sh("gpukit mig apply all-7g.80gb").ok();
    });
}

#[test]
fn a_pod_that_the_kubelet_does_not_list_holds_its_instance_while_it_has_a_process() {
    sandboxed(Sandbox::plain().cgroup_v2(), || {
        let _node = h100s(1).install();
        sh("gpukit mig apply all-3g.40gb").ok();
        let kubelet = Kubelet::start();
        kubelet.runs_init_container_with(Some((LARGE, &uuids("3g.40gb")[0])));
        drop(kubelet);
        let sandbox = host_process();
        sh(&format!(
            "cd /sys/fs/cgroup; mkdir poduid_1.slice; echo {sandbox} >poduid_1.slice/cgroup.procs"
        ))
        .ok();
        sh("gpukit mig apply all-disabled").fails(&["pod/uid-1/init"]);
        sh(&format!("kill -KILL {sandbox}")).ok();
        eventually("the pod has ended", || sh("gpukit mig apply").succeeded());
    });
}

#[test]
fn an_agent_offers_nothing_before_it_has_seen_to_the_layout() {
    sandboxed(Sandbox::plain(), || {
        let mut node = h100s(2).install();
        sh("gpukit mig apply all-3g.40gb").ok();
        node.reboot();
        node.change(|node| {
            node.gpus[1].lost = true;
            node.mishap = Some((1, Mishap::Kill));
        });
        // This leaves the driver released, and the lock stands for another agent that has just begun.
        assert!(!sh("gpukit mig apply").succeeded());
        sh("rm /var/lib/gpukit/health/cordons.json").ok();
        let lock = std::fs::File::open("/var/lib/gpukit/mig/lock").unwrap();
        lock.lock().unwrap();
        let (kubelet, _agent) = (Kubelet::start(), mixed_agent());
        readiness_is(false, "see `gpukit mig`");
        drop(lock);
        eventually("the layout is back", || kubelet.most_healthy(LARGE) == 2);
        readiness_is(true, "all-3g.40gb");
        assert_eq!(kubelet.most_healthy(GPU), 0);
    });
}
