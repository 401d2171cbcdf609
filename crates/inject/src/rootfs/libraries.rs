//! All libraries of a container: those in the directories that ldconfig would search, and those that
//! only the image's cache knows.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gpukit_linux::confined::Directory;
use gpukit_linux::ldcache::Entry;
use gpukit_linux::ldconf::MAX_DIRECTORIES;

use super::Container;
use super::driver::{self, Role};
use super::links::Made;
use super::listing::{Listing, is_library_name};
use super::loader::Wanted;
use super::read_ahead::ReadAhead;
use super::scan::{Found, scan};

/// No further directory is searched once this many libraries are found.
const MAX_LIBRARIES: usize = 200_000;
/// Of one `glibc-hwcaps`. No loader knows more than a few.
const MAX_SUBDIRECTORIES: usize = 32;

/// A directory that was searched.
pub(super) struct Searched {
    /// As the configuration spells it.
    pub path: PathBuf,
    /// Its name, if it lies beneath another's `glibc-hwcaps`.
    pub subdirectory: Option<OsString>,
    /// Sorted by the bytes of their names.
    pub libraries: Vec<Found>,
}

impl Searched {
    /// Whether it has a library of the same name and ABI.
    pub(super) fn has(&self, library: &Found) -> bool {
        let key = library.key();
        (self.libraries.binary_search_by_key(&key, Found::key)).is_ok()
    }
}

pub(super) struct Search<'a> {
    container: &'a Container<'a>,
    wanted: &'a Wanted<'a>,
    pub directories: Vec<Searched>,
    /// The position in `directories`, by path without links.
    positions: HashMap<PathBuf, usize>,
    /// Paths as spelled, and where they lead.
    resolved: HashMap<PathBuf, Option<PathBuf>>,
    old: &'a [Entry<'a>],
    ahead: &'a ReadAhead,
    /// Positions in `old`, by directory without links. Searching a directory takes its own out.
    unclaimed: BTreeMap<PathBuf, Vec<usize>>,
    seen_hwcaps: HashSet<PathBuf>,
    /// Directories that could not be listed, by path without links.
    skipped: HashSet<PathBuf>,
    library_count: usize,
}

