//! The DRA driver on a real cluster: the time of a prepare, its answer to a fault, and its memory.

use std::thread::sleep;
use std::time::{Duration, SystemTime};

use gpukit_e2e::{Cluster, Gpu, Node, Simulation, claim, deploy, json, template};

use super::cluster::{IN_AGENT, agent_megabytes, last_answer, print_row};

const ROUNDS: usize = 20;
const AT_ONCE: usize = 64;

pub(super) fn report() {
    let mut node = Node::default().install();
    let cluster = Cluster::start("");
    let values = |dra| json!({"config": {"flags": {"migStrategy": "mixed"}}, "dra": {"enabled": dra}, "podLabels": {"dra": format!("{dra}")}});
    for is_large in [false, true] {
        if is_large {
            node.change(|node| {
                node.gpus = (0..12).map(Gpu::new).collect();
                node.gpus[2..]
                    .iter_mut()
                    .for_each(|gpu| gpu.set_mig(&[1; 7]));
            });
        }
        for dra in [false, true] {
            deploy(values(dra));
            cluster.rolled_out();
            // The agent that is measured has served no other config.
            cluster.sh("kubectl delete pods -n kube-system --all").ok();
            sleep(Duration::from_secs(20));
            let devices = if is_large {
                "2 GPUs and 70 MIG devices"
            } else {
                "8 GPUs"
            };
            println!(
                "Resident, {devices}, dra.enabled={dra}: {:.1} MB",
                agent_megabytes()
            );
        }
    }
    let mig = json!({"deviceClassName": "mig.nvidia.com"});
    cluster.apply(&[
        template(claim("gpu", json!({}))),
        template(claim("mig", mig)),
    ]);
    let starts = node.nvml_starts();
    println!("\n| | Median, ms | Most, ms |\n|---|---|---|");
    prepares(&cluster, "A prepare of one claim", &["gpu*"], ROUNDS);
    println!("Resident after these: {:.1} MB", agent_megabytes());
    prepares(&cluster, "Of 64 in one call", &["mig*"; AT_ONCE], 3);
    println!("Resident after these: {:.1} MB", agent_megabytes());
    println!("NVML starts: {}", node.nvml_starts() - starts);
    faults(&cluster, &mut node);
}

/// The kubelet's own measure of its calls, which includes the driver's requests to the API server.
fn prepares(cluster: &Cluster, name: &str, claims: &[&str], rounds: usize) {
    let total = || {
        let sum = "^dra_grpc_operations_duration_seconds_sum.*/NodePrepareResources";
        let text = cluster.sh(&format!("kubectl get --raw /api/v1/nodes/testbed/proxy/metrics | awk '$0 ~ \"{sum}\" {{ print $2 }}'")).ok();
        SystemTime::UNIX_EPOCH + Duration::from_secs_f64(text.parse().unwrap_or(0.0))
    };
    let round = |_| {
        let before = total();
        cluster.apply(&[cluster.claimant("timed", claims)]);
        cluster
            .sh("kubectl wait --for=condition=Ready pod/timed --timeout=180s")
            .ok();
        let after = total();
        cluster.delete("timed");
        (before, after)
    };
    print_row(name, (0..rounds).map(round));
}

fn faults(cluster: &Cluster, node: &mut Simulation) {
    let lists = format!(
        "kubectl get resourceslices -o json | grep -q {}",
        node.gpus[0].uuid
    );
    let fault = |_| {
        sleep(Duration::from_secs(2));
        let raised = SystemTime::now();
        node.raise_xid(0, 48, None);
        cluster.until(&format!("! {lists}"));
        let written = last_answer(r#"/resourceslices/.*"update""#);
        cluster
            .sh(&format!("{IN_AGENT} gpukit health clear 0"))
            .ok();
        cluster.until(&lists);
        (raised, written)
    };
    print_row(
        "From an XID to the slice without the GPU",
        (0..ROUNDS / 2).map(fault),
    );
}
