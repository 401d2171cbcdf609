//! Where our own files go: a system directory for root, and the user's own for rootless engines.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use gpukit_linux::{atomic, file, store};
use gpukit_model::{ErrorKind as Kind, Problem};
use rustix::fs::{Access, access};

pub const LOGS: &str = "/var/log/gpukit";

pub struct Directories {
    system: &'static str,
    user: Option<PathBuf>,
}

impl Directories {
    /// Emptied by a reboot.
    pub fn volatile() -> Self {
        let user = variable("XDG_RUNTIME_DIR").map(|directory| directory.join("gpukit"));
        Self {
            system: "/run/gpukit",
            user,
        }
    }

    pub fn records() -> Self {
        Self {
            system: "/var/lib/gpukit/records",
            user: user_state().map(|state| state.join("records")),
        }
    }

    pub fn logs() -> Self {
        Self {
            system: LOGS,
            user: user_state(),
        }
    }

    /// The directories to read, best first. A process that may write the system's directory, such
    /// as root, never trusts a user's.
    pub fn readable(&self) -> Vec<&Path> {
        let system = Path::new(self.system);
        let user = self.user.as_deref().filter(|_| !may_write(system));
        user.into_iter().chain([system]).collect()
    }

    /// Makes the directory that this process may write, if there is one.
    pub fn writable(&self) -> Option<&Path> {
        let directory = *self.readable().first()?;
        (may_write(directory) && atomic::create_directories(directory).is_ok()).then_some(directory)
    }
}

/// Reads a file that may name a sandboxed runtime, which must not be bypassed because of one failed
/// read. The caller cannot wait, so there is one retry, at once.
pub fn read_with_retry(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    match file::read(path, limit) {
        Err(error) if error.kind() != ErrorKind::NotFound => file::read(path, limit),
        result => result,
    }
}

/// Adds the kind and the remedy to a store's error. `without_it` says what moving the file away
/// does, as in "start again from no settings".
pub fn problem(error: store::Error, without_it: &str) -> Problem {
    let (kind, first) = match &error {
        store::Error::Io(error) => {
            return Problem::io(error, "run as root, and check the disk and its free space");
        }
        store::Error::Damaged { .. } => (Kind::Damaged, "restore the file"),
        store::Error::Newer { .. } => (Kind::NewerRelease, "use that release"),
    };
    Problem::new(error, format!("{first}, or move it away to {without_it}")).with_kind(kind)
}

/// The user id is no guide: a rootless engine runs us as 0 in its own user namespace.
pub(crate) fn may_write(directory: &Path) -> bool {
    let mut answers = directory
        .ancestors()
        .map(|directory| access(directory, Access::WRITE_OK));
    answers.find(|answer| *answer != Err(rustix::io::Errno::NOENT)) == Some(Ok(()))
}

fn user_state() -> Option<PathBuf> {
    let usual = || Some(variable("HOME")?.join(".local/state"));
    Some(variable("XDG_STATE_HOME").or_else(usual)?.join("gpukit"))
}

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name)
        .map(PathBuf::from)
        .filter(|path| path.is_absolute())
}

/// FNV-1a. Stored names depend on it, so it cannot be the standard library's, which may change.
pub fn hash(bytes: &[u8]) -> String {
    let step = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x0100_0000_01b3);
    format!("{:016x}", bytes.iter().fold(0xcbf2_9ce4_8422_2325, step))
}
