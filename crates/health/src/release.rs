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

/// Returns once no monitor of this state folder uses the driver. `tell` is called before the wait,
/// to spare a monitor at hand the time that it would take to notice.
pub fn release(folder: &Path, period: Duration, tell: impl FnOnce()) -> Result<()> {
    let release = Release {
        boot: boot_id()?,
        until: Uptime::now().plus(period),
    };
    atomic::write(folder.join(FILE), &format::encode(&release)?, 0o644).remedy(MAKE_WRITABLE)?;
    tell();
    match Lock::acquire(folder.join(LOCK), Instant::now() + WAIT) {
        Err(error) if error.kind() == ErrorKind::TimedOut => Err(Problem::new(
            "a process that asks NVML has not ended; it may be stuck in the driver",
            "try again; if `ps -C gpukit-health -o pid,stat` keeps showing state D, reboot",
        )),
        lock => lock.map(drop).remedy(MAKE_WRITABLE),
    }
}

pub fn resume(folder: &Path) -> Result<()> {
    atomic::remove(folder.join(FILE))
        .map(drop)
        .remedy(MAKE_WRITABLE)
}

pub(crate) fn is_released(folder: &Path) -> bool {
    let bytes = file::read(folder.join(FILE), MAX_SIZE).unwrap_or_default();
    format::decode(&bytes)
        .is_ok_and(|Release { boot, until }| Uptime::now() < until && Ok(boot) == boot_id())
}

/// Take it before asking [`is_released`]. Without a writable folder nobody can ask for a release.
pub(crate) fn hold_driver(folder: &Path) -> Option<File> {
    let mut options = File::options();
    let file = options
        .read(true)
        .write(true)
        .create(true)
        .mode(0o600)
        .open(folder.join(LOCK))
        .ok()?;
    file.lock_shared().ok().map(|()| file)
}
