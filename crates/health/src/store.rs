//! The ledger's file. Each change is made under a lock, to what the file holds then.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gpukit_linux::file;
use gpukit_linux::lock::Lock;
use gpukit_linux::{Context, atomic};
use gpukit_model::{Problem, Remedy, Result};
use gpukit_node::faults::boot_id;
use gpukit_node::faults::format::{MAX_SIZE, decode, encode};

use crate::Time;
use crate::ledger::Ledger;

const LOCK_WAIT: Duration = Duration::from_secs(5);
pub(crate) const MAKE_WRITABLE: &str = "run as root, with the folder writable and not full";

pub(crate) struct Store {
    folder: PathBuf,
    pub(crate) ledger: Ledger,
    /// What the file held when it was last read or written.
    on_disk: (Vec<u8>, Ledger),
}

impl Store {
    pub(crate) fn new(folder: &Path) -> Self {
        Self {
            folder: folder.to_owned(),
            ledger: Ledger::default(),
            on_disk: Default::default(),
        }
    }

    fn path(&self) -> PathBuf {
        self.folder.join("ledger.json")
    }

    /// Takes up what others have written. After an error the ledger is still of use.
    pub(crate) fn read(&mut self) -> Result<()> {
        let outcome = self.take_up_file();
        self.ledger.enter_boot(boot_id()?);
        outcome
    }

    fn take_up_file(&mut self) -> Result<()> {
        let path = self.path();
        let remedy = "run as root; an agent sets a damaged file aside and starts a new one";
        match file::optional(file::read(&path, MAX_SIZE)).remedy(remedy)? {
            None => self.on_disk = Default::default(),
            Some(bytes) if !bytes.is_empty() && bytes == self.on_disk.0 => {}
            Some(bytes) => {
                let unreadable = |why: gpukit_node::faults::format::Undecodable| why.problem(&path);
                self.ledger = decode(&bytes).map_err(unreadable)?;
                self.on_disk = (bytes, self.ledger.clone());
            }
        }
        Ok(())
    }

    /// `change` is made in memory even if it cannot be stored. Tells whether the file was written.
    pub(crate) fn update(&mut self, change: impl FnOnce(&mut Ledger)) -> Result<bool> {
        let lock = atomic::create_folders(&self.folder).and_then(|()| {
            Lock::acquire(self.folder.join("ledger.lock"), Instant::now() + LOCK_WAIT)
        });
        let damage = self.read().err();
        change(&mut self.ledger);
        let _lock = lock.remedy(MAKE_WRITABLE)?;
        let path = self.path();
        if let Some(Problem { cause, .. }) = damage {
            let aside = path.with_extension("unreadable");
            std::fs::rename(&path, &aside)
                .cannot("set aside", &path)
                .remedy(MAKE_WRITABLE)?;
            self.ledger.note(
                None,
                Time::now(),
                format!("{cause}; it is now {}", aside.display()),
            );
        }
        if self.ledger == self.on_disk.1 {
            return Ok(false);
        }
        let bytes = encode(&self.ledger)?;
        atomic::write(path, &bytes, 0o644).remedy(MAKE_WRITABLE)?;
        self.on_disk = (bytes, self.ledger.clone());
        Ok(true)
    }
}
