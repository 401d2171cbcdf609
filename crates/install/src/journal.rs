//! What an install has changed outside its directory, and what it has yet to finish.
//!
//! An entry is stored before the files that it describes are written. Storing it commits the
//! transaction, so the next run finishes whatever a crash left.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use gpukit_edit::change::FileChange;
use gpukit_linux::file::MIB;
use gpukit_linux::host::Host;
use gpukit_linux::store::{self, Format};
use gpukit_linux::{Context, atomic};
use gpukit_model::{ErrorKind, Remedy, Result};
use gpukit_node::storage;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::choices::Choices;
use crate::engine::{Replaced, Request};
use crate::predecessor::Predecessor;
use crate::service::{self, Instance};
use crate::target::Target;
use crate::toolkit::Toolkit;
use crate::{NO_PROC, NOT_WRITABLE, Run};

/// Only root may read it, because an engine's config can hold the passwords of registries.
const FORMAT: Format = Format::new(64 * MIB, 0o600).with_quoted_version();

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Journal {
    pub engines: Vec<Entry>,
    /// Files and links that are ours alone, by the host's paths.
    pub files: BTreeSet<PathBuf>,
    #[serde(default)]
    pub choices: Choices,
    /// The engines that named the package's runtime before `gpukit install` first ran.
    #[serde(default, rename = "set_up_by_site")]
    pub preconfigured: BTreeSet<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Entry {
    /// By the host's paths.
    pub target: Target,
    /// With every handler that was ever added.
    pub request: Request,
    pub undo: Replaced,
    pub pending: Option<Pending>,
    /// A restart did not make the engine find our programs, so another would not either.
    pub restarted_in_vain: bool,
    #[serde(default)]
    pub predecessor: Option<Predecessor>,
}

/// A transaction that the engine is not yet known to have taken up.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Pending {
    /// In order. Their paths are those of the installer that saw the main config at `seen_at`.
    pub changes: Vec<FileChange>,
    pub seen_at: PathBuf,
    pub undo_before: Replaced,
    pub request_before: Request,
    /// The engine's process at the time when all changes were on disk. A later one has read them.
    pub stale: Option<Instance>,
    /// The engine served Kubernetes before the changes, so it must do so afterwards.
    pub served_cri: bool,
}

impl Entry {
    /// Whether the engine's config was edited and the engine not restarted since.
    pub(crate) fn awaits_restart(&self) -> bool {
        let Some(pending) = &self.pending else {
            return false;
        };
        match self.target.instance() {
            Ok(now) => pending.stale.as_ref().is_none_or(|stale| *stale == now),
            Err(error) => !service::is_absent(&error),
        }
    }
}

impl Journal {
    /// A damaged journal is an error: without the flags that it remembers, an install would edit
    /// engines that it was told to leave alone.
    pub(crate) fn load(toolkit: &Toolkit) -> Result<Self> {
        let journal = FORMAT.load(path(toolkit)).map_err(problem)?;
        Ok(journal.unwrap_or_default())
    }

    pub(crate) fn store(&self, toolkit: &Toolkit) -> Result<()> {
        FORMAT.save(path(toolkit), self).map(drop).map_err(problem)
    }

    /// Stores the journal if `change` says that it has changed. Hold the toolkit's lock.
    pub(crate) fn update(
        toolkit: &Toolkit,
        run: Run,
        change: impl FnOnce(&mut Self) -> bool,
    ) -> Result<()> {
        let mut journal = Self::load(toolkit)?;
        match change(&mut journal) && !run.dry {
            true => journal.store(toolkit),
            false => Ok(()),
        }
    }

    pub(crate) fn delete(toolkit: &Toolkit) -> Result<()> {
        atomic::remove(path(toolkit)).map(drop).remedy(NOT_WRITABLE)
    }

    /// Moves a damaged journal out of the way, and tells whether there was one. Hold the lock.
    pub(crate) fn set_aside_if_damaged(toolkit: &Toolkit, run: Run) -> Result<bool> {
        match Self::load(toolkit) {
            Err(problem) if problem.kind == ErrorKind::Damaged => {}
            loaded => return loaded.map(|_| false),
        }
        let (path, aside) = (path(toolkit), path(toolkit).with_extension("json.damaged"));
        if run.step(format_args!(
            "move the damaged journal to {}",
            aside.display()
        )) {
            let moved = std::fs::rename(&path, aside);
            moved.cannot("move", &path).remedy(NOT_WRITABLE)?;
            warn!("an uninstall will not know what earlier installs replaced");
        }
        Ok(true)
    }

    /// Records a file that is about to be created, for an uninstall to remove.
    pub(crate) fn claim(toolkit: &Toolkit, host: &Host, file: &Path, run: Run) -> Result<()> {
        let file = host.source_of(file).remedy(NO_PROC)?;
        Self::update(toolkit, run, |journal| journal.files.insert(file))
    }

    pub(crate) fn release(toolkit: &Toolkit, host: &Host, file: &Path, run: Run) -> Result<()> {
        let file = host.source_of(file).remedy(NO_PROC)?;
        Self::update(toolkit, run, |journal| journal.files.remove(&file))
    }

    /// Whether an install has configured this engine.
    pub(crate) fn knows(&self, target: &Target) -> bool {
        (self.engines.iter()).any(|entry| entry.target.is_same(target))
    }

    /// Takes out the entry of an engine, given by the host's paths.
    pub(crate) fn take(&mut self, target: &Target) -> Option<Entry> {
        let mut entries = self.engines.iter();
        let index = entries.position(|entry| entry.target.is_same(target))?;
        Some(self.engines.remove(index))
    }

    /// Stores the journal with `entry` in it.
    pub(crate) fn store_with(&self, entry: &Entry, toolkit: &Toolkit) -> Result<()> {
        let mut whole = self.clone();
        whole.engines.push(entry.clone());
        // A stable order, so that an unchanged journal is not written.
        whole
            .engines
            .sort_by_key(|entry| entry.target.engine.config.clone());
        whole.store(toolkit)
    }
}

fn path(toolkit: &Toolkit) -> PathBuf {
    toolkit.state().join("journal.json")
}

fn problem(error: store::Error) -> gpukit_model::Problem {
    let mut problem = storage::problem(error, "forget what earlier installs replaced");
    if problem.kind == ErrorKind::Damaged {
        problem.cause += ", so the flags and the edits of earlier installs are not known";
        problem.remedy = "restore it from a backup, or run `sudo gpukit install --reset` with the \
                          flags that you want; under the GPU Operator, delete it"
            .to_owned();
    }
    problem
}
