//! A file under edit in memory, which records what each edit replaces.

use std::path::{Path, PathBuf};

use gpukit_model::{Problem, Result, without_bom};
use serde_json::Value;

use crate::change::FileChange;
use crate::document::{Document, is_hollow};
use crate::undo::{Edit, Undo};

pub struct Draft<D> {
    pub path: PathBuf,
    /// Edits made directly on this are not recorded.
    pub document: D,
    old: Option<String>,
    /// How `document` printed before any edit.
    unedited: String,
    deleted: bool,
    undo: Undo,
}

impl<D: Document> Draft<D> {
    /// `old` is the file's text, or `None` if it is missing. `earlier` records our earlier edits.
    pub fn new(path: &Path, old: Option<String>, earlier: Option<&Undo>) -> Result<Self> {
        let document = D::parse(old.as_deref().unwrap_or_default())
            .map_err(|problem| problem.within(path.display()))?;
        let mut draft = Self {
            path: path.to_owned(),
            unedited: document.to_string(),
            document,
            deleted: false,
            undo: Undo {
                created: old.is_none(),
                blank: old.clone().filter(|text| is_blank(text)),
                edits: Vec::new(),
            },
            old,
        };
        earlier.inspect(|earlier| draft.continue_from(earlier));
        Ok(draft)
    }

    /// Takes up the record of earlier edits, unless the file has been emptied or deleted since.
    pub fn continue_from(&mut self, earlier: &Undo) {
        if self.old.as_ref().is_some_and(|text| !is_blank(text)) {
            self.undo = earlier.clone();
        }
    }

    pub fn exists(&self) -> bool {
        self.old.is_some()
    }

    pub fn is_edited(&self) -> bool {
        self.document.to_string() != self.unedited
    }

    pub fn get(&self, key: &[&str]) -> Option<&Value> {
        self.document.get(key)
    }

    pub fn set(&mut self, key: &[&str], value: impl Into<Value>) -> Result<()> {
        let value = value.into();
        if self.get(key) == Some(&value) {
            return Ok(());
        }
        self.edit(key, |document| document.set(key, &value))
    }

    /// Runs `change`, which must touch only `key`, and records it.
    pub fn edit(&mut self, key: &[&str], change: impl FnOnce(&mut D) -> Result<()>) -> Result<()> {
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
    pub fn is_ours(&self, key: &[&str]) -> bool {
        self.recorded(key)
            .is_some_and(|edit| edit.after.is_some() && edit.after.as_ref() == self.get(key))
    }

    pub fn was_set_by_us(&self, key: &[&str]) -> bool {
        self.recorded(key).is_some()
    }

    /// Puts back what one of our values replaced, and tells whether the value was ours.
    pub fn restore(&mut self, key: &[&str]) -> Result<bool> {
        let Some(edit) = self.take_edit(key) else {
            return Ok(false);
        };
        match edit.before {
            Some(before) => self.document.set_spelling(key, &before)?,
            None => self.document.remove(key)?,
        }
        Ok(true)
    }

    /// Restores every value of ours except those that `keep` picks, then removes the tables left empty.
    pub fn restore_all(&mut self, keep: impl Fn(&Self, &[&str]) -> bool) -> Result<()> {
        let (values, mut tables): (Vec<_>, Vec<_>) =
            (self.undo.edits.iter().cloned()).partition(|edit| edit.after.is_some());
        for key in values.iter().rev().map(Edit::key) {
            if !keep(self, &key) {
                self.restore(&key)?;
            }
        }
        tables.sort_by_key(|table| std::cmp::Reverse(table.key.len()));
        for table in tables {
            let key = table.key();
            match &table.before {
                Some(before) if self.get(&key).is_some_and(is_hollow) => {
                    self.document.set_spelling(&key, before)?
                }
                Some(_) => {}
                None => self.document.prune(&key)?,
            }
        }
        Ok(())
    }

    /// Removes a key. Without a record of who made the tables around it, the empty ones go too.
    pub fn remove(&mut self, key: &[&str]) -> Result<()> {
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

    pub fn delete(&mut self) {
        self.deleted = true;
    }

    /// Names the file in a problem.
    pub fn blame(&self, problem: Problem) -> Problem {
        problem.within(self.path.display())
    }

    /// The change to the file, if any, and the record for the next draft of it.
    pub fn finish(self) -> (Option<FileChange>, Undo) {
        let text = self.document.to_string();
        let is_emptied = is_blank(&text) || text.trim() == "{}";
        let new = match &self.undo.blank {
            _ if self.deleted => None,
            _ if !self.is_edited() => self.old.clone(),
            _ if is_emptied && self.undo.created => None,
            Some(blank) if is_emptied => Some(blank.clone()),
            _ => Some(text),
        };
        let undo = if new.is_some() {
            self.undo
        } else {
            Undo::default()
        };
        (FileChange::between(&self.path, self.old, new), undo)
    }

    fn recorded(&self, key: &[&str]) -> Option<&Edit> {
        self.undo.edits.iter().find(|edit| edit.key == key)
    }

    /// Forgets the edit of `key`, and returns it unless the administrator has changed the value since.
    fn take_edit(&mut self, key: &[&str]) -> Option<Edit> {
        let ours = self.is_ours(key);
        let index = self.undo.edits.iter().position(|edit| edit.key == key)?;
        Some(self.undo.edits.remove(index)).filter(|_| ours)
    }
}

fn is_blank(text: &str) -> bool {
    without_bom(text).trim().is_empty()
}

fn owned(key: &[&str]) -> Vec<String> {
    key.iter().map(|part| (*part).to_owned()).collect()
}
