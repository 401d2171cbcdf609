//! Our image in pods shaped like the GPU Operator's, and the chart on nodes that have our runtime.
//! The Operator itself does not run: its image comes only from a registry.

use gpukit_e2e::*;

use crate::common::{DRIVER_READY, assert_has};
use crate::kubernetes::{agent_says, holds, holds_nothing};

const TOOLKIT_CONFIG: &str =
    "/usr/local/nvidia/toolkit/.config/nvidia-container-runtime/config.toml";
const VALIDATED_HOST_DRIVER: &str = "IS_HOST_DRIVER=true
NVIDIA_DRIVER_ROOT=/
DRIVER_ROOT_CTR_PATH=/host
NVIDIA_DEV_ROOT=/
DEV_ROOT_CTR_PATH=/host
";

/// A privileged DaemonSet that takes in the validator's variables and runs `program`. Each of
/// `mounts` is a path of the host, or `HOST:CONTAINER`.
fn operand(program: &str, env: &[(&str, &str)], mounts: &[&str]) -> Value {
    let common = [
        "/:/host",
        "/run/nvidia/driver:/driver-root",
        "/run/nvidia/validations",
        "/var/run/cdi",
    ];
    let (mut volumes, mut volume_mounts) = (Vec::new(), Vec::new());
    for (number, mount) in common.iter().chain(mounts).enumerate() {
        let (host, container) = mount.split_once(':').unwrap_or((mount, mount));
        let name = format!("directory-{number}");
        volumes
            .push(json!({"name": name, "hostPath": {"path": host, "type": "DirectoryOrCreate"}}));
        volume_mounts.push(json!({"name": name, "mountPath": container, "readOnly": host == "/"}));
    }
    let env = env
        .iter()
        .map(|(name, value)| json!({"name": name, "value": value}));
    json!({
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": program},
        "spec": {
            "selector": {"matchLabels": {"app": program}},
            "template": {
                "metadata": {"labels": {"app": program}},
                "spec": {
                    "hostPID": program == "nvidia-toolkit",
                    "volumes": volumes,
                    "containers": [{
                        "name": "main",
                        "image": PRODUCT_IMAGE,
                        "command": ["/bin/sh", "-c", format!("set -a; . {DRIVER_READY}; exec {program}")],
                        "env": Value::from_iter(env),
                        "securityContext": {"privileged": true},
                        "volumeMounts": volume_mounts,
                    }],
                },
            },
        },
    })
}

/// Unless `more` says otherwise, the Operator's CDI is switched off, which makes our runtime containerd's default.
fn toolkit(more: &[(&str, &str)]) -> Value {
    let env = [
        ("ROOT", "/usr/local/nvidia"),
        ("NVIDIA_VISIBLE_DEVICES", "void"),
        ("RUNTIME", "containerd"),
        ("CONTAINERD_RUNTIME_CLASS", "nvidia"),
        ("RUNTIME_CONFIG", "/runtime/config-dir/config.toml"),
        (
            "RUNTIME_DROP_IN_CONFIG",
            "/runtime/config-dir.d/99-nvidia.toml",
        ),
        (
            "RUNTIME_DROP_IN_CONFIG_HOST_PATH",
            "/etc/containerd/conf.d/99-nvidia.toml",
        ),
        ("RUNTIME_SOCKET", "/runtime/sock-dir/containerd.sock"),
    ];
    let mounts = [
        "/run/nvidia/toolkit",
        "/usr/local/nvidia",
        "/etc/containerd:/runtime/config-dir",
        "/etc/containerd/conf.d:/runtime/config-dir.d",
        "/run/containerd:/runtime/sock-dir",
    ];
    operand("nvidia-toolkit", &[&env, more].concat(), &mounts)
}

fn until_toolkit_is_ready(cluster: &Cluster) {
    cluster.until("kubectl exec daemonset/nvidia-toolkit -- nvidia-toolkit --check-ready");
}

fn privileged(mut pod: Value) -> Value {
    pod["spec"]["containers"][0]["securityContext"] = json!({"privileged": true});
    pod
}

fn listing_by(strategy: &str) -> Value {
    json!({"config": {"flags": {"plugin": {"deviceListStrategy": strategy}}}})
}

