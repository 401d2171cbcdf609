//! Container Device Interface specs, up to version 1.1.0, and the rules that engines load them by.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Display;

use serde::{Deserialize, Serialize};

use crate::edits::{Edits, or_empty};
use crate::{Problem, Result, Version};

/// The kind under which users name GPUs.
pub const GPU_KIND: &str = "nvidia.com/gpu";
/// Always means the live inventory, never a spec on disk.
pub const LIVE_KIND: &str = "runtime.nvidia.com/gpu";
/// Every node of the driver, for the GPU Operator's own pods.
pub const MANAGEMENT_KIND: &str = "management.nvidia.com/gpu";
pub const DEVICE_PLUGIN_KIND: &str = "k8s.device-plugin.nvidia.com/gpu";

/// Where specs go that are made anew at each boot.
pub const DYNAMIC_DIRECTORY: &str = "/var/run/cdi";
/// Where the refresh units and the agent keep the node's spec.
pub const NODE_SPEC: &str = "/var/run/cdi/nvidia.yaml";

const VERSIONS: [&str; 10] = [
    "0.1.0", "0.2.0", "0.3.0", "0.4.0", "0.5.0", "0.6.0", "0.7.0", "0.8.0", "1.0.0", "1.1.0",
];
const HOOK_STAGES: [&str; 6] = [
    "prestart",
    "createRuntime",
    "createContainer",
    "startContainer",
    "poststart",
    "poststop",
];

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Spec {
    pub cdi_version: String,
    pub kind: String,
    #[serde(
        default,
        skip_serializing_if = "BTreeMap::is_empty",
        deserialize_with = "or_empty"
    )]
    pub annotations: BTreeMap<String, String>,
    /// Applied once, if any of the devices is asked for. They are written first, so that a file that
    /// is cut short has no device without the driver and the hook.
    #[serde(default, deserialize_with = "or_empty")]
    pub container_edits: Edits,
    #[serde(default, deserialize_with = "or_empty")]
    pub devices: Vec<SpecDevice>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SpecDevice {
    pub name: String,
    #[serde(
        default,
        skip_serializing_if = "BTreeMap::is_empty",
        deserialize_with = "or_empty"
    )]
    pub annotations: BTreeMap<String, String>,
    #[serde(default, deserialize_with = "or_empty")]
    pub container_edits: Edits,
}

/// Whether this device is meant for monitoring and management, which need faulty GPUs too.
pub fn is_for_monitoring(kind: &str, name: &str) -> bool {
    kind == MANAGEMENT_KIND || (kind == DEVICE_PLUGIN_KIND && name == "all")
}

/// Splits `vendor/class=name` into its kind and its name.
pub fn split_name(qualified: &str) -> Option<(&str, &str)> {
    let (kind, name) = qualified.split_once('=')?;
    (is_kind(kind) && is_device_name(name)).then_some((kind, name))
}

pub fn is_another_vendors(qualified: &str) -> bool {
    split_name(qualified).is_some_and(|(kind, _)| !kind.contains("nvidia.com/"))
}

fn is_kind(kind: &str) -> bool {
    let is_part = |part: &str| is_word(part, "_-.") && part.starts_with(char::is_alphabetic);
    kind.split_once('/')
        .is_some_and(|(vendor, class)| is_part(vendor) && is_part(class))
}

fn is_device_name(name: &str) -> bool {
    is_word(name, "_-.:")
}

/// Letters and digits, with `punctuation` allowed inside.
fn is_word(word: &str, punctuation: &str) -> bool {
    let plain = |character: char| character.is_ascii_alphanumeric();
    word.starts_with(plain)
        && word.ends_with(plain)
        && word
            .chars()
            .all(|character| plain(character) || punctuation.contains(character))
}

impl Spec {
    pub fn all_edits(&self) -> impl Iterator<Item = &Edits> {
        let own = self.devices.iter().map(|device| &device.container_edits);
        std::iter::once(&self.container_edits).chain(own)
    }

