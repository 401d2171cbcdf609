//! Tells the host driver's libraries in a directory from those that the image brought.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gpukit_linux::ldcache::compare_names;
use gpukit_model::Version;
use gpukit_model::version::LOWEST_DRIVER_MAJOR;

use super::links::Attempt;
use super::listing::{Facts, Knowledge, Listing, Origin, contains};

/// The most driver libraries in one directory. A real driver has about fifty.
const MAX_LIBRARIES: usize = 1024;

/// The driver that the container's loader must find.
pub(crate) struct Driver<'a> {
    /// Where its libraries are mounted.
    pub directories: &'a [PathBuf],
    /// NVIDIA's `update-ldcache` hook is not given the version.
    pub version: Option<&'a Version>,
    /// A cuda-compat directory whose libraries beat the driver's.
    pub compat_directory: Option<&'a Path>,
    /// Where a link could not be made, the cache names its target instead.
    pub links: &'a [Attempt<'a>],
}

/// Whose libraries a directory holds.
pub(super) enum Role {
    Image,
    /// The driver's are mounted there. Most of their names end in `suffix`, if that is known.
    Driver {
        suffix: Option<String>,
    },
    /// The whole directory is the driver's, and is mounted as one.
    DriverMount,
    Compat,
}

impl Role {
    /// Whether a file's name suggests that it is the driver's. Only opening it tells for sure.
    pub(super) fn may_be_drivers(&self, name: &[u8]) -> bool {
        self.has_suffix(name) || is_driver_name(name)
    }

    fn has_suffix(&self, name: &[u8]) -> bool {
        matches!(self, Self::Driver { suffix: Some(end) } if name.ends_with(end.as_bytes()))
    }
}

/// Reads the files that may be the driver's, and points their SONAME links at those that are. The
/// image's cache is not believed about them, since it may describe an earlier driver.
pub(super) fn claim(listing: &mut Listing<'_>, role: &Role) {
    let (root, directory) = (listing.root, listing.directory);
    let mut best: BTreeMap<OsString, (Origin, OsString)> = BTreeMap::new();
    let mut empty = Vec::new();
    for item in (listing.items.iter_mut()).filter(|item| item.target.is_none()) {
        let name = item.name.as_bytes();
        if !role.may_be_drivers(name) || best.len() == MAX_LIBRARIES {
            continue;
        }
        let Ok((file, size)) = directory.open(&item.name) else {
            continue;
        };
        let origin = match role {
            Role::Compat => Origin::Compat,
            Role::DriverMount => Origin::Mounted,
            _ if role.has_suffix(name) => Origin::Driver,
            _ if directory.is_mounted_here(&file) => Origin::Mounted,
            _ => Origin::Image,
        };
        let facts = Facts::read(root, &file).map(|facts| Facts { origin, ..facts });
        if size == 0 && origin == Origin::Image {
            empty.push(item.name.clone());
        } else if let Some(facts) = facts.as_ref().filter(|_| origin > Origin::Image) {
            let soname = facts.soname.as_deref().unwrap_or(&item.name);
            let beats = |(other, other_name): &(Origin, OsString)| {
                let by_name = compare_names(name, other_name.as_bytes());
                origin.cmp(other).then(by_name).is_gt()
            };
            if best.get(soname).is_none_or(beats) {
                best.insert(soname.into(), (origin, item.name.clone()));
            }
        }
        item.knowledge = Knowledge::Read(facts);
    }

    for (soname, (_, name)) in best.iter().filter(|(soname, (_, name))| *soname != name) {
        let old = listing.position(soname).map(|at| &listing.items[at]);
        if old.is_none_or(|old| old.target.as_deref() != Some(name)) {
            let is_unwritten = directory.link(soname, name).is_err();
            listing.set_link(soname, name, is_unwritten);
        }
    }
    let version = best.values().find_map(|(_, name)| driver_version(name));
    if let (Role::Driver { .. }, Some(version)) = (role, version) {
        // An empty file of the current version may be a mount point of another container that
        // shares this root.
        empty.retain(|name| driver_version(name).is_some_and(|other| other != version));
        remove_leftovers(listing, &empty);
    }
}

/// Removes the empty files that an earlier driver was mounted on, and the links to them.
/// ldconfig would complain of each.
fn remove_leftovers(listing: &mut Listing<'_>, files: &[OsString]) {
    if files.is_empty() {
        return;
    }
    let is_removed = |at: usize| {
        let file = &listing.items[listing.follow(at)].name;
        files.binary_search(file).is_ok()
            && listing.directory.remove(&listing.items[at].name).is_ok()
    };
    let removed: Vec<bool> = (0..listing.items.len()).map(is_removed).collect();
    let mut removed = removed.into_iter();
    listing.items.retain(|_| removed.next() == Some(false));
}

fn driver_version(name: &OsStr) -> Option<Version> {
    let version: Version = name.to_str()?.split_once(".so.")?.1.parse().ok()?;
    (version.major() >= LOWEST_DRIVER_MAJOR).then_some(version)
}

/// Narrow enough to leave out the CUDA toolkit's many `libnv*` and `libcu*`.
pub(super) fn is_driver_name(name: &[u8]) -> bool {
    const OTHERS: [&[u8]; 4] = [
        b"libcuda.so",
        b"libcudadebugger.so",
        b"libnvcuvid.so",
        b"libnvoptix.so",
    ];
    contains(name, b"nvidia") || OTHERS.iter().any(|other| name.starts_with(other))
}
