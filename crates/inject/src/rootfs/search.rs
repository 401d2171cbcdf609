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

use super::container::Container;
use super::driver::{self, Driver, Role};
use super::links::Attempt;
use super::listing::{Listing, is_library_name};
use super::scan::{Found, scan};

/// No further directory is searched once this many libraries are found.
const MAX_LIBRARIES: usize = 200_000;
/// The most subdirectories of one `glibc-hwcaps` that are searched. No loader knows more than a
/// few.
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
    driver: &'a Driver<'a>,
    pub directories: Vec<Searched>,
    /// The position in `directories`, by path without links.
    positions: HashMap<PathBuf, usize>,
    /// Paths as spelled, and where they lead.
    resolved: HashMap<PathBuf, Option<PathBuf>>,
    /// The image's cache.
    old: &'a [Entry<'a>],
    /// Positions in `old` of the entries whose directory is not searched yet, by that directory's
    /// path without links.
    unclaimed: BTreeMap<PathBuf, Vec<usize>>,
    seen_hwcaps: HashSet<PathBuf>,
    /// Directories that could not be listed, by path without links.
    skipped: HashSet<PathBuf>,
    library_count: usize,
}

impl<'a> Search<'a> {
    pub(super) fn new(
        container: &'a Container<'a>,
        driver: &'a Driver<'a>,
        old: &'a [Entry<'a>],
    ) -> Self {
        let mut search = Self {
            container,
            driver,
            directories: Vec::new(),
            positions: HashMap::new(),
            resolved: HashMap::new(),
            old,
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
                let unclaimed = search.unclaimed.entry(directory).or_default();
                unclaimed.extend(entries);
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
        // Each `glibc-hwcaps` is listed once, since thousands of directories could link to one huge
        // one.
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
        let (root, role) = (self.container.root, self.role(&directory));
        let positions = self.unclaimed.get(directory.path()).into_iter().flatten();
        let cached: Vec<_> = positions.map(|at| self.old[*at]).collect();
        let listing = Listing::read(root, &directory, &cached, |name| role.may_be_drivers(name));
        // Each entry of the new cache repeats the directory's path.
        let reserve =
            |listing: &Listing<'_>| root.reserve(listing.items.len() * path.as_os_str().len());
        let mut listing = match listing.and_then(|listing| reserve(&listing).map(|()| listing)) {
            Ok(listing) => listing,
            Err(error) => {
                self.skip(&directory, error);
                return false;
            }
        };
        self.unclaimed.remove(directory.path());
        self.add_our_links(&mut listing);
        driver::claim(&mut listing, &role);
        cached.iter().for_each(|entry| listing.learn(entry));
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

    /// The links that we made, or failed to make, take the place of what the listing assumed.
    fn add_our_links(&mut self, listing: &mut Listing<'_>) {
        for Attempt { link, has_failed } in self.driver.links {
            if let Some((parent, name)) = link.path.parent().zip(link.path.file_name())
                && (*has_failed || is_library_name(name.as_bytes()))
                && self.resolve(parent).as_deref() == Some(listing.directory.path())
            {
                listing.set_link(name, link.target.as_os_str(), *has_failed);
            }
        }
    }

    fn skip(&mut self, directory: &Directory, error: io::Error) {
        self.skipped.insert(directory.path().to_owned());
        if error.kind() == io::ErrorKind::FileTooLarge {
            let effect = "a library directory is not searched";
            (self.container).warn_if_failed(Err(error), effect, "move other files out of it");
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

    fn role(&mut self, directory: &Directory) -> Role {
        let (driver, root) = (self.driver, self.container.root);
        let mut leads_here = |path: &Path| self.resolve(path).as_deref() == Some(directory.path());
        let is_mount = || {
            let parent = directory.path().parent().map(|path| root.find(path));
            parent.is_some_and(|parent| parent.is_ok_and(|it| directory.is_mounted_here(it)))
        };
        if driver.compat_directory.is_some_and(&mut leads_here) {
            Role::Compat
        } else if driver.directories.iter().any(|path| leads_here(path)) {
            let suffix = driver.version.map(|version| format!(".so.{version}"));
            match suffix.is_none() && is_mount() {
                true => Role::DriverMount,
                false => Role::Driver { suffix },
            }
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
