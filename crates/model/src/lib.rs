//! The values that every part of gpukit shares, and the planner. Nothing here does I/O.

pub mod capability;
pub mod cdi;
pub mod edits;
pub mod engines;
#[cfg(test)]
mod fixture;
pub mod free;
pub mod inventory;
pub mod memory;
pub mod mig_name;
pub mod plan;
pub mod platform;
pub mod problem;
pub mod programs;
pub mod request;
pub mod requirement;
pub mod reroot;
pub mod rootfs;
pub mod select;
pub mod text;
pub mod topology;
pub mod version;

use std::path::{Path, PathBuf};

pub use problem::{ErrorKind, Problem, Remedy, Result};
pub use version::Version;

/// The kubelet reads at most 4 MiB a message, and each message lists all ids of a resource.
pub const MAX_DEVICE_IDS: u64 = 50_000;

/// `text` without the byte order mark that some editors put first.
pub fn without_bom(text: &str) -> &str {
    text.trim_start_matches('\u{feff}')
}

/// The trimmed, non-empty items.
pub fn comma_list(list: &str) -> impl Iterator<Item = &str> {
    list.split(',')
        .map(str::trim)
        .filter(|item| !item.is_empty())
}

/// The spellings that Go programs take, and so those in users' flags and variables.
pub fn parse_bool(word: &str) -> Option<bool> {
    match word {
        "1" | "t" | "T" | "true" | "TRUE" | "True" => Some(true),
        "0" | "f" | "F" | "false" | "FALSE" | "False" => Some(false),
        _ => None,
    }
}

/// `path` under `root`. `Path::join` would drop the root for an absolute path.
pub fn beneath(root: impl AsRef<Path>, path: impl AsRef<Path>) -> PathBuf {
    let path = path.as_ref();
    let relative = path.strip_prefix("/").unwrap_or(path);
    root.as_ref()
        .components()
        .chain(relative.components())
        .collect()
}
