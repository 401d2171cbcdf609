//! An engine's config files under edit, and the undo records of them all.

use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};

use gpukit_edit::change::{self, FileChange};
use gpukit_edit::document::{Document, at};
use gpukit_edit::draft::Draft;
use gpukit_edit::toml;
use gpukit_edit::undo::{Edit, Undo};
use gpukit_model::{Remedy, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Engine;
use super::caseless::Caseless;

/// What our edits of one engine's config replaced.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Replaced {
    version: Version,
    /// The administrator's default handler before ours took its place.
    pub(super) former_default: Option<String>,
    /// Handlers that already existed, with another program. They are restored, not removed.
    pub(super) borrowed: Vec<String>,
    files: Vec<FileRecord>,
}

/// Part of format 1 of the journal, whose own version is the one that counts.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
enum Version {
    #[default]
    #[serde(rename = "1")]
    One,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct FileRecord {
    /// The file's base name.
    name: String,
    /// Release 0.1.0 did not store this.
    #[serde(default)]
    place: Option<Place>,
    #[serde(flatten)]
    undo: Undo,
}

/// Which file a record is about, in terms that hold both in a pod and on its host.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Place {
    Main,
    DropIn,
    /// By the host's path.
    Import(PathBuf),
}

pub(super) struct EngineFile<D = toml::Editor> {
    draft: Draft<Caseless<D>>,
    place: Place,
}

impl<D: Document> EngineFile<D> {
    /// The main config, or another file of the administrator's.
    pub(super) fn open(engine: &Engine, path: &Path, replaced: &Replaced) -> Result<Self> {
        if path == engine.config {
            return Self::open_as(Place::Main, path, replaced);
        }
        // A file that is missing has no record, so its path need not be canonical.
        let resolved = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let on_host = engine.host.source_of(&resolved).remedy(crate::NO_PROC)?;
        Self::open_as(Place::Import(on_host), path, replaced)
    }

    pub(super) fn open_drop_in(path: &Path, replaced: &Replaced) -> Result<Self> {
        Self::open_as(Place::DropIn, path, replaced)
    }

    fn open_as(place: Place, path: &Path, replaced: &Replaced) -> Result<Self> {
        let mut draft = Draft::<Caseless<D>>::new(path, change::read(path)?, None)?;
        if let Some(record) = replaced.of_file(path, &place, draft.document.values()) {
            draft.continue_from(&record.undo);
        }
        Ok(Self { draft, place })
    }

    /// Whether this is our drop-in, in which every handler and default is ours to rewrite.
    pub(super) fn is_drop_in(&self) -> bool {
        self.place == Place::DropIn
    }

    /// Whether we may give the key a new value without overruling the administrator.
    pub(super) fn is_rewritable(&self, key: &[&str]) -> bool {
        self.is_ours(key) || (self.is_drop_in() && self.get(key).is_some())
    }

    /// Returns the change to the file, if any, and adds the file's record to `replaced`.
    pub(super) fn finish(self, replaced: &mut Replaced) -> Option<FileChange> {
        let name = base_name(&self.path);
        let (change, undo) = self.draft.finish();
        let place = Some(self.place);
        let record = FileRecord { name, place, undo };
        if !record.undo.edits.is_empty() && !replaced.files.contains(&record) {
            replaced.files.push(record);
        }
        change
    }
}

impl<D> Deref for EngineFile<D> {
    type Target = Draft<Caseless<D>>;

    fn deref(&self) -> &Self::Target {
        &self.draft
    }
}

impl<D> DerefMut for EngineFile<D> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.draft
    }
}

impl Replaced {
    /// A record without a place may belong to another file of the same name. It counts only if the
    /// file holds values that it lists, and of several the one with the most such values is taken.
    fn of_file(&self, path: &Path, place: &Place, values: &Value) -> Option<&FileRecord> {
        let is_held =
            |edit: &&Edit| edit.after.is_some() && edit.after.as_ref() == at(values, &edit.key());
        let held = |file: &&FileRecord| file.undo.edits.iter().filter(is_held).count();
        let named = || {
            self.files
                .iter()
                .filter(|file| file.name == base_name(path))
        };
        let unplaced = named().filter(|file| file.place.is_none() && held(file) > 0);
        named()
            .find(|file| file.place.as_ref() == Some(place))
            .or_else(|| unplaced.max_by_key(held))
    }

    /// The start of the next plan's record. [`EngineFile::finish`] adds each file again.
    pub(super) fn without_files(&self) -> Self {
        Self {
            files: Vec::new(),
            ..self.clone()
        }
    }
}

fn base_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().display().to_string()
}
