//! Compares a node with what was installed on it. This runs on the host, and changes nothing.

use std::path::{Path, PathBuf};

use gpukit_config::location::REINSTALL;
use gpukit_linux::host::Host;
use gpukit_model::{Problem, Result};
use serde::Serialize;

use crate::Run;
use crate::engine::Kind;
use crate::journal::{Entry, Journal};
use crate::service::pending::Missing;
pub use crate::service::pending::PendingRestart;
use crate::target::Target;
use crate::toolkit::{Fault, Status, Toolkit};

const REINSTALL_PACKAGE: &str = "reinstall the gpukit package, then run `sudo gpukit install`";
const RESTART_DUE: &str = "it has yet to be restarted";
/// A call on Docker's socket would have systemd start a Docker that is stopped.
const DOCKER_PID_FILE: &str = "/run/docker.pid";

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
            (None, false) => Some(REINSTALL),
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

/// The restart that an engine of this host is waiting for, after an install of one of `toolkits` or
/// of the package.
pub fn pending_restart(toolkits: &[Toolkit], target: &Target) -> Result<Option<PendingRestart>> {
    let mut entries = Vec::new();
    for toolkit in toolkits.iter().chain([&Toolkit::of_package()]) {
        entries.extend(journal_of(toolkit)?.take(target));
    }
    if target.engine.kind == Kind::Docker && !Path::new(DOCKER_PID_FILE).exists() {
        return Ok(None);
    }
    Ok(restart_of(
        target,
        entries.iter().any(Entry::awaits_restart),
    ))
}

fn restart_of(target: &Target, has_new_config: bool) -> Option<PendingRestart> {
    let lacks_gpus = matches!(target.lacks_gpus(Run::APPLY), Ok(true));
    let missing = match (has_new_config, lacks_gpus) {
        (true, _) => Missing::Config,
        (false, true) => Missing::Gpus {
            has_handler: (target.state()).is_ok_and(|state| state.handlers.contains_key("nvidia")),
        },
        (false, false) => return None,
    };
    Some(target.pending_restart(missing, lacks_gpus))
}

/// Only root may read it, so to others it is empty.
fn journal_of(toolkit: &Toolkit) -> Result<Journal> {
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
        if target.finds_runtimes_itself() == Ok(true) {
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
