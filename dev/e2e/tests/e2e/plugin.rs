//! `nvidia-device-plugin` on the simulated node, against a stand-in kubelet.

use std::fs;
use std::path::Path;

use gpukit_e2e::*;
use gpukit_kube::proto::device_plugin::{ContainerAllocateResponse, Device};

use crate::common::{CONFIG, assert_has, capability_minors, minors};
use crate::plugin_kubelet::{Daemon, GPU, Kubelet, PLUGIN_CONFIG, configure};

const SOCKET: &str = "/var/lib/kubelet/device-plugins/nvidia-gpu.sock";
pub(crate) const SPEC: &str = "/var/run/cdi/k8s.device-plugin.nvidia.com-gpu.json";
pub(crate) const QUARTERS: &str =
    "sharing: {timeSlicing: {resources: [{name: nvidia.com/gpu, replicas: 4}]}}";

pub(crate) fn start(config: &str) -> Daemon {
    configure(config);
    Daemon::start(&format!("CONFIG_FILE={PLUGIN_CONFIG} nvidia-device-plugin"))
}

fn uuids(node: &Node, indices: &[usize]) -> Vec<String> {
    indices
        .iter()
        .map(|index| node.gpus[*index].uuid.clone())
        .collect()
}

/// A container made as the kubelet would. The shim stands in for an engine that knows CDI.
pub(crate) fn container(grant: &ContainerAllocateResponse) -> Bundle {
    let mut bundle = Bundle::new(&Image::debian());
    for (name, value) in &grant.envs {
        bundle = bundle.env(name, value);
    }
    for mount in &grant.mounts {
        bundle = bundle.bind(&mount.host_path, &mount.container_path, &[]);
    }
    for (key, value) in &grant.annotations {
        bundle = bundle.annotation(key, value);
    }
    let names: Vec<_> = grant
        .cdi_devices
        .iter()
        .map(|device| &*device.name)
        .collect();
    if names.is_empty() {
        bundle
    } else {
        bundle.gpus(&names.join(","))
    }
}

/// Waits for a new config to show in the plugin's answers.
#[track_caller]
fn grant_once(
    kubelet: &Kubelet,
    ids: &[String],
    holds: impl Fn(&ContainerAllocateResponse) -> bool,
) -> ContainerAllocateResponse {
    eventually("the new config", || {
        kubelet.allocate(GPU, ids).is_ok_and(|grant| holds(&grant))
    });
    kubelet.allocate(GPU, ids).unwrap()
}

#[test]
fn each_list_strategy_gives_a_container_exactly_its_gpus() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_nvlink_pairs().install();
        let (kubelet, plugin) = (Kubelet::start(), start(""));
        kubelet.sees(&[(GPU, 8, 8)]);
        let numa = |device: &Device| device.topology.as_ref().unwrap().nodes[0].id;
        assert_eq!(
            kubelet.devices(GPU).iter().map(numa).collect::<Vec<_>>(),
            [0, 0, 0, 0, 1, 1, 1, 1]
        );

        let free = uuids(&node, &[7, 5, 4, 2, 1]);
        assert_eq!(kubelet.prefer(&free, &[], 2), uuids(&node, &[4, 5]));
        assert_eq!(kubelet.prefer(&free, &free[3..4], 2), uuids(&node, &[2, 1]));

        let (ids, expected) = (uuids(&node, &[5, 0]), minors(&node, [0, 5]));
        let works = |grant: &ContainerAllocateResponse| {
            let report = container(grant).probe(&["libcuda.so.1"]);
            assert_eq!(report.gpu_minors(), expected);
            report.library("libcuda.so.1").identity.clone()
        };
        let grant = kubelet.allocate(GPU, &ids).unwrap();
        let envs = [(
            "NVIDIA_VISIBLE_DEVICES".into(),
            uuids(&node, &[0, 5]).join(","),
        )]
        .into();
        assert_eq!(
            grant,
            ContainerAllocateResponse {
                envs,
                ..ContainerAllocateResponse::default()
            }
        );
        works(&grant);
        assert_has(
            &kubelet.allocate(GPU, &["GPU-x".into()]).unwrap_err(),
            &["GPU-x", "To fix"],
        );

        configure(
            "flags: {plugin: {deviceListStrategy: volume-mounts, deviceIDStrategy: index, passDeviceSpecs: true}}",
        );
        plugin.says("set accept-nvidia-visible-devices-as-volume-mounts = true");
        write(
            CONFIG,
            "accept-nvidia-visible-devices-as-volume-mounts = true\n",
        );
        let grant = grant_once(&kubelet, &ids, |grant| !grant.mounts.is_empty());
        assert_eq!(
            grant.mounts[1].container_path,
            "/var/run/nvidia-container-devices/5"
        );
        let mut nodes: Vec<_> = grant
            .devices
            .iter()
            .map(|spec| &spec.host_path["/dev/nvidia".len()..])
            .collect();
        nodes.sort_unstable();
        assert_eq!(nodes, ["-modeset", "-uvm", "-uvm-tools", "2", "7", "ctl"]);
        works(&grant);

        write(CONFIG, "[nvidia-container-runtime]\nmode = \"cdi\"\n");
        configure("flags: {plugin: {deviceListStrategy: cdi-annotations}}");
        works(&grant_once(&kubelet, &ids, |grant| {
            !grant.annotations.is_empty()
        }));
        configure(
            "flags: {plugin: {deviceListStrategy: cdi-cri, deviceIDStrategy: index, passDeviceSpecs: true}}",
        );
        let grant = grant_once(&kubelet, &ids, |grant| !grant.cdi_devices.is_empty());
        assert_eq!(
            grant.cdi_devices[1].name,
            "k8s.device-plugin.nvidia.com/gpu=5"
        );
        assert!(grant.envs.is_empty() && grant.devices.is_empty());
        works(&grant);

        node.change(|node| node.upgrade("580.65.06"));
        eventually("a spec for the new driver", || {
            read(SPEC).contains("580.65.06")
        });
        assert_eq!(works(&grant), "libcuda.so.580.65.06");
        fs::remove_file(SPEC).unwrap();
        eventually("the spec", || Path::new(SPEC).exists());
        assert_eq!(kubelet.registrations(), 1);
        plugin.stop();
        assert!(!Path::new(SOCKET).exists() && Path::new(SPEC).exists());
    });
}

