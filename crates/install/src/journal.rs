//! What an install has changed outside its directory, and what it has yet to finish.
//!
//! An entry is stored before the change that it describes, so that the next run can finish or undo
//! whatever a crash left.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use gpukit_linux::file::{self, MIB};
use gpukit_linux::host::Host;
use gpukit_linux::{Context, atomic};
use gpukit_model::{Problem, Remedy, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::choices::Choices;
use crate::engine::{Replaced, Request};
use crate::predecessor::Predecessor;
use crate::service::{self, Instance};
use crate::target::Target;
use crate::toolkit::Toolkit;
use crate::{NO_PROC, NOT_WRITABLE, Run};
use gpukit_edit::change::FileChange;

const SIZE_LIMIT: u64 = 64 * MIB;

/// A file of a later format fails to load.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Format {
    #[default]
    #[serde(rename = "1")]
    One,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Journal {
    format: Format,
    pub engines: Vec<Entry>,
    /// Files and links that are ours alone, by the host's paths.
    pub files: BTreeSet<PathBuf>,
    #[serde(default)]
    pub(crate) choices: Choices,
    /// The engines that named the package's runtime before `gpukit install` came to them.
    #[serde(default)]
    pub(crate) set_up_by_site: BTreeSet<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Entry {
    /// By the host's paths.
    pub target: Target,
    /// With every handler that was ever added.
    pub request: Request,
    pub(crate) undo: Replaced,
    pub(crate) pending: Option<Pending>,
    /// A restart did not make the engine find our programs, so another would not either.
    pub(crate) restarted_in_vain: bool,
    #[serde(default)]
    pub(crate) predecessor: Option<Predecessor>,
}

/// Edits that the engine is not yet known to have taken up.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Pending {
    /// In order. Their paths are those of the installer that saw the main config at `seen_at`.
    pub changes: Vec<FileChange>,
    pub seen_at: PathBuf,
    pub undo_before: Replaced,
    pub request_before: Request,
    /// The engine's process once all edits were on disk. Any other has read them.
    pub stale: Option<Instance>,
    /// The engine served Kubernetes before the edits, so it must afterwards.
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
    pub fn load(toolkit: &Toolkit) -> Result<Self> {
        Self::read(toolkit)?.map_err(|error| {
            Problem::new(
                format!(
                    "{} is damaged ({error}), so the flags and the edits of earlier installs are \
                     not known",
                    path(toolkit).display()
                ),
                "restore it from a backup, or run `sudo gpukit install --reset` with the flags that \
                 you want; under the GPU Operator, delete it",
            )
        })
    }

    /// Moves a damaged journal out of the way, and tells whether there was one. Hold the lock.
    pub fn set_aside_if_damaged(toolkit: &Toolkit, run: Run<'_>) -> Result<bool> {
        let is_damaged = Self::read(toolkit)?.is_err();
        let (path, aside) = (path(toolkit), path(toolkit).with_extension("json.damaged"));
        if is_damaged
            && run.step(format_args!(
                "move the damaged journal to {}",
                aside.display()
            ))
        {
            let moved = std::fs::rename(&path, aside);
            moved.cannot("move", &path).remedy(NOT_WRITABLE)?;
            run.warn("an uninstall will not know what earlier installs replaced");
        }
        Ok(is_damaged)
    }

    /// The inner error is damage. A later format is none, and must never be set aside.
    fn read(toolkit: &Toolkit) -> Result<serde_json::Result<Self>> {
        let path = path(toolkit);
        let Some(bytes) = file::optional(file::read(&path, SIZE_LIMIT)).remedy("run as root")?
        else {
            return Ok(Ok(Self::default()));
        };
        let tree: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        if tree["format"].as_str().is_some_and(|format| format != "1") {
            let cause = format!("{} is from a newer release of gpukit", path.display());
            return Err(Problem::new(cause, "use that release"));
        }
        Ok(serde_json::from_slice(&bytes))
    }

    /// Only root may read it: an engine's config can hold the passwords of registries.
    pub(crate) fn store(&self, toolkit: &Toolkit) -> Result<()> {
        store(&path(toolkit), self, 0o600)
    }

    /// Notes a file that is about to be made, for an uninstall to remove.
    pub fn claim(toolkit: &Toolkit, host: &Host, file: &Path, run: Run<'_>) -> Result<()> {
        let mut journal = Self::load(toolkit)?;
        if journal.files.insert(host.source_of(file).remedy(NO_PROC)?) && !run.dry {
            journal.store(toolkit)?;
        }
        Ok(())
    }

    pub(crate) fn release(toolkit: &Toolkit, host: &Host, file: &Path) -> Result<()> {
        let mut journal = Self::load(toolkit)?;
        journal.files.remove(&host.source_of(file).remedy(NO_PROC)?);
        journal.store(toolkit)
    }

    /// Whether an install has come to this engine.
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

pub(crate) fn path(toolkit: &Toolkit) -> PathBuf {
    toolkit.state().join("journal.json")
}

pub(crate) fn store(path: &Path, value: &impl Serialize, mode: u32) -> Result<()> {
    let json = serde_json::to_vec_pretty(value).remedy("use paths that are UTF-8")?;
    atomic::write(path, &json, mode)
        .map(drop)
        .remedy(NOT_WRITABLE)
}
