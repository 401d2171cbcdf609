//! Changes to several files that take effect together or not at all.
//!
//! The caller stores the changes in its journal before it applies any, and holds a lock that keeps
//! other writers out. There is one rule for a journal that a crash leaves behind: a transaction that
//! was committed is finished, and one that was not is undone. It is committed once the caller's own
//! state describes the new files.

use std::path::Path;

use gpukit_linux::atomic;
use gpukit_model::{Remedy, Result};

use crate::NOT_WRITABLE;
use crate::change::{self, FileChange};

/// Takes a change out of the text of a file that has been edited since. `None` leaves the file.
pub type Unmerge = fn(&FileChange, &str) -> Result<Option<String>>;

const PRIVATE_MODE: u32 = 0o600;

pub struct Transaction<'a> {
    /// In the order in which they are written.
    pub changes: &'a [FileChange],
    /// A file that only root may read, if the transaction creates it.
    pub private: Option<&'a Path>,
    pub unmerge: Unmerge,
}

impl<'a> Transaction<'a> {
    pub fn new(changes: &'a [FileChange]) -> Self {
        Self {
            changes,
            private: None,
            unmerge: |_, _| Ok(None),
        }
    }

    /// Stops at the first failure, which includes a file that has changed since it was read.
    pub fn apply(&self) -> Result<()> {
        self.changes.iter().try_for_each(|one| self.write(one))
    }

    /// Writes what a committed transaction has yet to write. Like [`Self::undo`], it overwrites no
    /// edit that someone else has made meanwhile, and can be interrupted and called again.
    pub fn finish(&self) -> Result<()> {
        for change in self.changes {
            if change::read(&change.path)? == change.old {
                self.write(change)?;
            }
        }
        self.clean_up()
    }

    /// Restores the old texts, and returns the files that it has left because they were edited.
    pub fn undo(&self) -> Result<Vec<&'a Path>> {
        let mut skipped = Vec::new();
        for change in self.changes.iter().rev() {
            let now = change::read(&change.path)?;
            let restored = if now == change.new || now == change.old {
                change.old.clone()
            } else if let Some(edited) = &now
                && let Some(unmerged) = (self.unmerge)(change, edited)?
            {
                Some(unmerged)
            } else {
                skipped.push(change.path.as_path());
                continue;
            };
            if let Some(back) = FileChange::between(&change.path, now, restored) {
                self.write(&back)?;
            }
        }
        self.clean_up().map(|()| skipped)
    }

    /// This comes last, so that a directory that cannot be synced keeps no file from being restored.
    fn clean_up(&self) -> Result<()> {
        let mut directories = self.changes.iter().filter_map(|one| one.path.parent());
        directories.try_for_each(clean_up_after_crash)
    }

    fn write(&self, change: &FileChange) -> Result<()> {
        match self.private == Some(&change.path) {
            true => change.apply_with_mode(PRIVATE_MODE),
            false => change.apply(),
        }
    }
}

/// A killed writer may have left a temporary file, or a rename that it had not yet synced.
pub fn clean_up_after_crash(directory: &Path) -> Result<()> {
    if !directory.is_dir() {
        return Ok(());
    }
    atomic::remove_leftovers(directory);
    atomic::sync_directory(directory).remedy(NOT_WRITABLE)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn recovery_finishes_what_was_committed_undoes_the_rest_and_spares_later_edits() {
        for (is_committed, expected) in [
            (true, [Some("new"), Some("new"), Some("edited")]),
            (false, [None, Some("old"), Some("edited")]),
        ] {
            let directory = tempfile::tempdir().unwrap();
            let paths = ["written", "unwritten", "edited"].map(|name| directory.path().join(name));
            fs::write(&paths[1], "old").unwrap();
            let plan = |path| FileChange::to(path, Some("new".into())).unwrap().unwrap();
            let changes: Vec<_> = paths.iter().map(|path| plan(path)).collect();
            changes[0].apply().unwrap();
            fs::write(&paths[2], "edited").unwrap();

            for _ in 0..2 {
                let skipped = match is_committed {
                    true => Transaction::new(&changes)
                        .finish()
                        .map(|()| Vec::new())
                        .unwrap(),
                    false => Transaction::new(&changes).undo().unwrap(),
                };
                assert_eq!(
                    skipped,
                    Vec::from_iter((!is_committed).then_some(&paths[2]))
                );
                let texts = paths.each_ref().map(|path| change::read(path).unwrap());
                assert_eq!(texts.each_ref().map(Option::as_deref), expected);
            }
        }
    }
}
