//! Tells the host driver's libraries in a directory from those that the image brought.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use gpukit_linux::ldcache::compare_names;
use gpukit_model::Version;

use super::listing::{Facts, Knowledge, Listing, Origin, contains};

/// No other version in a driver file's name has such a major number.
const LEAST_DRIVER_MAJOR: u32 = 100;
/// In one directory. A driver has some fifty, and each costs more than another library.
const MAX_LIBRARIES: usize = 1024;

/// What a directory is to this start.
#[derive(Debug, Clone, Copy)]
pub(super) enum Role<'a> {
    Image,
    /// The driver's libraries are mounted there. NVIDIA's hooks do not tell their version.
    Driver(Option<&'a Version>),
    Compat,
}

/// Reads the files that may be the driver's, since what a cache says of them is from another
/// start or another driver, and gives those that are their SONAME links.
pub(super) fn claim(listing: &mut Listing<'_>, role: Role<'_>) {
    let (root, directory) = (listing.root, listing.directory);
    let suffix = match role {
        Role::Driver(Some(version)) => Some(format!(".so.{version}")),
        _ => None,
    };
    let mut best: BTreeMap<OsString, (Origin, OsString)> = BTreeMap::new();
    let mut empty = Vec::new();
    for item in (listing.items.iter_mut()).filter(|item| item.target.is_none()) {
        let name = item.name.as_bytes();
        let has_version = (suffix.as_ref()).is_some_and(|end| name.ends_with(end.as_bytes()));
        if (!has_version && !is_driver_name(name)) || best.len() == MAX_LIBRARIES {
            continue;
        }
        let Ok((file, size)) = directory.open(&item.name) else {
            continue;
        };
        let origin = match role {
            Role::Compat => Origin::Compat,
            _ if has_version => Origin::Driver,
            _ if directory.is_mounted_here(&file) => Origin::Mounted,
            _ => Origin::Image,
        };
        let facts = Facts::read(root, &file).map(|facts| Facts { origin, ..facts });
        if size == 0 && origin == Origin::Image {
            empty.push(item.name.to_os_string());
        } else if let Some(facts) = facts.as_ref().filter(|_| origin > Origin::Image) {
            let soname = facts.soname.as_deref().unwrap_or(&item.name);
            let beats = |(other, other_name): &(Origin, OsString)| {
                let by_name = compare_names(name, other_name.as_bytes());
                origin.cmp(other).then(by_name).is_gt()
            };
            if best.get(soname).is_none_or(beats) {
                best.insert(soname.into(), (origin, item.name.to_os_string()));
            }
        }
        item.knowledge = Knowledge::Read(facts);
    }

    for (soname, (_, name)) in best.iter().filter(|(soname, (_, name))| *soname != name) {
        let old = listing.position(soname).map(|at| &listing.items[at]);
        if old.is_none_or(|old| old.target.as_deref() != Some(name)) {
            let is_unwritten = !listing.change(|directory| directory.link(soname, name));
            listing.set_link(soname, name, is_unwritten);
        }
    }
    let version = best.values().find_map(|(_, name)| driver_version(name));
    if let (Role::Driver(_), Some(version)) = (role, version) {
        // One of this version may be in use, by another container on the same root.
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
        files.binary_search_by(|other| (**other).cmp(file)).is_ok()
            && listing.change(|directory| directory.remove(&listing.items[at].name))
    };
    let removed: Vec<bool> = (0..listing.items.len()).map(is_removed).collect();
    let mut removed = removed.into_iter();
    listing.items.retain(|_| removed.next() == Some(false));
}

fn driver_version(name: &OsStr) -> Option<Version> {
    let version: Version = name.to_str()?.split_once(".so.")?.1.parse().ok()?;
    (version.major() >= LEAST_DRIVER_MAJOR).then_some(version)
}

/// Narrow enough to leave out the CUDA toolkit's many `libnv*` and `libcu*`.
fn is_driver_name(name: &[u8]) -> bool {
    const OTHERS: [&[u8]; 4] = [
        b"libcuda.so",
        b"libcudadebugger.so",
        b"libnvcuvid.so",
        b"libnvoptix.so",
    ];
    contains(name, b"nvidia") || OTHERS.iter().any(|other| name.starts_with(other))
}
