//! One ledger's file. Each change takes a lock, reads the file again, and writes it.
//!
//! A file that cannot be read is never replaced, since the failure may pass and the file may hold a
//! fault that nothing else remembers.

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gpukit_linux::lock::Lock;
use gpukit_linux::{Context, atomic, file};
use gpukit_model::problem::REPORT_BUG;
use gpukit_model::{ErrorKind, Problem, Remedy, Result};
use gpukit_node::faults::{LEDGER, Time, boot_id, format};

use crate::ledger::Ledger;

const LOCK_WAIT: Duration = Duration::from_secs(5);
/// A ledger that is full in every respect has about 400 KB.
const RESERVE_SIZE: u64 = file::MIB;
pub(crate) const MAKE_WRITABLE: &str = "run as root, with the directory writable and not full";

pub(crate) struct Store {
    directory: PathBuf,
    pub(crate) ledger: Ledger,
    /// What the file held when it was last read or written. `None` if there was no file.
    on_disk: Option<(Vec<u8>, Ledger)>,
    boot: Option<String>,
    /// Whether `ledger` has ever been brought up to date with the file, or with its absence.
    is_loaded: bool,
    /// Why the latest read failed.
    failure: Option<Problem>,
}

impl Store {
    pub(crate) fn new(directory: &Path) -> Self {
        Self {
            directory: directory.to_owned(),
            ledger: Ledger::default(),
            on_disk: None,
            boot: None,
            is_loaded: false,
            failure: None,
        }
    }

    fn path(&self) -> PathBuf {
        self.directory.join(LEDGER)
    }

    pub(crate) fn has_file(&self) -> bool {
        self.on_disk.is_some() || self.failure.is_some()
    }

    pub(crate) fn is_loaded(&self) -> bool {
        self.is_loaded
    }

    /// Why the latest read failed, if the file is damaged.
    pub(crate) fn damage(&self) -> Option<&Problem> {
        (self.failure.as_ref()).filter(|problem| problem.kind == ErrorKind::Damaged)
    }

    /// Why the stored faults are not known. After an I/O error, what was read before still counts.
    pub(crate) fn why_unknown(&self) -> Option<Problem> {
        self.failure.clone().filter(|problem| {
            !self.is_loaded || matches!(problem.kind, ErrorKind::Damaged | ErrorKind::NewerRelease)
        })
    }

    /// Reads what others have written. If there has never been a file, the ledger starts as `seed`.
    pub(crate) fn read(&mut self, seed: Option<&Ledger>) {
        let boot = boot_id().or_else(|problem| self.boot.clone().ok_or(problem));
        let unsaved = (self.ledger).errors_not_in(self.on_disk.as_ref().map(|(_, saved)| saved));
        let replaced = self.reload(seed);
        if let Ok(boot) = &boot {
            self.ledger.enter_boot(boot.clone());
            self.boot = Some(boot.clone());
        }
        if replaced == Ok(true) {
            for fault in unsaved {
                self.ledger.raise(fault);
            }
        }
        self.failure = replaced.err().or(boot.err());
        self.is_loaded |= self.failure.is_none();
    }

    /// Tells whether it has replaced the ledger in memory.
    fn reload(&mut self, seed: Option<&Ledger>) -> Result<bool> {
        let Some(bytes) = format::read(&self.path())? else {
            self.on_disk = None;
            let Some(seed) = seed.filter(|_| !self.is_loaded) else {
                return Ok(false);
            };
            self.ledger = seed.without_exceptions();
            return Ok(true);
        };
        if self.is_loaded && self.on_disk.as_ref().is_some_and(|(old, _)| *old == bytes) {
            return Ok(false);
        }
        self.ledger = format::decode(&self.path(), &bytes)?;
        self.on_disk = Some((bytes, self.ledger.clone()));
        Ok(true)
    }

    /// `change` is made in memory even if it cannot be stored. Tells whether the file was written.
    pub(crate) fn update(
        &mut self,
        seed: Option<&Ledger>,
        change: impl FnOnce(&mut Self),
    ) -> Result<bool> {
        let deadline = Instant::now() + LOCK_WAIT;
        let lock = atomic::create_directories(&self.directory)
            .and_then(|()| Lock::acquire(self.directory.join("ledger.lock"), deadline));
        self.read(seed);
        change(self);
        if let Some(problem) = self.failure.clone() {
            // Only a ledger that is known in full may take the place of a damaged one.
            if !(self.damage().is_some() && self.is_loaded && lock.is_ok()) {
                return Err(problem);
            }
            let aside = set_aside(&self.path()).remedy(MAKE_WRITABLE)?;
            let message = format!("{}; it is now {}", problem.cause, aside.display());
            self.ledger.note(None, Time::now(), message);
            self.on_disk = None;
        }
        let _lock = lock.remedy(MAKE_WRITABLE)?;
        if (self.on_disk.as_ref()).is_some_and(|(_, saved)| *saved == self.ledger) {
            return Ok(false);
        }
        let text = format::FORMAT.encode(&self.ledger);
        let bytes = text.remedy(REPORT_BUG)?.into_bytes();
        write_with_reserve(&self.path(), &bytes).remedy(MAKE_WRITABLE)?;
        (self.on_disk, self.failure) = (Some((bytes, self.ledger.clone())), None);
        Ok(true)
    }

    /// Lets the update under way replace a damaged file. Only the administrator may decide that.
    pub(crate) fn accept_loss(&mut self) {
        self.is_loaded |= self.damage().is_some() && self.boot.is_some();
    }
}

/// Container starts see only stored faults, so the write must succeed on a full disk too. A file
/// beside the ledger reserves the space.
fn write_with_reserve(ledger: &Path, bytes: &[u8]) -> io::Result<()> {
    let reserve = ledger.with_extension("reserve");
    let written = match atomic::write(ledger, bytes, 0o644) {
        Err(error) if error.kind() == io::ErrorKind::StorageFull => fs::remove_file(&reserve)
            .or(Err(error))
            .and_then(|()| atomic::write(ledger, bytes, 0o644)),
        written => written,
    };
    // A partial reserve is better than none.
    let _ = fs::File::options()
        .append(true)
        .create(true)
        .open(&reserve)
        .and_then(|mut file| {
            let missing = RESERVE_SIZE.saturating_sub(file.metadata()?.len());
            io::copy(&mut io::repeat(0).take(missing), &mut file)
        });
    written.map(drop)
}

/// A regular file is linked and not moved: until it is replaced, its absence would mean no faults.
fn set_aside(path: &Path) -> io::Result<PathBuf> {
    let aside = path.with_extension("unreadable");
    let keep = || {
        file::optional(fs::remove_file(&aside))?;
        if path.symlink_metadata()?.is_file() {
            fs::hard_link(path, &aside)
        } else {
            fs::rename(path, &aside)
        }
    };
    keep().cannot("set aside", path)?;
    Ok(aside)
}
