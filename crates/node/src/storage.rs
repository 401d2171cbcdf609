//! Where our own files go: a system folder for root, and the user's own for rootless engines.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use gpukit_linux::{atomic, file};
use rustix::fs::{Access, access};

pub(crate) struct Folders {
    system: &'static str,
    user: Option<PathBuf>,
}

impl Folders {
    /// Emptied by a reboot.
    pub(crate) fn volatile() -> Self {
        let user = variable("XDG_RUNTIME_DIR").map(|folder| folder.join("gpukit"));
        Self {
            system: "/run/gpukit",
            user,
        }
    }

    pub(crate) fn records() -> Self {
        let state =
            variable("XDG_STATE_HOME").or_else(|| Some(variable("HOME")?.join(".local/state")));
        Self {
            system: "/var/lib/gpukit/records",
            user: state.map(|state| state.join("gpukit/records")),
        }
    }

    /// The folders to read, best first. Whoever may write the system's trusts no user's.
    pub(crate) fn readable(&self) -> Vec<&Path> {
        let system = Path::new(self.system);
        let user = self.user.as_deref().filter(|_| !may_write(system));
        user.into_iter().chain([system]).collect()
    }

    /// Makes the folder that this process may write, if there is one.
    pub(crate) fn writable(&self) -> Option<&Path> {
        let folder = *self.readable().first()?;
        (may_write(folder) && atomic::create_folders(folder).is_ok()).then_some(folder)
    }
}

/// Reads a file that may name a sandbox. No caller can wait, but a transient error gets a second try.
pub(crate) fn read_with_retry(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    match file::read(path, limit) {
        Err(error) if error.kind() != ErrorKind::NotFound => file::read(path, limit),
        result => result,
    }
}

/// The user id does not tell: a rootless engine runs us as 0 in its user namespace.
fn may_write(folder: &Path) -> bool {
    let mut answers = folder
        .ancestors()
        .map(|folder| access(folder, Access::WRITE_OK));
    answers.find(|answer| *answer != Err(rustix::io::Errno::NOENT)) == Some(Ok(()))
}

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name)
        .map(PathBuf::from)
        .filter(|path| path.is_absolute())
}

/// FNV-1a. Stored names depend on it, so it cannot be the standard library's, which may change.
pub(crate) fn hash(bytes: &[u8]) -> String {
    let step = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x0100_0000_01b3);
    format!("{:016x}", bytes.iter().fold(0xcbf2_9ce4_8422_2325, step))
}
