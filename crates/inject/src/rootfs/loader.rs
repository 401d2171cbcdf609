//! Makes the container's loader find the driver, now and after a later ldconfig.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use gpukit_linux::ldcache::{self, Entry};
use gpukit_linux::ldconf;

use super::container::Container;
use super::driver::Driver;
use super::image_layout;
use super::listing::Origin;
use super::loader_config as config;
use super::scan::Found;
use super::search::{Search, Searched};

/// The copy that must win, and the position of its directory, for each of the driver's names and ABIs.
type Winners<'a> = BTreeMap<(&'a [u8], u32), (&'a Found, usize)>;

pub(crate) fn update(container: &Container<'_>, driver: &Driver<'_>) {
    let root = container.root;
    let old_cache = root.read(ldcache::PATH, ldcache::MAX_SIZE).ok();
    let mut old_entries = (old_cache.as_deref().and_then(ldcache::parse)).unwrap_or_default();
    old_entries.retain(|entry| !config::is_pinned(entry.path));
    let main_file = config::create_main_file(container);
    let compat = driver.compat_directory.as_slice();
    let compat_file = config::set_directories(container, Path::new(config::COMPAT_FILE), compat);

    let mut search = Search::new(container, driver, &old_entries);
    let (order, directories_file) = search_all(container, driver, &mut search);
    let winners = winners(&search.directories);
    let has_musl = config::has_musl(root);
    let is_contested = is_contested(&search.directories, &order, &winners);
    let entries = entries(&search, &winners, &order);

    // Where ldconfig or musl would choose another copy, links to the winners are put first.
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
        for_loader = config::extend_musl_path(container, &pin_directories, driver.directories);
    }
    if !has_musl || old_cache.is_some() || entries.iter().any(|entry| entry.name == b"libc.so.6") {
        let bytes = ldcache::encode(&entries).ok_or(io::ErrorKind::FileTooLarge.into());
        let path = Path::new(ldcache::PATH);
        for_loader = for_loader.and(bytes.and_then(|new| container.write_or_cover(path, &new)));
    }
    let for_ldconfig = main_file
        .and(compat_file)
        .and(directories_file)
        .and(pins_file);
    report(container, driver, for_loader, for_ldconfig);

    let libraries = Vec::from_iter(winners.values().map(|(found, _)| *found));
    warn_unless_read_only(
        container,
        image_layout::link(container, driver, &libraries),
        "programs that read no linker cache may not find the driver",
        "keep the image's library directory writable and mount nothing over it",
    );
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
    driver: &Driver<'_>,
    search: &mut Search<'_>,
) -> (Vec<Place>, io::Result<()>) {
    let system_directories = config::system_directories(container.root);
    let read_configuration = || {
        let mut directories = ldconf::directories(container.root);
        directories.retain(|directory| !config::is_pinned(directory.as_os_str().as_bytes()));
        directories.extend_from_slice(&system_directories);
        directories
    };
    let mut configured = read_configuration();
    for directory in &configured {
        search.add(directory);
    }
    let known = search.directories.len();
    for directory in driver.directories {
        search.add(directory);
    }
    let added = known..search.directories.len();
    if let Some(directory) = driver.compat_directory {
        search.add(directory);
    }

    // Without the driver's version we cannot tell its files from others, and all must win.
    let listed: Vec<usize> = added
        .filter(|at| driver.version.is_none() || is_harmless(&search.directories, *at))
        .collect();
    let written = list_directories(container, search, &listed);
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

/// Warns of failures. The files for a later ldconfig do not matter where /etc is read-only, since
/// ldconfig could not write its cache there.
fn report(
    container: &Container<'_>,
    driver: &Driver<'_>,
    for_loader: io::Result<()>,
    for_ldconfig: io::Result<()>,
) {
    let directories = std::env::join_paths(driver.directories).unwrap_or_default();
    let remedy = format!(
        "set LD_LIBRARY_PATH={} in the container",
        directories.display()
    );
    let effect = "the container may not find the driver's libraries";
    container.warn_if_failed(for_loader, effect, &remedy);
    warn_unless_read_only(
        container,
        for_ldconfig,
        "running ldconfig in the container may lose the driver",
        "keep /etc/ld.so.conf and /etc/ld.so.conf.d writable and mount nothing over them",
    );
}

fn warn_unless_read_only(
    container: &Container<'_>,
    step: io::Result<()>,
    effect: &str,
    remedy: &str,
) {
    match step {
        Err(error) if !config::is_etc_writable(container.root) => container.log.debug(error),
        step => container.warn_if_failed(step, effect, remedy),
    }
}

/// Whether ldconfig can search this directory too without choosing another copy of one of the
/// image's libraries.
fn is_harmless(directories: &[Searched], at: usize) -> bool {
    let is_elsewhere = |library: &Found| {
        let mut all = directories.iter().enumerate();
        all.any(|(other, directory)| other != at && directory.has(library))
    };
    let mut libraries = directories[at].libraries.iter();
    !libraries.any(|library| library.origin == Origin::Image && is_elsewhere(library))
}

/// Adds directories to our file in ld.so.conf.d. Those already there stay while they hold a library,
/// since each CDI spec of a container may run the hook for directories of its own.
fn list_directories(
    container: &Container<'_>,
    search: &mut Search<'_>,
    new: &[usize],
) -> io::Result<()> {
    let file = Path::new(config::DIRECTORIES_FILE);
    let mut directories = ldconf::directories_in(container.root, file);
    directories.retain(|directory| {
        let at = search.position(directory);
        at.is_some_and(|at| !new.contains(&at) && !search.directories[at].libraries.is_empty())
    });
    let new = new.iter().map(|at| &search.directories[*at]);
    directories.extend(
        new.filter(|f| f.subdirectory.is_none())
            .map(|f| f.path.clone()),
    );
    config::set_directories(container, file, &directories)
}

fn winners(directories: &[Searched]) -> Winners<'_> {
    let mut winners = Winners::new();
    for (at, directory) in directories.iter().enumerate() {
        let libraries = directory.libraries.iter();
        for found in libraries.filter(|found| found.origin > Origin::Image) {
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
        // A second entry for a name of the driver is never used, or under glibc-hwcaps would win.
        let others = directory.libraries.iter();
        let others = others.filter(|found| !winners.contains_key(&found.key()));
        entries.extend(others.map(|found| found.entry(subdirectory)));
    }
    entries.extend(unsearched(false));
    ldcache::sort(&mut entries);
    entries
}
