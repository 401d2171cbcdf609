//! Reading and changing the node's settings. Commands and the agent call the same functions, and
//! take turns through one lock.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use gpukit_config::KeyValues;
use gpukit_edit::change::FileChange;
use gpukit_linux::atomic;
use gpukit_linux::lock::{Holder, Lock};
use gpukit_model::{Remedy, Result};
use tracing::{info, warn};

use crate::journal::{Journal, Recovered, WRITABLE};
use crate::plan::{self, Plan};
use crate::store::{self, JOURNAL};
use crate::{Edit, PLUGIN_CONFIG, Scope, Settings, service};

/// Another writer may be waiting for a slow restart, and then for the one that rolls it back.
const LOCK_WAIT: Duration = Duration::from_secs(420);

/// Changes settings. Its fields reach the installed toolkits, of which this crate knows nothing.
pub struct Writer {
    /// Keeps an installer from upgrading or repairing a toolkit between two of our writes.
    /// Installers never wait for our lock while they hold theirs, so this cannot deadlock.
    pub lock_toolkits: fn() -> Result<Vec<Lock>>,
    /// The changes that give these keys to each toolkit that has a config of its own.
    pub follow: fn(&KeyValues) -> Result<Vec<FileChange>>,
}

/// Refuses an edit that [`Writer::commit`] would refuse for its values. A store that cannot be read is no
/// fault of the edit, and is left for the commit to report.
pub fn check(edit: &Edit) -> Result<()> {
    stored().map_or(Ok(()), |stored| plan::check(edit, &edit.applied_to(stored)))
}

/// What the user has set. It never waits, and never shows a part of a change.
pub fn stored() -> Result<Settings> {
    store::load_settings()
}

impl Writer {
    /// What the user has set, after [`Self::recover`], which alone needs root.
    pub fn read(&self) -> Result<Settings> {
        if let Err(problem) = self.recover() {
            warn!("{problem}");
        }
        let settings = stored()?;
        if let Some(problem) = settings.unapplied() {
            warn!("{problem}");
        }
        Ok(settings)
    }

    /// Finishes or undoes a change whose writer was killed, which may take a restart. It leaves a
    /// change alone while its writer runs.
    pub fn recover(&self) -> Result<()> {
        if !JOURNAL.path().exists() {
            return Ok(());
        }
        match Lock::acquire(store::LOCK, Instant::now()) {
            Err(error) if error.kind() == ErrorKind::TimedOut => Ok(()),
            lock => {
                (lock.remedy("run `gpukit get` as root")).and_then(|lock| self.recover_under(&lock))
            }
        }
        .map_err(|problem| problem.within("a change of settings is unfinished"))
    }

    /// Makes the change whole or not at all.
    pub fn commit(&self, edit: &Edit, scope: Scope) -> Result<()> {
        atomic::create_directories(store::DIRECTORY).remedy(WRITABLE)?;
        let deadline = Instant::now() + LOCK_WAIT;
        let lock = match Lock::acquire_aloud(store::LOCK, deadline, |wait| info!("{wait}")) {
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                let usual = "wait for the other change of settings to end, and try again";
                Err(error).remedy(Holder::remedy(store::LOCK, usual))
            }
            lock => lock.remedy(WRITABLE),
        }?;
        self.recover_under(&lock)?;
        let _toolkits = (self.lock_toolkits)()?;
        let plan = Plan::new(edit, scope, self.follow)?;
        let journal = Journal::new(&plan)?;
        let mut notes = plan.notes();
        match plan.is_empty() {
            true => notes.push("Nothing changed".to_owned()),
            false => journal.run()?,
        }
        for FileChange { path, new, .. } in plan.rendered() {
            let verb = if new.is_some() { "Wrote" } else { "Removed" };
            notes.push(format!("{verb} {}", path.display()));
        }
        notes.extend(journal.restart_note("Restarted"));
        let mut warnings = plan.warnings(edit);
        if scope == Scope::Node && plan.after.runs_plugin() {
            warnings.extend(service::ignores(PLUGIN_CONFIG));
        }
        log(&notes, &warnings);
        Ok(())
    }

    /// The diff of every file that [`Self::commit`] would change. It writes nothing at all.
    pub fn preview(&self, edit: &Edit) -> Result<String> {
        if JOURNAL.path().exists() {
            warn!("another change is unfinished, so the real diff may differ");
        }
        let plan = Plan::new(edit, Scope::Node, self.follow)?;
        let mut notes = plan.notes();
        notes.extend(Journal::new(&plan)?.restart_note("Would restart"));
        notes.push("Nothing changed, as this is a dry run".to_owned());
        log(&notes, &plan.warnings(edit));
        Ok(plan.rendered().map(FileChange::diff).collect())
    }

    fn recover_under(&self, _: &Lock) -> Result<()> {
        atomic::remove_leftovers(store::DIRECTORY);
        let Some(journal) = JOURNAL.load::<Journal>()? else {
            return Ok(());
        };
        // Whether the change was committed cannot be told from a store that is damaged or newer.
        store::load_settings()?;
        let _toolkits = (self.lock_toolkits)()?;
        match journal.recover()? {
            Recovered::Finished => warn!("an interrupted change of settings was finished"),
            Recovered::Undone => warn!("an interrupted change of settings was undone"),
        }
        Ok(())
    }
}

fn log(notes: &[String], warnings: &[String]) {
    notes.iter().for_each(|note| info!("{note}"));
    warnings.iter().for_each(|warning| warn!("{warning}"));
}
