//! One library directory, and what is known of each file in it. A file is opened at most once, and
//! only if the image's cache does not describe it.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use gpukit_linux::confined::Directory;
use gpukit_linux::elf::Library;
use gpukit_linux::{Root, ldcache};
use rustix::fs::FileType;

/// Longer chains of links are left to [`Root`], which also detects loops.
const MAX_HOPS: usize = 8;

/// Which copy of a library must win. Later is stronger.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Origin {
    #[default]
    Image,
    /// A driver library that was mounted into the container.
    Mounted,
    /// A library of the host driver's version, in one of the driver's directories.
    Driver,
    /// A library of the cuda-compat package that was chosen.
    Compat,
}

/// What a cache entry needs to know of a file.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Facts {
    pub soname: Option<OsString>,
    pub flags: u32,
    pub os_version: u32,
    pub hwcap: u64,
    pub origin: Origin,
}

impl Facts {
    pub(super) fn read(root: &Root, file: &File) -> Option<Self> {
        let library = root.note_read(Library::read(file)).ok()?;
        Some(Self {
            flags: ldcache::flags(&library)?,
            soname: library.soname.map(OsString::from),
            ..Self::default()
        })
    }

    fn of(entry: &ldcache::Entry<'_>) -> Self {
        Self {
            soname: Some(OsStr::from_bytes(entry.name).to_owned()),
            flags: entry.flags,
            os_version: entry.os_version,
            hwcap: entry.hwcap,
            origin: Origin::Image,
        }
    }
}

#[derive(Debug, Default)]
pub(super) enum Knowledge {
    #[default]
    Unknown,
    /// Taken from the image's cache.
    Cached(Facts),
    /// The cache has entries for it that disagree, so the file must be read.
    Doubtful,
    /// `None` if the file is not a library.
    Read(Option<Facts>),
}

#[derive(Debug)]
pub(super) struct Item {
    pub name: OsString,
    /// Absent for a regular file.
    pub target: Option<OsString>,
    /// A link that should be there, but could not be made.
    pub is_unwritten: bool,
    pub knowledge: Knowledge,
}

pub(super) struct Listing<'a> {
    pub root: &'a Root,
    pub directory: &'a Directory,
    /// The files and links that are named like libraries, sorted by name.
    pub items: Vec<Item>,
    pub has_hwcaps: bool,
}