#[test]
fn resources_follow_the_mig_layout_and_the_sharing() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default()
            .with_gpus(4)
            .with_mig(3, &[3, 1, 1])
            .install();
        let (kubelet, plugin) = (Kubelet::start(), start(""));
        kubelet.sees(&[(GPU, 3, 3)]);

        configure(
            "flags: {migStrategy: mixed}
sharing:
  timeSlicing:
    renameByDefault: true
    failRequestsGreaterThanOne: true
    resources:
    - {name: gpu, rename: gpu-third, devices: [1], replicas: 3}
    - {name: mig-1g.10gb, devices: 1, replicas: 2}",
        );
        let (third, small) = ("nvidia.com/gpu-third", "nvidia.com/mig-1g.10gb");
        let (half, large) = ("nvidia.com/mig-1g.10gb.shared", "nvidia.com/mig-3g.40gb");
        let mixed = [
            (GPU, 2, 2),
            (third, 3, 3),
            (small, 1, 1),
            (half, 2, 2),
            (large, 1, 1),
        ];
        kubelet.sees(&mixed);
        let ids = |resource| {
            kubelet
                .devices(resource)
                .into_iter()
                .map(|device| device.id)
                .collect::<Vec<_>>()
        };
        assert_eq!(ids(GPU), uuids(&node, &[0, 2]));
        assert_eq!(ids(third)[2], format!("{}::2", node.gpus[1].uuid));
        let probe = |resource| {
            container(&kubelet.allocate(resource, &ids(resource)[..1]).unwrap()).probe(&[])
        };
        assert_eq!(probe(third).gpu_minors(), minors(&node, [1]));
        let gpu = &node.gpus[3];
        assert_eq!(
            capability_minors(&probe(large)),
            gpu.cap_minors(&gpu.mig_devices()[0])
        );
        assert_has(
            &kubelet.allocate(third, &ids(third)).unwrap_err(),
            &["failRequestsGreaterThanOne"],
        );
        assert!(kubelet.allocate(GPU, &ids(GPU)).is_ok());

        for (bad, words) in [
            (
                "flags: [",
                "keeping the last good config: /etc/plugin/config.yaml: ",
            ),
            (
                "sharing: {mps: {resources: [{name: gpu, replicas: 49}]}}",
                "sharing.mps.resources.0.replicas: 49",
            ),
            (
                "flags: {migStrategy: single}",
                "GPU 3 is in MIG mode and GPU 0 is not",
            ),
        ] {
            configure(bad);
            plugin.says(words);
            kubelet.sees(&mixed);
        }
        node.change(|node| node.gpus.iter_mut().for_each(|gpu| gpu.set_mig(&[3, 3])));
        kubelet.sees(&[(GPU, 8, 8)]);
        assert!(ids(GPU).iter().all(|id| id.starts_with("MIG-")));
    });
}