impl<'a> Search<'a> {
    pub(super) fn new(
        container: &'a Container<'a>,
        wanted: &'a Wanted<'a>,
        old: &'a [Entry<'a>],
        ahead: &'a ReadAhead,
    ) -> Self {
        let mut search = Self {
            container,
            wanted,
            directories: Vec::new(),
            positions: HashMap::new(),
            resolved: HashMap::new(),
            old,
            ahead,
            unclaimed: BTreeMap::new(),
            seen_hwcaps: HashSet::new(),
            skipped: HashSet::new(),
            library_count: 0,
        };
        let mut by_directory: BTreeMap<&[u8], Vec<usize>> = BTreeMap::new();
        for (at, entry) in old.iter().enumerate() {
            by_directory
                .entry(entry.split_path().0)
                .or_default()
                .push(at);
        }
        for (directory, entries) in by_directory.into_iter().take(MAX_DIRECTORIES) {
            if let Some(directory) = search.resolve(Path::new(OsStr::from_bytes(directory))) {
                search
                    .unclaimed
                    .entry(directory)
                    .or_default()
                    .extend(entries);
            }
        }
        search
    }

    /// Where `path` leads, if anywhere.
    pub(super) fn resolve(&mut self, path: &Path) -> Option<PathBuf> {
        let find = || Some(self.container.root.find(path).ok()?.path);
        let resolved = self.resolved.entry(path.to_owned());
        resolved.or_insert_with(find).clone()
    }

    /// The position in `directories` of the one that `path` leads to.
    pub(super) fn position(&mut self, path: &Path) -> Option<usize> {
        let resolved = self.resolve(path)?;
        self.positions.get(&resolved).copied()
    }

    /// Searches a directory and its `glibc-hwcaps`, unless it was searched under any name.
    pub(super) fn add(&mut self, path: &Path) {
        if !self.add_one(path, None) {
            return;
        }
        let hwcaps = path.join("glibc-hwcaps");
        // Thousands of directories could link to one huge one.
        let names = (self.container.root.find(&hwcaps).ok())
            .filter(|directory| self.seen_hwcaps.insert(directory.path.clone()))
            .and_then(|directory| directory.list().ok());
        for (name, _) in names.into_iter().flatten().take(MAX_SUBDIRECTORIES) {
            if !name.as_bytes().starts_with(b".") && !name.as_bytes().contains(&b':') {
                self.add_one(&hwcaps.join(&name), Some(name));
            }
        }
    }

    /// Tells whether the directory is new and has a `glibc-hwcaps`.
    fn add_one(&mut self, path: &Path, subdirectory: Option<OsString>) -> bool {
        let Some(directory) = self.open_new(path) else {
            return false;
        };
        let root = self.container.root;
        let links = self.links_in(&directory);
        let names = self.ahead.list(root, &directory);
        let Ok(names) = names.map_err(|error| self.skip(&directory, error)) else {
            return false;
        };
        for (name, made) in &links {
            names.set_target(name, made.link.target.as_os_str());
        }
        let mut listing = Listing::read(root, self.ahead, &directory, &names);
        // Each entry of the cache repeats the directory's path.
        if let Err(error) = root.reserve(listing.items.len() * path.as_os_str().len()) {
            self.skip(&directory, error);
            return false;
        }
        for (name, made) in links {
            listing.set_link(name, made.link.target.as_os_str(), made.directory.is_none());
        }
        driver::claim(&mut listing, self.role(directory.path()));
        for at in self.unclaimed.remove(directory.path()).unwrap_or_default() {
            listing.learn(&self.old[at]);
        }
        listing.complete();
        let libraries = scan(&listing, path, subdirectory.is_some());
        self.library_count += libraries.len();
        (self.positions).insert(directory.path().to_owned(), self.directories.len());
        self.directories.push(Searched {
            path: path.to_owned(),
            subdirectory,
            libraries,
        });
        listing.has_hwcaps
    }

    /// The links that we made or tried to make in `directory`, with their names.
    fn links_in(&mut self, directory: &Directory) -> Vec<(&'a OsStr, &'a Made<'a>)> {
        let links = self.wanted.links;
        let if_here = |made: &'a Made<'a>| {
            let name = made.link.path.file_name()?;
            let is_here = match &made.directory {
                Some(path) => {
                    path.as_os_str() == directory.path() && is_library_name(name.as_bytes())
                }
                None => self.resolve(made.link.path.parent()?)? == directory.path(),
            };
            is_here.then_some((name, made))
        };
        links.iter().filter_map(if_here).collect()
    }

    fn skip(&mut self, directory: &Directory, error: io::Error) {
        self.skipped.insert(directory.path().to_owned());
        // Or else the second search says it.
        if self.ahead.settle(self.container.root).is_err() {
            return;
        }
        if error.kind() == io::ErrorKind::FileTooLarge {
            let (effect, remedy) = (
                "a library directory is not searched",
                "move other files out of it",
            );
            self.container.warn_if_failed(Err(error), effect, remedy);
        } else {
            self.container.log.debug(error);
        }
    }

    fn open_new(&mut self, path: &Path) -> Option<Directory> {
        let resolved = self.resolve(path)?;
        let has_room =
            self.library_count < MAX_LIBRARIES && self.directories.len() < 2 * MAX_DIRECTORIES;
        let is_known = self.positions.contains_key(&resolved) || self.skipped.contains(&resolved);
        (has_room && !is_known).then(|| self.container.writer.directory(resolved).ok())?
    }

    fn role(&mut self, directory: &Path) -> Role<'a> {
        let wanted = self.wanted;
        let mut leads_here = |path: &Path| self.resolve(path).as_deref() == Some(directory);
        if wanted.compat_directory.is_some_and(&mut leads_here) {
            Role::Compat
        } else if wanted.directories.iter().any(|path| leads_here(path)) {
            Role::Driver(wanted.driver_version)
        } else {
            Role::Image
        }
    }

    /// The old entries in directories that were not searched, whose files still exist, in their old
    /// order. An image gets them from `ldconfig DIRECTORY`, or from a glibc with other defaults.
    /// Each comes with whether the loader preferred it to all other copies.
    pub(super) fn unsearched_entries(&self) -> Vec<(Entry<'a>, bool)> {
        let mut kept = Vec::new();
        for (directory, entries) in &self.unclaimed {
            let names = self.container.root.find(directory).and_then(|f| f.list());
            let exists = |at: &&usize| {
                let name = OsStr::from_bytes(self.old[**at].split_path().1);
                let has_name = |names: &Vec<(OsString, _)>| {
                    (names.binary_search_by(|(other, _)| other.as_os_str().cmp(name))).is_ok()
                };
                names.as_ref().map_or(true, has_name)
            };
            kept.extend(entries.iter().filter(exists));
        }
        if kept.is_empty() {
            return Vec::new();
        }
        kept.sort_unstable();
        let mut seen = HashSet::new();
        let is_first = |e: &Entry<'a>| seen.insert((e.name, e.flags, e.hwcap, e.subdirectory));
        let is_first: Vec<bool> = self.old.iter().map(is_first).collect();
        let entry = |at: usize| (self.old[at], is_first[at]);
        kept.into_iter().map(entry).collect()
    }
}
