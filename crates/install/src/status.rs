//! Compares a node with what was installed on it. This runs on the host, and changes nothing.

use std::path::PathBuf;

use gpukit_linux::host::Host;
use gpukit_model::{Problem, Result};
use serde::Serialize;

use crate::Run;
use crate::journal::{Entry, Journal};
use crate::service::Feature;
use crate::service::pending::Missing;
pub use crate::service::pending::PendingRestart;
use crate::target::Target;
use crate::toolkit::{Fault, Status, Toolkit};

const REINSTALL_PACKAGE: &str = "reinstall the gpukit package, then run `sudo gpukit install`";
const RESTART_DUE: &str = "it has yet to be restarted";

#[derive(Debug, Clone, Serialize)]
pub struct Report {
    pub intact: bool,
    #[serde(flatten)]
    pub toolkit: Status,
    pub engines: Vec<EngineReport>,
    /// Why the journal cannot be used. Its cause is among the toolkit's faults.
    #[serde(skip)]
    journal_problem: Option<Problem>,
}

#[derive(Debug, Clone, Serialize)]
pub struct EngineReport {
    pub name: String,
    pub config: PathBuf,
    /// Those that run this toolkit.
    pub handlers: Vec<String>,
    /// `None` is the engine's built-in default.
    pub default: Option<String>,
    pub faults: Vec<String>,
    pub pending_restart: Option<PendingRestart>,
}

impl Report {
    /// What the administrator should do about its faults.
    pub fn remedies(&self) -> Vec<&str> {
        let is_whole = self.toolkit.faults.is_empty();
        let mut of_engines = self.engines.iter().flat_map(|engine| &engine.faults);
        let repair = match (&self.journal_problem, self.toolkit.packaged) {
            (Some(problem), _) => Some(&*problem.remedy),
            _ if is_whole && of_engines.all(|fault| fault == RESTART_DUE) => None,
            (None, true) if is_whole => Some("run `sudo gpukit install`"),
            (None, true) => Some(REINSTALL_PACKAGE),
            (None, false) => Some(self.toolkit.reinstall),
        };
        let restarts = self.engines.iter().flat_map(|one| &one.pending_restart);
        repair
            .into_iter()
            .chain(restarts.map(|one| &*one.remedy))
            .collect()
    }
}

/// Only root can read what was asked of each engine. Others get what the configs say.
pub fn report(toolkit: &Toolkit) -> Report {
    let journal = journal_of(toolkit);
    let journal_problem = journal.as_ref().err().cloned();
    let journal = journal.unwrap_or_default();
    let entries = journal.engines;
    let mut others = Target::detect(&Host::here());
    others.retain(|found| !entries.iter().any(|entry| entry.target.is_same(found)));
    let configured = entries
        .iter()
        .map(|entry| engine(toolkit, &entry.target, Some(entry)));
    let others = others.iter().map(|target| engine(toolkit, target, None));
    let engines: Vec<_> = configured.chain(others).collect();
    let mut toolkit = toolkit.status();
    let lost = (journal.files.iter()).filter(|path| path.symlink_metadata().is_err());
    let lost = lost.map(|path| Fault::damage(format_args!("{} is missing", path.display())));
    (toolkit.faults).extend(lost.chain(journal_problem.clone()).map(Fault::from));
    Report {
        intact: toolkit.faults.is_empty() && engines.iter().all(|engine| engine.faults.is_empty()),
        toolkit,
        engines,
        journal_problem,
    }
}

fn restart_of(target: &Target, has_new_config: bool) -> Option<PendingRestart> {
    let missing = target.missing_features(Run::APPLY).unwrap_or_default();
    match missing.first() {
        _ if has_new_config => Some(target.pending_restart(Missing::Config, !missing.is_empty())),
        feature => Some(restart_for(target, *feature?)),
    }
}

pub(crate) fn restart_for(target: &Target, feature: Feature) -> PendingRestart {
    let has_handler = (target.state()).is_ok_and(|state| state.handlers.contains_key("nvidia"));
    let missing = Missing::Feature {
        feature,
        has_handler,
    };
    target.pending_restart(missing, true)
}

/// Only root may read it, so to others it is empty.
pub(crate) fn journal_of(toolkit: &Toolkit) -> Result<Journal> {
    match Journal::load(toolkit) {
        Err(_) if !rustix::process::geteuid().is_root() => Ok(Journal::default()),
        journal => journal,
    }
}

fn engine(toolkit: &Toolkit, target: &Target, entry: Option<&Entry>) -> EngineReport {
    let (mut faults, mut pending_restart) = (Vec::new(), None);
    let state = target.state().unwrap_or_else(|problem| {
        faults.extend(entry.map(|_| problem.cause));
        Default::default()
    });
    let mut handlers = state.handlers;
    handlers.retain(|_, program| {
        program
            .as_ref()
            .is_some_and(|program| toolkit.holds(program))
    });
    if let Some(entry) = entry.filter(|_| faults.is_empty()) {
        let asked = &entry.request;
        let mut names = asked.handlers.iter().map(|handler| &handler.name);
        if target.has_nothing_to_edit() == Ok(true) {
            faults.extend(
                handlers
                    .is_empty()
                    .then(|| "it has not added the runtime".to_owned()),
            );
        } else if let Some(name) = names.find(|name| !handlers.contains_key(*name)) {
            faults.push(format!("its config lacks the runtime {name}"));
        } else if let Some(name) = asked
            .default
            .as_ref()
            .filter(|_| asked.default != state.default)
        {
            faults.push(format!("its default runtime is no longer {name}"));
        }
        pending_restart = restart_of(target, entry.awaits_restart());
        faults.extend(pending_restart.iter().map(|_| RESTART_DUE.to_owned()));
    }
    EngineReport {
        name: target.name.clone(),
        config: target.engine.config.clone(),
        handlers: handlers.into_keys().collect(),
        default: state.default,
        faults,
        pending_restart,
    }
}
