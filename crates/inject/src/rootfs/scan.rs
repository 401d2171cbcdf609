//! Turns one directory into cache entries and SONAME links, by ldconfig's rules, except that a
//! driver's library beats any other.

use std::cmp::Ordering;
use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use gpukit_linux::ldcache::{self, compare_names};

use super::listing::{Facts, Listing, Origin};

/// A cache entry that owns its text.
#[derive(Debug)]
pub(super) struct Found {
    pub name: Vec<u8>,
    pub path: Vec<u8>,
    pub flags: u32,
    os_version: u32,
    hwcap: u64,
    pub origin: Origin,
    /// For a driver's library, its file.
    pub file: Option<Box<Path>>,
    /// ldconfig, run over this directory, would give the name to another file, or to none.
    pub is_contested: bool,
}

impl Found {
    pub(super) fn key(&self) -> (&[u8], u32) {
        (&self.name, self.flags)
    }

    pub(super) fn entry<'a>(&'a self, subdirectory: Option<&'a [u8]>) -> ldcache::Entry<'a> {
        ldcache::Entry {
            name: &self.name,
            path: &self.path,
            flags: self.flags,
            os_version: self.os_version,
            hwcap: self.hwcap,
            subdirectory,
        }
    }
}

/// A file or link that could be the cache's entry for the name `key`.
struct Candidate<'a> {
    key: &'a OsStr,
    name: &'a OsStr,
    at: usize,
    facts: &'a Facts,
    /// A link that is named for its library: the SONAME, or `libfoo.so`. ldconfig counts any
    /// other link as a file.
    is_alias: bool,
}

impl Candidate<'_> {
    /// Files beat links, and then the higher version wins.
    fn cmp_as_ldconfig(&self, other: &Self) -> Ordering {
        let by_version = || compare_names(self.name.as_bytes(), other.name.as_bytes());
        other.is_alias.cmp(&self.is_alias).then_with(by_version)
    }
}

/// `path` is the directory as the configuration spells it. In a `glibc-hwcaps` directory, entries name
/// the files themselves and no link is made.
pub(super) fn scan(listing: &Listing<'_>, path: &Path, is_hwcaps: bool) -> Vec<Found> {
    let candidates = (0..listing.items.len()).filter_map(|at| candidate(listing, at));
    let mut candidates: Vec<_> = candidates.collect();
    candidates.sort_by_key(|candidate| candidate.key);
    let directory = path.join("");
    let in_directory = |name: &OsStr| [directory.as_os_str().as_bytes(), name.as_bytes()].concat();
    let choose = |rivals: &[Candidate<'_>]| {
        let by_origin = |a: &Candidate<'_>, b: &Candidate<'_>| a.facts.origin.cmp(&b.facts.origin);
        let best = (rivals.iter()).max_by(|a, b| by_origin(a, b).then(a.cmp_as_ldconfig(b)))?;
        let ldconfigs = rivals.iter().max_by(|a, b| a.cmp_as_ldconfig(b))?;
        let is_linked = !is_hwcaps && link_soname(listing, best);
        let entry_path = match (is_linked, listing.is_written(best.at)) {
            (true, _) => in_directory(best.key),
            (false, true) => in_directory(best.name),
            (false, false) => listing.real_path(best.at).into_os_string().into_vec(),
        };
        let is_driver = best.facts.origin > Origin::Image;
        Some(Found {
            name: best.key.as_bytes().to_vec(),
            path: entry_path,
            flags: best.facts.flags,
            os_version: best.facts.os_version,
            hwcap: best.facts.hwcap,
            origin: best.facts.origin,
            file: is_driver.then(|| listing.real_path(best.at).into()),
            is_contested: !is_linked || ldconfigs.facts.origin != best.facts.origin,
        })
    };
    let groups = candidates.chunk_by(|a, b| a.key == b.key);
    groups.filter_map(choose).collect()
}

fn candidate<'a>(listing: &'a Listing<'_>, at: usize) -> Option<Candidate<'a>> {
    let (item, facts) = (&listing.items[at], listing.facts(at)?);
    let name = &*item.name;
    let soname = facts.soname.as_deref().unwrap_or(name);
    // A SONAME link is no candidate if its file is here: the file has the same key, and wins.
    let leads_to_a_file = || listing.items[listing.follow(at)].target.is_none();
    if item.target.is_some() && facts.soname.as_deref() == Some(name) && leads_to_a_file() {
        return None;
    }
    let is_for_linking =
        name.as_bytes().ends_with(b".so") && soname.as_bytes().starts_with(name.as_bytes());
    let is_alias = item.target.is_some() && (name == soname || is_for_linking);
    // The loader never looks up a name with a slash in it.
    (!soname.is_empty() && !soname.as_bytes().contains(&b'/')).then_some(Candidate {
        key: if is_alias { name } else { soname },
        name,
        at,
        facts,
        is_alias,
    })
}

/// Makes the SONAME link as ldconfig would. Tells whether the directory now has that name.
fn link_soname(listing: &Listing<'_>, best: &Candidate<'_>) -> bool {
    let Some(at) = listing.position_near(best.key, best.at) else {
        return listing.directory.add_link(best.key, best.name).is_ok();
    };
    let is_file = listing.items[at].target.is_none();
    // A wrong link to the loader itself would stop every program.
    let is_loader = best.key.as_bytes().starts_with(b"ld") && listing.facts(at).is_some();
    if is_file || is_loader || listing.follow(at) == listing.follow(best.at) {
        return listing.is_written(at);
    }
    // Both may be links to one file elsewhere, and one may lead through the other, so that
    // relinking would make a loop.
    listing.is_same_file(at, best.at) || listing.directory.link(best.key, best.name).is_ok()
}
