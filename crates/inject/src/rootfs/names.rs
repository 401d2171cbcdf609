//! The names in a library directory and what its links say, shared between threads.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use gpukit_linux::confined::Directory;
use rustix::fs::FileType;

pub(super) struct Name {
    pub name: OsString,
    pub kind: FileType,
    /// Set once a link has been read.
    target: OnceLock<Option<OsString>>,
    is_guessed: AtomicBool,
}

impl Name {
    /// Reads the link, unless some thread has.
    pub(super) fn read_link(&self, directory: &Directory) -> Option<&OsStr> {
        let read = || directory.read_link(&self.name);
        self.target.get_or_init(read).as_deref()
    }
}

pub(super) struct Names {
    pub sorted: Vec<Name>,
    may_guess: AtomicBool,
}

impl Names {
    pub(super) fn list(directory: &Directory) -> io::Result<Self> {
        let unread = |(name, kind)| Name {
            name,
            kind,
            target: OnceLock::new(),
            is_guessed: AtomicBool::new(false),
        };
        let sorted = directory.list()?.into_iter().map(unread).collect();
        Ok(Self {
            sorted,
            may_guess: AtomicBool::new(false),
        })
    }

    /// The caller must ask for [`Self::were_guesses_right`] later.
    pub(super) fn allow_guesses(&self) {
        self.may_guess.store(true, Ordering::Relaxed);
    }

    /// Spares reading a link that we made.
    pub(super) fn set_target(&self, name: &OsStr, target: &OsStr) {
        if let Ok(at) = (self.sorted).binary_search_by(|other| (*other.name).cmp(name)) {
            self.sorted[at].target.get_or_init(|| Some(target.into()));
        }
    }

    /// What the link at a position says, or a guess at it.
    pub(super) fn target(&self, at: usize, directory: &Directory) -> Option<&OsStr> {
        let link = &self.sorted[at];
        if self.may_guess.load(Ordering::Relaxed)
            && link.target.get().is_none()
            && let Some(file) = self.guess(at)
        {
            link.is_guessed.store(true, Ordering::Relaxed);
            return Some(file);
        }
        link.read_link(directory)
    }

    pub(super) fn were_guesses_right(&self, directory: &Directory) -> bool {
        self.sorted.iter().enumerate().all(|(at, link)| {
            !link.is_guessed.load(Ordering::Relaxed) || link.read_link(directory) == self.guess(at)
        })
    }

    /// `libfoo.so.1` leads to the one file `libfoo.so.1.*`. Links named `libfoo.so` often take a
    /// detour.
    fn guess(&self, at: usize) -> Option<&OsStr> {
        let link = self.sorted[at].name.as_bytes();
        let longer = |at: usize| {
            let rest = self.sorted.get(at)?.name.as_bytes().strip_prefix(link)?;
            rest.starts_with(b".").then(|| &self.sorted[at])
        };
        let file = longer(at + 1).filter(|file| file.kind.is_file() && longer(at + 2).is_none())?;
        (!link.ends_with(b".so")).then_some(&file.name)
    }
}
