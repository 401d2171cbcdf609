//! Has every monitor let go of the driver for a while, so that it can be unloaded or a GPU reset.
//!
//! A file says until when. A monitor holds a shared lock while it uses NVML, so whoever gets that
//! lock alone knows that all have let go.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use gpukit_linux::lock::Lock;
use gpukit_linux::{atomic, file};
use gpukit_model::{Problem, Remedy, Result};
use gpukit_node::faults::{Uptime, boot_id, format};
use serde::{Deserialize, Serialize};

use crate::Directories;
use crate::store::MAKE_WRITABLE;

const FILE: &str = "release.json";
const LOCK: &str = "nvml.lock";
const MAX_SIZE: u64 = 4096;
const WAIT: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
struct Release {
    boot: String,
    until: Uptime,
}

/// Returns once no monitor uses the driver. `tell` is called before the wait, to spare a monitor at
/// hand the time that it would take to notice.
pub fn release(directories: &Directories, period: Duration, tell: impl FnOnce()) -> Result<()> {
    let release = format::encode(&Release {
        boot: boot_id()?,
        until: Uptime::now().plus(period),
    })?;
    for directory in writable(directories) {
        atomic::write(directory.join(FILE), &release, 0o644).remedy(MAKE_WRITABLE)?;
    }
    tell();
    let deadline = Instant::now() + WAIT;
    writable(directories).try_for_each(|directory| {
        match Lock::acquire(directory.join(LOCK), deadline) {
            Err(error) if error.kind() == ErrorKind::TimedOut => Err(Problem::new(
                "a process that asks NVML has not ended; it may be stuck in the driver",
                "try again; if `ps -C gpukit-health -o pid,stat` keeps showing state D, reboot",
            )),
            lock => lock.map(drop).remedy(MAKE_WRITABLE),
        }
    })
}

pub fn resume(directories: &Directories) -> Result<()> {
    writable(directories)
        .try_for_each(|directory| atomic::remove(directory.join(FILE)).map(drop))
        .remedy(MAKE_WRITABLE)
}

fn writable(directories: &Directories) -> impl Iterator<Item = &Path> {
    std::iter::once(&*directories.own).chain(directories.other_if_writable())
}

/// `None` if that cannot be told now.
pub(crate) fn is_released(directory: &Path) -> Option<bool> {
    let Some(bytes) = file::optional(file::read(directory.join(FILE), MAX_SIZE)).ok()? else {
        return Some(false);
    };
    // A damaged file has no end, and must not stop the probes for ever.
    let Ok(Release { boot, until }) = format::decode(&bytes) else {
        return Some(false);
    };
    Some(Uptime::now() < until && boot == boot_id().ok()?)
}

/// Take it before asking [`is_released`]. Without a writable directory nobody can ask for a release.
pub(crate) fn hold_driver(directory: &Path) -> Option<File> {
    let mut options = File::options();
    let file = options
        .read(true)
        .write(true)
        .create(true)
        .mode(0o600)
        .open(directory.join(LOCK))
        .ok()?;
    file.lock_shared().ok().map(|()| file)
}
