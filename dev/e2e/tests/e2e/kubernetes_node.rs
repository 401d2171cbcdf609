//! What the chart's agent tells a real API server, and its upgrades under load.

use gpukit_e2e::*;

use crate::common::assert_has;
use crate::health_common::nvml_users;
use crate::kubernetes::{AGENT, IN_AGENT, agent_says, holds};

const FATAL: &str = "AcceleratedHardwareReady";
const PAUSE_LABEL: &str = "nvidia.com/gpu.deploy.device-plugin";

/// Waits until the Node has this value at a JSONPath. What it lacks is empty.
#[track_caller]
fn shows(cluster: &Cluster, path: &str, value: &str) {
    cluster.until(&format!(
        "now=$(kubectl get node testbed -o jsonpath='{path}'); echo \"$now\"; [ \"$now\" = '{value}' ]"
    ));
}

#[track_caller]
pub(crate) fn has_label(cluster: &Cluster, name: &str, value: &str) {
    let name = format!("nvidia.com/{name}").replace('.', "\\.");
    shows(cluster, &format!("{{.metadata.labels.{name}}}"), value);
}

/// Waits for `STATUS/REASON`, and returns the whole condition.
#[track_caller]
fn has_condition(cluster: &Cluster, name: &str, expected: &str) -> Value {
    let it = format!(r#".status.conditions[?(@.type=="{name}")]"#);
    shows(
        cluster,
        &format!("{{{it}.status}}/{{{it}.reason}}"),
        expected,
    );
    let conditions = cluster.node()["status"]["conditions"].take();
    let mut conditions = conditions.as_array().unwrap().iter();
    conditions
        .find(|it| it["type"] == name)
        .cloned()
        .unwrap_or_default()
}

#[track_caller]
fn has_taints(cluster: &Cluster, keys: &str) {
    shows(cluster, "{.spec.taints[*].key}", keys);
}

fn writes(cluster: &Cluster) -> usize {
    let requests = cluster.agent_requests();
    requests.iter().filter(|it| it["verb"] == "patch").count()
}

fn follows_its_node_and_leaves_others_labels(cluster: &Cluster, node: &mut Simulation) {
    has_label(cluster, "gpu.product", "NVIDIA-A100-80GB-PCIe");
    has_label(cluster, "gpu.memory", "1");
    agent_says(
        cluster,
        "left alone: nvidia.com/gpu.memory=1 (gpukit finds 81920)",
    );
    cluster
        .sh("kubectl label node testbed nvidia.com/gpu.memory- nvidia.com/gpu.count-")
        .ok();
    has_label(cluster, "gpu.memory", "81920");
    has_label(cluster, "gpu.count", "8");

    let mut pod = cluster.pod("train", &[("gpu", 7)]);
    pod["spec"]["nodeSelector"] = json!({"nvidia.com/gpu.family": "ampere"});
    pod["spec"]["runtimeClassName"] = json!("nvidia");
    let choose = |name| {
        cluster
            .sh(&format!(
                "kubectl label node testbed --overwrite nvidia.com/device-plugin.config{name}"
            ))
            .ok()
    };
    node.change(|node| node.gpus[7].set_mig(&[3, 2]));
    choose("=mig");
    has_label(cluster, "mig-3g.40gb.count", "1");
    cluster.offers(&[("gpu", 7), ("mig-2g.20gb", 1)]);
    // The named config has taken the list strategy from the default one.
    holds(&cluster.run([pod])[0], 7);
    choose("=mgi");
    agent_says(cluster, r#"no config named "mgi""#);
    cluster.offers(&[("mig-2g.20gb", 1)]);
    choose("=mig");
}

fn reports_faults(cluster: &Cluster, node: &mut Simulation) {
    has_condition(cluster, "GPUHealthy", "True/NvidiaGPUIsReady");
    let ready = has_condition(cluster, FATAL, "True/NvidiaGPUIsReady");
    // A transient fault sets nothing that deletes a node.
    node.raise_xid(1, 39, None);
    has_condition(cluster, "GPUHealthy", "False/NvidiaXID39Error");
    has_taints(cluster, "site");
    has_condition(cluster, "GPUHealthy", "True/NvidiaGPUIsReady");
    let still_ready = has_condition(cluster, FATAL, "True/NvidiaGPUIsReady");
    assert_eq!(
        still_ready["lastTransitionTime"],
        ready["lastTransitionTime"]
    );

    node.raise_xid(2, 48, None);
    let condition = has_condition(cluster, "GPUHealthy", "False/NvidiaXID48Error");
    let words = [
        "GPU 2",
        &*node.gpus[2].uuid,
        "double-bit",
        "gpukit health reset",
    ];
    assert_has(condition["message"].as_str().unwrap(), &words);
    has_condition(cluster, FATAL, "False/NvidiaXID48Error");
    has_taints(cluster, "site nvidia.com/gpu.unhealthy");
    let events = |object| {
        cluster.until(&format!(
            "kubectl describe {object} | sed -n '/^Events/,$p' | grep -B9 NvidiaXID48Error"
        ))
    };
    assert_has(
        &events("node testbed"),
        &["NvidiaXID39Error", "NvidiaGPURecovered"],
    );
    assert_has(&events("pod train"), &words);

    // A new agent starts in spite of the taint, and has nothing to write.
    let before = writes(cluster);
    cluster
        .sh("kubectl rollout restart -n kube-system daemonset/gpukit")
        .ok();
    cluster.rolled_out();
    agent_says(cluster, "the Node report is serving: 52 labels");
    assert_eq!(writes(cluster), before);
    assert_eq!(
        has_condition(cluster, "GPUHealthy", "False/NvidiaXID48Error"),
        condition
    );
    assert_eq!(events("pod train").matches("NvidiaXID48Error").count(), 1);
    cluster.delete("train");
    cluster
        .sh(&format!("{IN_AGENT} gpukit health clear 2"))
        .ok();
    has_condition(cluster, FATAL, "True/NvidiaGPUIsReady");
    has_taints(cluster, "site");
}

/// The command that runs kubectl with the agent's token.
pub(crate) fn kubectl_as_agent(cluster: &Cluster) -> String {
    let token = cluster
        .sh(&format!(
            "{IN_AGENT} cat /var/run/secrets/kubernetes.io/serviceaccount/token"
        ))
        .ok();
    format!(
        "kubectl --kubeconfig=/dev/null -s https://192.0.2.1 --certificate-authority=/etc/kubernetes/cert.pem --token={token}"
    )
}

fn is_confined_to_its_node(cluster: &Cluster) {
    for request in cluster
        .agent_requests()
        .iter()
        .filter(|it| it["verb"] != "create")
    {
        assert_eq!(request["objectRef"]["name"], "testbed", "{request}");
    }
    cluster.apply(&[json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "other"}})]);
    let as_agent = kubectl_as_agent(cluster);
    // kubectl reads a Node before it changes one.
    cluster.sh("kubectl create clusterrole get --verb=get --resource=nodes,nodes/status
        kubectl create clusterrolebinding get --clusterrole=get --serviceaccount=kube-system:gpukit").ok();
    let patch = |name: &str, patch: Value| {
        let name = name.replace('/', " --subresource=");
        sh(&format!(
            "{as_agent} patch node {name} --dry-run=server -p '{patch}'"
        ))
    };
    let label = |name: &str| json!({"metadata": {"labels": {name: "1"}}});
    let condition =
        |name: &str| json!({"status": {"conditions": [{"type": name, "status": "False"}]}});
    patch("testbed", label("nvidia.com/gpu.count")).ok();
    patch("testbed/status", condition(FATAL)).ok();
    for (name, change, words) in [
        ("other", label("nvidia.com/gpu.count"), "its own Node"),
        ("other/status", condition("GPUHealthy"), "its own Node"),
        ("testbed", label("pool"), "only the labels"),
        ("testbed/status", label(PAUSE_LABEL), "only the labels"),
        (
            "testbed",
            json!({"metadata": {"annotations": {"a": "1"}}}),
            "only the labels",
        ),
        ("testbed", json!({"spec": {"taints": []}}), "its own taint"),
        ("testbed/status", condition("Ready"), "its own conditions"),
        (
            "testbed",
            json!({"spec": {"unschedulable": true}}),
            "nothing else",
        ),
        (
            "testbed/status",
            json!({"status": {"capacity": {"a.com/b": "1"}}}),
            "nothing else",
        ),
    ] {
        patch(name, change).fails(&[words]);
    }
    let event = json!({
        "apiVersion": "v1", "kind": "Event", "metadata": {"name": "forged"}, "reportingInstance": "other",
        "involvedObject": {"kind": "Node", "name": "other"}, "source": {"component": "gpukit", "host": "other"},
    });
    write("/srv/event.json", event.to_string());
    sh(&format!(
        "{as_agent} create --validate=false -f /srv/event.json"
    ))
    .fails(&["in the name of its own Node"]);
    sh(&format!("{as_agent} get pods")).fails(&["forbidden"]);
    cluster.sh("kubectl delete node other").ok();
}

