//! Plans the edits that register GPU runtimes with Docker, containerd and CRI-O, and their reverse.
//!
//! Planning only reads. Nothing here restarts an engine.

mod caseless;
mod check;
mod containerd;
mod crio;
mod docker;
pub(crate) mod docker_flags;
mod file;
mod handlers;
pub mod hook;
mod source;

use std::collections::BTreeMap;
use std::path::PathBuf;

use gpukit_edit::transaction::Transaction;
use gpukit_linux::host::Host;
pub use gpukit_model::engines::Kind;
use gpukit_model::{Problem, Result};
use serde::{Deserialize, Serialize};

pub use self::file::Replaced;
pub use self::source::Source;
use gpukit_edit::change::FileChange;

/// An engine, and where its config is.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Engine {
    pub kind: Kind,
    /// The main config file, as this process sees it.
    pub config: PathBuf,
    /// Our own file, as this process sees it. With `None` the administrator's file is edited.
    pub drop_in: Option<PathBuf>,
    /// The drop-in as the engine sees it, if that differs.
    pub drop_in_host_path: Option<PathBuf>,
    /// The engine's commands run there, and its imports are read there.
    #[serde(rename = "host_root")]
    pub host: Host,
    /// The engine's program, if it is not the usual name in `PATH`.
    pub executable: Option<PathBuf>,
    /// Where to learn the default handler's settings. The first that works is used.
    pub sources: Vec<Source>,
    /// Where the engine answers, for one that was given by its paths and may not be in `PATH`.
    #[serde(skip)]
    pub socket: Option<PathBuf>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handler {
    pub name: String,
    /// As the engine sees it.
    pub program: String,
}

/// What the engine's config should say.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    pub handlers: Vec<Handler>,
    /// The handler to make the default. `None` withdraws a default that is known to be ours,
    /// because it is in the drop-in or in the [`Replaced`].
    pub default: Option<String>,
    /// CRI-O always has it on.
    pub enable_cdi: bool,
    /// containerd: patterns that each handler's `container_annotations` must have.
    pub container_annotations: Vec<String>,
    /// containerd: the shim of a handler that inherits none. By default `io.containerd.runc.v2`.
    pub runtime_type: Option<String>,
    /// containerd: start a new file at version 1, and there set the default by `default_runtime`.
    pub legacy: bool,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Plan {
    /// In an order that leaves a config that the engine can load after each one.
    pub changes: Vec<FileChange>,
    /// What the user should be told.
    pub notes: Vec<String>,
    /// Store it before applying the changes, and pass it to the next call for this engine.
    pub undo: Replaced,
}

/// What an engine's config says now.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct State {
    /// `None` is the engine's built-in default.
    pub default: Option<String>,
    /// Each configured handler, and its program if it names one.
    pub handlers: BTreeMap<String, Option<String>>,
    /// The programs that a GPU runtime should hand over to, best first. Never empty, and never one
    /// of ours.
    pub low_level_runtimes: Vec<String>,
}

impl Engine {
    /// The engine at its usual paths on this machine.
    pub fn new(kind: Kind) -> Self {
        Self {
            kind,
            config: kind.paths().configs[0].into(),
            drop_in: kind.paths().drop_in.map(PathBuf::from),
            drop_in_host_path: None,
            host: Host::here(),
            executable: None,
            sources: vec![Source::File],
            socket: None,
        }
    }

    /// `undo` names the former default handler while ours is the default.
    pub fn inspect(&self, undo: &Replaced) -> Result<State> {
        match self.kind {
            Kind::Containerd => containerd::inspect(self, undo),
            Kind::Crio => crio::inspect(self, undo),
            Kind::Docker => docker::inspect(self, undo),
        }
    }

    /// `undo` is that of the previous plan, or the default. No changes means nothing to do.
    pub fn configure(&self, request: &Request, undo: &Replaced) -> Result<Plan> {
        request.check(self.kind)?;
        match self.kind {
            Kind::Containerd => containerd::configure(self, request, undo),
            Kind::Crio => crio::configure(self, request, undo),
            Kind::Docker => docker::configure(self, request, undo),
        }
    }

    /// Takes the request's handlers out, whoever added them, and puts back each value in `undo`
    /// that the administrator has not changed since.
    pub fn revert(&self, request: &Request, undo: &Replaced) -> Result<Plan> {
        match self.kind {
            Kind::Containerd => containerd::revert(self, request, undo),
            Kind::Crio => crio::revert(self, request, undo),
            Kind::Docker => docker::revert(self, request, undo, &[]),
        }
    }

    /// Like [`Self::revert`] for Docker, but the handlers in `kept` stay, and none as the default.
    pub(crate) fn revert_except(
        &self,
        request: &Request,
        undo: &Replaced,
        kept: &[&str],
    ) -> Result<Plan> {
        match kept {
            [] => self.revert(request, undo),
            _ => docker::revert(self, request, undo, kept),
        }
    }

    /// Whether containerd's config imports the drop-in already, and is of a version that merges it.
    pub(crate) fn merges_drop_in(&self) -> Result<bool> {
        let has_one = self.kind == Kind::Containerd && self.drop_in.is_some();
        Ok(has_one && containerd::merges_drop_in(self)?)
    }

    /// Whether the config is a Go template of k3s or RKE2, which is never edited.
    pub fn is_template(&self) -> Result<bool> {
        Ok(self.kind == Kind::Containerd && containerd::is_template(&self.config)?)
    }
}

impl Request {
    pub(crate) fn has(&self, name: &str) -> bool {
        self.handlers.iter().any(|handler| handler.name == name)
    }

    /// Refuses what would stop the engine from starting.
    fn check(&self, kind: Kind) -> Result<()> {
        for Handler { name, program } in &self.handlers {
            if name.is_empty() || (kind == Kind::Docker && name == "runc") {
                let cause = format!("{kind} cannot have a runtime named {name:?}");
                return Err(Problem::new(cause, "choose another name, such as nvidia"));
            }
            if program.is_empty() || (kind != Kind::Docker && !program.starts_with('/')) {
                let cause = format!("the runtime's path {program:?} is not absolute");
                return Err(Problem::new(
                    cause,
                    "give the full path, such as /usr/bin/nvidia-container-runtime",
                ));
            }
        }
        match &self.default {
            Some(name) if !self.has(name) => Err(Problem::new(
                format!("the default runtime {name:?} is not among those being added"),
                "name one of them",
            )),
            _ => Ok(()),
        }
    }
}

impl State {
    pub fn default_program(&self) -> Option<&str> {
        self.handlers.get(self.default.as_ref()?)?.as_deref()
    }

    pub fn programs(&self) -> impl Iterator<Item = &str> {
        self.handlers.values().filter_map(Option::as_deref)
    }
}

impl Plan {
    pub fn diff(&self) -> String {
        self.changes.iter().map(FileChange::diff).collect()
    }

    pub fn apply(&self) -> Result<()> {
        Transaction::new(&self.changes).apply()
    }
}
