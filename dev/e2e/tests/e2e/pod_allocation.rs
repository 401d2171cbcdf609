//! A pod gets what the kubelet allocated to it, whatever it asks the runtime for.

use gpukit_e2e::*;

use crate::common::*;
use crate::kubernetes::{holds, holds_nothing};

pub(crate) const CHECKPOINT: &str = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint";
const KEY: &str = "accept-nvidia-visible-devices-envvar-when-unprivileged";
const VARIABLE: &str = "NVIDIA_VISIBLE_DEVICES";
const ANNOTATION: &str = "cdi.k8s.io/nvidia-device-plugin_1";
const ENVS: u8 = 1;
const ANNOTATIONS: u8 = 4;

/// An entry of the checkpoint, whose response has one pair in the map with this field number.
fn entry(pod: &str, resource: &str, field: u8, key: &str, value: &str) -> Value {
    let delimited = |field: u8, bytes: &[u8]| {
        let mut encoded = vec![field << 3 | 2];
        prost::encode_length_delimiter(bytes.len(), &mut encoded).unwrap();
        [&encoded, bytes].concat()
    };
    let pair = [delimited(1, key.as_bytes()), delimited(2, value.as_bytes())].concat();
    write("/run/response", delimited(field, &pair));
    json!({
        "PodUID": pod, "ContainerName": "main", "ResourceName": resource,
        "DeviceIDs": {"0": ["id"]}, "AllocResp": sh("base64 -w0 /run/response").ok(),
    })
}

pub(crate) fn allocated(pod: &str, devices: &str) -> Value {
    entry(pod, "nvidia.com/gpu", ENVS, VARIABLE, devices)
}

pub(crate) fn write_checkpoint(resource: &str, entries: &[Value]) {
    let data = json!({"PodDeviceEntries": entries, "RegisteredDevices": {resource: []}});
    write(CHECKPOINT, json!({"Data": data, "Checksum": 1}).to_string());
}

pub(crate) fn in_pod(bundle: Bundle, pod: &str, name: &str) -> Bundle {
    bundle
        .annotation("io.kubernetes.cri.sandbox-uid", pod)
        .annotation("io.kubernetes.cri.container-name", name)
}

fn in_crio_pod(bundle: Bundle, pod: &str, name: &str) -> Bundle {
    bundle
        .annotation("io.kubernetes.pod.uid", pod)
        .annotation("io.kubernetes.container.name", name)
}

fn with_termination_log(bundle: Bundle, pod: &str, name: &str) -> Bundle {
    let log = format!("/var/lib/k0s/kubelet/pods/{pod}/containers/{name}/1f2e3d4c");
    write(&log, "");
    bundle.bind(log, "/dev/termination-log", &[])
}

fn mounting(bundle: Bundle, directory: &str) -> Bundle {
    std::fs::create_dir_all(directory).unwrap();
    bundle.bind(directory, "/mnt", &[])
}

#[test]
fn a_pod_gets_its_allocation_under_each_engine_and_route() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().install();
        let shared = entry("two", "nvidia.com/gpu.shared", ENVS, VARIABLE, "6");
        let entries = [
            allocated("one", &node.gpus[3].uuid),
            allocated("two", "1,2"),
            shared,
        ];
        write_checkpoint("nvidia.com/gpu", &entries);
        for identified in [in_pod, in_crio_pod, with_termination_log] {
            for asked in ["all", "0", "void", "", "nvidia.com/gpu=all"] {
                let report = identified(asking(asked), "one", "main").probe(&[]);
                assert_eq!(report.gpu_minors(), minors(&node, [3]), "{asked}");
            }
            for (pod, name) in [("one", "sidecar"), ("other", "main")] {
                let said = starts_without_gpu(&identified(asking("all"), pod, name));
                assert_has(&said, &["allocated it no GPU", "nvidia.com/gpu"]);
            }
        }
        let two = || in_pod(asking("1,2"), "two", "main");
        for bundle in [
            two(),
            two().runtime("nvidia-container-runtime.legacy"),
            hooked(two()),
        ] {
            assert_eq!(bundle.probe(&[]).gpu_minors(), minors(&node, [1, 2, 6]));
        }

        let idle = |bundle| in_pod(bundle, "other", "main");
        let plain = || Bundle::new(&Image::debian());
        starts_without_gpu(&hooked(idle(asking("all"))));
        starts_without_gpu(&idle(plain().env("CUDA_VERSION", "8.0")));
        assert_eq!(starts_without_gpu(&idle(asking("void"))), "");
        let driver_only = idle(asking("none")).probe(&["libcuda.so.1"]);
        assert!(driver_only.gpu_minors().is_empty() && driver_only.loads("libcuda.so.1"));
        write(CONFIG, "swarm-resource = 'DOCKER_RESOURCE_GPU'");
        starts_without_gpu(&idle(plain().env("DOCKER_RESOURCE_GPU", "0")));
    });
}