fn lets_go_of_the_driver_for_the_operator(cluster: &Cluster, node: &mut Simulation) {
    let deploy_label = |value| {
        cluster
            .sh(&format!(
                "kubectl label node testbed --overwrite {PAUSE_LABEL}={value}"
            ))
            .ok()
    };
    assert!(!nvml_users().is_empty());
    deploy_label("paused-for-driver-upgrade");
    eventually("nothing uses NVML", || nvml_users().is_empty());
    has_condition(cluster, "GPUHealthy", "Unknown/Paused");
    cluster.offers(&[("gpu", 0)]);
    // A fault counts against the node only once the pause is over.
    node.raise_xid(3, 119, None);
    has_condition(cluster, "GPUHealthy", "False/NvidiaXID119Error");
    node.change(|node| node.upgrade("590.44.01"));
    has_label(cluster, "cuda.driver.major", "");
    has_label(cluster, "gpu.count", "8");
    has_condition(cluster, FATAL, "True/NvidiaGPUIsReady");
    has_taints(cluster, "site");
    assert!(nvml_users().is_empty());
    deploy_label("true");
    has_label(cluster, "cuda.driver.major", "590");
    has_taints(cluster, "site nvidia.com/gpu.unhealthy");
    cluster
        .sh(&format!("{IN_AGENT} gpukit health clear 3"))
        .ok();
    cluster.offers(&[("gpu", 7)]);
}

