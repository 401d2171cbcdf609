//! What a container asks for, and what it requires.

use std::collections::HashSet;
use std::sync::LazyLock;

use gpukit_config::Config;
use gpukit_model::capability::Capabilities;
use gpukit_model::inventory::{Inventory, normal_bus_id};
use gpukit_model::request::{Asked, Container, MOUNT_REQUEST_DIRECTORY, VISIBLE_DEVICES};
use gpukit_model::request::{RequestRules, UnprivilegedEnv};
use gpukit_model::select::Device;
use gpukit_model::{Version, requirement};
use serde_json::json;

use crate::{Target, accepted, parts, texts};

pub(crate) const TARGETS: &[Target] = &[
    Target {
        name: "device_list",
        check: device_list,
        seeds: || {
            texts(&[
                "NVIDIA_VISIBLE_DEVICES=0, GPU-a1,1:0,00000000:1A:00.0\nNVIDIA_IMEX_CHANNELS=0,7",
                "CUDA_VERSION=8.0.61\nNVIDIA_DRIVER_CAPABILITIES=compute,video",
                "NVIDIA_VISIBLE_DEVICES=void\0MIG-GPU-a1/1/0\nimex/3\0",
                "\0cdi/nvidia.com/gpu/0\0MIG-b1,gpu0,mig1:0",
            ])
        },
    },
    Target {
        name: "requirements",
        check: requirements,
        seeds: || {
            texts(&[
                "cuda>=12.4\0brand=tesla,driver>=470,driver<471",
                "arch!=9.0\0CUDA<=13 driver=550.54.15,brand!=nvidia",
            ])
        },
    },
];

/// A whole GPU, and one with a MIG device.
static INVENTORY: LazyLock<Inventory> = LazyLock::new(|| {
    let gpu = |index: u32| {
        let mig = json!({"index": 0, "uuid": "MIG-b1", "profile": "", "gpu_instance": 1,
            "compute_instance": 0, "nodes": []});
        json!({"index": index, "uuid": format!("GPU-a{index}"), "minor": 1 - index,
            "pci_bus_id": format!("0000:{:02x}:00.0", 0x1a + index), "name": "H100",
            "brand": "Nvidia", "compute_capability": "9.0", "other_nodes": [], "drm_nodes": [], "drm_links": [],
            "node": {"path": "", "major": 195, "minor": 1 - index, "mode": 0, "gid": 0},
            "mig_capable": true, "mig_enabled": index == 1, "mig_devices": Vec::from_iter((index == 1).then_some(mig))})
    };
    let driver = json!({"version": "550.54.15", "cuda_version": "12.4", "root": "/",
        "dev_root": "/", "root_on_host": "/", "dev_root_on_host": "/", "files": [],
        "platform": "linux", "loader_path": [], "control_nodes": []});
    let inventory = json!({"driver": driver, "gpus": [gpu(0), gpu(1)], "lost_gpus": []});
    serde_json::from_value(inventory).unwrap()
});

fn is_named(device: &Device<'_>, name: &str) -> bool {
    let spellings: &[&str] = match (device.gpu.index, device.mig) {
        (0, _) => &["0", "gpu0", "gpu-a0", "all"],
        (_, None) => &["1", "gpu1", "gpu-a1"],
        (_, Some(_)) => &["1:0", "mig1:0", "mig-b1", "mig-gpu-a1/1/0", "all"],
    };
    spellings.contains(&&*name.to_ascii_lowercase())
        || (device.mig.is_none() && normal_bus_id(name).as_ref() == Some(&device.gpu.pci_bus_id))
}

