//! Reads the links of the image's largest library folder on other cores, while the hook does its
//! other work. On a fresh overlay each costs a lookup in every layer, and together they are a
//! third of the hook's time.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, OnceLock};
use std::thread;

use gpukit_linux::confined::Folder;
use gpukit_linux::ldcache::Entry;
use gpukit_model::rootfs::Link;
use rustix::thread::sched_getaffinity;

use super::Container;

/// More would only contend for the kernel's locks.
const MAX_THREADS: usize = 3;
/// Starting a thread costs about as much as a few dozen links.
const LINKS_PER_THREAD: usize = 128;
/// Of the cache's entries. It bounds the memory.
const MAX_ENTRIES: usize = 20_000;

/// Only a shortcut: whatever no thread has read in time, the asker reads.
pub(super) struct ReadAhead(Option<Arc<Targets>>);

struct Targets {
    folder: Folder,
    by_name: HashMap<OsString, OnceLock<Option<OsString>>>,
}

impl ReadAhead {
    /// `cached` tells the names. Those of `changing` are left out, as they are about to be made.
    pub(super) fn start(
        container: &Container<'_>,
        cached: &[Entry<'_>],
        changing: &[Link],
    ) -> Self {
        let cached = &cached[..cached.len().min(MAX_ENTRIES)];
        // The standard library's count also reads the cgroup's files, which takes too long.
        let other_cores = || sched_getaffinity(None).map_or(0, |set| set.count() as usize - 1);
        let threads = (cached.len() / LINKS_PER_THREAD)
            .min(MAX_THREADS)
            .min(other_cores());
        let targets = (threads > 0).then(|| Targets::new(container, cached, changing));
        let Some(targets) = targets.flatten().map(Arc::new) else {
            return Self(None);
        };
        for first in 0..threads {
            let targets = targets.clone();
            let _ = thread::Builder::new().spawn(move || {
                for (name, target) in targets.by_name.iter().skip(first).step_by(threads) {
                    target.get_or_init(|| targets.folder.read_link(name));
                }
            });
        }
        Self(Some(targets))
    }

    /// Gives [`Folder::read_link`] for a folder in which we have made no other links.
    pub(super) fn reader<'a>(&'a self, folder: &'a Folder) -> impl Fn(&OsStr) -> Option<OsString> {
        let targets = (self.0.as_ref()).filter(|targets| targets.folder.path() == folder.path());
        move |name| match targets.and_then(|targets| targets.by_name.get(name)) {
            Some(target) => target.get_or_init(|| folder.read_link(name)).clone(),
            None => folder.read_link(name),
        }
    }
}

impl Targets {
    fn new(container: &Container<'_>, cached: &[Entry<'_>], changing: &[Link]) -> Option<Self> {
        let largest = most_common(cached.iter().map(|entry| entry.split_path().0))?;
        let changing: HashSet<_> = changing.iter().filter_map(|l| l.path.file_name()).collect();
        let mut by_name = HashMap::with_capacity(cached.len());
        for (folder, name) in cached.iter().map(Entry::split_path) {
            let name = OsStr::from_bytes(name);
            if folder == largest && !changing.contains(name) {
                by_name.insert(name.to_owned(), OnceLock::new());
            }
        }
        let folder = container.writer.folder(OsStr::from_bytes(largest)).ok()?;
        Some(Self { folder, by_name })
    }
}

/// By a majority vote, so with no majority it gives just any.
fn most_common<'a>(items: impl Iterator<Item = &'a [u8]>) -> Option<&'a [u8]> {
    let (mut leader, mut lead) = (None, 0);
    for item in items {
        if lead == 0 {
            leader = Some(item);
        }
        lead += if leader == Some(item) { 1 } else { -1 };
    }
    leader
}