#[test]
fn a_pod_can_neither_pose_as_another_nor_annotate_its_way_to_a_gpu() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().install();
        let by_cdi = entry(
            "cdi",
            "nvidia.com/gpu",
            ANNOTATIONS,
            ANNOTATION,
            "nvidia.com/gpu=5",
        );
        write_checkpoint("nvidia.com/gpu", &[allocated("victim", "3"), by_cdi]);
        // CRI-O copies a pod's annotations into the OCI config.
        let posing = in_pod(asking("3"), "victim", "main");
        starts_without_gpu(&in_crio_pod(posing, "thief", "main"));
        let volume = "/var/lib/kubelet/pods/thief/volumes/kubernetes.io~empty-dir/pod-resources";
        starts_without_gpu(&in_pod(mounting(asking("all"), volume), "thief", "main"));

        for config in [String::new(), format!("{KEY} = false")] {
            write(CONFIG, format!("disable-require = false\n{config}"));
            let annotated = |pod, key, devices| {
                in_crio_pod(Bundle::new(&Image::debian()), pod, "main").annotation(key, devices)
            };
            starts_without_gpu(&annotated("thief", ANNOTATION, "nvidia.com/gpu=5"));
            starts_without_gpu(&annotated(
                "thief",
                "cdi.k8s.io/x",
                "runtime.nvidia.com/gpu=all",
            ));
            let greedy = annotated("cdi", ANNOTATION, "nvidia.com/gpu=5")
                .annotation("cdi.k8s.io/x", "nvidia.com/gpu=all");
            assert_eq!(greedy.probe(&[]).gpu_minors(), minors(&node, [5]));
        }
        // The key is false now, so this allocation cannot be served.
        in_pod(asking("3"), "victim", "main")
            .run(&[PROBE])
            .fails(&["allocated", KEY, "To fix"]);
    });
}

#[test]
fn node_agents_other_engines_and_nodes_without_a_plugin_keep_the_variable() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().install();
        let pod = || in_pod(asking("all"), "agent", "main");
        let gets_all = |bundle: Bundle| assert_eq!(bundle.probe(&[]).gpu_minors().len(), 8);
        gets_all(pod());
        write_checkpoint("example.com/nic", &[]);
        gets_all(pod());

        write_checkpoint("nvidia.com/mig-1g.5gb", &[]);
        starts_without_gpu(&pod());
        gets_all(asking("all"));
        gets_all(with_sys_admin(pod()));
        gets_all(mounting(pod(), "/var/lib/kubelet/device-plugins"));
        gets_all(mounting(pod(), "/var/lib/kubelet/pod-resources"));
        let on_k0s = with_termination_log(pod(), "agent", "main");
        gets_all(mounting(on_k0s, "/var/lib/k0s/kubelet/pod-resources"));
        write(CONFIG, format!("{KEY} = true"));
        gets_all(pod());
    });
}

#[test]
fn a_damaged_checkpoint_grants_nothing_and_stops_only_pods_that_name_a_gpu() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().install();
        for damage in ["", "\0\0\0\0", "{}", r#"{"Data": {"PodDeviceEntries": [{"#] {
            write(CHECKPOINT, damage);
            let said = starts_without_gpu(&in_pod(asking("all"), "one", "main"));
            assert_has(&said, &[CHECKPOINT]);
            in_pod(asking("3"), "one", "main")
                .run(&[PROBE])
                .fails(&[CHECKPOINT, "To fix"]);
        }
    });
}

#[test]
fn under_a_real_kubelet_the_envvar_strategy_gives_each_container_its_allocation() {
    sandboxed(Sandbox::plain().kubernetes(Part::Forky), || {
        let _node = Node::default().install();
        install_product("/usr/bin");
        let cluster =
            Cluster::start("nvidia-ctk runtime configure --runtime=containerd --set-as-default");
        let plugin = json!({"deviceListStrategy": "envvar"});
        deploy(json!({"config": {"flags": {"plugin": plugin}}}));
        cluster.offers(&[("gpu", 8)]);

        let mut greedy = cluster.pod("greedy", &[("gpu", 2)]);
        let containers = greedy["spec"]["containers"].as_array_mut().unwrap();
        containers[0]["env"] = json!([{"name": VARIABLE, "value": "all"}]);
        let mut sidecar = containers[0].clone();
        (sidecar["name"], sidecar["resources"]) = (json!("sidecar"), json!({}));
        containers.push(sidecar);
        let mut exporter = cluster.pod("exporter", &[]);
        exporter["spec"]["volumes"] =
            json!([{"name": "holders", "hostPath": {"path": "/var/lib/kubelet/pod-resources"}}]);
        exporter["spec"]["containers"][0]["volumeMounts"] =
            json!([{"name": "holders", "mountPath": "/holders", "readOnly": true}]);
        let (modest, idle) = (
            cluster.pod("modest", &[("gpu", 6)]),
            cluster.pod("idle", &[]),
        );

        let [greedy, modest, idle, exporter] = cluster.run([greedy, modest, idle, exporter]);
        let (two, six) = (holds(&greedy, 2), holds(&modest, 6));
        assert!(two.iter().all(|minor| !six.contains(minor)));
        holds_nothing(&idle);
        holds_nothing(&cluster.probe("greedy --container sidecar"));
        holds(&exporter, 8);
        cluster.until("kubectl logs idle | grep 'allocated it no GPU'");
    });
}
