//! The transaction that changes the settings, their files and the plugin's service.
//!
//! The store is written last, and that write commits the transaction. A journal that a crash leaves
//! behind is therefore undone unless the store has changed.

use std::path::Path;

use gpukit_config::is_blank;
use gpukit_config::location::Location;
use gpukit_config::record::Record;
use gpukit_edit::change::{self, FileChange};
use gpukit_edit::transaction::Transaction;
use gpukit_linux::atomic;
use gpukit_linux::host::Host;
use gpukit_model::{Problem, Remedy, Result};
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::plan::Plan;
use crate::render::{config, drop_in, plugin};
use crate::service::{self, UNIT};
use crate::store::{self, JOURNAL};

pub(crate) const WRITABLE: &str = "run as root, and check that /var/lib is writable and has space";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Journal {
    files: Vec<FileChange>,
    store: Option<FileChange>,
    /// The plugin's unit was running, and must be left running.
    restart: bool,
    /// config.toml was missing or blank, though its record showed that it once had content.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    was_lost: bool,
}

impl Journal {
    pub(crate) fn new(plan: &Plan) -> Result<Self> {
        let mut journal = Self {
            files: plan.files.clone(),
            store: plan.store.clone(),
            restart: false,
            was_lost: Location::system(&Host::here()).load().intact().is_err(),
        };
        journal.restart = journal.concerns_plugin()
            && Host::here().has_systemd()
            && service::unit_text()?.is_some()
            && service::is_running()?;
        Ok(journal)
    }

    /// What becomes of the plugin's unit, if its files change.
    pub(crate) fn restart_note(&self, restarted: &str) -> Option<String> {
        let reason = match self.restart {
            _ if !self.concerns_plugin() => return None,
            true => return Some(format!("{restarted} {UNIT}")),
            false if !Host::here().has_systemd() => "systemd is not running",
            false => "that unit is not running",
        };
        Some(format!("Not restarted: {UNIT}, as {reason}"))
    }

    /// Makes the whole change, or undoes what it has made.
    pub(crate) fn run(&self) -> Result<()> {
        JOURNAL.save(self)?;
        let made = self.make();
        match (made, self.recover()) {
            (Ok(()), recovered) => {
                recovered.err().inspect(|problem| warn!("{problem}"));
                Ok(())
            }
            (Err(problem), Ok(Recovered::Finished)) => {
                Err(problem.within("the change is made, but may not outlast a power cut"))
            }
            (Err(problem), Ok(Recovered::Undone)) => {
                Err(problem.within("the change was rolled back"))
            }
            (Err(problem), Err(second)) => Err(Problem::new(
                format!(
                    "{}; rolling back failed too: {}",
                    problem.cause, second.cause
                ),
                format!(
                    "{}; the next settings command then rolls back",
                    second.remedy
                ),
            )
            .with_kind(second.kind)),
        }
    }

    fn make(&self) -> Result<()> {
        self.transaction().apply()?;
        self.keep_record(false);
        self.follow_with_service()?;
        match &self.store {
            Some(store) => store.apply(),
            // With nothing to store, the journal's removal commits the transaction.
            None => atomic::remove(JOURNAL.path()).map(drop).remedy(WRITABLE),
        }
    }

    /// Ends a change that stopped anywhere. It can be interrupted and called again.
    pub(crate) fn recover(&self) -> Result<Recovered> {
        let is_committed = match &self.store {
            Some(store) => change::read(&store.path)? == store.new,
            None => !JOURNAL.path().try_exists().remedy(WRITABLE)?,
        };
        if is_committed {
            // The store is written last, so all files are done. One that has its old text again was
            // edited. Only the store's rename may not have been synced.
            atomic::sync_directory(store::DIRECTORY).remedy(WRITABLE)?;
        } else {
            for path in self.transaction().undo()? {
                warn!(
                    "{} was edited meanwhile, and is left as it is",
                    path.display()
                );
            }
            self.keep_record(true);
            // A unit that fails on its old files too must not block every later command.
            if let Err(problem) = self.follow_with_service() {
                warn!("with its old files back: {problem}");
            }
        }
        if let Some(directory) = Path::new(drop_in::PATH).parent()
            && self.changes(drop_in::PATH)
        {
            // This fails, rightly, while any drop-in is left.
            let _ = std::fs::remove_dir(directory);
        }
        atomic::remove(JOURNAL.path()).remedy(WRITABLE)?;
        Ok(if is_committed {
            Recovered::Finished
        } else {
            Recovered::Undone
        })
    }

    fn transaction(&self) -> Transaction<'_> {
        Transaction {
            changes: &self.files,
            // It holds copies of the administrator's files, whose modes may be strict.
            private: Some(store::DISPLACED.path()),
            unmerge: |FileChange { path, old, new }, now| {
                let [old, new] = [old, new].map(|text| text.as_deref().unwrap_or_default());
                let undone = config::is_one(path).then(|| config::undo(old, new, now));
                undone
                    .transpose()
                    .map_err(|problem| problem.within(path.display()))
            },
        }
    }

    fn follow_with_service(&self) -> Result<()> {
        if Host::here().has_systemd() && self.changes(drop_in::PATH) {
            service::reload_units()?;
        }
        if Host::here().has_systemd() && self.restart {
            service::restart()?;
        }
        Ok(())
    }

    /// The new rules must outlive damage to the config even if no container starts before it. An
    /// installed toolkit's record is among the files.
    fn keep_record(&self, undone: bool) {
        let Some(change) =
            (self.files.iter()).find(|change| change.path == Path::new(config::PATH))
        else {
            return;
        };
        let text = if undone { &change.old } else { &change.new };
        // A file that the settings themselves took away, or emptied, is not lost.
        let is_given_up = text.as_deref().is_none_or(is_blank) && !(undone && self.was_lost);
        let kept = match is_given_up {
            true => Record::forget(&change.path),
            false => Location::system(&Host::here()).load().keep_record(None),
        };
        if let Err(error) = kept {
            warn!("cannot keep a record of {}: {error}", config::PATH);
        }
    }

    fn concerns_plugin(&self) -> bool {
        self.changes(plugin::PATH) || self.changes(drop_in::PATH)
    }

    fn changes(&self, path: &str) -> bool {
        self.files
            .iter()
            .any(|change| change.path == Path::new(path))
    }
}

pub(crate) enum Recovered {
    Finished,
    Undone,
}
