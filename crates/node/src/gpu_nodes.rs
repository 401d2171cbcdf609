//! The device nodes that tell which GPUs and MIG devices a container has.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use gpukit_linux::Root;
use gpukit_linux::file::optional;
use gpukit_model::select::Device;
use gpukit_model::version::parse_number;
use rustix::fs::{FileType, minor};
use serde::{Deserialize, Serialize};

use crate::devices::{gpu_minor, is_joint_node};
use crate::extras::CAPS_DIRECTORY;

const CAPABILITY_PREFIX: &str = "/dev/nvidia-caps/nvidia-cap";

/// By their minors, since a node opens whichever GPU has its number now.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuNodes {
    pub gpus: BTreeSet<u32>,
    /// A MIG device needs two of these beside its GPU's node.
    pub capabilities: BTreeSet<u32>,
}

impl GpuNodes {
    pub fn of_device(device: &Device<'_>) -> Self {
        let instance = device.mig.iter().flat_map(|mig| &mig.nodes);
        Self {
            gpus: [device.gpu.minor].into(),
            capabilities: instance.map(|node| node.minor).collect(),
        }
    }

    /// Those among the paths of an OCI config or a table of mounts.
    pub fn among<'a>(paths: impl IntoIterator<Item = &'a Path>) -> Self {
        let mut nodes = Self::default();
        for path in paths {
            if let Some((set, number)) = nodes.set_for(path) {
                set.insert(number);
            }
        }
        nodes
    }

    /// Those that exist in a container's root. A node may have another GPU's name there.
    pub fn in_root(root: &Root) -> io::Result<Self> {
        let mut nodes = Self::default();
        for directory in ["/dev", CAPS_DIRECTORY] {
            let Some(entry) = optional(root.find(directory))? else {
                break;
            };
            for (name, _) in entry.list()? {
                let path = Path::new(directory).join(name);
                if let Some((set, by_name)) = nodes.set_for(&path)
                    && let Some(node) = optional(root.find(&path))?
                    && node.file_type() == FileType::CharacterDevice
                {
                    set.insert(match is_joint_node(&path) {
                        true => by_name,
                        false => minor(node.stat.st_rdev),
                    });
                }
            }
            if nodes.is_empty() {
                break;
            }
        }
        Ok(nodes)
    }

    fn set_for(&mut self, path: &Path) -> Option<(&mut BTreeSet<u32>, u32)> {
        let number = |prefix| parse_number(path.to_str()?.strip_prefix(prefix)?);
        match gpu_minor(path) {
            Some(number) => Some((&mut self.gpus, number)),
            None => Some((&mut self.capabilities, number(CAPABILITY_PREFIX)?)),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.gpus.is_empty()
    }

    pub fn includes(&self, other: &Self) -> bool {
        self.gpus.is_superset(&other.gpus) && self.capabilities.is_superset(&other.capabilities)
    }

    pub fn add(&mut self, other: Self) {
        self.gpus.extend(other.gpus);
        self.capabilities.extend(other.capabilities);
    }
}
