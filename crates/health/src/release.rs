//! Has every monitor let go of the driver for a while, so that it can be unloaded or a GPU reset.
//!
//! A file holds the end of the release. Each monitor holds a shared lock while it uses NVML, so
//! whoever gets that lock exclusively knows that all have let go.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use gpukit_linux::lock::{Holder, Lock};
use gpukit_linux::store::{self, Format};
use gpukit_linux::{atomic, file};
use gpukit_model::{ErrorKind, Problem, Remedy, Result};
use gpukit_node::faults::{Uptime, boot_id};
use gpukit_node::storage;
use serde::{Deserialize, Serialize};

use crate::directories::Directories;
use crate::store::MAKE_WRITABLE;

pub const DEFAULT_RELEASE: &str = "15m";

const FILE: &str = "release.json";
const LOCK: &str = "nvml.lock";
const FORMAT: Format = Format::new(4 * file::KIB, 0o644);
const WAIT: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
struct Release {
    boot: String,
    until: Uptime,
}

/// Returns once no monitor uses the driver.
pub fn release(period: Duration) -> Result<()> {
    release_and_notify(period, || {})
}

/// `notify` is called before the wait, so that a monitor in this process reacts at once.
pub(crate) fn release_and_notify(period: Duration, notify: impl FnOnce()) -> Result<()> {
    let directories = &Directories::find();
    let release = Release {
        boot: boot_id()?,
        until: Uptime::now().plus(period),
    };
    for directory in writable(directories) {
        FORMAT
            .save(directory.join(FILE), &release)
            .map_err(problem)?;
    }
    notify();
    let deadline = Instant::now() + WAIT;
    writable(directories).try_for_each(|directory| {
        match Lock::acquire(directory.join(LOCK), deadline) {
            Err(error) if error.kind() == io::ErrorKind::TimedOut => Err(Problem::new(
                format!("a process that asks NVML has not ended, and may be stuck in the driver: {error}"),
                Holder::remedy(
                    directory.join(LOCK),
                    "try again; if `ps -C gpukit-nvml -o pid,stat` keeps showing state D, reboot",
                ),
            )
            .with_kind(ErrorKind::Busy)),
            lock => lock.map(drop).remedy(MAKE_WRITABLE),
        }
    })
}

pub fn resume() -> Result<()> {
    for path in writable(&Directories::find()).map(|directory| directory.join(FILE)) {
        if let Err(newer @ store::Error::Newer { .. }) = FORMAT.load::<Release>(&path) {
            return Err(problem(newer));
        }
        atomic::remove(path).remedy(MAKE_WRITABLE)?;
    }
    Ok(())
}

/// Whether the driver is released now. One that cannot be told counts as released.
pub fn is_driver_released() -> bool {
    is_released(&Directories::find().own) != Some(false)
}

/// For others than monitors that keep the driver open. A release waits until this is dropped.
pub fn hold_driver() -> Option<File> {
    lock_driver(&Directories::find().own)
}

fn problem(error: store::Error) -> Problem {
    storage::problem(error, "let the monitors use the driver")
}

fn writable(directories: &Directories) -> impl Iterator<Item = &Path> {
    std::iter::once(&*directories.own).chain(directories.other_if_writable())
}

/// `None` if that cannot be told now.
pub(crate) fn is_released(directory: &Path) -> Option<bool> {
    match FORMAT.load(directory.join(FILE)) {
        Ok(Some(Release { boot, until })) => Some(Uptime::now() < until && boot == boot_id().ok()?),
        Err(store::Error::Io(_)) => None,
        // A file whose end cannot be decoded must not stop the probes for ever.
        Ok(None) | Err(_) => Some(false),
    }
}

/// Take this lock before calling [`is_released`]. A failure is no error: if the directory is not
/// writable, nobody can ask for a release either.
pub(crate) fn lock_driver(directory: &Path) -> Option<File> {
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
