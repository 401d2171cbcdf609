//! A set of files as a plain value. Going from one set to the next touches only what differs, so
//! that a change to the node leaves other files their inode and mtime, as on a real one.

use std::collections::BTreeMap;
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::mount::{UnmountFlags, mount_bind, unmount};

use crate::{in_sandbox, must};

#[derive(Clone, PartialEq)]
pub(crate) enum Entry {
    Directory,
    File {
        bytes: Vec<u8>,
        mode: u32,
    },
    Link(PathBuf),
    Device {
        major: u32,
        minor: u32,
        mode: u32,
        gid: u32,
    },
    /// A file too large to copy for each test.
    Bound(PathBuf),
}

impl Entry {
    pub(crate) fn program(bytes: impl Into<Vec<u8>>) -> Self {
        Self::File {
            bytes: bytes.into(),
            mode: 0o755,
        }
    }

    pub(crate) fn file(bytes: impl Into<Vec<u8>>) -> Self {
        Self::File {
            bytes: bytes.into(),
            mode: 0o644,
        }
    }

    /// Makes the entry aside and renames it, so that no reader sees half of it.
    fn create(&self, path: &Path) -> io::Result<()> {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        let aside = path.with_file_name(".simulated");
        let set_mode = |mode| fs::set_permissions(&aside, fs::Permissions::from_mode(mode));
        match self {
            Self::Directory => return fs::create_dir_all(path),
            Self::File { bytes, mode } => {
                fs::write(&aside, bytes).and_then(|()| set_mode(*mode))?
            }
            Self::Link(target) => symlink(target, &aside)?,
            Self::Device {
                major,
                minor,
                mode,
                gid,
            } => {
                mknodat(
                    CWD,
                    &aside,
                    FileType::CharacterDevice,
                    Mode::empty(),
                    makedev(*major, *minor),
                )?;
                chown(&aside, None, Some(*gid))?;
                set_mode(*mode)?;
            }
            Self::Bound(_) => fs::write(&aside, "")?,
        }
        fs::rename(&aside, path)?;
        if let Self::Bound(source) = self {
            mount_bind(source, path)?;
        }
        Ok(())
    }
}

#[derive(Default)]
pub(crate) struct Tree(BTreeMap<PathBuf, Entry>);

impl Tree {
    pub(crate) fn add(&mut self, path: impl Into<PathBuf>, entry: Entry) {
        self.0.insert(path.into(), entry);
    }

    pub(crate) fn file(&mut self, path: impl Into<PathBuf>, bytes: impl Into<Vec<u8>>) {
        self.add(path, Entry::file(bytes));
    }

    pub(crate) fn link(&mut self, path: impl Into<PathBuf>, target: impl Into<PathBuf>) {
        self.add(path, Entry::Link(target.into()));
    }

    /// Adds the entries of `other` below `root`.
    pub(crate) fn graft(&mut self, root: impl AsRef<Path>, other: Tree) {
        for (path, entry) in other.0 {
            self.add(
                root.as_ref().join(path.strip_prefix("/").unwrap_or(&path)),
                entry,
            );
        }
    }

    pub(crate) fn forget_missing(&mut self) {
        self.0.retain(|path, _| path.symlink_metadata().is_ok());
    }

    /// Turns the files of `old`, which are on disk, into these.
    pub(crate) fn replace(&self, old: &Tree) {
        assert!(
            in_sandbox(),
            "the simulator runs only inside testbed/sandbox"
        );
        // A test may have deleted an old entry or put files beside it, so removal is best effort.
        for (path, entry) in old.0.iter().rev() {
            if matches!(entry, Entry::Bound(_)) && self.0.get(path) != Some(entry) {
                let _ = unmount(path, UnmountFlags::DETACH);
            }
            if !self.0.contains_key(path) {
                let _ = fs::remove_file(path).or_else(|_| fs::remove_dir(path));
                for directory in path.ancestors().skip(1) {
                    if self.0.contains_key(directory) || fs::remove_dir(directory).is_err() {
                        break;
                    }
                }
            }
        }
        for (path, entry) in &self.0 {
            if old.0.get(path) != Some(entry) {
                must(path, entry.create(path));
            }
        }
    }
}
