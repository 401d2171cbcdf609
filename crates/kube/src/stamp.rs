//! Tells a file from an earlier one of the same name.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// It includes the modification time, because inode numbers are reused at once.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stamp(u64, u64, i64, i64);

impl Stamp {
    pub(crate) fn of(path: &Path) -> Option<Self> {
        let file = path.metadata().ok()?;
        Some(Self(
            file.dev(),
            file.ino(),
            file.mtime(),
            file.mtime_nsec(),
        ))
    }
}
