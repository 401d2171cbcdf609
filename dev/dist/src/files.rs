//! A tree of files in memory, so that nothing of the building machine shows in an archive.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use tar::{EntryType, Header};

use crate::PROGRAMS;
use crate::tools::{cannot, list, read};

/// The date of every file. Some tools take 0 for a mistake.
pub(crate) const DATE: u64 = 1_700_000_000;

#[derive(Clone)]
pub(crate) enum Entry {
    Directory {
        mode: u32,
    },
    File {
        mode: u32,
        bytes: Vec<u8>,
    },
    Link {
        target: PathBuf,
    },
    /// `to` is in the same directory, and sorts before this name.
    HardLink {
        to: &'static str,
    },
}

/// Files by relative path, so that they are written in order. All are root's.
#[derive(Clone, Default)]
pub(crate) struct Files(BTreeMap<PathBuf, Entry>);

impl Files {
    /// All that is beneath a directory.
    pub(crate) fn of(directory: &Path) -> io::Result<Self> {
        let (mut files, mut left) = (Self::default(), list(directory)?);
        while let Some(path) = left.pop() {
            match path.is_dir() {
                true => left.extend(list(&path)?),
                false => files.copy(path.strip_prefix(directory).unwrap_or(&path), &path)?,
            }
        }
        Ok(files)
    }

    /// Also adds the directories above it.
    pub(crate) fn add(&mut self, path: impl AsRef<Path>, entry: Entry) {
        let path = path.as_ref().strip_prefix("/").unwrap_or(path.as_ref());
        for directory in path.ancestors().filter(|path| path.file_name().is_some()) {
            let above = self.0.entry(directory.to_owned());
            above.or_insert(Entry::Directory { mode: 0o755 });
        }
        self.0.insert(path.to_owned(), entry);
    }

    pub(crate) fn add_data(&mut self, path: impl AsRef<Path>, bytes: impl Into<Vec<u8>>) {
        let bytes = bytes.into();
        self.add(path, Entry::File { mode: 0o644, bytes });
    }

    pub(crate) fn add_program(&mut self, path: impl AsRef<Path>, bytes: impl Into<Vec<u8>>) {
        let bytes = bytes.into();
        self.add(path, Entry::File { mode: 0o755, bytes });
    }

    pub(crate) fn add_link(&mut self, path: impl AsRef<Path>, target: impl Into<PathBuf>) {
        let target = target.into();
        self.add(path, Entry::Link { target });
    }

    /// Of the file's mode, only whether it is executable is kept.
    pub(crate) fn copy(&mut self, path: impl AsRef<Path>, source: &Path) -> io::Result<()> {
        let bytes = read(source)?;
        match source.metadata()?.permissions().mode() & 0o100 {
            0 => self.add_data(path, bytes),
            _ => self.add_program(path, bytes),
        }
        Ok(())
    }

    /// The executables that are in `source`, under all their names.
    pub(crate) fn add_product(&mut self, directory: &str, source: &Path) -> io::Result<()> {
        for (name, aliases) in PROGRAMS {
            self.add_program(format!("{directory}/{name}"), read(source.join(name))?);
            for alias in aliases {
                self.add_link(format!("{directory}/{alias}"), name);
            }
        }
        Ok(())
    }

    pub(crate) fn graft(&mut self, directory: impl AsRef<Path>, other: Self) {
        for (path, entry) in other.0 {
            self.add(directory.as_ref().join(path), entry);
        }
    }

    pub(crate) fn rename(&mut self, directory: &str, to: &str) {
        let moved = self.0.extract_if(.., |path, _| path.starts_with(directory));
        for (path, entry) in moved.collect::<Vec<_>>() {
            self.add(
                Path::new(to).join(path.strip_prefix(directory).unwrap_or(&path)),
                entry,
            );
        }
    }

    pub(crate) fn beneath(self, directory: impl AsRef<Path>) -> Self {
        let mut files = Self::default();
        files.graft(directory, self);
        files
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&PathBuf, &Entry)> {
        self.0.iter()
    }

    pub(crate) fn tar(&self) -> io::Result<Vec<u8>> {
        let mut tar = tar::Builder::new(Vec::new());
        for (path, entry) in &self.0 {
            let (kind, mode, bytes) = match entry {
                Entry::Directory { mode } => (EntryType::Directory, *mode, &[][..]),
                Entry::File { mode, bytes } => (EntryType::Regular, *mode, &bytes[..]),
                Entry::Link { .. } => (EntryType::Symlink, 0o777, &[][..]),
                Entry::HardLink { .. } => (EntryType::Link, 0o755, &[][..]),
            };
            let mut header = Header::new_ustar();
            header.set_entry_type(kind);
            header.set_mode(mode);
            header.set_uid(0);
            header.set_gid(0);
            header.set_mtime(DATE);
            header.set_size(bytes.len() as u64);
            match entry {
                Entry::Link { target } => tar.append_link(&mut header, path, target)?,
                Entry::HardLink { to } => {
                    tar.append_link(&mut header, path, path.with_file_name(to))?
                }
                _ => tar.append_data(&mut header, path, bytes)?,
            }
        }
        tar.into_inner()
    }

    /// Lays the files out in a new directory.
    pub(crate) fn write(&self, root: &Path) -> io::Result<()> {
        let top = (PathBuf::new(), Entry::Directory { mode: 0o755 });
        for (path, entry) in [(&top.0, &top.1)].into_iter().chain(&self.0) {
            let path = root.join(path);
            let set = |mode: &u32| fs::set_permissions(&path, Permissions::from_mode(*mode));
            match entry {
                Entry::Directory { mode } => fs::create_dir(&path).and_then(|()| set(mode)),
                Entry::File { mode, bytes } => fs::write(&path, bytes).and_then(|()| set(mode)),
                Entry::Link { target } => symlink(target, &path),
                Entry::HardLink { to } => fs::hard_link(path.with_file_name(to), &path),
            }
            .map_err(cannot("write", &path))?;
        }
        Ok(())
    }
}
