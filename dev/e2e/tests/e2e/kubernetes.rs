//! The Helm chart on real Kubernetes and containerd. The node has nothing of ours but the image.

use gpukit_e2e::*;

use crate::common::{assert_has, minors};
use crate::holders_fixture::holders;
use crate::metrics_fixture::{AGENT as AGENT_ADDRESS, metrics_with, values};

pub(crate) const AGENT: &str = "-n kube-system -l app.kubernetes.io/name=gpukit";
pub(crate) const IN_AGENT: &str = "kubectl exec -n kube-system daemonset/gpukit --";

/// Waits until the agent's answer to its readiness probe has these words, and returns it.
#[track_caller]
pub(crate) fn agent_says(cluster: &Cluster, words: &str) -> String {
    cluster.until(&format!(
        "said=$({IN_AGENT} gpukit raw --uri /readyz 2>&1) || :; echo \"$said\"; echo \"$said\" | grep -qF '{words}'"
    ))
}

/// Asserts that the pod has this many GPUs and the driver, and returns the GPUs' minors.
#[track_caller]
pub(crate) fn holds(report: &Report, count: usize) -> Vec<u32> {
    assert_eq!(report.gpu_minors().len(), count, "{report:#?}");
    assert!(report.opens("/dev/nvidiactl") && report.opens("/dev/nvidia-uvm"));
    assert!(
        report
            .library("libcuda.so.1")
            .identity
            .starts_with("libcuda.so.")
    );
    report.gpu_minors()
}

#[track_caller]
pub(crate) fn holds_nothing(report: &Report) {
    assert!(
        report.gpu_minors().is_empty() && report.nodes.is_empty(),
        "{report:#?}"
    );
    assert!(!report.loads("libcuda.so.1"));
}

fn sorted(mut minors: Vec<u32>) -> Vec<u32> {
    minors.sort_unstable();
    minors
}

fn agent_uid(cluster: &Cluster) -> String {
    cluster
        .sh(&format!(
            "kubectl get pods {AGENT} -o jsonpath='{{.items[*].metadata.uid}}'"
        ))
        .ok()
}

/// Waits until the kubelet has had a new registration, so that what it offers is not left over.
fn until_registered_again(cluster: &Cluster, disturb: &str) {
    let count = r#"grep -c 'Got registration request' "$TESTBED_LOGS/kubelet.log""#;
    let before = cluster.sh(count).ok();
    cluster.sh(disturb).ok();
    cluster.until(&format!("[ $({count}) -gt {before} ]"));
}

/// The pods `two` and `five` run, the latter on `gpu`, and one GPU is lost.
fn shows_pods_and_cordons(cluster: &Cluster, node: &mut Simulation, gpu: usize) {
    let scrape = format!("{IN_AGENT} busybox wget -qO- http://127.0.0.1:9400/metrics");
    let id = "kubectl get pod five -o jsonpath='{.status.containerStatuses[0].containerID}'";
    let id = cluster.until(&format!("{id} | grep -o '[0-9a-f]\\{{64\\}}'"));
    let pid = sh(&format!(
        "ctr task ls | awk '$1 == \"{id}\" {{ print $2 }}'"
    ))
    .ok();
    node.change(|node| {
        node.gpus[gpu].processes = vec![GpuProcess::new(pid.parse().unwrap(), 2, 75)]
    });
    let labels =
        format!(r#"gpu="{gpu}",container_id="{id}",name="main",pod="five",namespace="default""#);
    cluster.until(&format!("{scrape} | grep -F '{labels}}} 0.75'"));
    let metrics = cluster.sh(&scrape).ok();
    assert_has(
        &metrics,
        &[
            &format!("{labels}}} 2097152"),
            r#"gpukit_holders_warnings{node="testbed"} 0"#,
        ],
    );
    assert_eq!(
        values(&metrics, "DCGM_FI_DEV_GPU_TEMP", &[r#"pod="two""#]).len(),
        2
    );
    let report = cluster.sh(&format!("{IN_AGENT} gpukit ps --json")).json();
    assert_eq!(holders(&report, "pod").concat().matches("five").count(), 5);
    assert_has(&holders(&report, "image")[0], &["localhost/"]);

    // NVIDIA's name for the exporter, with labels from the API server.
    cluster
        .sh(
            "kubectl label pod two app.kubernetes.io/name=trainer gpu=many
        kubectl create clusterrole pods --verb=list --resource=pods
        kubectl create clusterrolebinding pods --clusterrole=pods --serviceaccount=default:default",
        )
        .ok();
    let variables = [
        ("NODE_NAME", "testbed"),
        ("KUBERNETES_SERVICE_HOST", "192.0.2.1"),
    ];
    cluster.apply(&[json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"name": "exporter"},
        "spec": {
            "hostNetwork": true,
            "containers": [{
                "name": "main", "image": PRODUCT_IMAGE, "securityContext": {"privileged": true},
                "args": ["dcgm-exporter", "-k", "--kubernetes-enable-pod-labels", "-a", AGENT_ADDRESS],
                "env": variables.map(|(name, value)| json!({"name": name, "value": value})),
                "volumeMounts": [{"name": "host", "mountPath": "/host"}, {"name": "pods", "mountPath": "/var/lib/kubelet/pod-resources"}],
            }],
            "volumes": [{"name": "host", "hostPath": {"path": "/"}}, {"name": "pods", "hostPath": {"path": "/var/lib/kubelet/pod-resources"}}],
        },
    })]);
    let labelled = metrics_with(
        AGENT_ADDRESS,
        r#"pod="two",app_kubernetes_io_name="trainer",pod_label_gpu="many"}"#,
    );
    // Without hostPID it does not guess whose the process is.
    assert!(values(&labelled, "gpukit_container_gpu_memory_used_bytes", &[]).is_empty());

    cluster.sh(&format!("{IN_AGENT} gpukit cordon {gpu}")).ok();
    cluster.offers(&[("gpu", 6)]);
    holds(&cluster.probe("five"), 5);
    sh(&format!(
        "{}/gpukit uncordon {gpu}",
        build_product().display()
    ))
    .ok();
    cluster.offers(&[("gpu", 7)]);
}

