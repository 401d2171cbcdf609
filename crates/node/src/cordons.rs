//! The GPUs that an administrator has taken out of use.
//!
//! They are stored beside each of the health ledgers, since a device plugin's pod may see only one.

use std::path::Path;
use std::time::Duration;

use gpukit_linux::file::MIB;
use gpukit_linux::store::{self, Format};
use gpukit_model::Result;
use serde::{Deserialize, Serialize};

use crate::faults::{DIRECTORY, POD_DIRECTORY, Time, is_within_reach};
use crate::storage;

pub const FILE: &str = "cordons.json";
/// Every user may read it, so rootless engines obey it too.
const FORMAT: Format = Format::new(MIB, 0o644);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cordon {
    /// `None` for a GPU that was lost before anyone learnt its UUID.
    pub uuid: Option<String>,
    /// The GPU's PCI address when it was cordoned.
    pub address: String,
    /// The MIG GPU instance to which it is confined. If the GPU no longer has that instance, all of
    /// it is cordoned.
    pub instance: Option<u32>,
    pub reason: Option<String>,
    pub since: Time,
    #[serde(default)]
    pub purpose: Purpose,
}

/// gpukit ends by itself those that it has set.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Purpose {
    #[default]
    Administrator,
    /// A change of the MIG layout. It ends with its instance, so that the GPU's others stay in use.
    Mig,
    /// A test, which renews `since` for as long as it runs. So a test that is killed leaves nothing.
    Test,
}

/// How long a test's cordon lasts without being renewed.
pub const LEASE: Duration = Duration::from_secs(20);

#[derive(Serialize, Deserialize)]
struct Stored {
    cordons: Vec<Cordon>,
}

impl Cordon {
    /// A cordon follows its card to another slot, and does not pass to a replacement. The address
    /// decides only while a UUID is unknown.
    pub fn is_of_gpu(&self, address: &str, uuid: Option<&str>) -> bool {
        match self.uuid.as_deref().zip(uuid) {
            Some((cordoned, present)) => cordoned == present,
            None => self.address == address,
        }
    }

    /// The GPU's UUID, or else its address.
    pub fn gpu(&self) -> &str {
        self.uuid.as_deref().unwrap_or(&self.address)
    }

    /// The instance to which it is confined now. `exists` tells whether the GPU has an instance.
    pub fn confined_to(&self, exists: impl FnOnce(&u32) -> bool) -> Option<u32> {
        self.instance
            .filter(|id| self.purpose == Purpose::Mig || exists(id))
    }

    /// What follows the device's name in a sentence.
    pub fn describe(&self) -> String {
        match self.purpose {
            Purpose::Mig => {
                return "is out of use until its GPU has the declared MIG layout".to_owned();
            }
            Purpose::Test => return "is being tested".to_owned(),
            Purpose::Administrator => {}
        }
        let reason = (self.reason.as_ref()).map(|reason| format!(" ({reason})"));
        let (reason, since) = (reason.unwrap_or_default(), self.since);
        format!("is cordoned since {since}{reason}")
    }
}

/// The cordons of this node, for a process on the host. An error means that they are not known.
pub fn all() -> Result<Vec<Cordon>> {
    in_either(DIRECTORY.as_ref(), POD_DIRECTORY.as_ref())
}

/// Those in `own`, and those in `other` if this process may enter that.
pub fn in_either(own: &Path, other: &Path) -> Result<Vec<Cordon>> {
    let mut cordons = read(own)?;
    if is_within_reach(other) {
        let mut more = read(other)?;
        more.retain(|cordon| !cordons.contains(cordon));
        cordons.append(&mut more);
    }
    Ok(cordons)
}

pub fn read(directory: &Path) -> Result<Vec<Cordon>> {
    let stored: Option<Stored> = FORMAT.load(directory.join(FILE)).map_err(problem)?;
    let mut cordons = stored.map_or_else(Vec::new, |stored| stored.cordons);
    cordons.retain(|it| it.purpose != Purpose::Test || it.since.distance(Time::now()) < LEASE);
    Ok(cordons)
}

pub fn save(directory: &Path, cordons: Vec<Cordon>) -> Result<()> {
    let saved = FORMAT.save(directory.join(FILE), &Stored { cordons });
    saved.map(drop).map_err(problem)
}

fn problem(error: store::Error) -> gpukit_model::Problem {
    storage::problem(error, "end every cordon")
}
