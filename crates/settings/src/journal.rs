//! A change to several files and a service, written down first so that it can always be undone.
//!
//! The store is written last, and that is the moment at which the change counts. A journal that is
//! found later is dropped if the store has changed, and undone if not.

use std::path::Path;

use gpukit_config::location::{Location, is_blank};
use gpukit_config::record::Record;
use gpukit_install::change::{self, FileChange};
use gpukit_linux::{atomic, systemd};
use gpukit_model::{Problem, Remedy, Result};
use serde::{Deserialize, Serialize};

use crate::plan::{Plan, Report};
use crate::render::{config, drop_in, plugin};
use crate::service::{self, UNIT};
use crate::store::{self, JOURNAL};

pub(crate) const WRITABLE: &str = "run as root, and check that /var/lib is writable and has space";
/// For what holds copies of the site's files, whose modes may be strict.
const PRIVATE: u32 = 0o600;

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

fn apply(change: &FileChange) -> Result<()> {
    if change.path == store::DISPLACED.path() {
        change.apply_with_mode(PRIVATE)
    } else {
        change.apply()
    }
}

impl Journal {
    pub(crate) fn new(plan: &Plan) -> Result<Self> {
        let mut journal = Self {
            files: plan.files.clone(),
            store: plan.store.clone(),
            restart: false,
            was_lost: Location::site().load().intact().is_err(),
        };
        journal.restart = journal.concerns_plugin()
            && systemd::is_running("/")
            && service::unit_text()?.is_some()
            && service::is_running()?;
        Ok(journal)
    }

    /// What becomes of the plugin's unit, if its files change.
    pub(crate) fn restart_note(&self, restarted: &str) -> Option<String> {
        let reason = match self.restart {
            _ if !self.concerns_plugin() => return None,
            true => return Some(format!("{restarted} {UNIT}")),
            false if !systemd::is_running("/") => "systemd is not running",
            false => "that unit is not running",
        };
        Some(format!("Not restarted: {UNIT}, as {reason}"))
    }

    /// Makes the whole change, or undoes what it has made.
    pub(crate) fn run(&self, report: &mut Report) -> Result<()> {
        atomic::write(JOURNAL.path(), store::text(self)?.as_bytes(), PRIVATE).remedy(WRITABLE)?;
        let made = self.make(report);
        match (made, self.settle(report)) {
            (Ok(()), settled) => {
                report
                    .warnings
                    .extend(settled.err().map(|problem| problem.to_string()));
                Ok(())
            }
            (Err(problem), Ok(Settled::Kept)) => {
                Err(problem.within("the change is made, but may not outlast a power cut"))
            }
            (Err(problem), Ok(Settled::Undone)) => {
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
            )),
        }
    }

    fn make(&self, report: &mut Report) -> Result<()> {
        self.files.iter().try_for_each(apply)?;
        self.keep_record(false, report);
        self.follow_with_service()?;
        match &self.store {
            Some(store) => store.apply(),
            // With nothing to store, the journal's removal is the moment at which it counts.
            None => atomic::remove(JOURNAL.path()).map(drop).remedy(WRITABLE),
        }
    }

    /// Ends a change that stopped anywhere. It can be interrupted and called again.
    pub(crate) fn settle(&self, report: &mut Report) -> Result<Settled> {
        let counts = match &self.store {
            Some(store) => change::read(&store.path)? == store.new,
            None => !JOURNAL.path().try_exists().remedy(WRITABLE)?,
        };
        if counts {
            // A writer that was killed may have renamed the store and not synced it.
            atomic::sync_directory(store::DIRECTORY).remedy(WRITABLE)?;
        } else {
            self.undo(report)?;
        }
        if let Some(directory) = Path::new(drop_in::PATH).parent()
            && self.changes(drop_in::PATH)
        {
            // This fails, rightly, while any drop-in is left.
            let _ = std::fs::remove_dir(directory);
        }
        atomic::remove(JOURNAL.path()).remedy(WRITABLE)?;
        Ok(if counts {
            Settled::Kept
        } else {
            Settled::Undone
        })
    }

    fn undo(&self, report: &mut Report) -> Result<()> {
        for FileChange { path, old, new } in self.files.iter().rev() {
            if let Some(directory) = path.parent() {
                atomic::remove_leftovers(directory);
            }
            let now = change::read(path)?;
            let restored = if now == *new || now == *old {
                old.clone()
            } else if let Some(now) = now.as_ref().filter(|_| config::is_one(path)) {
                let [old, new] = [old, new].map(|text| text.as_deref().unwrap_or_default());
                let undone = config::undo(old, new, now);
                Some(undone.map_err(|problem| problem.within(path.display()))?)
            } else {
                let path = path.display();
                report
                    .warnings
                    .push(format!("{path} was edited meanwhile, and is left as it is"));
                continue;
            };
            let (path, old, new) = (path.clone(), now, restored);
            apply(&FileChange { path, old, new })?;
        }
        self.keep_record(true, report);
        // A unit that fails on its old files too must not block every later command.
        if let Err(problem) = self.follow_with_service() {
            report
                .warnings
                .push(problem.within("with its old files back").to_string());
        }
        Ok(())
    }

    fn follow_with_service(&self) -> Result<()> {
        if systemd::is_running("/") && self.changes(drop_in::PATH) {
            service::reload_units()?;
        }
        if systemd::is_running("/") && self.restart {
            service::restart()?;
        }
        Ok(())
    }

    /// The new rules must outlive damage to the config even if no container starts before it. An
    /// installed toolkit's record is among the files.
    fn keep_record(&self, undone: bool, report: &mut Report) {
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
            false => Record::keep_without_runtime(&Location::site().load()),
        };
        if let Err(error) = kept {
            report
                .warnings
                .push(format!("cannot keep a record of {}: {error}", config::PATH));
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

pub(crate) enum Settled {
    Kept,
    Undone,
}
