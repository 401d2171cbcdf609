//! Reads the image's largest library directory on other cores, while this one does other work. On a
//! fresh overlay each link costs a lookup in every layer, and together they are a third of the
//! hook's work. The search goes on with guesses for the links that no thread has reached.

use std::cell::Cell;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use gpukit_linux::confined::{Directory, Writer};
use gpukit_linux::ldcache::Entry;
use gpukit_linux::{Root, cores};

use super::listing::is_library_name;
use super::names::Names;

/// More would only contend for the kernel's locks.
const MAX_THREADS: usize = 3;
/// Starting a thread costs about as much as a few dozen links.
const LINKS_PER_THREAD: usize = 128;
/// Names that a thread takes at once, so that threads do not write to the same cache lines.
const BATCH: usize = 16;

/// Only a shortcut: whatever no thread has read, the asker reads.
#[derive(Default)]
pub(super) struct ReadAhead {
    job: Option<Arc<Job>>,
    guesses: Cell<Guesses>,
}

#[derive(Clone, Copy, Default)]
enum Guesses {
    #[default]
    Allowed,
    Unchecked,
    /// Those made were right, and no more are made.
    Over,
    Wrong,
}

/// What was made of a listing must be made again, without reading ahead.
pub(super) struct WrongGuess;

struct Job {
    directory: Directory,
    names: OnceLock<Option<Arc<Names>>>,
    /// The first batch of `names` that no thread has taken.
    next: AtomicUsize,
}

impl ReadAhead {
    /// `cached` tells which directory is the largest.
    pub(super) fn start(writer: &Writer<'_>, cached: &[Entry<'_>]) -> Self {
        let count = (cached.len() / LINKS_PER_THREAD)
            .min(MAX_THREADS)
            .min(cores::count_others());
        let directory = largest_directory(cached).filter(|_| count > 0);
        let Some(directory) = directory.and_then(|path| writer.directory(path).ok()) else {
            return Self::default();
        };
        let job = Arc::new(Job {
            // The directory may turn out not to be searched.
            directory: directory.on_credit(),
            names: OnceLock::new(),
            next: AtomicUsize::new(0),
        });
        let shared = job.clone();
        cores::spawn_elsewhere(count, move || shared.work());
        Self {
            job: Some(job),
            guesses: Cell::default(),
        }
    }

    /// The names of any directory. They may not show the links that were made since the start.
    pub(super) fn list(&self, root: &Root, directory: &Directory) -> io::Result<Arc<Names>> {
        let job = (self.job.as_ref()).filter(|job| job.directory.path() == directory.path());
        let Some((job, names)) = job.and_then(|job| Some((job, job.names()?))) else {
            return Names::list(directory).map(Arc::new);
        };
        if let Guesses::Allowed = self.guesses.get() {
            names.allow_guesses();
            self.guesses.set(Guesses::Unchecked);
        } else {
            job.work();
            job.directory.pay(root)?;
        }
        Ok(names.clone())
    }

    /// Checks the guesses, and ends guessing. The search must call it before it changes a library
    /// directory, because a second search would apply the image's cache to the changed links.
    pub(super) fn settle(&self, root: &Root) -> Result<(), WrongGuess> {
        let are_right = match (self.guesses.get(), &self.job) {
            (Guesses::Unchecked, Some(job)) => job.check(root),
            (guesses, _) => !matches!(guesses, Guesses::Wrong),
        };
        (self.guesses).set(if are_right {
            Guesses::Over
        } else {
            Guesses::Wrong
        });
        are_right.then_some(()).ok_or(WrongGuess)
    }
}

impl Job {
    fn names(&self) -> Option<&Arc<Names>> {
        let list = || Names::list(&self.directory).ok().map(Arc::new);
        self.names.get_or_init(list).as_ref()
    }

    /// Over the limit on work, the second search is the one that tells so.
    fn check(&self, root: &Root) -> bool {
        self.work();
        let are_right = |names: &Arc<Names>| names.were_guesses_right(&self.directory);
        self.names().is_some_and(are_right) && self.directory.pay(root).is_ok()
    }

    fn work(&self) {
        let Some(names) = self.names() else {
            return;
        };
        let take = || self.next.fetch_add(1, Ordering::Relaxed);
        for link in std::iter::from_fn(|| names.sorted.chunks(BATCH).nth(take())).flatten() {
            if link.kind.is_symlink() && is_library_name(link.name.as_bytes()) {
                link.read_link(&self.directory);
            }
        }
    }
}

/// By a majority vote, so with no majority it gives just any.
fn largest_directory<'a>(cached: &[Entry<'a>]) -> Option<&'a OsStr> {
    let (mut leader, mut lead) = (None, 0);
    for (directory, _) in cached.iter().map(Entry::split_path) {
        if lead == 0 {
            leader = Some(directory);
        }
        lead += if leader == Some(directory) { 1 } else { -1 };
    }
    leader.map(OsStr::from_bytes)
}
