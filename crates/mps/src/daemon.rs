//! One daemon's directory, and what it tells any process that can see it.
//!
//! ```text
//! daemons/NAME/record.json
//!              admin/        the socket that takes commands
//!              lib/          links to the driver's libraries
//!              log/
//! pipes/NAME/                the sockets that clients get
//! shm/NAME/                  the /dev/shm of the daemon and its clients
//! ```

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gpukit_linux::file::MIB;
use gpukit_linux::process::ProcessId;
use gpukit_linux::socket;
use gpukit_linux::store::{self, Format};
use gpukit_model::edits::{Edits, Mount};
use gpukit_model::select::is_uuid;
use gpukit_model::{ErrorKind, Problem, Result, Version};
use gpukit_node::faults::Uptime;
use gpukit_node::storage;
use serde::{Deserialize, Serialize};

use crate::root::Root;
use crate::spec::Spec;

const FORMAT: Format = Format::new(MIB, 0o644);
const RECORD: &str = "record.json";
pub const PIPE_VARIABLE: &str = "CUDA_MPS_PIPE_DIRECTORY";

#[derive(Debug, Clone)]
pub struct Daemon {
    pub(crate) root: Root,
    pub name: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) spec: Spec,
    pub(crate) driver: Version,
    /// By UUID, the compute mode that each GPU had before.
    pub(crate) modes: BTreeMap<String, u32>,
    pub(crate) process: Option<ProcessId>,
    /// Daemons before it, whose servers have outlived them and may have clients.
    pub(crate) orphaning: Vec<ProcessId>,
    /// Why no new client should come.
    pub(crate) problem: Option<Problem>,
    /// It has been told to start a server, and none has been seen at work since.
    pub(crate) awaits_server: bool,
    pub(crate) next_check: Uptime,
}

/// Unlike a failure, this has the kind `Busy`.
pub(crate) fn not_yet(state: &str) -> Problem {
    Problem::new(
        format!("its MPS daemon {state}"),
        "wait, or see `gpukit mps` on the node",
    )
    .with_kind(ErrorKind::Busy)
}

impl Daemon {
    pub(crate) const DIRECTORY: &str = "daemons";

    /// Whether it serves the shares of one device, and not a claim.
    pub fn is_for_shares(&self) -> bool {
        is_uuid(&self.name)
    }

    /// What it was last started for, and with which driver.
    pub fn spec(&self) -> Result<Option<(Spec, Version)>> {
        Ok(self.load()?.map(|record| (record.spec, record.driver)))
    }

    /// Fails unless a client that starts now gets the limits of `spec`.
    pub fn serves(&self, spec: &Spec) -> Result<()> {
        match self.load()? {
            None => Err(not_yet("has not been started")),
            Some(record) if record.spec != *spec => {
                Err(not_yet("keeps its old limits until its pods have ended"))
            }
            Some(Record {
                problem: Some(problem),
                ..
            }) => Err(problem),
            Some(_) if !socket::is_served(self.pipe("control")) => Err(not_yet("is down")),
            Some(_) => Ok(()),
        }
    }

    /// Whether a client that starts now gets the limits that it was started for.
    pub fn works(&self) -> Result<bool> {
        Ok(self
            .spec()?
            .is_some_and(|(spec, _)| self.serves(&spec).is_ok()))
    }

    /// What a client's container needs. It gets the pipes at `pipes`.
    pub fn edits(&self, pipes: &Path) -> Edits {
        let on_host = &self.root.on_host;
        Edits {
            env: vec![format!("{PIPE_VARIABLE}={}", pipes.display())],
            mounts: vec![
                Mount::socket(self.pipes(on_host), pipes.to_owned()),
                Mount::socket(self.shared_memory(on_host), "/dev/shm".into()),
            ],
            ..Edits::default()
        }
    }

    pub(crate) fn beneath(&self, root: &Path, part: &str) -> PathBuf {
        root.join(Self::DIRECTORY).join(&self.name).join(part)
    }

    pub(crate) fn pipes(&self, root: &Path) -> PathBuf {
        root.join("pipes").join(&self.name)
    }

    pub(crate) fn pipe(&self, name: &str) -> PathBuf {
        self.pipes(&self.root.here).join(name)
    }

    pub(crate) fn shared_memory(&self, root: &Path) -> PathBuf {
        root.join("shm").join(&self.name)
    }

    pub(crate) fn path(&self, part: &str) -> PathBuf {
        self.beneath(&self.root.here, part)
    }

    pub(crate) fn load(&self) -> Result<Option<Record>> {
        FORMAT.load(self.path(RECORD)).map_err(problem)
    }

    pub(crate) fn save(&self, record: &Record) -> Result<()> {
        FORMAT
            .save(self.path(RECORD), record)
            .map(drop)
            .map_err(problem)
    }
}

fn problem(error: store::Error) -> Problem {
    storage::problem(error, "forget that MPS daemon")
}
