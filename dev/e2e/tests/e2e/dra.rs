//! The chart's DRA driver, on a real scheduler and kubelet with their default feature gates.

use gpukit_e2e::*;

use crate::common::{assert_has, capability_minors, minors};
use crate::holders_fixture::holders;
use crate::kubernetes::{AGENT, IN_AGENT, agent_says, holds, holds_nothing};
use crate::metrics_fixture::values;

const FAILED_PREPARES: &str =
    "kubectl get events --field-selector reason=FailedPrepareDynamicResources";

/// What the scheduler calls these whole GPUs.
pub(crate) fn names(node: &Node, indices: impl IntoIterator<Item = usize>) -> Vec<String> {
    let name = |index: usize| format!("gpu-{}", node.gpus[index].minor);
    indices.into_iter().map(name).collect()
}

/// The whole GPUs, and the two MIG devices of the last one.
fn with_mig(node: &Node, indices: impl IntoIterator<Item = usize>) -> Vec<String> {
    let mig =
        ["3g40gb-9-0", "2g20gb-14-4"].map(|it| format!("gpu-{}-mig-{it}", node.gpus[7].minor));
    [names(node, indices), mig.into()].concat()
}

pub(crate) fn by_index(name: &str, index: usize) -> Value {
    claim(name, selecting(&format!("gpu.index == {index}")))
}

/// Makes `nvidia-smi` note its arguments, and returns the file.
pub(crate) fn log_smi() -> &'static str {
    write_program(
        "/usr/bin/nvidia-smi",
        "#!/bin/sh\necho \"$@\" >>/run/smi.log\n",
    );
    "/run/smi.log"
}

fn describes_devices_as_nvidia_does(cluster: &Cluster, node: &mut Simulation) {
    cluster.lists(&names(node, 0..8));
    node.change(|node| node.gpus[7].set_mig(&[3, 2]));
    cluster.lists(&with_mig(node, 0..7));
    let (devices, gpu) = (cluster.slice_devices(), &node.gpus[3]);
    let text = |text: &str| json!({"string": text});
    assert_eq!(
        devices[3],
        json!({
            "name": format!("gpu-{}", gpu.minor),
            "attributes": {
                "type": text("gpu"), "uuid": text(&gpu.uuid), "productName": text("NVIDIA A100 80GB PCIe"),
                "brand": text("Nvidia"), "architecture": text("Ampere"),
                "cudaComputeCapability": {"version": "8.0.0"},
                "driverVersion": {"version": "570.124.6"}, "cudaDriverVersion": {"version": "12.8.0"},
                "resource.kubernetes.io/pciBusID": text("0000:2f:00.0"),
                "resource.kubernetes.io/numaNode": {"int": 0},
                "index": {"int": 3}, "minor": {"int": gpu.minor}, "nvlinkGroup": {"int": 2},
            },
            "capacity": {"memory": {"value": "80Gi"}},
        })
    );
    let mig = &devices[8];
    assert_eq!(mig["attributes"]["parentUUID"], text(&node.gpus[7].uuid));
    let capacities = Vec::from_iter(mig["capacity"].as_object().unwrap().keys().cloned());
    assert_eq!(
        capacities.join(" "),
        "copyEngines decoders encoders jpegEngines memory memorySlice4 memorySlice5 multiprocessors ofaEngines"
    );
    assert_eq!(
        cluster.node()["status"]["capacity"]["nvidia.com/gpu"],
        Value::Null
    );
}

