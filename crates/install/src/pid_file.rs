//! The pid file, and beside it the file that says that the daemon is ready.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};

use gpukit_linux::{Context, atomic, file};
use gpukit_model::{Problem, Remedy, Result};

use crate::lock::{self, Lock};

/// Both files go when this is dropped.
pub struct PidFile {
    path: PathBuf,
    _lock: Lock,
}

impl PidFile {
    /// Writes nothing until the lock is held, so a second installer leaves the first one's pid.
    pub fn acquire(path: PathBuf) -> Result<Self> {
        let lock = lock::exclude_rivals(&path)?;
        let mut file = lock.file();
        file::optional(fs::remove_file(ready_path(&path)))
            .and_then(|_| file.set_len(0))
            .and_then(|()| file.write_all(format!("{}\n", std::process::id()).as_bytes()))
            .cannot("write", &path)
            .remedy("check that its directory has space")?;
        Ok(Self { path, _lock: lock })
    }

    pub fn ready_path(&self) -> PathBuf {
        ready_path(&self.path)
    }

    pub fn set_ready(&self, ready: bool) {
        let path = self.ready_path();
        let result = match (ready, path.exists()) {
            (true, false) => atomic::write_volatile(&path, b"", 0o644),
            (false, true) => fs::remove_file(&path).cannot("remove", &path),
            _ => Ok(()),
        };
        result.unwrap_or_else(|error| tracing::warn!("{error}"));
    }
}

impl Drop for PidFile {
    fn drop(&mut self) {
        self.set_ready(false);
        // One that stays is unlocked, and so means nothing.
        let _ = fs::remove_file(&self.path);
    }
}

/// A daemon that was killed leaves its files behind, but not its lock.
pub fn check_ready(path: &Path) -> Result<()> {
    let is_locked = |file: File| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
    let cause = match File::open(path).is_ok_and(is_locked) {
        true if ready_path(path).exists() => return Ok(()),
        true => {
            "the installer is still at work, waits to restart the engine, or a repair has failed"
                .to_owned()
        }
        false => format!("no installer holds {}", path.display()),
    };
    Err(Problem::new(cause, "read the installer's log"))
}

fn ready_path(pid_file: &Path) -> PathBuf {
    pid_file.with_extension("ready")
}
