//! Makes the container's loader find the driver, now and after a later ldconfig.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gpukit_linux::ldcache::{self, Entry};
use gpukit_linux::ldconf;
use gpukit_model::Version;

use super::Container;
use super::libraries::{Search, Searched};
use super::links::Made;
use super::listing::Origin;
use super::loader_config as config;
use super::read_ahead::{ReadAhead, WrongGuess};
use super::scan::Found;

pub(crate) struct Wanted<'a> {
    /// Where the driver's libraries are mounted.
    pub directories: &'a [PathBuf],
    pub driver_version: Option<&'a Version>,
    /// A cuda-compat directory whose libraries beat the driver's.
    pub compat_directory: Option<&'a Path>,
    /// The cache must stand in for those that could not be made.
    pub links: &'a [Made<'a>],
}

/// The copy that must win, and the position of its directory, for each of the driver's names and ABIs.
type Winners<'a> = BTreeMap<(&'a [u8], u32), (&'a Found, usize)>;

/// The cache that the image came with.
pub(crate) struct OldCache<'a> {
    exists: bool,
    entries: Vec<Entry<'a>>,
    ahead: ReadAhead,
}

impl<'a> OldCache<'a> {
    /// Call it early, and change no library directory but for [`Wanted::links`] until [`update`].
    pub(crate) fn read(container: &Container<'_>, buffer: &'a mut Option<Vec<u8>>) -> Self {
        *buffer = container.root.read(ldcache::PATH, ldcache::MAX_SIZE).ok();
        let mut entries = (buffer.as_deref().and_then(ldcache::parse)).unwrap_or_default();
        entries.retain(|entry| !config::is_pinned(entry.path));
        Self {
            exists: buffer.is_some(),
            ahead: ReadAhead::start(&container.writer, &entries),
            entries,
        }
    }
}

pub(crate) fn update(container: &Container<'_>, wanted: &Wanted<'_>, mut cache: OldCache<'_>) {
    let file = Path::new(config::DIRECTORIES_FILE);
    let listed = ldconf::directories_in(container.root, file);
    let steps = container.root.steps_spent();
    if try_update(container, wanted, &cache, &listed).is_err() {
        cache.ahead = ReadAhead::default();
        container.root.refund_since(steps);
        // The second try writes this file too, and reports a failure.
        let _ = config::set_directories(container, file, &listed);
        let _ = try_update(container, wanted, &cache, &listed);
    }
}

/// `listed` are the directories that our file in ld.so.conf.d came with. After a wrong guess, that
/// file is all that must be put back.
fn try_update(
    container: &Container<'_>,
    wanted: &Wanted<'_>,
    cache: &OldCache<'_>,
    listed: &[PathBuf],
) -> Result<(), WrongGuess> {
    let root = container.root;
    let main_file = config::create_main_file(container);
    let compat = wanted.compat_directory.as_slice();
    let compat_file = config::set_directories(container, Path::new(config::COMPAT_FILE), compat);

    let mut search = Search::new(container, wanted, &cache.entries, &cache.ahead);
    let (order, directories_file) = search_all(container, wanted, &mut search, listed);
    let winners = winners(&search.directories);
    let has_musl = config::has_musl(root);
    let is_contested = is_contested(&search.directories, &order, &winners);
    let entries = entries(&search, &winners, &order);
    cache.ahead.settle(root)?;

    let pins = winners.values().filter(|_| is_contested || has_musl);
    let pins: Vec<&Found> = pins.map(|(found, _)| *found).collect();
    let (pin_directories, pins_file) = match config::pin(container, &pins) {
        Ok(directories) => {
            let file = config::put_first(container, if is_contested { &directories } else { &[] });
            (directories, file)
        }
        Err(error) => (Vec::new(), Err(error)),
    };

    let mut for_loader = Ok(());
    if has_musl {
        for_loader = config::extend_musl_path(container, &pin_directories, wanted.directories);
    }
    if !has_musl || cache.exists || entries.iter().any(|entry| entry.name == b"libc.so.6") {
        let bytes = ldcache::encode(&entries).ok_or(io::ErrorKind::FileTooLarge.into());
        let path = Path::new(ldcache::PATH);
        for_loader = for_loader.and(bytes.and_then(|new| container.write_or_cover(path, &new)));
    }
    let for_ldconfig = main_file
        .and(compat_file)
        .and(directories_file)
        .and(pins_file);
    report(container, wanted, for_loader, for_ldconfig);
    Ok(())
}

/// Where a searched directory comes in the order of precedence. Earlier wins.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Place {
    /// We failed to name it in the configuration, so only our own cache has it.
    Unwritten,
    /// Its position among those that ldconfig would search.
    Configured(usize),
    /// Kept out of the configuration, where it would change the image's other libraries.
    Withheld,
}