fn serves_while_the_api_server_refuses_or_is_down(cluster: &Cluster, node: &mut Simulation) {
    let binding = cluster
        .sh("kubectl get clusterrolebinding gpukit.kube-system -o json")
        .json();
    cluster
        .sh(&format!(
            "kubectl delete clusterrolebinding gpukit.kube-system; kubectl delete pod {AGENT}"
        ))
        .ok();
    let said = agent_says(cluster, "nvidia.com/mig-2g.20gb has 1 of 1 allocatable");
    assert_has(&said, &["cannot watch the Node testbed", "forbidden"]);
    node.raise_xid(4, 79, None);
    cluster.offers(&[("gpu", 6)]);
    holds(
        &cluster.run([cluster.pod("slice", &[("mig-2g.20gb", 1)])])[0],
        1,
    );
    write("/srv/binding.json", binding.to_string());
    cluster.sh("kubectl create -f /srv/binding.json").ok();
    has_condition(cluster, FATAL, "False/NvidiaXID79Error");
    cluster.until("kubectl describe node testbed | grep 'Warning.*NvidiaXID79Error'");

    // While it is down, the kubelet still learns of a fault, and the agent stays ready.
    sh("systemctl kill -s KILL apiserver; systemctl stop apiserver").ok();
    node.raise_xid(5, 48, None);
    cluster.until(r#"grep 'nvidia.com/gpu" total' "$TESTBED_LOGS/kubelet.log" | tail -n 1 | grep healthyCount=5"#);
    let ask = "nsenter -a -t $(pgrep -of '^gpukit agent') gpukit raw --uri /readyz >/srv/said";
    cluster.until(&format!(
        "{ask}; grep 'the Node watch is not serving' /srv/said"
    ));
    sh("systemctl start apiserver").ok();
    cluster.until("kubectl describe node testbed | grep 'GPUHealthy .*GPU 5'");
}

#[test]
fn the_agent_keeps_its_node_true_and_touches_nothing_else() {
    sandboxed(Sandbox::plain().kubernetes(Part::Forky), || {
        let mut node = Node::default().install();
        let cluster = Cluster::start("");
        cluster
            .sh("kubectl label node testbed nvidia.com/gpu.memory=1
            kubectl taint node testbed site=a:PreferNoSchedule")
            .ok();
        deploy(json!({
            "configs": {"mig": {"flags": {"migStrategy": "mixed"}}},
            "api": {"fatalCondition": FATAL, "fatalTaint": true},
            "health": {"quietPeriod": "3s", "probeInterval": "1s"},
            "runtimeClass": {"create": true},
        }));
        follows_its_node_and_leaves_others_labels(&cluster, &mut node);
        reports_faults(&cluster, &mut node);
        is_confined_to_its_node(&cluster);
        lets_go_of_the_driver_for_the_operator(&cluster, &mut node);
        serves_while_the_api_server_refuses_or_is_down(&cluster, &mut node);

        cluster.sh("helm uninstall -n kube-system gpukit").ok();
        has_taints(&cluster, "site");
        has_condition(&cluster, "GPUHealthy", "/");
        has_condition(&cluster, FATAL, "/");
        let labels = cluster.node()["metadata"]["labels"].take();
        let left = labels
            .as_object()
            .unwrap()
            .keys()
            .filter(|name| name.starts_with("nvidia"));
        assert_eq!(
            Vec::from_iter(left),
            [
                "nvidia.com/device-plugin.config",
                PAUSE_LABEL,
                "nvidia.com/gpu.present"
            ]
        );
        assert!(
            !cluster
                .sh("kubectl get clusterroles")
                .ok()
                .contains("gpukit")
        );
    });
}

#[test]
fn no_pod_is_lost_to_an_upgrade_or_to_a_reboot_with_an_agent_on_the_host() {
    sandboxed(Sandbox::plain().kubernetes(Part::Forky), || {
        let mut node = Node::default().with_gpus(0).install();
        let cluster = Cluster::start("");
        cluster
            .sh("kubectl label node testbed nvidia.com/gpu.present-")
            .ok();
        deploy(json!({"allNodes": true}));
        cluster.rolled_out();
        agent_says(&cluster, "it is idle");
        has_condition(&cluster, "GPUHealthy", "/");
        node.change(|node| node.gpus = (0..8).map(Gpu::new).collect());
        cluster.offers(&[("gpu", 8)]);
        has_label(&cluster, "gpu.count", "8");

        // A gap of a millisecond would seldom meet a pod, but the kubelet logs each one.
        let gaps = r#"grep -c 'Endpoint became unhealthy' "$TESTBED_LOGS/kubelet.log" || :"#;
        let churn = cluster.churn(&cluster.pod("", &[("gpu", 1)]), || {
            for labels in [true, false] {
                deploy(json!({"allNodes": true, "api": {"labels": labels}, "podLabels": {"labels": labels.to_string()}}));
                cluster.rolled_out();
                agent_says(&cluster, "nvidia.com/gpu has 8 of 8 allocatable");
            }
        });
        assert!(churn.lost.is_empty() && churn.succeeded > 4, "{churn:?}");
        assert_eq!(cluster.sh(gaps).ok(), "0");
        has_label(&cluster, "gpu.count", "");
        has_condition(&cluster, "GPUHealthy", "True/NvidiaGPUIsReady");

        // The kubelet must still notice the end of an agent that has taken over.
        let [before] = cluster.run([cluster.pod("kept", &[("gpu", 2)])]);
        // Like a rollback to release 0.1.0, this takes the service account away.
        deploy(json!({"allNodes": true, "api": {"enabled": false}}));
        cluster.rolled_out();
        cluster.sh("helm rollback -n kube-system gpukit").ok();
        cluster.rolled_out();
        cluster
            .sh("kubectl delete daemonset -n kube-system gpukit")
            .ok();
        cluster.offers(&[("gpu", 0)]);
        has_condition(&cluster, "GPUHealthy", "Unknown/AgentStopped");

        install_product("/usr/bin");
        write(
            "/etc/plugin.yaml",
            "flags: {plugin: {deviceListStrategy: cdi-cri}}",
        );
        cluster.reboot("systemd-run --service-type=notify gpukit agent --device-plugin-config /etc/plugin.yaml");
        cluster.until("kubectl get pod kept -o jsonpath='{.status.containerStatuses[0].restartCount}{.status.reason}' | grep '[1A-Z]'");
        assert_eq!(holds(&cluster.probe("kept"), 2), holds(&before, 2));
    });
}
