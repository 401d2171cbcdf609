//! Compares a node with what was installed on it. This only reads, and runs on the host.

use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::journal::{Entry, Journal};
use crate::service::docker;
use crate::target::Target;
use crate::toolkit::{HOOK, Status, Toolkit};
use crate::{Run, links, package};

pub const RESTART_DUE: &str = "it has yet to be restarted";
pub const RESTART: &str = "restart the engine; under systemd, `sudo gpukit install` does that";

#[derive(Debug, Clone, Serialize)]
pub struct Report {
    pub intact: bool,
    #[serde(flatten)]
    pub toolkit: Status,
    pub engines: Vec<EngineReport>,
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
}

/// Only root can read what was asked of each engine. Others get what the configs say.
pub fn report(toolkit: &Toolkit) -> Report {
    let journal = Journal::load(toolkit, Run::SILENT).unwrap_or_default();
    let entries = journal.engines;
    let mut others = Target::detect(Path::new("/"));
    others.retain(|found| !entries.iter().any(|entry| entry.target.is_same(found)));
    let configured = entries
        .iter()
        .map(|entry| engine(toolkit, &entry.target, Some(entry)));
    let others = others.iter().map(|target| engine(toolkit, target, None));
    let engines: Vec<_> = configured.chain(others).collect();
    let mut toolkit = toolkit.status();
    let lost = journal
        .files
        .iter()
        .filter(|path| path.symlink_metadata().is_err());
    toolkit
        .faults
        .extend(lost.map(|path| format!("{} is missing", path.display())));
    Report {
        intact: toolkit.faults.is_empty() && engines.iter().all(|engine| engine.faults.is_empty()),
        toolkit,
        engines,
    }
}

/// Whether Docker runs since before the package or an install brought the hook, and so offers no
/// `--gpus`.
pub fn docker_lacks_hook(target: &Target) -> bool {
    let has_come =
        Path::new(package::HOOK_ARRIVED).exists() || Path::new(links::FOLDER).join(HOOK).exists();
    // A call on its socket would have systemd start a Docker that is stopped.
    has_come && Path::new("/run/docker.pid").exists() && docker::lacks_hook(target)
}

fn engine(toolkit: &Toolkit, target: &Target, entry: Option<&Entry>) -> EngineReport {
    let mut faults = Vec::new();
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
        if target.finds_runtimes_itself() {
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
        if entry.awaits_restart() || docker::lacks_hook(target) {
            faults.push(RESTART_DUE.to_owned());
        }
    }
    EngineReport {
        name: target.name.clone(),
        config: target.engine.config.clone(),
        handlers: handlers.into_keys().collect(),
        default: state.default,
        faults,
    }
}