/// Searches the image's directories and the driver's, and adds the latter to the configuration.
/// Returns the place of each, and whether the configuration could be written.
fn search_all(
    container: &Container<'_>,
    wanted: &Wanted<'_>,
    search: &mut Search<'_>,
    listed_before: &[PathBuf],
) -> (Vec<Place>, io::Result<()>) {
    let system_directories = config::system_directories(container.root);
    let read_configuration = || {
        let mut directories = ldconf::directories(container.root);
        directories.retain(|directory| !config::is_pinned(directory.as_os_str().as_bytes()));
        directories.extend_from_slice(&system_directories);
        directories
    };
    let mut configured = read_configuration();
    configured
        .iter()
        .for_each(|directory| search.add(directory));
    let known = search.directories.len();
    wanted
        .directories
        .iter()
        .for_each(|directory| search.add(directory));
    let added = known..search.directories.len();
    wanted
        .compat_directory
        .inspect(|directory| search.add(directory));

    // Without a version, anything in these directories may be the host's, and is meant to win.
    let listed: Vec<usize> = added
        .filter(|at| wanted.driver_version.is_none() || is_harmless(&search.directories, *at))
        .collect();
    let written = list_directories(container, search, listed_before, &listed);
    if !listed.is_empty() {
        configured = read_configuration();
    }

    let mut order = vec![Place::Withheld; search.directories.len()];
    listed.iter().for_each(|at| order[*at] = Place::Unwritten);
    for (position, directory) in configured.iter().enumerate().rev() {
        if let Some(at) = search.position(directory) {
            order[at] = Place::Configured(position);
        }
    }
    (order, written)
}

/// Files that serve only a later ldconfig matter only where that could write its cache.
fn report(
    container: &Container<'_>,
    wanted: &Wanted<'_>,
    for_loader: io::Result<()>,
    for_ldconfig: io::Result<()>,
) {
    let directories = std::env::join_paths(wanted.directories).unwrap_or_default();
    let remedy = format!(
        "set LD_LIBRARY_PATH={} in the container",
        directories.display()
    );
    let effect = "the container may not find the driver's libraries";
    container.warn_if_failed(for_loader, effect, &remedy);
    match for_ldconfig {
        Err(error) if !config::is_etc_writable(container.root) => container.log.debug(error),
        step => container.warn_if_failed(
            step,
            "running ldconfig in the container may lose the driver",
            "keep /etc/ld.so.conf and /etc/ld.so.conf.d writable and mount nothing over them",
        ),
    }
}

/// Whether searching a further directory leaves each of the image's libraries the copy it had.
fn is_harmless(directories: &[Searched], at: usize) -> bool {
    let is_elsewhere = |library: &Found| {
        let mut others = directories
            .iter()
            .enumerate()
            .filter(|(other, _)| *other != at);
        others.any(|(_, directory)| directory.has(library))
    };
    let libraries = directories[at].libraries.iter();
    !libraries
        .filter(|l| l.origin == Origin::Image)
        .any(is_elsewhere)
}

/// Adds directories to our file in ld.so.conf.d. Those already there stay while they hold a library,
/// since each CDI spec of a container may run the hook for directories of its own.
fn list_directories(
    container: &Container<'_>,
    search: &mut Search<'_>,
    old: &[PathBuf],
    new: &[usize],
) -> io::Result<()> {
    let mut directories = old.to_vec();
    directories.retain(|directory| {
        let at = search.position(directory);
        at.is_some_and(|at| !new.contains(&at) && !search.directories[at].libraries.is_empty())
    });
    let new = new.iter().map(|at| &search.directories[*at]);
    directories.extend(
        new.filter(|f| f.subdirectory.is_none())
            .map(|f| f.path.clone()),
    );
    config::set_directories(container, Path::new(config::DIRECTORIES_FILE), &directories)
}

fn winners(directories: &[Searched]) -> Winners<'_> {
    let mut winners = Winners::new();
    for (at, directory) in directories.iter().enumerate() {
        for found in directory
            .libraries
            .iter()
            .filter(|l| l.origin > Origin::Image)
        {
            let winner = winners.entry(found.key()).or_insert((found, at));
            if found.origin > winner.0.origin {
                *winner = (found, at);
            }
        }
    }
    winners
}

/// Whether ldconfig would prefer another copy of some driver library, or not find it at all.
fn is_contested(directories: &[Searched], order: &[Place], winners: &Winners<'_>) -> bool {
    winners.values().any(|(winner, at)| {
        let Place::Configured(own) = order[*at] else {
            return true;
        };
        let is_earlier = |place: &Place| matches!(place, Place::Configured(other) if *other < own);
        let mut directories = directories.iter().zip(order);
        winner.is_contested
            || directories.any(|(directory, place)| is_earlier(place) && directory.has(winner))
    })
}

/// The new cache. Of the entries for one name, the loader takes the first.
fn entries<'a>(search: &'a Search<'a>, winners: &Winners<'a>, order: &[Place]) -> Vec<Entry<'a>> {
    let mut unsearched = search.unsearched_entries();
    unsearched.retain(|(entry, _)| !winners.contains_key(&(entry.name, entry.flags)));
    let unsearched = |first: bool| {
        let entries = unsearched.iter().filter(move |(_, was)| *was == first);
        entries.map(|(entry, _)| *entry)
    };
    let mut positions: Vec<usize> = (0..search.directories.len()).collect();
    positions.sort_unstable_by_key(|at| (order[*at], *at));

    let mut entries: Vec<_> = winners.values().map(|(won, _)| won.entry(None)).collect();
    entries.extend(unsearched(true));
    for at in positions {
        let directory = &search.directories[at];
        let subdirectory = directory.subdirectory.as_deref().map(OsStrExt::as_bytes);
        // An entry under glibc-hwcaps would beat the driver's, whatever their order.
        let others = directory.libraries.iter().filter(|found| {
            (winners.get(&found.key())).is_none_or(|(_, won)| *won != at && subdirectory.is_none())
        });
        entries.extend(others.map(|found| found.entry(subdirectory)));
    }
    entries.extend(unsearched(false));
    ldcache::sort(&mut entries);
    entries
}
