//! One ledger's file. Each change is made under a lock, to what the file holds then.
//!
//! A file that cannot be read is never replaced, since the failure may pass and the file may hold a
//! fault that nothing else remembers.

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gpukit_linux::lock::Lock;
use gpukit_linux::{Context, atomic, file};
use gpukit_model::{Problem, Remedy, Result};
use gpukit_node::faults::format::{self, Undecodable};
use gpukit_node::faults::{LEDGER, boot_id};

use crate::Time;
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
    failure: Option<Failure>,
}

/// Why the latest read failed.
#[derive(Clone)]
enum Failure {
    Unreadable(Problem),
    Undecodable(Undecodable),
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

    pub(crate) fn is_damaged(&self) -> bool {
        matches!(
            self.failure,
            Some(Failure::Undecodable(Undecodable::Damaged(_)))
        )
    }

    /// Why the latest read failed.
    pub(crate) fn problem(&self) -> Option<Problem> {
        self.failure.clone().map(|failure| match failure {
            Failure::Unreadable(problem) => problem,
            Failure::Undecodable(why) => why.problem(&self.path()),
        })
    }

    /// Why the stored faults are not known. What was read before stands in for a failed read.
    pub(crate) fn doubt(&self) -> Option<Problem> {
        let is_covered = self.is_loaded && matches!(self.failure, Some(Failure::Unreadable(_)));
        self.problem().filter(|_| !is_covered)
    }

    /// Takes up what others have written. If there is no file at first, `seed` gives the start.
    pub(crate) fn read(&mut self, seed: Option<&Ledger>) {
        let boot = boot_id().or_else(|problem| self.boot.clone().ok_or(problem));
        let unsaved = (self.ledger).errors_not_in(self.on_disk.as_ref().map(|(_, saved)| saved));
        let taken = self.take_up_file(seed);
        if let Ok(boot) = &boot {
            self.ledger.enter_boot(boot.clone());
            self.boot = Some(boot.clone());
        }
        if matches!(taken, Ok(true)) {
            self.ledger.adopt(unsaved);
        }
        self.failure = taken.err().or(boot.err().map(Failure::Unreadable));
        self.is_loaded |= self.failure.is_none();
    }

    /// Tells whether it has replaced the ledger in memory.
    fn take_up_file(&mut self, seed: Option<&Ledger>) -> Result<bool, Failure> {
        let Some(bytes) = format::read(&self.path()).map_err(Failure::Unreadable)? else {
            self.on_disk = None;
            let seed = seed.filter(|_| !self.is_loaded);
            return Ok(seed
                .map(|seed| self.ledger = seed.without_exceptions())
                .is_some());
        };
        let bytes = bytes.map_err(Failure::Undecodable)?;
        if self.is_loaded && self.on_disk.as_ref().is_some_and(|(old, _)| *old == bytes) {
            return Ok(false);
        }
        self.ledger = format::decode(&bytes).map_err(Failure::Undecodable)?;
        self.on_disk = Some((bytes, self.ledger.clone()));
        Ok(true)
    }

    /// `change` is made in memory even if it cannot be stored. Tells whether the file was written.
    pub(crate) fn update(
        &mut self,
        seed: Option<&Ledger>,
        change: impl FnOnce(&mut Self),
    ) -> Result<bool> {
        let lock = atomic::create_directories(&self.directory).and_then(|()| {
            Lock::acquire(
                self.directory.join("ledger.lock"),
                Instant::now() + LOCK_WAIT,
            )
        });
        self.read(seed);
        change(self);
        if let Some(problem) = self.problem() {
            // Only a ledger that is known in full may take the place of a damaged one.
            if !(self.is_damaged() && self.is_loaded && lock.is_ok()) {
                return Err(problem);
            }
            let aside = set_aside(&self.path()).remedy(MAKE_WRITABLE)?;
            let message = format!("{}; it is now {}", problem.cause, aside.display());
            self.ledger.note(None, Time::now(), message);
            self.on_disk = None;
        }
        let _lock = lock.remedy(MAKE_WRITABLE)?;
        if self
            .on_disk
            .as_ref()
            .is_some_and(|(_, saved)| *saved == self.ledger)
        {
            return Ok(false);
        }
        let bytes = format::encode(&self.ledger)?;
        write_with_reserve(&self.path(), &bytes).remedy(MAKE_WRITABLE)?;
        (self.on_disk, self.failure) = (Some((bytes, self.ledger.clone())), None);
        Ok(true)
    }

    /// Lets the update under way replace a damaged file. Only the administrator may decide that.
    pub(crate) fn accept_loss(&mut self) {
        self.is_loaded |= self.is_damaged() && self.boot.is_some();
    }
}

/// Images and checkpoints fill disks, and a fault that is not stored keeps no container from its GPU.
/// So a file beside the ledger holds the space for the next write.
fn write_with_reserve(ledger: &Path, bytes: &[u8]) -> io::Result<()> {
    let reserve = ledger.with_extension("reserve");
    let written = match atomic::write(ledger, bytes, 0o644) {
        Err(error) if error.kind() == io::ErrorKind::StorageFull => fs::remove_file(&reserve)
            .or(Err(error))
            .and_then(|()| atomic::write(ledger, bytes, 0o644)),
        written => written,
    };
    // As much as fits is better than none.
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

/// A regular file also stays in place until it is replaced, because no file would mean no faults.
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
