//! Reads the image's largest library folder on other cores, while this one does other work. On a
//! fresh overlay each link costs a lookup in every layer, and together they are a third of the
//! hook's work.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};

use gpukit_linux::confined::{Folder, Writer};
use gpukit_linux::ldcache::Entry;
use rustix::fs::FileType;
use rustix::thread::sched_getaffinity;

use super::listing::is_library_name;

/// More would only contend for the kernel's locks.
const MAX_THREADS: usize = 3;
/// Starting a thread costs about as much as a few dozen links.
const LINKS_PER_THREAD: usize = 128;

/// One name in a folder.
pub(super) struct Name {
    pub name: OsString,
    pub kind: FileType,
    /// Set once a link has been read.
    pub target: OnceLock<Option<OsString>>,
}

/// Only a shortcut: whatever no thread has read, the asker reads.
#[derive(Default)]
pub(super) struct ReadAhead {
    job: Option<Arc<Job>>,
    threads: Vec<JoinHandle<()>>,
}

struct Job {
    folder: Folder,
    names: OnceLock<io::Result<Vec<Name>>>,
    /// The first of `names` that no thread has taken.
    next: AtomicUsize,
}

impl ReadAhead {
    /// `cached` tells which folder is the largest.
    pub(super) fn start(writer: &Writer<'_>, cached: &[Entry<'_>]) -> Self {
        let count = (cached.len() / LINKS_PER_THREAD)
            .min(MAX_THREADS)
            .min(other_cores());
        let folder = largest_folder(cached).filter(|_| count > 0);
        let Some(folder) = folder.and_then(|path| writer.folder(path).ok()) else {
            return Self::default();
        };
        let job = Arc::new(Job {
            // The folder may turn out not to be searched.
            folder: folder.on_credit(),
            names: OnceLock::new(),
            next: AtomicUsize::new(0),
        });
        let spawn = |_| {
            let job = job.clone();
            thread::Builder::new().spawn(move || job.work()).ok()
        };
        Self {
            threads: (0..count).filter_map(spawn).collect(),
            job: Some(job),
        }
    }

    /// The sorted names of any folder. They may not show the links that were made since the start.
    pub(super) fn list(&mut self, folder: &Folder) -> io::Result<Vec<Name>> {
        let job = self.job.take_if(|job| job.folder.path() == folder.path());
        let names = job.and_then(|job| {
            job.work();
            self.threads.drain(..).for_each(|thread| _ = thread.join());
            let job = Arc::into_inner(job)?;
            Some(folder.pay_for(&job.folder).and(job.names.into_inner()?))
        });
        names.unwrap_or_else(|| list(folder))
    }
}

impl Job {
    fn work(&self) {
        let Ok(names) = self.names.get_or_init(|| list(&self.folder)) else {
            return;
        };
        while let Some(Name { name, kind, target }) =
            names.get(self.next.fetch_add(1, Ordering::Relaxed))
        {
            if kind.is_symlink() && is_library_name(name.as_bytes()) {
                target.get_or_init(|| self.folder.read_link(name));
            }
        }
    }
}

fn list(folder: &Folder) -> io::Result<Vec<Name>> {
    let unread = |(name, kind)| Name {
        name,
        kind,
        target: OnceLock::new(),
    };
    Ok(folder.list()?.into_iter().map(unread).collect())
}

/// The standard library's count also reads the cgroup's files, which takes too long.
fn other_cores() -> usize {
    sched_getaffinity(None).map_or(0, |set| set.count() as usize - 1)
}

/// By a majority vote, so with no majority it gives just any.
fn largest_folder<'a>(cached: &[Entry<'a>]) -> Option<&'a OsStr> {
    let (mut leader, mut lead) = (None, 0);
    for (folder, _) in cached.iter().map(Entry::split_path) {
        if lead == 0 {
            leader = Some(folder);
        }
        lead += if leader == Some(folder) { 1 } else { -1 };
    }
    leader.map(OsStr::from_bytes)
}
