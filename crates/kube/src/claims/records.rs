//! The claims that the DRA driver has prepared. Each has a file of its own, so that a damaged one
//! affects no other.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use gpukit_grant::kubelet::{CLAIMS, DEVICE_PLUGINS};
use gpukit_linux::atomic;
use gpukit_linux::file::{self, MIB};
use gpukit_linux::store::Format;
use gpukit_model::{Problem, Remedy, Result};
use gpukit_node::{lookup, storage};
use serde::{Deserialize, Serialize};

const FORMAT: Format = Format::new(MIB, 0o644);
const MAKE_WRITABLE: &str =
    "run as root; in a pod, mount the kubelet's device-plugins directory from the host, writable";

/// A claim that was refused has a record too, without devices, since its pod cannot end until the
/// driver has unprepared it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub namespace: String,
    pub name: String,
    pub pool: String,
    /// The boot in which the devices got their UUIDs.
    pub boot_id: String,
    pub devices: Vec<ClaimedDevice>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mps: Option<ClaimedMps>,
}

/// The claim's one MPS daemon.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClaimedMps {
    /// The names of those of its devices that it serves.
    pub devices: Vec<String>,
    pub thread_percent: Option<u32>,
    pub memory_mib: Option<u64>,
    /// By a device's UUID, or its place in `devices`.
    pub memory_mib_of: BTreeMap<String, u64>,
    pub is_multi_user: bool,
}

impl Record {
    /// A claim keeps its UID when the scheduler allocates it anew.
    pub fn has_devices_of(&self, other: &Self) -> bool {
        let names = |record: &Self| Vec::from_iter(record.devices.iter().map(|it| it.name.clone()));
        names(self) == names(other)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClaimedDevice {
    pub request: String,
    /// The scheduler allocates the name. Which device has it may change with a reboot.
    pub name: String,
    /// Of the device that had the name when the claim was last prepared.
    pub uuid: String,
    pub admin_access: bool,
    /// As `nvidia-smi compute-policy --set-timeslice` takes it. 0 is the driver's default.
    pub time_slice: u8,
}

/// A claim's UID, which is safe in the names of files and of CDI devices.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Uid(String);

impl Uid {
    pub fn new(text: &str) -> Result<Self> {
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || letter == '-';
        match (1..=64).contains(&text.len()) && text.chars().all(is_plain) {
            true => Ok(Self(text.to_owned())),
            false => Err(Problem::invalid(
                format!("{text:?} is not a UID"),
                "create the claim again",
            )),
        }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    fn path(&self) -> PathBuf {
        directory().join(format!("{}.json", self.0))
    }
}

/// It exists while DRA is on or a claim is prepared, and so tells the runtime that the kubelet
/// manages GPUs.
pub fn directory() -> PathBuf {
    Path::new(DEVICE_PLUGINS).join(CLAIMS)
}

pub fn make_directory() -> Result<()> {
    atomic::create_directories(directory()).remedy(MAKE_WRITABLE)
}

/// Tells whether it is gone. It stays while it has a record.
pub fn remove_directory() -> Result<bool> {
    atomic::remove_leftovers(directory());
    match file::optional(std::fs::remove_dir(directory())) {
        Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => Ok(false),
        removed => removed.map(|_| true).remedy(MAKE_WRITABLE),
    }
}

/// Tells whether the settings have switched DRA off and left claims behind. An agent whose settings
/// never had it on must leave the claims alone, since they are those of the chart's agent.
pub fn are_left_by_settings(is_on: bool) -> Result<bool> {
    let mark = directory().with_extension("by-settings");
    let exists = |path: &Path| lookup::exists(path).map_err(lookup::problem);
    match (is_on, exists(&mark)?) {
        (true, false) => make_directory().and(std::fs::write(&mark, "").remedy(MAKE_WRITABLE))?,
        (false, true) if exists(&directory())? => return Ok(true),
        (false, true) => _ = atomic::remove(&mark).remedy(MAKE_WRITABLE)?,
        _ => {}
    }
    Ok(false)
}

pub fn all() -> Result<Vec<(Uid, Result<Record>)>> {
    let paths = lookup::list(directory()).remedy(MAKE_WRITABLE)?;
    let uids = (paths.iter())
        .filter_map(|path| Uid::new(path.file_name()?.to_str()?.strip_suffix(".json")?).ok());
    Ok(uids
        .filter_map(|uid| Some((uid.clone(), load(&uid).transpose()?)))
        .collect())
}

/// Leaves out each record that cannot be read, so it must not decide that a device is free.
pub fn readable() -> Result<Vec<Record>> {
    Ok(all()?
        .into_iter()
        .filter_map(|(_, record)| record.ok())
        .collect())
}

pub fn load(uid: &Uid) -> Result<Option<Record>> {
    FORMAT.load(uid.path()).map_err(problem)
}

pub fn save(uid: &Uid, record: &Record) -> Result<()> {
    FORMAT.save(uid.path(), record).map(drop).map_err(problem)
}

/// The caller must hold the lock of those who save records.
pub fn remove(uid: &Uid) -> Result<()> {
    atomic::remove_leftovers(directory());
    atomic::remove(uid.path()).map(drop).remedy(MAKE_WRITABLE)
}

fn problem(error: gpukit_linux::store::Error) -> Problem {
    storage::problem(error, "forget that claim")
}