#[test]
fn a_gpu_that_a_pod_holds_whole_is_not_shared_until_the_pod_ends() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_gpus(2).install();
        let (mut kubelet, plugin) = (Kubelet::start(), start(""));
        kubelet.sees(&[(GPU, 2, 2)]);
        kubelet.runs_pod_with(Some((GPU, &node.gpus[1].uuid)));
        configure(QUARTERS);
        kubelet.sees(&[(GPU, 4, 8)]);
        plugin.says("device 1 is withheld until pod default/old ends");
        kubelet.runs_pod_with(Some((GPU, &format!("{}::3", node.gpus[0].uuid))));
        kubelet.sees(&[(GPU, 8, 8)]);
        configure("");
        kubelet.sees(&[(GPU, 1, 2)]);
        kubelet.runs_pod_with(None);
        kubelet.sees(&[(GPU, 2, 2)]);

        // The kubelet tells of a pod only after the change.
        configure(QUARTERS);
        kubelet.sees(&[(GPU, 8, 8)]);
        kubelet.runs_pod_with(Some((GPU, &node.gpus[1].uuid)));
        kubelet.sees(&[(GPU, 4, 8)]);
        // A new kubelet knows of no pod at first.
        kubelet.restart();
        kubelet.sees(&[(GPU, 4, 8)]);
        assert_eq!(kubelet.most_healthy(GPU), 4);
    });
}

#[test]
fn what_replaces_a_pods_mig_device_is_withheld_until_the_pod_ends() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_gpus(2).with_mig(1, &[3, 1]).install();
        let (kubelet, _plugin) = (Kubelet::start(), start("flags: {migStrategy: mixed}"));
        let [small, medium, large] =
            ["1g.10gb", "2g.20gb", "3g.40gb"].map(|profile| format!("nvidia.com/mig-{profile}"));
        kubelet.sees(&[(GPU, 1, 1), (&small, 1, 1), (&large, 1, 1)]);
        kubelet.runs_pod_with(Some((&large, &node.gpus[1].mig_devices()[0].uuid)));
        node.change(|node| node.gpus[1].set_mig(&[2, 1, 1]));
        kubelet.sees(&[(GPU, 1, 1), (&small, 2, 2), (&medium, 0, 1)]);
        node.change(|node| node.gpus[1].mig = None);
        kubelet.sees(&[(GPU, 1, 2)]);
        kubelet.runs_pod_with(None);
        kubelet.sees(&[(GPU, 2, 2)]);
    });
}

#[test]
fn gds_gdrcopy_and_imex_channels_come_with_the_gpus_by_each_strategy() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_gpus(2).install();
        let config = |strategy: &str, required: bool| {
            format!(
                "flags: {{gdsEnabled: true, gdrcopyEnabled: true, mofedEnabled: true, plugin: {{deviceListStrategy: {strategy}}}}}
imex: {{channelIDs: [0], required: {required}}}"
            )
        };
        let (kubelet, plugin) = (Kubelet::start(), start(&config("envvar", true)));
        plugin.says("imex.required is set");
        assert_eq!(kubelet.registrations(), 0);
        configure(&config("envvar", false));
        plugin.says("leaving out an IMEX channel");
        kubelet.sees(&[(GPU, 2, 2)]);

        // The node has no InfiniBand, which must not keep its pods from starting.
        sh("cd /dev; mknod nvidia-fs0 c 401 0; mknod gdrdrv c 402 0; mkdir nvidia-caps-imex-channels
            for minor in 0 7; do mknod nvidia-caps-imex-channels/channel$minor c 403 $minor; done").ok();
        let works = |is_new: fn(&ContainerAllocateResponse) -> bool| {
            let grant = grant_once(&kubelet, &uuids(&node, &[1]), is_new);
            let report = container(&grant).probe(&[]);
            assert_eq!(report.gpu_minors(), minors(&node, [1]));
            let channel = |number| format!("/dev/nvidia-caps-imex-channels/channel{number}");
            assert!(
                report.opens("/dev/nvidia-fs0") && report.opens(&channel(0)),
                "{report:#?}"
            );
            assert!(!report.opens(&channel(7)));
            container(&grant).sh("test -c /dev/gdrdrv").ok();
        };
        works(|grant| grant.envs.contains_key("NVIDIA_IMEX_CHANNELS"));
        write(
            CONFIG,
            "accept-nvidia-visible-devices-as-volume-mounts = true\n",
        );
        configure(&config("volume-mounts", true));
        works(|grant| grant.mounts.len() == 2);
        write(CONFIG, "[nvidia-container-runtime]\nmode = \"cdi\"\n");
        configure(&config("cdi-cri", true));
        works(|grant| grant.cdi_devices.len() == 4);
    });
}

