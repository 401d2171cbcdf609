//! Reading and changing the node's settings. Commands and the agent call the same functions, and
//! take turns through one lock.

use std::io::ErrorKind;
use std::path::Path;
use std::time::{Duration, Instant};

use gpukit_install::change::FileChange;
use gpukit_install::toolkit::Toolkit;
use gpukit_linux::atomic;
use gpukit_linux::lock::Lock;
use gpukit_model::{Remedy, Result};

use crate::journal::{Journal, Settled, WRITABLE};
use crate::plan::{self, Plan};
use crate::store::{self, JOURNAL};
use crate::{Edit, PLUGIN_CONFIG, Report, Scope, Settings, service};

/// Another writer may be waiting for a slow restart, and then for the one that rolls it back.
const PATIENCE: Duration = Duration::from_secs(420);

/// What the user has set, after [`mend`]. Only the mending needs root.
pub fn read(report: &mut Report) -> Result<Settings> {
    if let Err(problem) = mend(report) {
        report.warnings.push(problem.to_string());
    }
    let settings = stored()?;
    report
        .warnings
        .extend(settings.unapplied().map(|problem| problem.to_string()));
    Ok(settings)
}

/// Refuses an edit that [`commit`] would refuse for its values. A store that cannot be read is no
/// fault of the edit, and is left for the commit to report.
pub fn check(edit: &Edit) -> Result<()> {
    stored().map_or(Ok(()), |stored| plan::check(edit, &edit.applied_to(stored)))
}

/// What the user has set. It never waits, and never shows a part of a change.
pub fn stored() -> Result<Settings> {
    store::load_settings()
}

/// Finishes or undoes a change whose writer was killed, which may take a restart. One whose writer
/// lives is left to it.
pub fn mend(report: &mut Report) -> Result<()> {
    if !JOURNAL.path().exists() {
        return Ok(());
    }
    match Lock::acquire(store::LOCK, Instant::now()) {
        Err(error) if error.kind() == ErrorKind::TimedOut => Ok(()),
        lock => lock
            .remedy("run `gpukit get` as root")
            .and_then(|_lock| recover(report)),
    }
    .map_err(|problem| problem.within("a change of settings is unfinished"))
}

/// Makes the change whole or not at all.
pub fn commit(edit: &Edit, scope: Scope, report: &mut Report) -> Result<()> {
    atomic::create_directories(store::DIRECTORY).remedy(WRITABLE)?;
    let _lock = match Lock::acquire(store::LOCK, Instant::now() + PATIENCE) {
        Err(error) if error.kind() == ErrorKind::TimedOut => {
            Err(error).remedy("wait for the other change of settings to end, and try again")
        }
        lock => lock.remedy(WRITABLE),
    }?;
    recover(report)?;
    let _toolkits = lock_toolkits()?;
    let plan = Plan::new(edit, scope)?;
    let journal = Journal::new(&plan)?;
    if !plan.is_empty() {
        journal.run(report)?;
    }
    plan.describe(edit, report);
    for change in plan.rendered() {
        let verb = if change.new.is_some() {
            "Wrote"
        } else {
            "Removed"
        };
        report
            .notes
            .push(format!("{verb} {}", change.path.display()));
    }
    report.notes.extend(journal.restart_note("Restarted"));
    if scope == Scope::Node && plan.after.runs_plugin() {
        report.warnings.extend(service::ignores(PLUGIN_CONFIG));
    }
    if plan.is_empty() {
        report.notes.push("Nothing changed".to_owned());
    }
    Ok(())
}

/// The diff of every file that [`commit`] would change. It writes nothing at all.
pub fn preview(edit: &Edit, report: &mut Report) -> Result<String> {
    if JOURNAL.path().exists() {
        let warning = "another change is unfinished, so the real diff may differ";
        report.warnings.push(warning.to_owned());
    }
    let plan = Plan::new(edit, Scope::Node)?;
    plan.describe(edit, report);
    report
        .notes
        .extend(Journal::new(&plan)?.restart_note("Would restart"));
    report
        .notes
        .push("Nothing changed, as this is a dry run".to_owned());
    Ok(plan.rendered().map(FileChange::diff).collect())
}

/// Keeps an installer from upgrading or repairing a toolkit between two of our writes. Installers
/// never wait for our lock, so this cannot deadlock.
fn lock_toolkits() -> Result<Vec<Lock>> {
    Toolkit::all(Path::new("/"))
        .iter()
        .map(Toolkit::lock)
        .collect()
}

/// Deals with what a killed writer left. The caller holds the lock.
fn recover(report: &mut Report) -> Result<()> {
    atomic::remove_leftovers(store::DIRECTORY);
    let Some(journal) = JOURNAL.load::<Journal>()? else {
        return Ok(());
    };
    // Whether the change counts cannot be told from a store that is damaged or newer.
    store::load_settings()?;
    let _toolkits = lock_toolkits()?;
    let verb = match journal.settle(report)? {
        Settled::Kept => "finished",
        Settled::Undone => "undone",
    };
    report
        .warnings
        .push(format!("an interrupted change of settings was {verb}"));
    Ok(())
}
