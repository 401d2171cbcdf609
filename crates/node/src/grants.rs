//! Records of which container was given which GPUs.
//!
//! A record is named for the container's first process, and counts for as long as that runs. So
//! nothing has to happen when a container ends. Every user may read the records: they show a
//! rootless engine, and `gpukit ps` without root, the containers that those may not look into.

use std::collections::BTreeMap;
use std::fs::{self, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use gpukit_linux::file::{KIB, optional};
use gpukit_linux::host::Host;
use gpukit_linux::process::{Proc, ProcessId};
use gpukit_linux::store::{self, Format};
use gpukit_linux::{Context, Root, atomic};
use serde::{Deserialize, Serialize};

use crate::gpu_nodes::GpuNodes;
use crate::storage::may_write;

const DIRECTORY: &str = "/run/gpukit/grants";
/// For rootless engines. A directory of ours that all users may write would let them fill /run.
pub const SHARED_DIRECTORY: &str = "/dev/shm";
const PREFIX: &str = "gpukit-grant-";
const MODE: u32 = 0o644;
const MAX_SIZE: u64 = 64 * KIB;
const FORMAT: Format = Format::new(MAX_SIZE, MODE).compact();
/// How many records each start checks for having ended. A start adds only one.
const SWEPT: usize = 16;

/// How a container came by its GPUs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Scope {
    /// It holds only those on which it has a process.
    All,
    /// It holds each of them.
    Named,
    /// It named CDI devices, but the nodes are those in its root. A privileged container has every
    /// node there.
    NamedCdi,
    /// The nodes are those in its root, and may have come from `all`.
    #[serde(other)]
    Unknown,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub scope: Scope,
    pub nodes: GpuNodes,
    pub container_id: Option<String>,
    /// The process is the runtime that is still making the container.
    pub is_reservation: bool,
    /// For a container that was found running, its `NVIDIA_VISIBLE_DEVICES`, which only root can read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<String>,
}

impl Record {
    pub fn new(scope: Scope, nodes: GpuNodes, container_id: Option<String>) -> Self {
        Self {
            scope,
            nodes,
            container_id,
            is_reservation: false,
            request: None,
        }
    }

    /// Fails with [`io::ErrorKind::AlreadyExists`] if the process has a record: of the hooks of one start,
    /// the first knows most.
    pub fn write(&self, process: ProcessId) -> io::Result<()> {
        let directory = writable_directory();
        // A sync would only slow the start, but this makes one only the first time in a boot.
        atomic::create_directories(directory)?;
        sweep(directory, process.pid as usize);
        let path = directory.join(file_name(process));
        let text = FORMAT.encode(self).map_err(io::Error::other)?;
        let mut options = OpenOptions::new();
        options.write(true).create_new(true).mode(MODE);
        let mut file = options.open(&path).cannot("write", &path)?;
        (file.set_permissions(Permissions::from_mode(MODE)))
            .and_then(|()| file.write_all(text.as_bytes()))
            .inspect_err(|_| drop(fs::remove_file(&path)))
            .cannot("write", &path)
    }
}

/// Whether an earlier hook of this start has written a record. One on the host may write where a
/// hook in a user namespace may not.
pub fn exists(process: ProcessId) -> bool {
    let directories = [Path::new(DIRECTORY), writable_directory()];
    (directories.iter()).any(|directory| directory.join(file_name(process)).exists())
}

fn writable_directory() -> &'static Path {
    let own = Path::new(DIRECTORY);
    match may_write(own) {
        true => own,
        false => Path::new(SHARED_DIRECTORY),
    }
}

fn file_name(ProcessId { pid, started }: ProcessId) -> String {
    format!("{PREFIX}{pid}-{started}")
}

fn list(directory: &Path) -> io::Result<Vec<(ProcessId, PathBuf)>> {
    let parse = |name: &str| {
        let (pid, started) = name.strip_prefix(PREFIX)?.split_once('-')?;
        let (pid, started) = (pid.parse().ok()?, started.parse().ok()?);
        Some(ProcessId { pid, started })
    };
    let entries = optional(fs::read_dir(directory)).cannot("list", directory)?;
    let mut found = Vec::new();
    for entry in entries.into_iter().flatten() {
        let entry = entry.cannot("list", directory)?;
        let process = entry.file_name().to_str().and_then(parse);
        found.extend(process.map(|process| (process, entry.path())));
    }
    Ok(found)
}

/// Removes some of the records that have ended. They only take room, so a failure is no error.
fn sweep(directory: &Path, offset: usize) {
    let (proc, records) = (Proc::here(), list(directory).unwrap_or_default());
    let from_offset = records.iter().cycle().skip(offset % records.len().max(1));
    for (process, path) in from_offset.take(SWEPT.min(records.len())) {
        if matches!(proc.is_running(*process), Ok(false)) {
            let _ = fs::remove_file(path);
        }
    }
}

/// The records whose processes run.
pub fn current(host: &Host, proc: &Proc) -> io::Result<BTreeMap<ProcessId, Record>> {
    let mut read = BTreeMap::new();
    // A reservation ends only after its container's record was written. If the first pass falls
    // between the two, the second finds that record.
    for directory in [DIRECTORY, SHARED_DIRECTORY].repeat(2) {
        for (process, path) in list(&host.seen(directory))? {
            if read.contains_key(&process) {
                continue;
            }
            let record = match proc.is_running(process)? {
                false => None,
                true if directory == DIRECTORY => load(&path)?,
                true => load_shared(&path, process, proc)?,
            };
            read.insert(process, record);
        }
    }
    let records = read.into_iter();
    Ok(records
        .filter_map(|(process, record)| Some((process, record?)))
        .collect())
}

/// A container whose record is half written, or from a newer release, is known by its device nodes,
/// like one that has no record.
fn load(path: &Path) -> io::Result<Option<Record>> {
    match FORMAT.load(path) {
        Err(store::Error::Io(error)) => Err(error),
        loaded => Ok(loaded.ok().flatten()),
    }
}

/// Any user can put any file there. So only a fault of the host is an error, and a record counts
/// only if it is about a container of the file's owner.
fn load_shared(path: &Path, process: ProcessId, proc: &Proc) -> io::Result<Option<Record>> {
    let directory = Root::open(path.parent().unwrap_or(path))?;
    let read = directory.find(file_name(process)).ok().and_then(|file| {
        let record: Record = FORMAT.decode(path, &file.read(MAX_SIZE).ok()?).ok()?;
        Some((file.stat.st_uid, record))
    });
    directory.check_reads()?;
    let Some((owner, record)) = read else {
        return Ok(None);
    };
    // The hook ran as the engine's user, whose monitor is the parent, or as one in the container.
    let parent = proc.process(process.pid)?.map_or(0, |found| found.parent);
    let is_owners = [proc.user(process.pid)?, proc.user(parent)?].contains(&Some(owner))
        || proc
            .mapped_users(process.pid)?
            .iter()
            .any(|users| users.contains(&owner.into()));
    Ok(is_owners.then_some(record))
}
