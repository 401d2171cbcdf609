//! A cheap way to tell that nothing has changed since an inventory was made.
//!
//! Discovery records a stamp of each place that it depends on, and a container's start compares
//! only those.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::lookup;
use crate::storage::hash;

/// Deep enough for `gpu0/mig`, `gi1` and `ci0`.
const TREE_DEPTH: usize = 3;
/// How the stamp of a node ends in a user namespace that does not map its group.
const UNMAPPED_GROUP: &str = ":65534";
/// Stands for the stamp of a place that could not be read. No real stamp equals it.
const UNKNOWN: &str = "unknown";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Aspect {
    /// What a small file holds.
    Content,
    /// Which file or directory it is, and when it last changed.
    Identity,
    /// The directories of GPUs and MIG instances beneath it.
    Tree,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint(Vec<(Aspect, PathBuf, String)>);

impl Fingerprint {
    /// Call it before reading `path`, so that a change in between is noticed at the next start.
    pub fn watch(&mut self, aspect: Aspect, path: impl AsRef<Path>) {
        let path = path.as_ref();
        // Most places are absent, often because the same directory is. Watching that directory
        // covers them all.
        let is_absent = |place: &&Path| {
            aspect == Aspect::Identity
                && place.has_root()
                && matches!(lookup::exists(place), Ok(false))
        };
        let absent = path.ancestors().take_while(is_absent).last();
        let path = absent.unwrap_or(path);
        let mut watched = self.0.iter();
        if watched.all(|(known_aspect, known, _)| (*known_aspect, &**known) != (aspect, path)) {
            let stamp = match absent {
                Some(_) => String::new(),
                None => stamp(aspect, path).unwrap_or_else(|_| UNKNOWN.to_owned()),
            };
            self.0.push((aspect, path.to_owned(), stamp));
        }
    }

    /// The first place that differs now, or that could not be read then or cannot now.
    pub fn change(&self) -> Option<&Path> {
        let changed = self
            .0
            .iter()
            .find(|(aspect, path, old)| !stamp(*aspect, path).is_ok_and(|new| is_same(old, &new)));
        changed.map(|(_, path, _)| &**path)
    }
}

/// A rootless engine cannot see the groups of device nodes, and may still use root's inventory.
fn is_same(old: &str, new: &str) -> bool {
    let without_group = old.rsplit_once(':').map(|(rest, _)| rest);
    old == new || without_group.is_some_and(|rest| new.strip_suffix(UNMAPPED_GROUP) == Some(rest))
}

fn stamp(aspect: Aspect, path: &Path) -> io::Result<String> {
    Ok(match aspect {
        Aspect::Content => hash(lookup::text(path)?.as_bytes()),
        Aspect::Identity => {
            lookup::metadata(path)?.map_or_else(String::new, |file| identity(path, &file))
        }
        Aspect::Tree => {
            let mut directories = String::new();
            describe_tree(path, TREE_DEPTH, &mut directories)?;
            hash(directories.as_bytes())
        }
    })
}

fn identity(path: &Path, file: &Metadata) -> String {
    if file.file_type().is_char_device() {
        // A device node's times change whenever it is used.
        format!("{}:{:o}:{}", file.rdev(), file.mode(), file.gid())
    } else if path.starts_with("/proc") || path.starts_with("/sys") {
        // There the times are those of the lookup, and move when the kernel trims its caches.
        format!("{}:{}", file.ino(), file.size())
    } else {
        format!(
            "{}:{}:{}.{}",
            file.dev(),
            file.ino(),
            file.ctime(),
            file.ctime_nsec()
        )
    }
}

fn describe_tree(directory: &Path, depth: usize, description: &mut String) -> io::Result<()> {
    let mut directories = Vec::new();
    for entry in lookup::found(fs::read_dir(directory))?
        .into_iter()
        .flatten()
    {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            directories.push(entry);
        }
    }
    directories.sort_unstable_by_key(fs::DirEntry::file_name);
    for entry in directories {
        let (name, mut path) = (entry.file_name(), entry.path());
        let name = name.as_encoded_bytes();
        // The driver makes `gpu0/mig` when a GPU is first opened, which discovery itself may do.
        if name.starts_with(b"gpu") {
            path.push("mig");
        } else if name != b"mig" {
            description.push_str(&path.to_string_lossy());
        }
        // A MIG instance that is destroyed and made again has its old name, and only its ctime
        // differs. If the kernel changes that time for another reason, it costs one needless
        // discovery.
        if name.starts_with(b"ci")
            && let Some(file) = lookup::found(entry.metadata())?
        {
            description.push_str(&format!("{}.{}", file.ctime(), file.ctime_nsec()));
        }
        // A directory that is named for a PCI address holds only files.
        if depth > 1 && !name.contains(&b':') {
            describe_tree(&path, depth - 1, description)?;
        }
    }
    Ok(())
}
