//! Links the driver's libraries into the directories where the image's distribution keeps them.
//!
//! They are mounted at the host's paths, which only the linker cache tells of. Some programs bring a
//! loader that reads no cache, and others open the driver by its usual path.

use std::collections::{BTreeMap, BTreeSet};
use std::env::consts::ARCH;
use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gpukit_linux::Root;
use gpukit_linux::confined::Directory;
use gpukit_linux::ldcache::NATIVE_FLAGS;

use super::container::Container;
use super::driver::{Driver, is_driver_name};
use super::listing::Origin;
use super::loader_config::{has_musl, is_debian};
use super::scan::Found;

/// Their libraries are loaded by a path beneath the library directory.
const SUBDIRECTORIES: [&str; 2] = ["gbm", "vdpau"];

/// Targets by name, for each directory.
type Links<'a> = BTreeMap<PathBuf, BTreeMap<&'a OsStr, &'a Path>>;

/// `libraries` are the copies that the linker cache prefers.
pub(super) fn link(
    container: &Container<'_>,
    driver: &Driver<'_>,
    libraries: &[&Found],
) -> io::Result<()> {
    let resolve = |path: &Path| Some(container.root.find(path).ok()?.path);
    let mounted = mounted_names(driver, libraries);
    let mounted = Vec::from_iter(mounted.iter().map(|(path, names)| (resolve(path), names)));
    let mut outcome = Ok(());
    for (path, mut links) in wanted(container.root, driver, libraries) {
        // What the host has in this very directory stays, even if it is of the other ABI.
        let here = resolve(&path);
        for (_, names) in mounted
            .iter()
            .filter(|(path, _)| path.is_some() && *path == here)
        {
            links.retain(|name, _| !names.contains(name));
        }
        if !links.is_empty() {
            let directory = container.writer.make_directory(&path);
            outcome = outcome.and(directory.and_then(|made| fill(container, &made, &links)));
        }
    }
    outcome
}

/// The names of the driver's files and links, for each directory.
fn mounted_names<'a>(
    driver: &Driver<'a>,
    libraries: &[&'a Found],
) -> BTreeMap<&'a Path, BTreeSet<&'a OsStr>> {
    let mut names = BTreeMap::<_, BTreeSet<_>>::new();
    let files = (libraries.iter())
        .filter_map(|one| Some((one.file.as_deref()?, Some(OsStr::from_bytes(&one.name)))));
    let links = driver.links.iter().map(|made| (&*made.link.path, None));
    for (path, soname) in files.chain(links) {
        let own = path.file_name().into_iter().chain(soname);
        names
            .entry(path.parent().unwrap_or(path))
            .or_default()
            .extend(own);
    }
    names
}

fn wanted<'a>(root: &Root, driver: &Driver<'a>, libraries: &[&'a Found]) -> Links<'a> {
    let [native, other] = library_directories(root);
    let place = |library: &Found, path: &Path| {
        let is_native = library.flags == NATIVE_FLAGS;
        let directory = if is_native { &native } else { &other };
        let is_in = |name: &&str| path.parent().is_some_and(|parent| parent.ends_with(name));
        (SUBDIRECTORIES.into_iter().find(is_in)).map_or(directory.clone(), |s| directory.join(s))
    };
    let mut links = Links::new();
    let mut by_directory = BTreeMap::new();
    for library in libraries {
        let Some(file) = library.file.as_deref() else {
            continue;
        };
        let names = links.entry(place(library, file)).or_default();
        names.insert(OsStr::from_bytes(&library.name), file);
        // A later start may not use the image's compat libraries, and must not find them here.
        if library.origin != Origin::Compat {
            names.extend(file.file_name().map(|name| (name, file)));
            by_directory.extend(file.parent().map(|directory| (directory, *library)));
        }
    }
    // The links that no cache lists, such as that of the GBM backend.
    for link in (driver.links.iter().filter(|made| !made.has_failed)).map(|made| made.link) {
        let mut above = link.path.ancestors().skip(1).take(2);
        let library = above.find_map(|directory| by_directory.get(directory));
        if let Some((library, name)) = library.zip(link.path.file_name()) {
            let names = links.entry(place(library, &link.path)).or_default();
            names.entry(name).or_insert(&link.path);
        }
    }
    links
}

/// For this machine's ABI, and for the 32-bit one.
fn library_directories(root: &Root) -> [PathBuf; 2] {
    if is_debian(root) {
        let other = match ARCH {
            "aarch64" => "arm-linux-gnueabihf",
            _ => "i386-linux-gnu",
        };
        return [&format!("{ARCH}-linux-gnu"), other].map(|name| Path::new("/usr/lib").join(name));
    }
    // On Arch Linux and Alpine, /usr/lib holds the 64-bit libraries.
    let is_link = |found: gpukit_linux::root::Entry| found.path != Path::new("/usr/lib64");
    match has_musl(root) || root.find("/usr/lib64").is_ok_and(is_link) {
        true => ["/usr/lib64".into(), "/usr/lib32".into()],
        false => ["/usr/lib64".into(), "/usr/lib".into()],
    }
}

fn fill(
    container: &Container<'_>,
    directory: &Directory,
    links: &BTreeMap<&OsStr, &Path>,
) -> io::Result<()> {
    let mut had_another_driver = false;
    for (name, target) in links {
        match directory.add_link(name, target.as_os_str()) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                had_another_driver = true;
                directory.link(name, target.as_os_str())?;
            }
            made => made?,
        }
    }
    if had_another_driver {
        remove_dangling(container, directory)?;
    }
    Ok(())
}

/// Removes the links that an earlier start made for the files of an earlier driver.
fn remove_dangling(container: &Container<'_>, directory: &Directory) -> io::Result<()> {
    for (name, kind) in directory.list()? {
        let is_dangling = || {
            let found = container.root.find(directory.path().join(&name));
            found.is_err_and(|error| error.kind() == ErrorKind::NotFound)
        };
        if kind.is_symlink() && is_driver_name(name.as_bytes()) && is_dangling() {
            directory.remove(&name)?;
        }
    }
    Ok(())
}
