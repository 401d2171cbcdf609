//! Locks on files that their holder may remove.

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use gpukit_linux::atomic;
use gpukit_linux::lock::Holder;
pub use gpukit_linux::lock::Lock;
use gpukit_model::{Problem, Result};

/// Long enough for an installer that is exiting, and short enough to refuse a second one soon.
const INSTALLER_WAIT: Duration = Duration::from_secs(3);

/// Takes a lock that an installer holds for as long as it runs.
pub fn exclude_rivals(path: &Path) -> Result<Lock> {
    acquire(path, INSTALLER_WAIT)
}

pub(crate) fn acquire(path: &Path, wait: Duration) -> Result<Lock> {
    let deadline = Instant::now() + wait;
    let acquire = || -> io::Result<Lock> {
        loop {
            atomic::create_directories(path.parent().unwrap_or(path))?;
            let lock = Lock::acquire_aloud(path, deadline, |wait| tracing::info!("{wait}"))?;
            // A lock on a file that was removed while we waited keeps nobody out.
            let held = lock.file().metadata()?.ino();
            if path.metadata().is_ok_and(|file| file.ino() == held) {
                return Ok(lock);
            }
        }
    };
    acquire().map_err(|error| match error.kind() {
        ErrorKind::TimedOut => Problem::new(
            format!("another installer is running: {error}"),
            Holder::remedy(path, "wait for it, or end it"),
        )
        .with_kind(gpukit_model::ErrorKind::Busy),
        _ => Problem::io(&error, crate::NOT_WRITABLE),
    })
}