#[test]
fn the_chart_serves_gpus_through_faults_restarts_an_upgrade_and_its_removal() {
    sandboxed(Sandbox::plain().kubernetes(Part::Forky), || {
        let mut node = Node::default().install();
        let cluster = Cluster::start("");
        let engine =
            "systemctl show -p MainPID containerd; find /etc/containerd -type f | xargs cksum";
        let engine_before = sh(engine).ok();
        let health = json!({"quietPeriod": "10s", "probeInterval": "1s"});
        deploy(json!({"health": health}));
        cluster.offers(&[("gpu", 8)]);

        // Each pod gets its own GPUs, and the image's NVIDIA_VISIBLE_DEVICES=all adds none.
        let [two, six, plain] = cluster.run([
            cluster.pod("two", &[("gpu", 2)]),
            cluster.pod("six", &[("gpu", 6)]),
            cluster.pod("plain", &[]),
        ]);
        let kept = holds(&two, 2);
        assert_eq!(
            sorted([kept.clone(), holds(&six, 6)].concat()),
            minors(&node, 0..8)
        );
        holds_nothing(&plain);
        assert_eq!(plain.env["NVIDIA_VISIBLE_DEVICES"], "all");
        cluster.apply(&[cluster.pod("ninth", &[("gpu", 1)])]);
        cluster.until("kubectl describe pod ninth | grep 'Insufficient nvidia.com/gpu'");
        cluster.delete("ninth six plain");
        assert_eq!(sh(engine).ok(), engine_before);

        // A transient fault clears by itself, and a fatal one stays.
        let free: Vec<_> = (0..8)
            .filter(|&index| !kept.contains(&node.gpus[index].minor))
            .collect();
        node.raise_xid(free[0], 48, None);
        node.raise_xid(free[1], 39, None);
        cluster.offers(&[("gpu", 6)]);
        cluster.offers(&[("gpu", 7)]);

        until_registered_again(&cluster, "systemctl restart kubelet");
        cluster.offers(&[("gpu", 7)]);
        sh("systemctl restart containerd; systemctl daemon-reload").ok();
        // With the kernel's log gone, only the agent's own record has the fault.
        write("/dev/kmsg", "");
        until_registered_again(&cluster, &format!("kubectl delete pod {AGENT}"));
        agent_says(&cluster, "nvidia.com/gpu has 7 of 8 allocatable");
        cluster.offers(&[("gpu", 7)]);
        let [five] = cluster.run([cluster.pod("five", &[("gpu", 5)])]);
        assert_eq!(holds(&five, 5), minors(&node, free[1..].iter().copied()));
        cluster.delete("five");
        cluster
            .sh(&format!("{IN_AGENT} gpukit test"))
            .fails(&["may have 256", "resources.limits"]);
        // The node has no gpukit of its own, so doctor's remedies must work through the pod.
        let said = cluster.sh(&format!("{IN_AGENT} gpukit doctor")).stdout;
        assert!(
            said.contains(" 1 fail") && !said.contains("gpukit install"),
            "{said}"
        );
        let remedy = said
            .split('`')
            .find(|part| part.contains("gpukit health reset"));
        cluster
            .sh(&remedy.unwrap().replace("NAMESPACE", "kube-system"))
            .ok();
        cluster.offers(&[("gpu", 8)]);

        // A GPU falls off the bus. The others are served, also by the agent that an upgrade starts.
        node.change(|node| node.gpus[free[5]].lost = true);
        node.raise_xid(free[5], 79, None);
        cluster.offers(&[("gpu", 7)]);
        let old_agent = agent_uid(&cluster);
        sh(&format!(
            "ctr images tag {PRODUCT_IMAGE} localhost/gpukit:next"
        ))
        .ok();
        deploy(json!({"health": health, "image": {"tag": "next"}, "metrics": {"enabled": true}}));
        cluster.rolled_out();
        assert_ne!(agent_uid(&cluster), old_agent);
        cluster.offers(&[("gpu", 7)]);
        let [five] = cluster.run([cluster.pod("five", &[("gpu", 5)])]);
        assert_eq!(holds(&five, 5), minors(&node, free[..5].iter().copied()));
        shows_pods_and_cordons(&cluster, &mut node, free[0]);

        cluster.sh("helm uninstall -n kube-system gpukit").ok();
        cluster.offers(&[("gpu", 0)]);
        let [plain] = cluster.run([cluster.pod("plain", &[])]);
        holds_nothing(&plain);
        // The first pod has run through all of this.
        assert_eq!(holds(&cluster.probe("two"), 2), kept);
        let restarts =
            "kubectl get pod two -o jsonpath='{.status.containerStatuses[0].restartCount}'";
        assert_eq!(cluster.sh(restarts).ok(), "0");
        assert_eq!(
            cluster
                .sh("ls /var/lib/kubelet/device-plugins/*.sock")
                .ok()
                .lines()
                .count(),
            1
        );
    });
}

