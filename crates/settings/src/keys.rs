//! The one definition of every setting. Validation, rendering, help, the JSON Schema and the
//! reference page all come from [`KEYS`], so a new setting is one entry there.

use gpukit_config::keys as config;
use gpukit_model::problem::closest;
use gpukit_model::{Problem, Result};
use serde_json::Value;

use crate::Kind;

/// What full names start with.
pub const ROOT: &str = "settings.";
pub(crate) const PLUGIN_GROUP: &str = "kubelet-device-plugins.nvidia.";
/// Bottlerocket's first name for [`PLUGIN_GROUP`].
pub(crate) const EARLIER_PLUGIN_GROUP: &str = "kubernetes.device-plugins.nvidia.";

#[derive(Debug, PartialEq, Eq)]
pub struct Key {
    /// Without [`ROOT`].
    pub name: &'static str,
    pub kind: Kind,
    /// As it would be typed. It is in force while any key of [`PLUGIN_GROUP`] is set.
    pub default: Option<&'static str>,
    pub target: Target,
    pub meaning: &'static str,
}

/// Where a value goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Target {
    /// A key of config.toml.
    Config(&'static str),
    /// A dotted path in the device plugin's file.
    Plugin(&'static str),
    /// A key of that file's `sharing.timeSlicing`, if time-slicing is chosen.
    TimeSlicing(&'static str),
    /// The renderer asks for it by name. The text says what it decides.
    Decides(&'static str),
}

macro_rules! keys {
    ($($constant:ident = $key:expr;)*) => {
        $(pub const $constant: &Key = &$key;)*
        pub const KEYS: &[&Key] = &[$($constant),*];
    };
}

keys! {
    VOLUME_MOUNTS = Key {
        name: "nvidia-container-runtime.visible-devices-as-volume-mounts",
        kind: Kind::Flag,
        default: Some("true"),
        target: Target::Config(config::ACCEPT_VOLUME_MOUNTS.name),
        meaning: "A container may ask for GPUs with mounts under /var/run/nvidia-container-devices.",
    };
    UNPRIVILEGED_ENV = Key {
        name: "nvidia-container-runtime.visible-devices-envvar-when-unprivileged",
        kind: Kind::Flag,
        default: Some("false"),
        target: Target::Config(config::ACCEPT_UNPRIVILEGED_ENV.name),
        meaning: "An unprivileged container may ask for GPUs with NVIDIA_VISIBLE_DEVICES.",
    };
    MODE = Key {
        name: "nvidia-container-runtime.mode",
        kind: Kind::Choice(&["auto", "jit-cdi", "cdi", "legacy"]),
        default: None,
        target: Target::Config(config::MODE.name),
        meaning: "How GPUs are injected: from the driver as found (auto, jit-cdi), from CDI specs \
                  on disk (cdi), or filtered by NVIDIA_DRIVER_CAPABILITIES (legacy).",
    };
    LOG_LEVEL = Key {
        name: "nvidia-container-runtime.log-level",
        kind: Kind::Choice(&["error", "warn", "warning", "info", "debug", "trace"]),
        default: None,
        target: Target::Config(config::LOG_LEVEL.name),
        meaning: "How much the runtime logs.",
    };
    DRIVER_ROOT = Key {
        name: "nvidia-container-runtime.driver-root",
        kind: Kind::Path,
        default: None,
        target: Target::Config(config::ROOT.name),
        meaning: "The directory that the driver is installed under. Setting it stops the search for one.",
    };
    CUDA_COMPAT = Key {
        name: "nvidia-container-runtime.cuda-compat",
        kind: Kind::Flag,
        default: None,
        target: Target::Config(config::CUDA_COMPAT.name),
        meaning: "Use an image's CUDA forward-compatibility libraries when they are newer than the driver.",
    };
    ON_GPU_FAILURE = Key {
        name: "nvidia-container-runtime.on-gpu-failure",
        kind: Kind::Choice(&["refuse", "start-without-gpu"]),
        default: None,
        target: Target::Config(config::ON_GPU_FAILURE.name),
        meaning: "What becomes of a container that asks for a GPU while the driver or the config is broken.",
    };

    ENABLED = Key {
        name: "kubelet-device-plugins.nvidia.enabled",
        kind: Kind::Flag,
        default: Some("true"),
        target: Target::Decides("whether the unit or `gpukit agent` runs the plugin"),
        meaning: "Offer the node's GPUs to the kubelet. Pods that are running keep theirs.",
    };
    PASS_DEVICE_SPECS = Key {
        name: "kubelet-device-plugins.nvidia.pass-device-specs",
        kind: Kind::Flag,
        default: Some("true"),
        target: Target::Plugin("flags.plugin.passDeviceSpecs"),
        meaning: "Tell the kubelet the device nodes of a pod's GPUs, so that they outlive a cgroup update.",
    };
    LIST_STRATEGY = Key {
        name: "kubelet-device-plugins.nvidia.device-list-strategy",
        kind: Kind::Choices(&["envvar", "volume-mounts", "cdi-cri"]),
        default: Some("volume-mounts"),
        target: Target::Plugin("flags.plugin.deviceListStrategy"),
        meaning: "How the plugin tells the runtime which GPUs a pod was given.",
    };
    ID_STRATEGY = Key {
        name: "kubelet-device-plugins.nvidia.device-id-strategy",
        kind: Kind::Choice(&["index", "uuid"]),
        default: Some("index"),
        target: Target::Plugin("flags.plugin.deviceIDStrategy"),
        meaning: "How GPUs are named in that list.",
    };
    SHARING_STRATEGY = Key {
        name: "kubelet-device-plugins.nvidia.device-sharing-strategy",
        kind: Kind::Choice(&["none", "time-slicing"]),
        default: Some("none"),
        target: Target::Decides("whether settings.yaml has `sharing`"),
        meaning: "Whether pods share GPUs. Time-slicing isolates neither memory nor faults.",
    };
    REPLICAS = Key {
        name: "kubelet-device-plugins.nvidia.time-slicing.replicas",
        kind: Kind::Integer { least: 2, most: 2_147_483_647 },
        default: Some("2"),
        target: Target::TimeSlicing("resources.0.replicas"),
        meaning: "How many shares each GPU is offered as.",
    };
    RENAME = Key {
        name: "kubelet-device-plugins.nvidia.time-slicing.rename-by-default",
        kind: Kind::Flag,
        default: Some("true"),
        target: Target::TimeSlicing("renameByDefault"),
        meaning: "Offer shares as nvidia.com/gpu.shared instead of nvidia.com/gpu.",
    };
    FAIL_GREATER_THAN_ONE = Key {
        name: "kubelet-device-plugins.nvidia.time-slicing.fail-requests-greater-than-one",
        kind: Kind::Flag,
        default: Some("true"),
        target: Target::TimeSlicing("failRequestsGreaterThanOne"),
        meaning: "Refuse a container that asks for several shares, which would buy it no more time.",
    };

    NRI = Key {
        name: "nri-plugin.enabled",
        kind: Kind::Flag,
        default: None,
        target: Target::Decides("whether `gpukit agent` runs the NRI plugin"),
        meaning: "Give containers the CDI devices that their pod's nvidia.cdi.k8s.io annotations name.",
    };
    NRI_NAMESPACES = Key {
        name: "nri-plugin.allowed-namespaces",
        kind: Kind::Namespaces,
        default: None,
        target: Target::Decides("whose annotations the agent heeds"),
        meaning: "Only pods here, and in the management namespaces, may ask for devices by \
                  annotation. The name * lets any pod ask, and so bypass the scheduler.",
    };
    NRI_MANAGEMENT = Key {
        name: "nri-plugin.management-namespaces",
        kind: Kind::Namespaces,
        default: None,
        target: Target::Decides("whose annotations the agent heeds"),
        meaning: "Pods here may ask for any device by annotation, also for management.nvidia.com/gpu.",
    };
}

/// Bottlerocket's settings that gpukit lacks: the key or group, the feature, and what to do.
pub(crate) const UNSUPPORTED: &[(&str, &str, &str)] = &[
    ("kubelet-device-plugins.nvidia.mps", "MPS", USE_TIME_SLICING),
    (
        "kubelet-device-plugins.nvidia.device-partitioning-strategy",
        "MIG partitioning",
        USE_SMI,
    ),
    (
        "kubelet-device-plugins.nvidia.mig",
        "MIG partitioning",
        USE_SMI,
    ),
    (
        "kubelet-device-plugins.nvidia.disable-health-checks",
        "ignoring XIDs by a setting",
        "set DP_DISABLE_HEALTHCHECKS in the environment of the agent or the plugin",
    ),
    (
        "kubelet-dra-drivers",
        "dynamic resource allocation",
        "use the device plugin",
    ),
];
const USE_TIME_SLICING: &str = "share GPUs with device-sharing-strategy=time-slicing";
const USE_SMI: &str = "leave it out, and partition GPUs with `nvidia-smi mig`";

impl Key {
    /// Takes either spelling, with or without [`ROOT`].
    pub fn find(written: &str) -> Result<&'static Self> {
        let name = normal(written);
        if let Some(key) = KEYS.iter().find(|key| key.name == name) {
            return Ok(key);
        }
        let within = |group: &str| name == group || name.starts_with(&format!("{group}."));
        if let Some((_, feature, remedy)) = UNSUPPORTED.iter().find(|(group, ..)| within(group)) {
            return Err(unsupported(written, feature, remedy));
        }
        let remedy = match (members(&name).next(), suggest(&name)) {
            (Some(member), _) => format!("name a key of that group, such as {member}"),
            (None, Some(key)) => format!("use {key}"),
            (None, None) => "run `gpukit settings` to see all keys".to_owned(),
        };
        Err(Problem::new(
            format!("there is no setting {written:?}"),
            remedy,
        ))
    }

    pub(crate) fn is_for_plugin(&self) -> bool {
        self.name.starts_with(PLUGIN_GROUP)
    }

    /// The name with [`EARLIER_PLUGIN_GROUP`], if it has one.
    pub(crate) fn earlier_name(&self) -> Option<String> {
        let rest = self.name.strip_prefix(PLUGIN_GROUP)?;
        Some(format!("{EARLIER_PLUGIN_GROUP}{rest}"))
    }

    pub fn default_value(&self) -> Option<Value> {
        self.default.map(|text| self.kind.read(text))
    }

    pub(crate) fn check(&self, value: &Value) -> Result<()> {
        if self.kind.admits(value) {
            Ok(())
        } else if self == SHARING_STRATEGY && value == "mps" {
            Err(unsupported(&format!("{self}=mps"), "MPS", USE_TIME_SLICING))
        } else {
            Err(Problem::new(
                format!("{self} cannot be {value}"),
                format!("make it {}", self.kind),
            ))
        }
    }
}

/// The full name.
impl std::fmt::Display for Key {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{ROOT}{}", self.name)
    }
}

/// Whether `name`, a full one, starts with `prefix`, in which [`ROOT`] is optional as it is for `set`.
pub fn has_prefix(name: &str, prefix: &str) -> bool {
    let prefix = prefix.replace('"', "");
    let short = name.strip_prefix(ROOT).unwrap_or(name);
    name.starts_with(&prefix) || short.starts_with(&prefix)
}

/// The keys beneath a group, whose name is in the form that [`normal`] gives.
pub(crate) fn members(group: &str) -> impl Iterator<Item = &'static Key> {
    let prefix = format!("{group}.");
    let keys = KEYS.iter().copied();
    keys.filter(move |key| prefix == "." || key.name.starts_with(&prefix))
}

