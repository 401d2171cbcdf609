//! What a container is given. These are CDI's `containerEdits`, so they serve every route as they
//! are.

use std::collections::HashSet;
use std::hash::Hash;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Deserializer, Serialize};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Edits {
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "or_empty")]
    pub env: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "or_empty")]
    pub device_nodes: Vec<DeviceNode>,
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "or_empty")]
    pub net_devices: Vec<NetDevice>,
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "or_empty")]
    pub hooks: Vec<Hook>,
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "or_empty")]
    pub mounts: Vec<Mount>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub intel_rdt: Option<IntelRdt>,
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "or_empty")]
    // CDI's specification spells it this way, and Go reads either.
    #[serde(alias = "additionalGIDs")]
    pub additional_gids: Vec<u32>,
    /// The majors and minors of character devices that may be opened, but get no node. CDI has no
    /// such edit, so only the legacy routes have any.
    #[serde(skip)]
    pub device_rules: Vec<(u32, u32)>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct DeviceNode {
    pub path: PathBuf,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_path: Option<PathBuf>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub major: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub minor: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file_mode: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub permissions: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gid: Option<u32>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NetDevice {
    pub host_interface_name: String,
    pub name: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Hook {
    /// The stage, such as `createContainer`.
    pub hook_name: String,
    pub path: PathBuf,
    #[serde(
        default,
        skip_serializing_if = "Vec::is_empty",
        deserialize_with = "or_empty"
    )]
    pub args: Vec<String>,
    #[serde(
        default,
        skip_serializing_if = "Vec::is_empty",
        deserialize_with = "or_empty"
    )]
    pub env: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<i64>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Mount {
    pub host_path: PathBuf,
    pub container_path: PathBuf,
    #[serde(
        default,
        skip_serializing_if = "Vec::is_empty",
        deserialize_with = "or_empty"
    )]
    pub options: Vec<String>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
}

/// The same object as `linux.intelRdt` of an OCI config.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct IntelRdt {
    #[serde(rename = "closID", skip_serializing_if = "Option::is_none")]
    pub clos_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub l3_cache_schema: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mem_bw_schema: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schemata: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enable_monitoring: Option<bool>,
    /// CDI 1.1.0 has dropped this and the next.
    #[serde(rename = "enableCMT", skip_serializing_if = "Option::is_none")]
    pub enable_cmt: Option<bool>,
    #[serde(rename = "enableMBM", skip_serializing_if = "Option::is_none")]
    pub enable_mbm: Option<bool>,
}

/// Go writes an empty list or map as `null`.
pub fn or_empty<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

impl Edits {
    /// The paths of the device nodes in the container.
    pub fn node_paths(&self) -> impl Iterator<Item = &Path> {
        self.device_nodes.iter().map(|node| &*node.path)
    }

    /// On the container's own device nodes, gives every user what its additional groups give.
    pub fn open_to_others(&mut self) {
        for node in &mut self.device_nodes {
            if node
                .gid
                .is_some_and(|gid| self.additional_gids.contains(&gid))
            {
                node.file_mode = node.file_mode.map(|mode| mode | (mode & 0o060) >> 3);
            }
        }
    }

    pub fn append(&mut self, other: Self) {
        self.env.extend(other.env);
        self.device_nodes.extend(other.device_nodes);
        self.net_devices.extend(other.net_devices);
        self.hooks.extend(other.hooks);
        self.mounts.extend(other.mounts);
        self.intel_rdt = other.intel_rdt.or(self.intel_rdt.take());
        self.additional_gids.extend(other.additional_gids);
        self.device_rules.extend(other.device_rules);
    }

    /// Keeps the last node and mount for each path, and puts parents before their children. A file
    /// that is mounted twice can double the host's mounts at every start.
    pub fn tidy(&mut self) {
        // A spec may give a place relative to the container's root, which is the same place.
        let nodes = self.device_nodes.iter_mut().map(|node| &mut node.path);
        let mounts = (self.mounts.iter_mut()).map(|mount| &mut mount.container_path);
        for path in nodes.chain(mounts).filter(|path| path.is_relative()) {
            *path = Path::new("/").join(&path);
        }
        sort_and_keep_last(&mut self.device_nodes, |node| &node.path);
        sort_and_keep_last(&mut self.mounts, |mount| &mount.container_path);
        let mut seen = HashSet::new();
        self.env.reverse();
        self.env.retain(|entry| seen.insert(entry.clone()));
        self.env.reverse();
        self.additional_gids.sort_unstable();
        self.additional_gids.dedup();
    }
}

/// By depth, then by name.
fn sort_and_keep_last<T>(items: &mut Vec<T>, path: fn(&T) -> &Path) {
    items.reverse();
    items.sort_by_cached_key(|item| (path(item).components().count(), path(item).to_owned()));
    items.dedup_by(|a, b| path(a) == path(b));
}

impl DeviceNode {
    pub fn source(&self) -> &Path {
        self.named_source().unwrap_or(&self.path)
    }

    /// To Go, an empty string is an absent one.
    pub(crate) fn named_source(&self) -> Option<&Path> {
        let host_path = self.host_path.as_deref();
        host_path.filter(|path| *path != Path::new(""))
    }

    /// The group that a process needs, if the node is not open to everyone.
    pub(crate) fn needed_group(&self) -> Option<u32> {
        self.gid
            .filter(|_| self.file_mode.is_some_and(|mode| mode & 0o006 != 0o006))
    }
}

impl Mount {
    pub fn read_only(host_path: PathBuf, container_path: PathBuf) -> Self {
        Self::bind(
            host_path,
            container_path,
            &["ro", "nosuid", "nodev", "rbind", "rprivate"],
        )
    }

    pub fn socket(host_path: PathBuf, container_path: PathBuf) -> Self {
        Self::bind(
            host_path,
            container_path,
            &["nosuid", "nodev", "rbind", "rprivate", "noexec"],
        )
    }

    pub fn bind(host_path: PathBuf, container_path: PathBuf, options: &[&str]) -> Self {
        let options = options.iter().map(|&option| option.to_owned()).collect();
        Self {
            host_path,
            container_path,
            options,
            kind: None,
        }
    }

    pub fn file_system(&self) -> Option<&str> {
        self.kind.as_deref().filter(|kind| !kind.is_empty())
    }

    pub fn is_bind(&self) -> bool {
        self.has_option("bind") || self.has_option("rbind") || self.kind.as_deref() == Some("bind")
    }

    pub fn has_option(&self, option: &str) -> bool {
        self.options.iter().any(|present| present == option)
    }
}
