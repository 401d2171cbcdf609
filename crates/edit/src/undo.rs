//! The record of what gpukit's edits of one file replaced.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// It holds only the keys that gpukit set, so the administrator's later edits survive an undo.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Undo {
    /// gpukit created the file.
    pub created: bool,
    /// The file's text before the first edit, if that was only white space.
    pub blank: Option<String>,
    /// Oldest first.
    pub edits: Vec<Edit>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Edit {
    pub key: Vec<String>,
    /// The earlier value as it was spelled, or `None` if the key was absent.
    pub before: Option<String>,
    /// The value that gpukit wrote, or `None` for a table that it created or found empty.
    pub after: Option<Value>,
}

impl Edit {
    pub fn key(&self) -> Vec<&str> {
        self.key.iter().map(String::as_str).collect()
    }
}