impl<'a> Listing<'a> {
    /// Reading every link would be a third of the hook's time, because on a fresh overlay each
    /// costs a lookup in every layer. So a link that the image's cache names is trusted, as the
    /// loader trusts it in a container without a GPU, where its name fits only one file.
    ///
    /// `cached` has the cache's entries for this directory. A link is always read if that one file
    /// `may_be_drivers`: it may have been mounted just now, and the link may be an old driver's.
    pub(super) fn read(
        root: &'a Root,
        directory: &'a Directory,
        cached: &[ldcache::Entry<'_>],
        may_be_drivers: impl Fn(&[u8]) -> bool,
    ) -> io::Result<Self> {
        let mut names = directory.list()?;
        let has_hwcaps = names.iter().any(|(name, _)| name == "glibc-hwcaps");
        names.retain(|(name, _)| is_library_name(name.as_bytes()));
        let cached: HashSet<&[u8]> = cached.iter().map(|entry| entry.split_path().1).collect();
        let trusted_target = |link: &OsStr, later: &[(OsString, FileType)]| {
            let file = only_file_for(link.as_bytes(), later)?;
            // If the cache also names the file, that name is its SONAME, and it is not this link's target.
            let is_trusted = cached.contains(link.as_bytes())
                && !cached.contains(file.as_bytes())
                && !may_be_drivers(file.as_bytes());
            is_trusted.then(|| file.to_owned())
        };
        let item = |(at, (name, kind)): (usize, &(OsString, FileType))| {
            let target = match kind {
                FileType::RegularFile => None,
                FileType::Symlink => {
                    let trusted = trusted_target(name, &names[at + 1..]);
                    Some(trusted.or_else(|| directory.read_link(name))?)
                }
                _ => return None,
            };
            Some(Item {
                name: name.clone(),
                target,
                is_unwritten: false,
                knowledge: Knowledge::Unknown,
            })
        };
        Ok(Self {
            root,
            directory,
            items: names.iter().enumerate().filter_map(item).collect(),
            has_hwcaps,
        })
    }

    fn search(&self, name: &OsStr) -> Result<usize, usize> {
        (self.items).binary_search_by(|item| (*item.name).cmp(name))
    }

    pub(super) fn position(&self, name: &OsStr) -> Option<usize> {
        self.search(name).ok()
    }

    /// Like [`Self::position`], but tries the neighbours first: a SONAME link sorts just before its
    /// file.
    pub(super) fn position_near(&self, name: &OsStr, near: usize) -> Option<usize> {
        let is_named = |at: &usize| self.items.get(*at).is_some_and(|item| item.name == name);
        let neighbours = [near + 1, near.wrapping_sub(1)];
        (neighbours.into_iter().find(is_named)).or_else(|| self.position(name))
    }

    /// The item that a link names, if that is in this directory.
    fn target_of(&self, at: usize) -> Option<usize> {
        self.position_near(self.items[at].target.as_deref()?, at)
    }

    /// Records a link that we made or failed to make. A new name shifts the positions after it.
    pub(super) fn set_link(&mut self, name: &OsStr, target: &OsStr, is_unwritten: bool) {
        let item = Item {
            name: name.to_owned(),
            target: Some(target.to_owned()),
            is_unwritten,
            knowledge: Knowledge::Unknown,
        };
        match self.search(name) {
            Ok(at) => self.items[at] = item,
            Err(at) => self.items.insert(at, item),
        }
    }

    /// Follows links within the directory, up to a file or to a link that leads elsewhere.
    pub(super) fn follow(&self, mut at: usize) -> usize {
        for _ in 0..MAX_HOPS {
            match self.target_of(at) {
                Some(next) => at = next,
                None => break,
            }
        }
        at
    }

    /// Whether the item and every link that it leads through exist on disk.
    pub(super) fn is_written(&self, mut at: usize) -> bool {
        for _ in 0..MAX_HOPS {
            match self.target_of(at) {
                _ if self.items[at].is_unwritten => return false,
                Some(next) => at = next,
                None => break,
            }
        }
        true
    }

    /// A path to the item's file that goes through no link in this directory, since we may have
    /// failed to write those.
    pub(super) fn real_path(&self, at: usize) -> PathBuf {
        let item = &self.items[self.follow(at)];
        (self.directory.path()).join(item.target.as_ref().unwrap_or(&item.name))
    }

    pub(super) fn is_same_file(&self, a: usize, b: usize) -> bool {
        let identity = |at| {
            let stat = self.root.find(self.real_path(at)).ok()?.stat;
            Some((stat.st_dev, stat.st_ino))
        };
        identity(a).is_some_and(|a| Some(a) == identity(b))
    }

    /// Records what an entry of the image's cache says about a file here.
    pub(super) fn learn(&mut self, entry: &ldcache::Entry<'_>) {
        let Some(at) = self.position(OsStr::from_bytes(entry.split_path().1)) else {
            return;
        };
        let end = self.follow(at);
        // The entry for the link `libfoo.so` has the name of the link, not the SONAME of the file.
        if self.items[at].target.is_some() && entry.name.ends_with(b".so") {
            return;
        }
        let facts = Facts::of(entry);
        let knowledge = &mut self.items[end].knowledge;
        match knowledge {
            Knowledge::Unknown => *knowledge = Knowledge::Cached(facts),
            Knowledge::Cached(old) if *old != facts => *knowledge = Knowledge::Doubtful,
            _ => {}
        }
    }

    /// Reads each file that neither the cache nor an earlier read has described.
    pub(super) fn complete(&mut self) {
        for at in 0..self.items.len() {
            let item = &self.items[at];
            let facts = match (&item.target, &item.knowledge) {
                (_, Knowledge::Read(_)) | (None, Knowledge::Cached(_)) => continue,
                (None, _) => {
                    let file = self.directory.open(&item.name).ok();
                    file.and_then(|(file, _)| Facts::read(self.root, &file))
                }
                (Some(_), _) if self.follow(at) != at => continue,
                (Some(_), knowledge) => match (self.root.find(self.real_path(at)), knowledge) {
                    (Ok(_), Knowledge::Cached(_)) => continue,
                    (Ok(file), _) => {
                        (file.open().ok()).and_then(|file| Facts::read(self.root, &file))
                    }
                    (Err(_), _) => None,
                },
            };
            self.items[at].knowledge = Knowledge::Read(facts);
        }
    }

    /// `None` for a dangling link, and for a file that is not a library.
    pub(super) fn facts(&self, at: usize) -> Option<&Facts> {
        match &self.items[self.follow(at)].knowledge {
            Knowledge::Cached(facts) | Knowledge::Read(Some(facts)) => Some(facts),
            _ => None,
        }
    }
}

/// The file `libfoo.so.1.*` for the link `libfoo.so.1`, if nothing else has such a name. With no
/// such name, the link could point to any file. `later` are the sorted names after the link's.
fn only_file_for<'a>(link: &[u8], later: &'a [(OsString, FileType)]) -> Option<&'a OsStr> {
    let mut fitting = (later.iter())
        .take_while(|(name, _)| name.as_bytes().starts_with(link))
        .filter(|(name, _)| name.as_bytes()[link.len()..].starts_with(b"."));
    let (file, kind) = fitting.next()?;
    (kind.is_file() && fitting.next().is_none()).then_some(file)
}

/// The names that ldconfig looks at, without package managers' half-written files.
pub(super) fn is_library_name(name: &[u8]) -> bool {
    let named = match name.first_chunk() {
        Some(b"lib" | b"ld-") => contains(name, b".so"),
        _ => name.starts_with(b"ld.so.") || name.starts_with(b"ld64.so."),
    };
    let is_temporary = name.contains(&b';')
        || matches!(name.last_chunk(), Some(b".dpkg-new" | b".dpkg-tmp"))
        || contains(name, b".#prelink#");
    named && !is_temporary
}

/// With a fixed length, each comparison compiles to an instruction or two instead of a call.
pub(super) fn contains<const N: usize>(name: &[u8], part: &[u8; N]) -> bool {
    name.windows(N).any(|rest| rest.first_chunk() == Some(part))
}