#[test]
fn the_chart_serves_mig_shares_and_monitors_from_a_driver_container() {
    sandboxed(Sandbox::plain().kubernetes(Part::Forky), || {
        let mut node = Node::default()
            .with_gpus(3)
            .with_mig(0, &[3, 2, 1])
            .with_driver_container()
            .install();
        let files = node.driver.files.clone();
        node.change(|node| node.driver.files = Files::Absent);
        let cluster = Cluster::start("");
        let mut values = json!({
            "config": {"flags": {"migStrategy": "mixed"}},
            "driverRoot": "/run/nvidia/driver",
            "health": {"probeInterval": "1s"},
            "nri": {"enabled": true, "namespaces": ["monitoring"]},
        });
        deploy(values.clone());
        // The driver comes after the agent.
        agent_says(&cluster, "the device plugin is not serving");
        node.change(|node| node.driver.files = files);
        let slices = [("mig-3g.40gb", 1), ("mig-2g.20gb", 1), ("mig-1g.10gb", 1)];
        cluster.offers(&[&slices[..], &[("gpu", 2)]].concat());
        agent_says(&cluster, "the NRI plugin is serving");

        cluster.sh("kubectl create namespace monitoring").ok();
        cluster.until("kubectl get -n monitoring serviceaccount default");
        let annotated = |name, namespace| {
            let mut pod = cluster.pod(name, &[]);
            pod["metadata"]["namespace"] = json!(namespace);
            pod["metadata"]["annotations"] =
                json!({"nvidia.cdi.k8s.io/container.main": "k8s.device-plugin.nvidia.com/gpu=all"});
            pod
        };
        let [slice, monitor, outsider] = cluster.run([
            cluster.pod("slice", &slices[1..2]),
            annotated("monitor", "monitoring"),
            annotated("outsider", "default"),
        ]);
        let gpu = &node.gpus[0];
        assert_eq!(holds(&slice, 1), [gpu.minor]);
        assert_eq!(
            crate::common::capability_minors(&slice),
            gpu.cap_minors(&gpu.mig_devices()[1])
        );
        assert_eq!(holds(&monitor, 3), minors(&node, 0..3));
        holds_nothing(&outsider);

        // One GPU is shared from now on. The running agent follows its ConfigMap.
        let agent = agent_uid(&cluster);
        let share = json!({"name": "nvidia.com/gpu", "rename": "nvidia.com/gpu.shared", "devices": [1], "replicas": 4});
        values["config"]["sharing"] = json!({"timeSlicing": {"resources": [share]}});
        deploy(values);
        cluster.offers(&[("gpu", 1), ("gpu.shared", 4)]);
        assert_eq!(agent_uid(&cluster), agent);
        sh("systemctl restart containerd").ok();
        cluster.until(&format!(
            "[ $(kubectl logs {AGENT} --tail=-1 | grep -c 'NRI plugin is serving') = 2 ]"
        ));
        let [first, second, whole, monitor] = cluster.run([
            cluster.pod("first", &[("gpu.shared", 1)]),
            cluster.pod("second", &[("gpu.shared", 1)]),
            cluster.pod("whole", &[("gpu", 1)]),
            annotated("later", "monitoring"),
        ]);
        let held = [first, second, whole].map(|report| holds(&report, 1));
        assert_eq!(held, [1, 1, 2].map(|index| minors(&node, [index])));
        holds(&monitor, 3);
        node.raise_xid(1, 48, None);
        cluster.offers(&[("gpu", 1), ("gpu.shared", 0)]);

        // After a reboot the monitoring pods start before the agent, and are restarted with GPUs.
        cluster.delete("first second whole slice");
        node.change(|node| node.nvml = Nvml::Slow(std::time::Duration::from_secs(1)));
        cluster.reboot("");
        for pod in ["monitor", "later"] {
            let pod = format!("{pod} --namespace monitoring");
            cluster.until(&format!("kubectl exec {pod} -- test -e /dev/nvidiactl"));
            holds(&cluster.probe(&pod), 3);
        }
        holds_nothing(&cluster.probe("outsider"));
        let restarts =
            "kubectl get pod outsider -o jsonpath='{.status.containerStatuses[0].restartCount}'";
        cluster.until(&format!("[ $({restarts}) = 1 ]"));
    });
}