    pub fn all_edits_mut(&mut self) -> impl Iterator<Item = &mut Edits> {
        let own = self
            .devices
            .iter_mut()
            .map(|device| &mut device.container_edits);
        std::iter::once(&mut self.container_edits).chain(own)
    }

    /// The oldest version that has every field in use. An engine ignores a spec that is newer than
    /// it knows.
    pub fn lowest_version(&self) -> &'static str {
        let uses = |feature: fn(&Edits) -> bool| self.all_edits().any(feature);
        let new_rdt = |edits: &Edits| {
            (edits.intel_rdt.as_ref())
                .is_some_and(|rdt| rdt.schemata.is_some() || rdt.enable_monitoring == Some(true))
        };
        let any_device = |test: fn(&SpecDevice) -> bool| self.devices.iter().any(test);
        let annotated = !self.annotations.is_empty() || any_device(|d| !d.annotations.is_empty());
        let dotted_class =
            (self.kind.split_once('/')).is_some_and(|(_, class)| class.contains('.'));
        let numbered = any_device(|device| device.name.starts_with(char::is_numeric));
        let host_path = |edits: &Edits| {
            edits
                .device_nodes
                .iter()
                .any(|n| n.named_source().is_some())
        };
        let mount_type = |edits: &Edits| edits.mounts.iter().any(|m| m.file_system().is_some());
        if uses(|edits| !edits.net_devices.is_empty()) || uses(new_rdt) {
            "1.1.0"
        } else if uses(|edits| !edits.additional_gids.is_empty() || edits.intel_rdt.is_some()) {
            "0.7.0"
        } else if annotated || dotted_class {
            "0.6.0"
        } else if numbered || uses(host_path) {
            "0.5.0"
        } else if uses(mount_type) {
            "0.4.0"
        } else {
            "0.3.0"
        }
    }

    /// Refuses what engines refuse.
    pub fn validate(&self) -> Result<()> {
        self.validate_version()?;
        if !is_kind(&self.kind) {
            let cause = format!("{:?} is not a valid kind", self.kind);
            return refuse(cause, "write it as vendor.com/class");
        }
        if self.devices.is_empty() {
            return refuse("the spec has no devices", "add one, or remove the file");
        }
        validate_edits(&self.container_edits)?;
        let mut names = HashSet::new();
        for device in &self.devices {
            let name = &device.name;
            let checked = if !is_device_name(name) {
                refuse(
                    "its name is not valid",
                    "use letters and digits, and _-.: inside",
                )
            } else if !names.insert(name) {
                refuse("it is listed twice", "remove one")
            } else if device.container_edits == Edits::default() {
                refuse("it has no containerEdits", "add some, or remove the device")
            } else {
                validate_edits(&device.container_edits)
            };
            checked.map_err(|problem| problem.within(format_args!("device {name:?}")))?;
        }
        Ok(())
    }

    /// Stricter than [`Spec::validate`]: engines load these specs, but cannot use them.
    pub fn validate_for_writing(&self) -> Result<()> {
        let mut hooks = self.all_edits().flat_map(|edits| &edits.hooks);
        if let Some(hook) = hooks.find(|hook| hook.path.is_relative()) {
            let cause = format!("the hook {:?} has a relative path", hook.path);
            return refuse(cause, "name it by its absolute path");
        }
        // A one-letter vendor or class crashes podman, and dockerd at its start.
        if self.kind.split('/').any(|part| part.len() == 1) {
            let cause = format!("the kind {:?} would crash Docker and podman", self.kind);
            return refuse(cause, "give vendor and class two letters or more");
        }
        self.validate()
    }

    fn validate_version(&self) -> Result<()> {
        let (written, lowest) = (
            self.cdi_version.trim_start_matches('v'),
            self.lowest_version(),
        );
        let cause = if !VERSIONS.contains(&written) {
            format!("cdiVersion {written:?} is not one from 0.3.0 to 1.1.0")
        } else if written.parse::<Version>().ok() < lowest.parse().ok() {
            format!("cdiVersion {written} is too old for the fields in use")
        } else {
            return Ok(());
        };
        Err(Problem::invalid(cause, format!("set it to {lowest}")))
    }
}

