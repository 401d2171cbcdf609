//! A config file under edit, and the record that lets its edits be taken back.

use std::path::{Path, PathBuf};

use gpukit_edit::toml;
use gpukit_model::{Problem, Result, without_bom};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Engine;
use super::document::{Document, at, is_hollow};
use crate::change::{self, FileChange};
use crate::host::path_on_host;

/// What our edits replaced. It is small, and holds no setting that we did not touch.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Undo {
    version: Version,
    /// The site's default handler before ours took its place.
    pub(super) former_default: Option<String>,
    /// Handlers that the site had, with another program. They are put back, not removed.
    pub(super) borrowed: Vec<String>,
    files: Vec<FileUndo>,
}

/// A record of a later format fails to load.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
enum Version {
    #[default]
    #[serde(rename = "1")]
    One,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct FileUndo {
    /// The base name, which is all that a record without a place has to go by.
    name: String,
    #[serde(default)]
    place: Option<Place>,
    /// We made the file.
    created: bool,
    /// Its text, if that was only white space.
    blank: Option<String>,
    /// Oldest first.
    edits: Vec<Edit>,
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

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Edit {
    key: Vec<String>,
    /// As it was spelled; `None` if it was not there.
    before: Option<String>,
    /// `None` for a table that we made or put the first value in.
    after: Option<Value>,
}

pub(super) struct Draft<D = toml::Editor> {
    pub path: PathBuf,
    /// Edits made directly on this are not recorded.
    pub document: D,
    /// It is our drop-in, where every handler and default is ours to rewrite.
    pub own: bool,
    old: Option<String>,
    /// How `document` printed before any edit.
    unedited: String,
    deleted: bool,
    undo: FileUndo,
}

impl<D: Document> Draft<D> {
    /// A missing file reads as an empty one.
    pub(super) fn open(engine: &Engine, path: &Path, undo: &Undo) -> Result<Self> {
        if path == engine.config {
            return Self::open_as(Place::Main, path, undo);
        }
        // A file that is missing has no record, so its path need not be canonical.
        let resolved = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let on_host = path_on_host(&engine.host_root, &resolved)?;
        Self::open_as(Place::Import(on_host), path, undo)
    }

    pub(super) fn open_drop_in(path: &Path, undo: &Undo) -> Result<Self> {
        Self::open_as(Place::DropIn, path, undo)
    }

    fn open_as(place: Place, path: &Path, undo: &Undo) -> Result<Self> {
        let old = change::read(path)?;
        let document = D::parse(old.as_deref().unwrap_or_default())
            .map_err(|problem| problem.within(path.display()))?;
        let name = path
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned();
        let own = place == Place::DropIn;
        let earlier = undo.of_file(&name, &place, document.values());
        let undo = match earlier {
            Some(earlier) if old.as_ref().is_some_and(|text| !is_blank(text)) => FileUndo {
                place: Some(place),
                ..earlier.clone()
            },
            _ => FileUndo {
                name,
                place: Some(place),
                created: old.is_none(),
                blank: old.clone().filter(|text| is_blank(text)),
                edits: Vec::new(),
            },
        };
        Ok(Self {
            path: path.to_owned(),
            unedited: document.to_string(),
            document,
            old,
            own,
            deleted: false,
            undo,
        })
    }

    pub(super) fn exists(&self) -> bool {
        self.old.is_some()
    }

    pub(super) fn is_edited(&self) -> bool {
        self.document.to_string() != self.unedited
    }

    pub(super) fn get(&self, key: &[&str]) -> Option<&Value> {
        at(self.document.values(), key)
    }

    pub(super) fn set(&mut self, key: &[&str], value: impl Into<Value>) -> Result<()> {
        let value = value.into();
        if self.get(key) == Some(&value) {
            return Ok(());
        }
        self.edit(key, |document| document.set(key, &value))
    }

    /// Runs `change`, which must touch only `key`, and records it.
    pub(super) fn edit(
        &mut self,
        key: &[&str],
        change: impl FnOnce(&mut D) -> Result<()>,
    ) -> Result<()> {
        for table in (0..key.len()).map(|length| &key[..length]) {
            let before = self.document.spelling(table).map(str::to_owned);
            let first_value = before.is_some() && self.get(table).is_some_and(is_hollow);
            if (first_value || !self.document.declares(table)) && self.recorded(table).is_none() {
                self.undo.edits.push(Edit {
                    key: owned(table),
                    before,
                    after: None,
                });
            }
        }
        let before = match self.take_edit(key) {
            Some(ours) => ours.before,
            None => self.document.spelling(key).map(str::to_owned),
        };
        change(&mut self.document).map_err(|problem| self.blame(problem))?;
        self.undo.edits.push(Edit {
            key: owned(key),
            before,
            after: self.get(key).cloned(),
        });
        Ok(())
    }

    /// Whether the key has the value that we gave it.
    pub(super) fn is_ours(&self, key: &[&str]) -> bool {
        self.recorded(key)
            .is_some_and(|edit| edit.after.is_some() && edit.after.as_ref() == self.get(key))
    }

    /// Whether we may give the key a new value without overruling the site.
    pub(super) fn is_rewritable(&self, key: &[&str]) -> bool {
        self.is_ours(key) || (self.own && self.get(key).is_some())
    }

    pub(super) fn was_set_by_us(&self, key: &[&str]) -> bool {
        self.recorded(key).is_some()
    }

    /// Puts back what one of our values replaced, and tells whether the value was ours.
    pub(super) fn restore(&mut self, key: &[&str]) -> Result<bool> {
        let Some(edit) = self.take_edit(key) else {
            return Ok(false);
        };
        match edit.before {
            Some(before) => self.document.set_spelling(key, &before)?,
            None => self.document.remove(key)?,
        }
        Ok(true)
    }

    /// Restores every value of ours but those that `needed` picks, then the tables left empty.
    pub(super) fn restore_all(&mut self, needed: impl Fn(&Self, &[&str]) -> bool) -> Result<()> {
        for edit in self.undo.edits.clone().iter().rev() {
            let key: Vec<_> = edit.key.iter().map(String::as_str).collect();
            if edit.after.is_some() && !needed(self, &key) {
                self.restore(&key)?;
            }
        }
        let mut tables: Vec<_> = self
            .undo
            .edits
            .iter()
            .filter(|edit| edit.after.is_none())
            .cloned()
            .collect();
        tables.sort_by_key(|table| std::cmp::Reverse(table.key.len()));
        for table in tables {
            let key: Vec<_> = table.key.iter().map(String::as_str).collect();
            match table.before {
                Some(before) if self.get(&key).is_some_and(is_hollow) => {
                    self.document.set_spelling(&key, &before)?
                }
                Some(_) => {}
                None => self.document.prune(&key)?,
            }
        }
        Ok(())
    }

    /// Removes a key. Without a record of who made the tables around it, the empty ones go too.
    pub(super) fn remove(&mut self, key: &[&str]) -> Result<()> {
        if self.get(key).is_none() {
            return Ok(());
        }
        self.document.remove(key)?;
        for table in (1..key.len()).rev().map(|length| &key[..length]) {
            if self.undo.edits.is_empty() && self.get(table).is_some_and(is_hollow) {
                self.document.prune(table)?;
            }
        }
        Ok(())
    }

    pub(super) fn delete(&mut self) {
        self.deleted = true;
    }

    pub(super) fn blame(&self, problem: Problem) -> Problem {
        problem.within(self.path.display())
    }

    /// Gives the change to the file, if any, and adds its record to `undo`.
    pub(super) fn finish(self, undo: &mut Undo) -> Option<FileChange> {
        let text = self.document.to_string();
        let emptied = is_blank(&text) || text.trim() == "{}";
        let new = match &self.undo {
            _ if self.deleted => None,
            _ if !self.is_edited() => self.old.clone(),
            FileUndo { created: true, .. } if emptied => None,
            FileUndo {
                blank: Some(blank), ..
            } if emptied => Some(blank.clone()),
            _ => Some(text),
        };
        if new.is_some() && !self.undo.edits.is_empty() && !undo.files.contains(&self.undo) {
            undo.files.push(self.undo);
        }
        FileChange::between(&self.path, self.old, new)
    }

    fn recorded(&self, key: &[&str]) -> Option<&Edit> {
        self.undo.edits.iter().find(|edit| edit.key == key)
    }

    /// Forgets the edit of `key`, and returns it unless the site has changed the value since.
    fn take_edit(&mut self, key: &[&str]) -> Option<Edit> {
        let ours = self.is_ours(key);
        let index = self.undo.edits.iter().position(|edit| edit.key == key)?;
        Some(self.undo.edits.remove(index)).filter(|_| ours)
    }
}

impl Undo {
    /// A record without a place may be that of another file of this name, so it counts only where
    /// the file holds values that it lists. Of several, the one with the most is taken.
    fn of_file(&self, name: &str, place: &Place, values: &Value) -> Option<&FileUndo> {
        let is_held = |edit: &&Edit| {
            let key: Vec<_> = edit.key.iter().map(String::as_str).collect();
            edit.after.is_some() && edit.after.as_ref() == at(values, &key)
        };
        let held = |file: &&FileUndo| file.edits.iter().filter(is_held).count();
        let named = || self.files.iter().filter(|file| file.name == name);
        let unplaced = named().filter(|file| file.place.is_none() && held(file) > 0);
        named()
            .find(|file| file.place.as_ref() == Some(place))
            .or_else(|| unplaced.max_by_key(held))
    }

    /// The start of the next record. Each [`Draft::finish`] adds its file again.
    pub(super) fn carried_on(&self) -> Self {
        Self {
            files: Vec::new(),
            ..self.clone()
        }
    }
}

fn is_blank(text: &str) -> bool {
    without_bom(text).trim().is_empty()
}

fn owned(key: &[&str]) -> Vec<String> {
    key.iter().map(|part| (*part).to_owned()).collect()
}