#[test]
fn the_toolkits_pod_repairs_a_node_whose_default_runtime_has_lost_its_config() {
    sandboxed(Sandbox::plain().kubernetes(Part::Forky), || {
        let _node = Node::default().install();
        write(DRIVER_READY, VALIDATED_HOST_DRIVER);
        let cluster = Cluster::start("");
        let trusting = (
            "ACCEPT_NVIDIA_VISIBLE_DEVICES_ENVVAR_WHEN_UNPRIVILEGED",
            "true",
        );
        cluster.apply(&[toolkit(&[trusting])]);
        until_toolkit_is_ready(&cluster);
        let env = [
            ("PASS_DEVICE_SPECS", "true"),
            ("FAIL_ON_INIT_ERROR", "true"),
            ("DEVICE_LIST_STRATEGY", "envvar"),
            ("DEVICE_ID_STRATEGY", "uuid"),
            ("NVIDIA_VISIBLE_DEVICES", "all"),
            ("NVIDIA_DRIVER_CAPABILITIES", "all"),
            ("MPS_ROOT", "/run/nvidia/mps"),
        ];
        cluster.apply(&[operand(
            "nvidia-device-plugin",
            &env,
            &["/var/lib/kubelet/device-plugins"],
        )]);
        cluster.offers(&[("gpu", 8)]);
        let [before] = cluster.run([cluster.pod("before", &[("gpu", 2)])]);
        let kept = holds(&before, 2);
        assert!(before.env["NVIDIA_VISIBLE_DEVICES"] != "all");
        let config = read(TOOLKIT_CONFIG);

        // A running toolkit's pod would repair the file at once, so it is kept away for now.
        let select = |selector: &str| {
            let patch = format!(
                r#"{{"spec": {{"template": {{"spec": {{"nodeSelector": {selector}}}}}}}}}"#
            );
            cluster
                .sh(&format!(
                    "kubectl patch daemonset nvidia-toolkit -p '{patch}'"
                ))
                .ok();
        };
        select(r#"{"away": "true"}"#);
        cluster.until(r#"[ -z "$(kubectl get pod -l app=nvidia-toolkit -o name)" ]"#);
        std::fs::remove_file(TOOLKIT_CONFIG).unwrap();

        let mut ordinary = cluster.pod("ordinary", &[]);
        ordinary["spec"]["containers"][0]["env"] =
            json!([{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]);
        cluster.apply(&[cluster.pod("waiting", &[("gpu", 2)])]);
        let [ordinary] = cluster.run([ordinary]);
        holds_nothing(&ordinary);
        let refusal = cluster.until("kubectl describe pod waiting | grep config.toml");
        assert_has(&refusal, &[TOOLKIT_CONFIG]);

        // From here on, only the API server is used.
        select("null");
        until_toolkit_is_ready(&cluster);
        let repaired = cluster.sh(&format!(
            "kubectl exec daemonset/nvidia-toolkit -- cat {TOOLKIT_CONFIG}"
        ));
        assert_eq!(repaired.ok(), config.trim_end());
        let other = holds(&cluster.probe("waiting"), 2);
        assert!(other.iter().all(|minor| !kept.contains(minor)));
        assert_eq!(holds(&cluster.probe("before"), 2), kept);

        // This runtime is told to trust the variable, which the chart cannot undo. So its agent warns.
        cluster
            .sh("kubectl delete daemonset nvidia-device-plugin --cascade=foreground")
            .ok();
        deploy(json!({}));
        agent_says(
            &cluster,
            "a pod that asks for no GPU gets those that its image names",
        );
    });
}

#[test]
fn the_chart_says_when_cdi_is_off_and_serves_by_the_other_list_strategies() {
    sandboxed(Sandbox::plain().kubernetes(Part::Trixie), || {
        let _node = Node::default().install();
        write(DRIVER_READY, VALIDATED_HOST_DRIVER);
        let cluster = Cluster::start("sed -i /enable_cdi/d /etc/containerd/config.toml");
        deploy(listing_by("cdi-annotations"));
        cluster.apply(&[cluster.pod("annotated", &[("gpu", 2)])]);
        let why = cluster.until(
            "kubectl describe pod -n kube-system | grep 'Readiness probe failed.*ignores CDI'",
        );
        assert_has(&why, &["containerd 1.7", "enable_cdi"]);
        cluster.until("kubectl describe pod annotated | grep 'Insufficient nvidia.com/gpu'");
        cluster.delete("annotated");

        // The toolkit's pod turns CDI on, makes our runtime the default, and has it trust only
        // what a device plugin or a privileged pod asks for.
        cluster.apply(&[toolkit(&[
            ("RUNTIME_ENABLE_CDI", "true"),
            (
                "ACCEPT_NVIDIA_VISIBLE_DEVICES_ENVVAR_WHEN_UNPRIVILEGED",
                "false",
            ),
            ("ACCEPT_NVIDIA_VISIBLE_DEVICES_AS_VOLUME_MOUNTS", "true"),
        ])]);
        until_toolkit_is_ready(&cluster);
        let serving = "nvidia.com/gpu has 8 of 8 allocatable";
        agent_says(&cluster, serving);
        // After a restart of containerd 1.7 the kubelet may remake older pods, and it rejects a GPU
        // pod that comes while the agent is away. A new agent's pod is left alone.
        cluster.sh("kubectl delete pods -n kube-system --all").ok();
        agent_says(&cluster, serving);
        let [annotated] = cluster.run([cluster.pod("annotated", &[("gpu", 2)])]);
        let annotated = holds(&annotated, 2);

        deploy(listing_by("volume-mounts"));
        cluster.until("kubectl logs -n kube-system daemonset/gpukit | grep 'config has changed'");
        let [mounted, plain, monitor] = cluster.run([
            cluster.pod("mounted", &[("gpu", 2)]),
            cluster.pod("plain", &[]),
            privileged(cluster.pod("monitor", &[])),
        ]);
        assert!(
            holds(&mounted, 2)
                .iter()
                .all(|minor| !annotated.contains(minor))
        );
        let requests = cluster.sh("kubectl exec mounted -- ls /var/run/nvidia-container-devices");
        assert_eq!(requests.ok().lines().count(), 2);
        holds_nothing(&plain);
        assert_eq!(
            monitor
                .nodes
                .keys()
                .filter(|path| path.len() == "/dev/nvidia0".len())
                .count(),
            8
        );
        monitor.library("libcuda.so.1");

        // This runtime would ignore the variable, and the agent knows.
        deploy(listing_by("envvar"));
        agent_says(
            &cluster,
            "the runtime will not give pods the GPUs that are listed by envvar",
        );
    });
}

/// Adds what the Operator does for its default CDI, and for `devicePlugin.config`.
fn with_class_and_configs(mut daemon_set: Value, program: &str) -> Value {
    let pod = &mut daemon_set["spec"]["template"]["spec"];
    let mounts = [
        json!({"name": "configs", "mountPath": "/available-configs"}),
        json!({"name": "config", "mountPath": "/config"}),
    ];
    let from_pod =
        |name, path| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
    let manager = |name, more: &[(&str, &str)]| {
        let env = [
            ("KUBECONFIG", ""),
            ("CONFIG_FILE_SRCDIR", "/available-configs"),
            ("CONFIG_FILE_DST", "/config/config.yaml"),
            ("DEFAULT_CONFIG", ""),
            ("FALLBACK_STRATEGIES", "empty"),
        ];
        let env = env
            .iter()
            .chain(more)
            .map(|(name, value)| json!({"name": name, "value": value}));
        let env = Value::from_iter(env.chain([from_pod("NODE_NAME", "spec.nodeName")]));
        json!({"name": name, "image": PRODUCT_IMAGE, "command": ["config-manager"], "env": env, "volumeMounts": mounts})
    };
    let once = [
        ("ONESHOT", "true"),
        ("SEND_SIGNAL", "false"),
        ("SIGNAL", ""),
        ("PROCESS_TO_SIGNAL", ""),
    ];
    pod["initContainers"] = json!([manager("init", &once)]);
    pod["runtimeClassName"] = json!("nvidia");
    pod["shareProcessNamespace"] = json!(true);
    let extend =
        |list: &mut Value, more: &[Value]| list.as_array_mut().unwrap().extend_from_slice(more);
    let volumes = [
        json!({"name": "configs", "configMap": {"name": "configs"}}),
        json!({"name": "config", "emptyDir": {}}),
    ];
    extend(&mut pod["volumes"], &volumes);
    extend(&mut pod["containers"][0]["volumeMounts"], &mounts);
    let env = [
        json!({"name": "CONFIG_FILE", "value": "/config/config.yaml"}),
        from_pod("NODE_NAME", "spec.nodeName"),
        from_pod("POD_NAME", "metadata.name"),
    ];
    extend(&mut pod["containers"][0]["env"], &env);
    let sidecar = manager(
        "sidecar",
        &[
            ("ONESHOT", "false"),
            ("SIGNAL", "1"),
            ("PROCESS_TO_SIGNAL", program),
        ],
    );
    extend(&mut pod["containers"], &[sidecar]);
    daemon_set
}

#[test]
fn the_operators_default_pods_serve_by_cdi_and_follow_a_named_config() {
    sandboxed(Sandbox::plain().kubernetes(Part::Forky), || {
        let _node = Node::default().install();
        write(DRIVER_READY, VALIDATED_HOST_DRIVER);
        let cluster = Cluster::start("");
        let open = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
        cluster.apply(&[
            toolkit(&[
                ("CDI_ENABLED", "true"),
                ("NVIDIA_RUNTIME_SET_AS_DEFAULT", "false"),
                ("NVIDIA_CONTAINER_RUNTIME_MODE", "cdi"),
                ("NVIDIA_CONTAINER_RUNTIME_MODES_CDI_DEFAULT_KIND", "management.nvidia.com/gpu"),
            ]),
            json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}, "handler": "nvidia"}),
            json!({
                "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
                "metadata": {"name": "nodefeatures.nfd.k8s-sigs.io", "annotations": {"api-approved.kubernetes.io": "unapproved"}},
                "spec": {
                    "group": "nfd.k8s-sigs.io", "scope": "Namespaced", "names": {"kind": "NodeFeature", "plural": "nodefeatures"},
                    "versions": [{"name": "v1alpha1", "served": true, "storage": true, "schema": {"openAPIV3Schema": open}}],
                },
            }),
        ]);
        cluster.until("kubectl get nodefeatures");
        cluster.sh("kubectl create configmap configs --from-literal=shared='sharing: {timeSlicing: {resources: [{name: gpu, replicas: 2}]}}'
            kubectl create clusterrole nodes --verb=get,list,watch --resource=nodes
            kubectl create clusterrole features --verb=get,list,watch,create,update --resource=nodefeatures
            kubectl create clusterrole pods --verb=get --resource=pods
            for role in nodes features pods; do
                kubectl create clusterrolebinding $role --clusterrole=$role --serviceaccount=default:default
            done").ok();
        until_toolkit_is_ready(&cluster);

        let env = [
            ("PASS_DEVICE_SPECS", "true"),
            ("DEVICE_LIST_STRATEGY", "cdi-annotations,cdi-cri"),
            (
                "NVIDIA_CDI_HOOK_PATH",
                "/usr/local/nvidia/toolkit/nvidia-cdi-hook",
            ),
            ("NVIDIA_VISIBLE_DEVICES", "all"),
        ];
        let plugin = operand(
            "nvidia-device-plugin",
            &env,
            &["/var/lib/kubelet/device-plugins"],
        );
        // The Operator mounts no driver into this pod, so `gfd.env` must ask the runtime for it.
        let mut labeller = operand(
            "gpu-feature-discovery",
            &[("GFD_SLEEP_INTERVAL", "60s")],
            &["/.testbed/sim"],
        );
        let main = &mut labeller["spec"]["template"]["spec"]["containers"][0];
        main["command"] = json!(["gpu-feature-discovery"]);
        main["volumeMounts"]
            .as_array_mut()
            .unwrap()
            .retain(|mount| mount["mountPath"] == "/.testbed/sim");
        main["env"]
            .as_array_mut()
            .unwrap()
            .push(json!({"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}));
        cluster.apply(&[
            with_class_and_configs(plugin, "nvidia-device-plugin"),
            with_class_and_configs(labeller, "gpu-feature-discovery"),
        ]);
        let feature = |words: &str| {
            cluster.until(&format!("kubectl get nodefeature nvidia-features-for-testbed -o yaml | tee /dev/stderr | grep -F '{words}'"));
            cluster
                .sh("kubectl get nodefeature nvidia-features-for-testbed -o json")
                .json()
        };
        let metadata = feature("gpu.product: NVIDIA-A100-80GB-PCIe")["metadata"].take();
        assert_eq!(
            metadata["labels"]["nfd.node.kubernetes.io/node-name"],
            "testbed"
        );
        assert_eq!(
            [0, 1].map(|it| metadata["ownerReferences"][it]["kind"].clone()),
            ["DaemonSet", "Pod"]
        );
        cluster.offers(&[("gpu", 8)]);
        let mut classed = cluster.pod("classed", &[("gpu", 3)]);
        classed["spec"]["runtimeClassName"] = json!("nvidia");
        let [ordinary, classed, plain] = cluster.run([
            cluster.pod("ordinary", &[("gpu", 2)]),
            classed,
            cluster.pod("plain", &[]),
        ]);
        let first = holds(&ordinary, 2);
        assert!(
            holds(&classed, 3)
                .iter()
                .all(|minor| !first.contains(minor))
        );
        holds_nothing(&plain);
        cluster.delete("ordinary classed");

        // A mistyped label ends no container, and the right one is still followed.
        let choose = |name| {
            cluster
                .sh(&format!(
                    "kubectl label node testbed --overwrite nvidia.com/device-plugin.config={name}"
                ))
                .ok()
        };
        choose("shard");
        cluster.until(
            "kubectl logs daemonset/nvidia-device-plugin -c sidecar | grep 'name one of shared'",
        );
        choose("shared");
        cluster.offers(&[("gpu", 16)]);
        feature("gpu.product: NVIDIA-A100-80GB-PCIe-SHARED");
        let restarts = "kubectl get pods -l 'app in (nvidia-device-plugin, gpu-feature-discovery)' -o jsonpath='{..restartCount}'";
        assert_eq!(cluster.sh(restarts).ok(), "0 0 0 0 0 0");
    });
}