/// A source of requests that the config has switched off asks for nothing, and only named devices
/// are chosen.
fn device_list(input: &[u8]) -> bool {
    static DEFAULTS: LazyLock<RequestRules> = LazyLock::new(|| Config::default().requests);
    let [env, mounts, annotation] = parts(input);
    let mount = |name| format!("{MOUNT_REQUEST_DIRECTORY}/{name}").into();
    let container = Container {
        env: env.lines().map(String::from).collect(),
        annotations: [("cdi.k8s.io/a".into(), annotation)].into(),
        null_mounts: mounts.lines().map(mount).collect(),
        ..Container::default()
    };
    let rules = |accept_unprivileged_env, accept_volume_mounts| RequestRules {
        unprivileged_env: UnprivilegedEnv::from_key(Some(accept_unprivileged_env)),
        accept_volume_mounts,
        ..DEFAULTS.clone()
    };
    let shut = container.asked(&rules(false, false), false);
    assert!(matches!(shut, Asked::Nothing | Asked::Ignored));
    assert!(container.imex_channels(&rules(false, false)).is_empty());
    let without_env = Container {
        env: Vec::new(),
        ..container.clone()
    };
    match container.asked(&rules(false, true), true) {
        Asked::Ignored => {}
        asked => assert_eq!(asked, without_env.asked(&rules(false, true), true)),
    }

    let variable = container.variable("NVIDIA_DRIVER_CAPABILITIES");
    let (legacy, supported) = (container.is_legacy_image(), Capabilities::WHOLE_DRIVER);
    if let Some(set) = accepted(Capabilities::requested(variable, legacy, supported)) {
        assert_eq!(set.without(supported), Capabilities::NONE);
        assert_eq!(Capabilities::parse(&set.to_string()), Ok(set));
    }
    let driver = &INVENTORY.driver;
    accepted(requirement::check(&container.requirements(), driver, &[]));

    let Asked::Devices(names) = container.asked(&rules(true, true), true) else {
        return false;
    };
    assert_eq!(HashSet::<&String>::from_iter(&names).len(), names.len());
    assert!(names.len() == 1 || !names.iter().any(|name| name == "all" || name == "none"));
    let Some(devices) = accepted(INVENTORY.select(&names)) else {
        return false;
    };
    for device in &devices {
        assert!(names.iter().any(|name| is_named(device, name)), "{names:?}");
    }
    if !devices.is_empty() {
        let uuids: Vec<_> = devices.iter().map(Device::uuid).collect();
        let by_uuid = Container {
            env: vec![format!("{VISIBLE_DEVICES}={}", uuids.join(","))],
            ..Container::default()
        };
        let Asked::Devices(again) = by_uuid.asked(&rules(true, false), false) else {
            panic!("{uuids:?} asks for nothing");
        };
        assert_eq!(INVENTORY.select(&again), Ok(devices));
    }
    true
}

/// `None` for what cannot be read.
fn holds(expression: &str) -> Option<bool> {
    let gpu = [INVENTORY.find("0").unwrap()];
    match requirement::check(&[expression.into()], &INVENTORY.driver, &gpu) {
        Ok(()) => Some(true),
        Err(problem) => (problem.cause)
            .starts_with("requirement error: unsatisfied")
            .then_some(false),
    }
}

/// A space is "or", a comma is "and", and each operator has its opposite.
fn requirements(input: &[u8]) -> bool {
    let [left, right] = parts(input);
    if let (Ok(a), Ok(b)) = (left.parse::<Version>(), right.parse::<Version>()) {
        assert_eq!(a.cmp(&b), b.cmp(&a).reverse());
        assert_eq!(
            (a.to_string(), format!("{a}.0").parse()),
            (left.clone(), Ok(a))
        );
    }
    let (Some(a), Some(b)) = (holds(&left), holds(&right)) else {
        return false;
    };
    if left.trim().is_empty() || right.trim().is_empty() {
        return false;
    }
    assert_eq!(holds(&format!("{left} {right}")), Some(a || b));
    if left.contains(char::is_whitespace) {
        return true;
    }
    if !right.contains(char::is_whitespace) {
        assert_eq!(holds(&format!("{left},{right}")), Some(a && b));
    }
    let is_operator = |character| "<>=!".contains(character);
    let name = left.split(is_operator).next().unwrap_or_default();
    for (operator, opposite) in [(">=", "<"), ("<=", ">"), ("!=", "=")] {
        let value = left[name.len()..].strip_prefix(operator);
        if let Some(value) = value.filter(|_| !left.contains(',')) {
            assert_eq!(holds(&format!("{name}{opposite}{value}")), Some(!a));
        }
    }
    true
}
