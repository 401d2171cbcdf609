//! A change to one text file, as a value that can be shown or applied.

use std::path::{Path, PathBuf};

use gpukit_linux::{atomic, file};
use gpukit_model::{ErrorKind, Problem, Remedy, Result};
use serde::{Deserialize, Serialize};

use crate::bytes;

/// A full dump of containerd's config is about 10 KiB.
const SIZE_LIMIT: u64 = 4 * file::MIB;
const UTF_16_MARKS: [&[u8]; 2] = [b"\xff\xfe", b"\xfe\xff"];
const NEW_FILE_MODE: u32 = 0o644;

/// `None` stands for no file.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileChange {
    pub path: PathBuf,
    pub old: Option<String>,
    pub new: Option<String>,
}

impl FileChange {
    /// The change that gives `path` the text `new`, or `None` if it has it.
    pub fn to(path: &Path, new: Option<String>) -> Result<Option<Self>> {
        Ok(Self::between(path, read(path)?, new))
    }

    pub fn between(path: &Path, old: Option<String>, new: Option<String>) -> Option<Self> {
        (old != new).then(|| Self {
            path: path.to_owned(),
            old,
            new,
        })
    }

    /// The change that takes this one back.
    #[must_use]
    pub fn reversed(&self) -> Self {
        Self {
            path: self.path.clone(),
            old: self.new.clone(),
            new: self.old.clone(),
        }
    }

    /// A unified diff.
    pub fn diff(&self) -> String {
        let name = |text: &Option<String>| match text {
            Some(_) => self.path.to_string_lossy(),
            None => "/dev/null".into(),
        };
        let [old, new] = [&self.old, &self.new].map(|text| text.as_deref().unwrap_or_default());
        let diff = similar::TextDiff::from_lines(old, new);
        diff.unified_diff()
            .header(&name(&self.old), &name(&self.new))
            .to_string()
    }

    /// Applies it atomically and durably, unless the file has changed since it was read.
    pub fn apply(&self) -> Result<()> {
        self.apply_with_mode(NEW_FILE_MODE)
    }

    /// `mode` is for a file that is not there yet.
    pub fn apply_with_mode(&self, mode: u32) -> Result<()> {
        let now = read(&self.path)?;
        if now == self.new {
            return Ok(());
        }
        if now != self.old {
            let cause = format!(
                "{} was changed by another program meanwhile",
                self.path.display()
            );
            return Err(Problem::new(cause, "run the command again").with_kind(ErrorKind::Busy));
        }
        match &self.new {
            Some(text) => atomic::write(&self.path, &bytes::from_text(text), mode),
            // A link is the administrator's, so only its target is removed.
            None => atomic::remove(self.path.canonicalize().as_ref().unwrap_or(&self.path)),
        }
        .map(drop)
        .remedy(crate::NOT_WRITABLE)
    }
}

/// Reads a config file, if it is there.
pub fn read(path: &Path) -> Result<Option<String>> {
    let read = file::optional(file::read(path, SIZE_LIMIT));
    let Some(bytes) = read.remedy("check that the path names a readable config file")? else {
        return Ok(None);
    };
    if UTF_16_MARKS.iter().any(|mark| bytes.starts_with(mark)) {
        let cause = format!("cannot edit {}: it is UTF-16", path.display());
        return Err(Problem::invalid(cause, "save it as UTF-8"));
    }
    Ok(Some(bytes::to_text(&bytes)))
}