/// The name of a key or group as [`KEYS`] would have it. Any part may have been quoted.
pub(crate) fn normal(written: &str) -> String {
    let dotted = format!("{}.", written.trim().replace('"', ""));
    let name = dotted.strip_prefix(ROOT).unwrap_or(&dotted);
    let name = match name.strip_prefix(EARLIER_PLUGIN_GROUP) {
        Some(rest) => format!("{PLUGIN_GROUP}{rest}"),
        None => name.to_owned(),
    };
    name.trim_end_matches('.').to_owned()
}

fn unsupported(written: &str, feature: &str, remedy: &str) -> Problem {
    Problem::new(
        format!("{written}: gpukit does not support {feature} yet"),
        remedy,
    )
}

/// Goes by the last part alone, so that a right key in a wrong group is found too. The name that a
/// setting has in its file counts as well.
fn suggest(name: &str) -> Option<&'static Key> {
    fn leaf(name: &str) -> &str {
        name.rsplit('.').next().unwrap_or(name)
    }
    let leaves = || {
        KEYS.iter().flat_map(|&key| {
            let rendered = match key.target {
                Target::Config(path) | Target::Plugin(path) | Target::TimeSlicing(path) => path,
                Target::Decides(_) => key.name,
            };
            [(leaf(key.name), key), (leaf(rendered), key)]
        })
    };
    let meant = closest(leaf(name), leaves().map(|(leaf, _)| leaf))?;
    let alike = leaves().filter_map(|(leaf, key)| (leaf == meant).then_some(key));
    // Several groups have an `enabled`.
    alike.rev().max_by_key(|key| {
        let letters = key.name.bytes().zip(name.bytes());
        letters.take_while(|(one, other)| one == other).count()
    })
}
