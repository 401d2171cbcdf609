//! The starting point for an edit of a config.toml that may have been lost.

use std::path::Path;

use gpukit_config::record::Record;
use gpukit_config::{KeyValues, is_blank};
use gpukit_model::{ErrorKind, Problem, Remedy, Result};

use crate::change;

/// An edit of a lost file starts from its record. Starting from nothing would replace the lost rules
/// with the defaults.
pub enum Remains {
    Text(String),
    /// The file is missing or blank. These are the keys that its record has kept, if any.
    Keys(KeyValues),
}

impl Remains {
    pub fn of(path: &Path) -> Result<Self> {
        let text = match change::read(path)? {
            Some(text) if !is_blank(&text) => return Ok(Self::Text(text)),
            blank => blank,
        };
        let shown = path.display();
        // The link's target may be on a share that is not mounted yet.
        if text.is_none() && path.is_symlink() {
            let cause = format!("{shown} is a link to a file that is missing");
            let problem = Problem::new(cause, "restore that file, or remove the link");
            return Err(problem.with_kind(ErrorKind::NotFound));
        }
        let word = gpukit_model::text::quoted(path);
        let remedy =
            format!("restore {shown}, or start again from `nvidia-ctk config default -o {word}`");
        let keys = (Record::load(path).remedy(&remedy)?).and_then(|record| record.keys());
        if keys.is_none() && text.is_some_and(|text| text.contains('\0')) {
            let cause = format!("{shown} holds only NUL bytes, and there is no record of its keys");
            return Err(Problem::new(cause, remedy).with_kind(ErrorKind::Damaged));
        }
        Ok(Self::Keys(keys.unwrap_or_default()))
    }

    /// The text, or else `template` with the recorded keys.
    pub fn into_text(self, template: &str) -> Result<String> {
        match self {
            Self::Text(text) => Ok(text),
            Self::Keys(keys) => super::with_keys(template, &keys),
        }
    }
}
