//! What users write to share a GPU.

use gpukit_dra::DeviceConfig;
use gpukit_mig::parted::Configs;
use gpukit_model::memory::{LIMIT_VARIABLE, MemoryLimits, REQUEST_VARIABLE};
use gpukit_model::mig_name::ProfileName;
use gpukit_model::request::Container;
use serde_json::json;

use crate::{Target, accepted, parts, texts};

pub(crate) const TARGETS: &[Target] = &[
    Target {
        name: "mig_profile",
        check: mig_profile,
        seeds: || texts(&["1g.10gb", "2c.3g.40gb", "1g.24gb+me.all", "2g.48gb-me"]),
    },
    Target {
        name: "mig_configs",
        check: mig_configs,
        seeds: || {
            texts(&[
                "version: v1\nmig-configs:\n  a:\n  - {devices: all, mig-enabled: false}
  - devices: [0, 1]\n    device-filter: ['0x20B010DE', '0x233010DE']\n    mig-enabled: true
    mig-devices: {1g.5gb: 2, 1c.2g.10gb: 1}\n",
            ])
        },
    },
    Target {
        name: "mps_quantity",
        check: mps_quantity,
        seeds: || texts(&["10Gi", "1.5G", "2e9"]),
    },
    Target {
        name: "memory_limits",
        check: memory_limits,
        seeds: || texts(&["1024\u{0}4096\0/var/run/gpukit-memory-shares/GPU-a=512"]),
    },
];

fn mig_profile(input: &[u8]) -> bool {
    let Some(name) = accepted(String::from_utf8_lossy(input).parse::<ProfileName>()) else {
        return false;
    };
    assert_eq!(name.to_string().parse(), Ok(name));
    true
}

/// What is read can be written, and then reads the same.
fn mig_configs(input: &[u8]) -> bool {
    let Some(configs) = accepted(Configs::parse(&String::from_utf8_lossy(input))) else {
        return false;
    };
    accepted(configs.select(None));
    assert_eq!(Configs::parse(&json!(configs).to_string()), Ok(configs));
    true
}

fn mps_quantity(input: &[u8]) -> bool {
    let mps = json!({"defaultPinnedDeviceMemoryLimit": String::from_utf8_lossy(input)});
    let sharing = json!({"strategy": "MPS", "mpsConfig": mps});
    let parameters = json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", "sharing": sharing});
    accepted(DeviceConfig::parse(&parameters)).is_some()
}

/// A variable that says anything gives a limit or a refusal, and is never passed over.
fn memory_limits(input: &[u8]) -> bool {
    let [request, limit, mount] = parts(input);
    let container = Container {
        env: vec![
            format!("{REQUEST_VARIABLE}={request}"),
            format!("{LIMIT_VARIABLE}={limit}"),
        ],
        ..Container::default()
    };
    let Some(limits) = accepted(MemoryLimits::of(&container, [mount.as_ref()])) else {
        return false;
    };
    assert!(limits.is_some() || (request + &limit).trim().is_empty());
    true
}
