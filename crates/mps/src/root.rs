//! The directory that holds the daemons' directories.

use std::path::{Path, PathBuf};
use std::time::Instant;

use gpukit_linux::host::Host;
use gpukit_linux::lock::Lock;
use gpukit_linux::{atomic, program};
use gpukit_model::{ErrorKind, Problem, Remedy, Result};
use gpukit_node::lookup;

use crate::daemon::Daemon;

const DEFAULT_ROOT: &str = "/run/nvidia/mps";
/// Where NVIDIA's pods mount it.
pub const POD_ROOT: &str = "/mps";
pub(crate) const AS_ROOT: &str = "run this as root, and check the free space of /run";
/// Unlike /host, this is writable.
const FIRST_PROCESS: &str = "/proc/1/root";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Root {
    /// As this process sees it.
    pub(crate) here: PathBuf,
    pub(crate) on_host: PathBuf,
    pub(crate) place: Place,
}

/// Where the daemons run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Place {
    /// On the host, as this process does.
    Host,
    /// On the host, which this pod reaches through its first process.
    HostFromPod,
    /// On the host, where this pod cannot start any.
    OutOfReach,
    /// In the pod of `mps-control-daemon`, which they do not outlive.
    Pod,
}

impl Root {
    pub fn of_host() -> Self {
        let (place, view) = match Host::visible() {
            Some(host) if host.is_here() => (Place::Host, host),
            Some(host) if program::is_same(FIRST_PROCESS.as_ref(), &host.view) => {
                (Place::HostFromPod, Host::at(FIRST_PROCESS))
            }
            _ => (Place::OutOfReach, Host::likeliest()),
        };
        Self {
            here: view.seen(DEFAULT_ROOT),
            on_host: DEFAULT_ROOT.into(),
            place,
        }
    }

    /// For NVIDIA's programs, whose pods mount the host's `on_host` at /mps.
    pub fn find(on_host: Option<&Path>) -> Self {
        if !Path::new(POD_ROOT).is_dir() {
            return Self::of_host();
        }
        let on_host = on_host.unwrap_or(DEFAULT_ROOT.as_ref()).to_owned();
        Self {
            here: POD_ROOT.into(),
            on_host,
            place: Place::Pod,
        }
    }

    /// Whether the daemons end with the pod of `mps-control-daemon`.
    pub fn is_in_pod(&self) -> bool {
        self.place == Place::Pod
    }

    /// `name` is the UUID of a device or the UID of a claim.
    pub fn daemon(&self, name: &str) -> Daemon {
        Daemon {
            root: self.clone(),
            name: name.to_owned(),
        }
    }

    pub fn daemons(&self) -> Result<Vec<Daemon>> {
        let paths = lookup::list(self.here.join(Daemon::DIRECTORY)).map_err(lookup::problem)?;
        Ok(paths
            .iter()
            .filter_map(|path| Some(self.daemon(path.file_name()?.to_str()?)))
            .collect())
    }

    /// A node may have several agents and plugins. Only the holder of this lock starts and stops the
    /// daemons of shared devices. `None` if another has it.
    pub fn try_lock(&self) -> Result<Option<Lock>> {
        self.check_reach()?;
        atomic::create_directories(&self.here).remedy(AS_ROOT)?;
        match Lock::acquire(self.here.join("keeper.lock"), Instant::now()).remedy(AS_ROOT) {
            Err(problem) if problem.kind == ErrorKind::TimedOut => Ok(None),
            lock => lock.map(Some),
        }
    }

    pub(crate) fn check_reach(&self) -> Result<()> {
        match self.place {
            Place::OutOfReach => Err(Problem::new(
                "this pod cannot start an MPS daemon on the host",
                "give it hostPID: true, and the host's root at /host",
            )),
            _ => Ok(()),
        }
    }

    /// As a daemon sees it.
    pub(crate) fn inside(&self) -> &Path {
        if self.is_in_pod() {
            &self.here
        } else {
            &self.on_host
        }
    }
}
