//! From settings to the text of files. Nothing here changes the node.

pub(crate) mod config;
pub(crate) mod drop_in;
pub(crate) mod plugin;
#[cfg(test)]
mod tests;
mod unit;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gpukit_config::is_blank;
use serde::{Deserialize, Serialize};

/// Opens every file that is rendered whole, and tells it from the administrator's own.
const HEADER: &str = "# Written by gpukit from its settings.";
const ADVICE: &str = "Edits are overwritten: use `gpukit set`.";

pub(crate) fn is_rendered(text: &str) -> bool {
    text.contains(HEADER)
}

/// What the administrator had in the files that settings have changed, for `unset` to put back.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Displaced {
    pub(crate) configs: BTreeMap<PathBuf, config::Held>,
    files: BTreeMap<PathBuf, String>,
}

impl Displaced {
    /// The administrator's own file at `path`, if a rendered one has taken its place.
    pub(crate) fn original(&self, path: &str) -> Option<&str> {
        self.files.get(Path::new(path)).map(String::as_str)
    }

    /// The new text of a file that is rendered whole. With no `body`, the administrator's own comes back.
    pub(crate) fn whole_file(
        &mut self,
        path: &Path,
        now: Option<&str>,
        body: Option<String>,
    ) -> Option<String> {
        // A blank file is what a power cut left of ours. It must not replace the saved original.
        let is_lost = now.is_some_and(is_blank) && self.files.contains_key(path);
        if let Some(own) = now.filter(|text| !is_rendered(text) && !is_lost) {
            self.files.insert(path.to_owned(), own.to_owned());
        }
        match body {
            Some(body) => Some(format!("{HEADER} {ADVICE}\n{body}")),
            None => self.files.remove(path),
        }
    }
}