fn refuse(cause: impl Display, remedy: impl Display) -> Result<()> {
    Err(Problem::invalid(cause, remedy))
}

fn validate_edits(edits: &Edits) -> Result<()> {
    let hook_env = edits.hooks.iter().flat_map(|hook| &hook.env);
    for entry in edits.env.iter().chain(hook_env) {
        if entry.find('=').is_none_or(|position| position == 0) {
            let cause = format!("{entry:?} is not a variable");
            return refuse(cause, "write it as NAME=value");
        }
    }
    for node in &edits.device_nodes {
        let path = node.path.display();
        if !["", "b", "c", "u", "p"].contains(&node.kind.as_deref().unwrap_or_default()) {
            let cause = format!("{path} has an unknown type");
            return refuse(cause, "make it b, c, u or p");
        }
        let permissions = node.permissions.as_deref().unwrap_or_default();
        if permissions != "none" && !permissions.chars().all(|letter| "rwm".contains(letter)) {
            let cause = format!("{path} has permissions {permissions:?}");
            return refuse(cause, "use r, w and m");
        }
    }
    let mut stages = edits.hooks.iter().map(|hook| &*hook.hook_name);
    if let Some(stage) = stages.find(|stage| !HOOK_STAGES.contains(stage)) {
        let remedy = format!("make it one of {}", HOOK_STAGES.join(", "));
        return refuse(format!("{stage:?} is not a hookName"), remedy);
    }
    let (mut outside, mut inside) = (HashSet::from([""]), HashSet::from([""]));
    for device in &edits.net_devices {
        let (host, name) = (&device.host_interface_name, &device.name);
        if !outside.insert(host) || !inside.insert(name) {
            return refuse(
                format!("the interface {host:?}, as {name:?}, has an empty or repeated name"),
                "give each of the netDevices two names of its own",
            );
        }
    }
    let class = (edits.intel_rdt.as_ref()).and_then(|rdt| rdt.clos_id.as_deref());
    // A lone slash is the default class.
    if let Some(class) = class.filter(|class| *class != "/")
        && (class.len() >= 4096 || [".", ".."].contains(&class) || class.contains(['/', '\n']))
    {
        let cause = format!("{class:?} is not a closID");
        return refuse(cause, "make it a directory's name");
    }
    let hooks = edits.hooks.iter().map(|hook| &*hook.path);
    let mounts = (edits.mounts.iter()).flat_map(|mount| [&*mount.host_path, &mount.container_path]);
    let mut paths = edits.node_paths().chain(hooks).chain(mounts);
    if paths.any(|path| path.as_os_str().is_empty()) {
        return refuse("a node, hook or mount has an empty path", "fill it in");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn spec(kind: &str, name: &str, edits: Value) -> Spec {
        let devices = json!([{"name": name, "containerEdits": edits}]);
        serde_json::from_value(json!({"cdiVersion": "1.1.0", "kind": kind, "devices": devices}))
            .unwrap()
    }

    #[test]
    fn the_version_follows_the_fields_in_use() {
        let env = json!({"env": ["A=1"], "mounts": null});
        let mount = json!({"mounts": [{"hostPath": "a", "containerPath": "/a", "type": "tmpfs"}]});
        let moved_node = json!({"deviceNodes": [{"path": "/a", "hostPath": "/b"}]});
        let interface = json!({"netDevices": [{"hostInterfaceName": "a", "name": "b"}]});
        let unset = json!({
            "deviceNodes": [{"path": "/a", "hostPath": ""}],
            "mounts": [{"hostPath": "a", "containerPath": "/a", "type": ""}],
        });
        let rdt = |key: &str, value: Value| json!({"intelRdt": {key: value}});
        for (kind, name, edits, expected) in [
            ("a.com/nic", "one", env.clone(), "0.3.0"),
            ("a.com/nic", "one", mount, "0.4.0"),
            ("a.com/nic", "0", env.clone(), "0.5.0"),
            ("a.com/nic", "one", moved_node, "0.5.0"),
            ("a.com/nic.fast", "one", env, "0.6.0"),
            ("a.com/nic", "one", json!({"additionalGids": [44]}), "0.7.0"),
            ("a.com/nic", "one", interface, "1.1.0"),
            ("a.com/nic", "one", unset, "0.3.0"),
            (
                "a.com/nic",
                "one",
                rdt("enableMonitoring", json!(false)),
                "0.7.0",
            ),
            ("a.com/nic", "one", rdt("enableCMT", json!(true)), "0.7.0"),
            ("a.com/nic", "one", rdt("closID", json!("/")), "0.7.0"),
            (
                "a.com/nic",
                "one",
                rdt("enableMonitoring", json!(true)),
                "1.1.0",
            ),
            ("a.com/nic", "one", rdt("schemata", json!([])), "1.1.0"),
        ] {
            let mut spec = spec(kind, name, edits);
            assert_eq!(spec.lowest_version(), expected);
            spec.cdi_version = expected.to_owned();
            assert_eq!(spec.validate_for_writing(), Ok(()));
            spec.cdi_version = "0.2.0".to_owned();
            assert_eq!(
                spec.validate().unwrap_err().remedy,
                format!("set it to {expected}")
            );
        }
    }

    #[test]
    fn refuses_what_a_runtime_cannot_apply() {
        let interfaces = |names: &[[&str; 2]]| {
            let entry = |[host, name]: &[&str; 2]| json!({"hostInterfaceName": host, "name": name});
            json!({"netDevices": names.iter().map(entry).collect::<Value>()})
        };
        let hook = json!({"hooks": [{"hookName": "poststop", "path": "hook"}]});
        for (edits, words) in [
            (interfaces(&[["a", ""]]), "empty or repeated"),
            (interfaces(&[["a", "b"], ["a", "c"]]), "empty or repeated"),
            (interfaces(&[["a", "c"], ["b", "c"]]), "empty or repeated"),
            (json!({"intelRdt": {"closID": ".."}}), "not a closID"),
            (json!({"intelRdt": {"closID": "a/b"}}), "not a closID"),
            (hook, "relative path"),
        ] {
            let checked = spec("a.com/nic", "one", edits).validate_for_writing();
            assert!(checked.unwrap_err().cause.contains(words), "{words}");
        }
        assert!(serde_json::from_value::<Edits>(json!({"intelRdt": {"clos": "a"}})).is_err());
    }

    #[test]
    fn refuses_what_engines_refuse() {
        let env = json!({"env": ["A=1"]});
        let hook = json!({"hooks": [{"hookName": "early", "path": "/a"}]});
        for (kind, name, edits, expected) in [
            ("a.com", "one", env.clone(), "\"a.com\" is not a valid kind"),
            (
                "a.com/x",
                "one",
                env.clone(),
                "the kind \"a.com/x\" would crash Docker and podman",
            ),
            (
                "a.com/nic",
                "one-",
                env,
                "device \"one-\": its name is not valid",
            ),
            (
                "a.com/nic",
                "one",
                json!({}),
                "device \"one\": it has no containerEdits",
            ),
            (
                "a.com/nic",
                "one",
                json!({"env": ["=1"]}),
                "device \"one\": \"=1\" is not a variable",
            ),
            (
                "a.com/nic",
                "one",
                hook,
                "device \"one\": \"early\" is not a hookName",
            ),
        ] {
            assert_eq!(
                spec(kind, name, edits)
                    .validate_for_writing()
                    .unwrap_err()
                    .cause,
                expected
            );
        }
    }
}