/// Leaves the pod `kept` on GPU 0.
fn serves_claims(cluster: &Cluster, node: &mut Simulation) {
    let smi_log = log_smi();
    let interval = json!({"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Long"}});
    let mut pair = claim("pair", json!({"count": 2}));
    pair["spec"]["devices"]["constraints"] =
        json!([{"matchAttribute": "gpu.nvidia.com/nvlinkGroup"}]);
    let mut mig = selecting("gpu.profile == '2g.20gb'");
    mig["deviceClassName"] = json!("mig.nvidia.com");
    cluster
        .sh("kubectl label namespace default resource.kubernetes.io/admin-access=true")
        .ok();
    cluster.apply(&[
        by_index("kept", 0),
        sharing(by_index("shared", 2), interval),
        sharing(
            by_index("bad", 6),
            json!({"strategy": "MPS", "mpsConfig": {"defaultActiveThreadPercentage": 0}}),
        ),
        template(pair),
        claim("mig", mig),
        claim(
            "admin",
            json!({"allocationMode": "All", "adminAccess": true}),
        ),
    ]);
    let [kept, first, second] = cluster.run([
        cluster.claimant("kept", &["kept"]),
        cluster.claimant("first", &["shared"]),
        cluster.claimant("second", &["shared"]),
    ]);
    assert_eq!(
        [kept, first, second].map(|it| holds(&it, 1)),
        [0, 2, 2].map(|index| minors(node, [index]))
    );
    let set = |slice| {
        format!(
            "compute-policy -i {} --set-timeslice {slice}\n",
            node.gpus[2].uuid
        )
    };
    // The kubelet may have asked for the claim once for each pod.
    let sliced = read(smi_log);
    assert_eq!(sliced.replace(&set(3), "ok").replace("okok", "ok"), "ok");
    assert_eq!(cluster.sh(FAILED_PREPARES).ok(), "");

    // GPUs 1 and 3 are free, but not joined.
    cluster.apply(&[cluster.claimant("bad", &["bad"])]);
    let [both, admin, plain] = cluster.run([
        cluster.claimant("both", &["pair*", "mig"]),
        cluster.claimant("admin", &["admin"]),
        cluster.pod("plain", &[]),
    ]);
    assert_eq!(holds(&both, 3), minors(node, [4, 5, 7]));
    assert_eq!(
        capability_minors(&both),
        node.gpus[7].cap_minors(&node.gpus[7].mig_devices()[1])
    );
    assert_eq!(holds(&admin, 7), minors(node, 0..7));
    holds_nothing(&plain);
    cluster.until("kubectl describe pod bad | grep 'Percentage is 0. To fix: give 1 to 100'");

    cluster.delete("admin");

    let report = cluster.sh(&format!("{IN_AGENT} gpukit ps --json")).json();
    let mut pods = holders(&report, "pod");
    pods.sort();
    assert_eq!(
        pods.join(" "),
        "0=kept 2=first 2=second 4=both 5=both 7:1=both"
    );
    let metrics = cluster
        .sh(&format!(
            "{IN_AGENT} busybox wget -qO- http://127.0.0.1:9400/metrics"
        ))
        .ok();
    assert_eq!(
        values(
            &metrics,
            "DCGM_FI_DEV_GPU_TEMP",
            &[r#"gpu="0""#, r#"pod="kept""#]
        )
        .len(),
        1
    );

    cluster.delete("first bad both plain");
    assert_eq!(read(smi_log), sliced);
    cluster.delete("second");
    assert_eq!(read(smi_log), sliced + &set(0));
    assert_eq!(sh("ls /var/run/cdi | grep -c claim_").ok(), "1");
}

fn keeps_faulty_gpus_out_through_restarts(cluster: &Cluster, node: &mut Simulation) {
    node.raise_xid(0, 48, None);
    cluster.sh(&format!("{IN_AGENT} gpukit cordon 1")).ok();
    cluster.lists(&with_mig(node, 2..7));
    cluster.until("kubectl describe pod kept | grep NvidiaXID48Error");
    cluster.apply(&[by_index("waits", 1), cluster.claimant("waits", &["waits"])]);
    cluster.until("kubectl describe pod waits | grep 'cannot allocate all claims'");

    // A kubelet that starts deletes its node's slices.
    let uid = "kubectl get resourceslices -o jsonpath='{.items[*].metadata.uid}'";
    let before = cluster.sh(uid).ok();
    write("/dev/kmsg", "");
    cluster
        .sh(&format!(
            "kubectl delete pod {AGENT}; systemctl restart kubelet"
        ))
        .ok();
    cluster.until(&format!("{uid} | grep -v {before}"));
    agent_says(cluster, "gpu.nvidia.com has 7 of 9 devices on offer");
    cluster.lists(&with_mig(node, 2..7));

    cluster
        .sh(&format!(
            "{IN_AGENT} gpukit uncordon 1; {IN_AGENT} gpukit health clear 0"
        ))
        .ok();
    cluster.lists(&with_mig(node, 0..7));
    assert_eq!(holds(&cluster.probe("waits"), 1), minors(node, [1]));
    cluster.delete("waits");
}

fn loses_no_pod_to_an_upgrade(cluster: &Cluster, values: &mut Value) {
    cluster.apply(&[template(claim("one", json!({})))]);
    // Kubernetes gives an agent that it has not yet found ready no time to hand over.
    cluster.rolled_out();
    let before = cluster.agent_requests().len();
    let churn = cluster.churn(&cluster.claimant("", &["one*"]), || {
        values["podLabels"] = json!({"next": "true"});
        deploy(values.clone());
        cluster.rolled_out();
    });
    assert!(churn.lost.is_empty() && churn.succeeded > 2, "{churn:?}");
    let failed = cluster.sh(FAILED_PREPARES).ok();
    // The API server may learn only a moment after the kubelet that a claim is this node's.
    let mut ours = failed
        .lines()
        .filter(|it| !it.contains("no relationship found"));
    assert!(!ours.any(|line| line.contains("churn")), "{failed}");
    for request in &cluster.agent_requests()[before..] {
        assert!(
            ["get", "list", "watch"]
                .map(Value::from)
                .contains(&request["verb"]),
            "{request}"
        );
    }
}

