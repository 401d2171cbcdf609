//! Limits on GPU memory, which the driver enforces on a container's cgroup.

use gpukit_e2e::*;

use crate::common::{asking, assert_has, hooked};
use crate::holders_fixture::{GENERATE, pid_of};
use crate::plugin::{container, start};
use crate::plugin_kubelet::{GPU, Kubelet};

const REQUEST: &str = "NVIDIA_GPU_MEMORY_REQUEST";
const LIMIT: &str = "NVIDIA_GPU_MEMORY_LIMIT";
pub(crate) const NEW_DRIVER: &str = "615.10.01";

const ROUTES: [fn(&str) -> Bundle; 3] = [
    asking,
    |devices| hooked(asking(devices)),
    |devices| asking(devices).runtime("nvidia-container-runtime.cdi"),
];

fn install(version: &str) -> Simulation {
    let node = Node::default()
        .with_gpus(3)
        .with_mig(2, &[3])
        .with_version(version)
        .install();
    sh(GENERATE).ok();
    node
}

/// On the first two GPUs.
fn limits(node: &Simulation, bundle: &Bundle) -> [Option<[u64; 2]>; 2] {
    let running = bundle.start();
    [0, 1].map(|index| node.memory_limits(index, pid_of(&running)))
}

/// An engine that reads the CDI specs itself, with no shim. Returns the container's pid.
fn by_podman(image: &str, variable: &str) -> Outcome {
    sh(&format!(
        "id=$(podman run -d --runtime runc --device nvidia.com/gpu=1 -e {variable} {image} sleep 60)
        podman inspect --format '{{{{.State.Pid}}}}' $id"
    ))
}

#[test]
fn the_variables_hold_on_every_route() {
    sandboxed(Sandbox::plain().podman().cgroup_v2(), || {
        let node = install(NEW_DRIVER);
        for route in ROUTES {
            let both = route("1").env(REQUEST, "1024").env(LIMIT, "4096");
            assert_eq!(limits(&node, &both), [None, Some([1024, 4096])]);
            assert_eq!(
                limits(&node, &route("0,1").env(LIMIT, "512")),
                [Some([0, 512]); 2]
            );
            assert_eq!(limits(&node, &route("0,1").env(LIMIT, "")), [None; 2]);
            route("1")
                .env(LIMIT, "8Gi")
                .run(&["true"])
                .fails(&[LIMIT, "8Gi", "MiB"]);
            route("1")
                .env(LIMIT, "90000")
                .run(&["true"])
                .fails(&[LIMIT, "only 81920 MiB"]);
            route("1")
                .env(REQUEST, "9")
                .env(LIMIT, "8")
                .run(&["true"])
                .fails(&[REQUEST, "above"]);
            route("2:0")
                .env(LIMIT, "8")
                .run(&["true"])
                .fails(&[LIMIT, "MIG mode"]);
            route("void").env(LIMIT, "8").run(&["true"]).ok();
        }
        let image = Engine::Podman.start().load(&Image::debian(), &[]);
        let pid = by_podman(&image, &format!("{LIMIT}=2048")).ok();
        assert_eq!(node.memory_limits(1, pid.parse().unwrap()), Some([0, 2048]));

        // As NVIDIA's specs have it, with a GPU's UUID.
        let hook = [
            "/usr/bin/nvidia-cdi-hook",
            "apply-cuda-memory-limits",
            "--driver-root",
            "",
            "--gpu-id",
            &node.gpus[0].uuid,
        ];
        let nvidias = Bundle::new(&Image::debian())
            .runtime("runc")
            .hook("createRuntime", &hook);
        assert_eq!(
            limits(&node, &nvidias.env(REQUEST, "1").env(LIMIT, "2")),
            [Some([1, 2]), None]
        );

        sh(&format!(
            "{GENERATE} --disable-hook apply-cuda-memory-limits"
        ))
        .ok();
        by_podman(&image, "OTHER=1").ok();
        by_podman(&image, &format!("{LIMIT}=2048")).fails(&[LIMIT, "gpukit cdi generate"]);
    });
}

#[test]
fn a_limit_that_would_not_hold_refuses_the_container() {
    sandboxed(Sandbox::plain().podman().cgroup_v2(), || {
        let _node = install("580.65.06");
        let words = [LIMIT, "driver 615", "580.65.06"];
        for route in ROUTES {
            route("1").env(LIMIT, "4096").run(&["true"]).fails(&words);
        }
        let image = Engine::Podman.start().load(&Image::debian(), &[]);
        write("/var/log/gpukit/recent.log", "");
        by_podman(&image, &format!("{LIMIT}=2048")).fails(&words);
        assert_has(&read("/var/log/gpukit/recent.log"), &words);

        let _kubelet = Kubelet::start();
        start("sharing: {timeSlicing: {limitMemory: true, resources: [{name: gpu, replicas: 4}]}}")
            .says("cannot enforce limitMemory: it needs driver 615");
    });
}

#[test]
fn a_time_slice_is_held_to_its_part_of_the_memory() {
    sandboxed(Sandbox::plain().cgroup_v2(), || {
        let node = Node::default()
            .with_gpus(2)
            .with_version(NEW_DRIVER)
            .install();
        let kubelet = Kubelet::start();
        let config =
            "sharing: {timeSlicing: {limitMemory: true, resources: [{name: gpu, replicas: 4}]}}";
        let plugin = start(&format!(
            "{config}\nflags: {{plugin: {{deviceListStrategy: envvar}}}}"
        ));
        plugin.says("CDI list strategy");
        plugin.stop();
        let _plugin = start(&format!(
            "{config}\nflags: {{plugin: {{deviceListStrategy: cdi-cri}}}}"
        ));
        kubelet.sees(&[(GPU, 8, 8)]);
        let with = |ids: &[(usize, u32)]| {
            let ids = ids
                .iter()
                .map(|(index, number)| format!("{}::{number}", node.gpus[*index].uuid));
            container(&kubelet.allocate(GPU, &Vec::from_iter(ids)).unwrap())
        };
        assert_eq!(
            limits(&node, &with(&[(0, 0), (1, 0), (1, 1)])),
            [Some([0, 20480]), Some([0, 40960])]
        );
        // A pod's own variable can only lower it.
        assert_eq!(
            limits(&node, &with(&[(0, 0)]).env(LIMIT, "80000"))[0],
            Some([0, 20480])
        );
        assert_eq!(
            limits(&node, &with(&[(0, 0)]).env(LIMIT, "100"))[0],
            Some([0, 100])
        );
        assert_has(
            &with(&[(0, 0)])
                .env(REQUEST, "30000")
                .run(&["true"])
                .fails(&[REQUEST]),
            &["only 20480 MiB"],
        );
    });
}
