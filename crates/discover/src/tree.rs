//! Reads a driver root, and adds each directory that the result depends on to the fingerprint.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use gpukit_linux::elf::Library;
use gpukit_linux::root::Entry;
use gpukit_linux::{Context, Root};
use gpukit_model::beneath;
use gpukit_model::inventory::FileKind;
use gpukit_node::fingerprint::{Aspect, Fingerprint};
use gpukit_node::lookup;
use rustix::fs::FileType;

pub(crate) struct Tree<'a> {
    pub(crate) root: &'a Root,
    pub(crate) fingerprint: &'a mut Fingerprint,
}

#[derive(Debug, Clone)]
pub(crate) struct Directory {
    /// With links resolved.
    pub(crate) path: PathBuf,
    /// Sorted.
    pub(crate) names: Vec<String>,
}

impl Tree<'_> {
    pub(crate) fn directory(&mut self, path: &Path) -> io::Result<Option<Directory>> {
        self.watch(path);
        let Some(entry) = lookup::found(self.root.find(path))? else {
            return Ok(None);
        };
        self.watch(&entry.path);
        Ok(lookup::found(entry.list())?.map(|listed| Directory {
            names: (listed.into_iter())
                .filter_map(|(name, _)| name.into_string().ok())
                .collect(),
            path: entry.path,
        }))
    }

    /// The regular file that `path` leads to.
    pub(crate) fn file(&mut self, path: &Path) -> io::Result<Option<Entry>> {
        self.watch(path.parent().unwrap_or(path));
        let Some(entry) = lookup::found(self.root.find(path))? else {
            return Ok(None);
        };
        self.watch(entry.path.parent().unwrap_or(&entry.path));
        Ok((entry.file_type() == FileType::RegularFile).then_some(entry))
    }

    pub(crate) fn watch(&mut self, directory: &Path) {
        self.fingerprint
            .watch(Aspect::Identity, beneath(self.root.path(), directory));
    }
}

/// A library's kind and soname, or `None` if it is for another architecture. A file that is not ELF
/// counts as native, and is left for the loader to refuse.
pub(crate) fn library_kind(entry: &Entry) -> io::Result<Option<(FileKind, Option<String>)>> {
    let read = |file| Library::read(&file).cannot("read", &entry.path);
    let elf = match entry.open().and_then(read) {
        Err(error) if error.kind() == ErrorKind::InvalidData => None,
        elf => lookup::found(elf)?,
    };
    Ok(match elf {
        Some(elf) if elf.is_native() => Some((FileKind::Library, elf.soname)),
        Some(elf) if !elf.is_64_bit => Some((FileKind::Library32, elf.soname)),
        Some(_) => None,
        None => Some((FileKind::Library, None)),
    })
}

/// Like [`lookup::found`], for another program's file that only says where to search. If it is
/// too large or not a regular file, it is ignored, as it would be if it held nonsense.
pub(crate) fn hint<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    let nonsense = [
        ErrorKind::FileTooLarge,
        ErrorKind::IsADirectory,
        ErrorKind::InvalidInput,
    ];
    match result {
        Err(error) if nonsense.contains(&error.kind()) => Ok(None),
        result => lookup::found(result),
    }
}