fn is_confined_to_its_slices(cluster: &Cluster) {
    let as_agent = crate::kubernetes_node::kubectl_as_agent(cluster);
    let slice = |node: &str, driver: &str| {
        let spec = json!({"driver": driver, "nodeName": node, "pool": {"name": node, "generation": 1, "resourceSliceCount": 1}});
        json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": {"name": "other"}, "spec": spec})
    };
    let create = |slice: Value| {
        sh(&format!(
            "echo '{slice}' | {as_agent} create --dry-run=server --validate=false -f -"
        ))
    };
    create(slice("testbed", DRA_DRIVER)).ok();
    create(slice("other", DRA_DRIVER)).fails(&["its own Node's GPUs"]);
    create(slice("testbed", "nic.example.com")).fails(&["its own Node's GPUs"]);
    cluster.apply(&[slice("other", DRA_DRIVER)]);
    sh(&format!("{as_agent} delete resourceslice other")).fails(&["its own Node's GPUs"]);
    cluster.sh("kubectl delete resourceslice other").ok();
}

/// The claim of `kept` holds GPU 0.
fn moves_gpus_between_dra_and_the_plugin(cluster: &Cluster, node: &Node) {
    let choose = |name| {
        cluster
            .sh(&format!(
                "kubectl label node testbed --overwrite nvidia.com/device-plugin.config={name}"
            ))
            .ok()
    };
    choose("split");
    cluster.lists(&names(node, [1, 2]));
    cluster.offers(&[("gpu", 4)]);
    assert_has(
        &agent_says(cluster, "nvidia.com/gpu has 4 of 5"),
        &[
            "device 0 is withheld until pod default/kept ends",
            "does not have: 9",
        ],
    );
    let [old_way] = cluster.run([cluster.pod("old-way", &[("gpu", 4)])]);
    assert_eq!(holds(&old_way, 4), minors(node, 3..7));
    cluster
        .sh("kubectl rollout restart -n kube-system daemonset/gpukit")
        .ok();
    cluster.rolled_out();
    agent_says(cluster, "nvidia.com/gpu has 4 of 5");
    cluster.lists(&names(node, [1, 2]));

    choose("all");
    cluster.offers(&[("gpu", 0)]);
    cluster.lists(&with_mig(node, 0..3));
    cluster.delete("old-way");
    cluster.lists(&with_mig(node, 0..7));

    // The last claim is still unprepared once DRA is off.
    choose("off");
    cluster.lists(&[]);
    cluster.offers(&[("gpu", 6)]);
    assert_eq!(holds(&cluster.probe("kept"), 1), minors(node, [0]));
    cluster.delete("kept");
    cluster.offers(&[("gpu", 7)]);
    agent_says(cluster, "DRA is off; claims that have yet to end: 0");
}

#[test]
fn the_chart_serves_claims_through_faults_restarts_an_upgrade_and_a_move() {
    sandboxed(Sandbox::plain().kubernetes(Part::Forky), || {
        let mut node = Node::default().with_nvlink_pairs().install();
        let cluster = Cluster::start("");
        let mut values = json!({
            "dra": {"enabled": true},
            "configs": {"all": {}, "split": {"dra": {"devices": [1, node.gpus[2].uuid, 9]}}, "off": {"dra": {"enabled": false}}},
            "health": {"probeInterval": "1s"},
            "metrics": {"enabled": true},
        });
        deploy(values.clone());
        describes_devices_as_nvidia_does(&cluster, &mut node);
        serves_claims(&cluster, &mut node);
        keeps_faulty_gpus_out_through_restarts(&cluster, &mut node);
        loses_no_pod_to_an_upgrade(&cluster, &mut values);
        is_confined_to_its_slices(&cluster);

        cluster.reboot("");
        cluster.until("kubectl get pod kept -o jsonpath='{.status.containerStatuses[0].restartCount}' | grep '[1-9]'");
        assert_eq!(holds(&cluster.probe("kept"), 1), minors(&node, [0]));
        moves_gpus_between_dra_and_the_plugin(&cluster, &node);
    });
}
