//! The node's one declared layout, and the places that its instances last had.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::path::Path;
use std::time::{Duration, Instant};

use gpukit_health::cordons;
use gpukit_linux::atomic;
use gpukit_linux::file::MIB;
use gpukit_linux::lock::Lock;
use gpukit_linux::store::{self, Format};
use gpukit_model::{Problem, Remedy, Result};
use gpukit_node::storage;
use serde::{Deserialize, Serialize};

use crate::geometry::Instance;
use crate::layout::{Form, Layout};
use crate::release;

pub const LABEL: &str = "nvidia.com/mig.config";
const DIRECTORY: &str = "/var/lib/gpukit/mig";
const LAYOUT: &str = "/var/lib/gpukit/mig/layout.json";
const PLACES: &str = "/var/lib/gpukit/mig/places.json";
const FORMAT: Format = Format::new(16 * MIB, 0o644);
pub(crate) const AS_ROOT: &str = "run this as root, and check the disk's free space";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Declared {
    pub origin: Origin,
    /// What people call it.
    pub name: String,
    pub layout: Layout,
}

/// Each outranks those before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Origin {
    Command,
    Settings,
    Label,
}

/// By the UUID of the GPU. A MIG device's UUID and its name in a claim follow from its place, and its
/// index from the order, so after a reboot it should get the same.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Places {
    pub(crate) gpus: BTreeMap<String, Vec<Instance>>,
}

impl Declared {
    pub fn load() -> Result<Option<Self>> {
        FORMAT.load(LAYOUT).map_err(problem)
    }

    /// What Bottlerocket's keys declare: MIG with these profiles, or else none.
    pub fn by_settings(profiles: Option<BTreeMap<String, String>>) -> Self {
        Self {
            origin: Origin::Settings,
            name: if profiles.is_some() { "mig" } else { "none" }.to_owned(),
            layout: Layout::everywhere(profiles.map_or(Form::Off, Form::ByModel)),
        }
    }

    /// Fails if this layout outranks `new`.
    pub fn admits(&self, new: &Self) -> Result<()> {
        let remedy = match self.origin {
            origin if origin <= new.origin => return Ok(()),
            Origin::Label => {
                "change or remove that label; if no agent follows it any more, run `gpukit mig forget`"
            }
            _ => {
                "change it with `gpukit set`, or unset kubelet-device-plugins.nvidia.device-partitioning-strategy"
            }
        };
        Err(Problem::refused(
            format!("this node's layout is {self}"),
            remedy,
        ))
    }

    pub(crate) fn save(&self, _: &Lock) -> Result<()> {
        FORMAT.save(LAYOUT, self).map(drop).map_err(problem)
    }
}

impl Display for Declared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = gpukit_model::text::printable(&self.name);
        match self.origin {
            Origin::Command => write!(f, "{name}, by a command"),
            Origin::Settings => write!(f, "by the setting device-partitioning-strategy={name}"),
            Origin::Label => write!(f, "{name}, by the label {LABEL}"),
        }
    }
}

impl Places {
    /// They are only a preference, so a file that cannot be read gives none.
    pub(crate) fn load() -> Self {
        FORMAT.load(PLACES).ok().flatten().unwrap_or_default()
    }

    pub(crate) fn save(&self, _: &Lock) -> Result<()> {
        FORMAT.save(PLACES, self).map(drop).map_err(problem)
    }
}

/// Whoever changes the layout or a GPU holds this. The error has the kind `TimedOut` if another does.
pub fn lock(wait: Duration) -> Result<Lock> {
    atomic::create_directories(DIRECTORY).remedy(AS_ROOT)?;
    let lock = Lock::acquire(Path::new(DIRECTORY).join("lock"), Instant::now() + wait);
    let lock = lock.remedy("run this as root, once that process has finished")?;
    release::end(&lock).and(Ok(lock))
}

pub(crate) fn remove(_: &Lock) -> Result<()> {
    cordons::set_for_mig(Vec::new())?;
    [LAYOUT, PLACES]
        .into_iter()
        .try_for_each(|path| atomic::remove(path).map(drop).remedy(AS_ROOT))
}

fn problem(error: store::Error) -> Problem {
    storage::problem(error, "declare no MIG layout")
}