#[test]
fn a_fault_takes_all_replicas_of_its_gpu_and_outlives_restarts() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().install();
        let (mut kubelet, plugin) = (Kubelet::start(), start(QUARTERS));
        kubelet.sees(&[(GPU, 32, 32)]);
        node.raise_xid(1, 31, None);
        node.raise_xid(5, 48, None);
        kubelet.sees(&[(GPU, 28, 32)]);
        for device in kubelet.devices(GPU) {
            assert_eq!(
                device.health == "Unhealthy",
                device.id.starts_with(&node.gpus[5].uuid)
            );
        }

        kubelet.restart();
        kubelet.sees(&[(GPU, 28, 32)]);
        fs::remove_file(SOCKET).unwrap();
        eventually("a new registration", || kubelet.registrations() == 2);
        plugin.signal("HUP");
        kubelet.sees(&[(GPU, 28, 32)]);
        drop(plugin);
        kubelet.sees(&[]);
        let plugin = start(QUARTERS);
        kubelet.sees(&[(GPU, 28, 32)]);
        assert_eq!(kubelet.most_healthy(GPU), 28);

        plugin.stop();
        node.reboot();
        let (kubelet, _plugin) = (Kubelet::start(), start(QUARTERS));
        kubelet.sees(&[(GPU, 32, 32)]);
    });
}

#[test]
fn flags_outrank_variables_and_those_the_file() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_driver_container().install();
        let plugin = |line: &str| {
            sh(&format!(
                "CONFIG_FILE={PLUGIN_CONFIG} nvidia-device-plugin {line}"
            ))
        };
        configure("flags:\n  migStrategy: both\n");
        plugin("").fails(&[
            "config.yaml: line 2: flags.migStrategy",
            "none, single, mixed",
        ]);
        configure(
            "flags: {gdsEnable: true, plugin: {deviceIDStrategy: uuid, deviceListStrategy: volume-mounts}}",
        );
        plugin("--device-list-strategy=cdi").fails(&["cdi-cri"]);
        node.change(|node| node.driver.files = Files::Absent);
        plugin("").fails(&["--fail-on-init-error=false"]);

        // As NVIDIA's chart runs it: the driver root is mounted, and the host is not.
        fs::create_dir_all("/driver-root").unwrap();
        let kubelet = Kubelet::start();
        let line = format!(
            "KUBERNETES_SERVICE_HOST=192.0.2.1 MPS_ROOT=/run/nvidia/mps MIG_STRATEGY= MOFED_ENABLED=true \
             FAIL_ON_INIT_ERROR=false DEVICE_ID_STRATEGY=index DEVICE_LIST_STRATEGY=volume-mounts \
             NVIDIA_DRIVER_ROOT=/run/nvidia/driver NVIDIA_CTK_PATH=/opt/hook nvidia-device-plugin \
             -config-file {PLUGIN_CONFIG} --device-list-strategy envvar,cdi-cri --pass-device-specs"
        );
        let plugin = Daemon::start(&line);
        plugin.says("the device plugin is not serving");
        plugin.says("did you mean gdsEnabled?");
        node.change(|node| node.driver.files = Driver::default().files);
        sh("mount --rbind /run/nvidia/driver /driver-root").ok();
        kubelet.sees(&[(GPU, 8, 8)]);
        let grant = kubelet.allocate(GPU, &uuids(&node, &[3])).unwrap();
        let envs = [("NVIDIA_MOFED", "enabled"), ("NVIDIA_VISIBLE_DEVICES", "3")];
        assert_eq!(
            grant.envs,
            envs.map(|(name, value)| (name.into(), value.into())).into()
        );
        assert_eq!(
            grant.devices.last().unwrap().host_path,
            "/run/nvidia/driver/dev/nvidia1"
        );
        assert_has(
            &read(SPEC),
            &["\"/opt/hook\"", "\"/run/nvidia/driver/usr/lib64/libcuda.so"],
        );
        assert!(!read(SPEC).contains("/driver-root"));
    });
}
