//! Changes files that others own, and keeps every byte that a change does not concern.
//!
//! A [`draft::Draft`] edits one TOML or JSON file in memory. It yields a [`change::FileChange`], and
//! an [`undo::Undo`] record from which the edits can be taken back much later. A
//! [`transaction::Transaction`] writes several changes, and recovers from a crash between them.

pub mod bytes;
pub mod change;
pub mod config_file;
pub mod document;
pub mod draft;
pub mod json;
pub mod toml;
pub mod transaction;
pub mod undo;

/// The remedy for a write that fails.
pub const NOT_WRITABLE: &str =
    "run as root, and check that the directory is writable and has space";
