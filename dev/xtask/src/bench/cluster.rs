//! The chart's agent on a real cluster: its delays, its requests, its memory and its upgrades.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::{Duration, SystemTime};

use gpukit_e2e::{Cluster, Node, Simulation, Value, deploy, json, sh};

use super::resources::resident_megabytes;

pub(super) const IN_AGENT: &str = "kubectl exec -n kube-system daemonset/gpukit --";
const ROUNDS: usize = 10;
const UPGRADES: usize = 20;
/// Longer than the longest heartbeat.
const IDLE: Duration = Duration::from_secs(7 * 60);

fn everything(generation: usize) -> Value {
    json!({
        "api": {"fatalCondition": "AcceleratedHardwareReady", "fatalTaint": true},
        "configs": {"other": {}},
        "metrics": {"enabled": true},
        "nri": {"enabled": true, "namespaces": ["monitoring"]},
        "podAnnotations": {"generation": generation.to_string()},
    })
}

pub(super) fn report() {
    let mut node = Node::default().install();
    let cluster = Cluster::start("");
    deploy(everything(0));
    cluster.rolled_out();
    println!("\n| | Median, ms | Most, ms |\n|---|---|---|");
    starts(&cluster);
    faults(&cluster, &mut node);
    upgrades(&cluster);
    idle(&cluster);
}

pub(super) fn time(text: &str) -> SystemTime {
    humantime::parse_rfc3339(text).unwrap_or(SystemTime::UNIX_EPOCH)
}

pub(super) fn print_row(name: &str, spans: impl Iterator<Item = (SystemTime, SystemTime)>) {
    let milliseconds =
        |(from, to): (_, SystemTime)| to.duration_since(from).unwrap_or_default().as_millis();
    let mut all = Vec::from_iter(spans.map(milliseconds));
    all.sort_unstable();
    println!(
        "| {name} | {} | {} |",
        all[all.len() / 2],
        all[all.len() - 1]
    );
}

/// Each start has no predecessor, and must write the labels. The times are those of its log.
fn starts(cluster: &Cluster) {
    let start = |_| {
        cluster.sh("kubectl patch daemonset -n kube-system gpukit -p '{\"spec\": {\"template\": {\"spec\": {\"nodeSelector\": {\"a\": \"b\"}}}}}'").ok();
        cluster.until("[ -z \"$(kubectl get pods -n kube-system -o name)\" ]");
        cluster.sh("kubectl label node testbed nvidia.com/gpu.product- nvidia.com/gpu.count-
            kubectl patch daemonset -n kube-system gpukit -p '{\"spec\": {\"template\": {\"spec\": {\"nodeSelector\": null}}}}'").ok();
        let logs = "kubectl logs -n kube-system daemonset/gpukit";
        cluster.until(&format!("{logs} | grep 'report is serving: 25 labels'"));
        let log = cluster.sh(logs).ok();
        [
            "monitor is serving: driver",
            "registered nvidia.com/gpu",
            "serving: 25 labels",
        ]
        .map(|words| {
            let line = log.lines().find(|line| line.contains(words));
            time(
                line.and_then(|line| line.split(' ').next())
                    .unwrap_or_default(),
            )
        })
    };
    let starts = Vec::from_iter((0..ROUNDS).map(start));
    print_row(
        "From NVML's answer to the registration",
        starts.iter().map(|it| (it[0], it[1])),
    );
    print_row("To the labels", starts.iter().map(|it| (it[0], it[2])));
}

fn faults(cluster: &Cluster, node: &mut Simulation) {
    let status = r#"kubectl get node testbed -o jsonpath='{.status.conditions[?(@.type=="GPUHealthy")].status}'"#;
    let fault = |round: usize| {
        // A restart of the agent writes too, and the monitor stores at most four times a second.
        sleep(Duration::from_secs(2));
        let raised = SystemTime::now();
        node.raise_xid(round % 8, 48, None);
        cluster.until(&format!("{status} | grep False"));
        let written = last_answer("nodes/testbed/status");
        cluster
            .sh(&format!("{IN_AGENT} gpukit health clear {}", round % 8))
            .ok();
        cluster.until(&format!("{status} | grep True"));
        (raised, written)
    };
    print_row("From an XID to the condition", (0..ROUNDS).map(fault));
}

fn upgrades(cluster: &Cluster) {
    cluster.offers(&[("gpu", 8)]);
    let before = cluster.agent_requests().len();
    let churn = cluster.churn(&cluster.pod("", &[("gpu", 1)]), || {
        for generation in 1..=UPGRADES {
            deploy(everything(generation));
            cluster.rolled_out();
        }
    });
    println!(
        "\n{UPGRADES} upgrades: {} pods succeeded, and these failed: {:?}",
        churn.succeeded, churn.lost
    );
    println!("Their requests: {:?}", requests_since(cluster, before));
}

fn idle(cluster: &Cluster) {
    let before = cluster.agent_requests().len();
    for _ in 0..IDLE.as_secs() / 15 {
        cluster
            .sh(&format!(
                "{IN_AGENT} busybox wget -qO- http://127.0.0.1:9400/metrics"
            ))
            .ok();
        sleep(Duration::from_secs(15));
    }
    println!(
        "Requests in {IDLE:?} of idling: {:?}",
        requests_since(cluster, before)
    );
    println!("Resident, with its child: {:.1} MB", agent_megabytes());
    let node = cluster.sh("kubectl get --raw /api/v1/nodes/testbed").ok();
    println!("The Node as JSON: {} bytes", node.len());
}

/// By verb.
fn requests_since(cluster: &Cluster, skipped: usize) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    for request in &cluster.agent_requests()[skipped..] {
        *counts
            .entry(request["verb"].as_str().unwrap_or_default().to_owned())
            .or_default() += 1;
    }
    counts
}

pub(super) fn agent_megabytes() -> f64 {
    resident_megabytes(
        &sh("agent=$(pgrep -of '^gpukit agent'); echo $agent $(pgrep -P $agent)").ok(),
    )
}

/// When the API server had answered the last request of an agent whose log entry has these words.
pub(super) fn last_answer(words: &str) -> SystemTime {
    let entry = sh(&format!(
        r#"grep '"ResponseComplete".*{words}' "$TESTBED_LOGS/audit.log" | tail -n 1"#
    ))
    .json();
    time(entry["stageTimestamp"].as_str().unwrap_or_default())
}
