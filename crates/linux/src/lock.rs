//! An exclusive lock between processes, which the kernel frees when its holder dies.

use std::fmt::{self, Display};
use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use crate::file::{self, KIB, MIB};
use crate::{Context, program};

/// `flock` has no timeout, and the shim must not start a thread or touch signals.
const POLL: Duration = Duration::from_millis(10);
/// How often a waiting process looks at the holder.
const HOLDER_POLL: Duration = Duration::from_secs(2);

/// Held until dropped.
#[derive(Debug)]
pub struct Lock(File);

/// The process that holds a lock.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Holder {
    pub pid: u32,
    name: String,
    /// By a signal, as after Ctrl-Z. It will not let go by itself.
    pub is_stopped: bool,
}

impl Lock {
    /// Waits until `deadline`, or until the holder is found stopped. It then fails with
    /// [`ErrorKind::TimedOut`], and names the holder.
    pub fn acquire(path: impl AsRef<Path>, deadline: Instant) -> io::Result<Self> {
        Self::acquire_aloud(path, deadline, |_| {})
    }

    /// Like [`Self::acquire`]. A wait that a user would notice is described to `tell`, once.
    pub fn acquire_aloud(
        path: impl AsRef<Path>,
        deadline: Instant,
        tell: impl FnOnce(String),
    ) -> io::Result<Self> {
        let path = path.as_ref();
        // Whoever can open the file can hold the lock, so only its owner may.
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(true).mode(0o600);
        let file = options.open(path).cannot("lock", path)?;
        Self::wait_for(file, path, deadline, tell)
    }

    /// Like [`Self::acquire`], for a lock that all users share: whoever may list the directory can
    /// hold it.
    pub fn on_directory(path: impl AsRef<Path>, deadline: Instant) -> io::Result<Self> {
        let directory = File::open(&path).cannot("lock", &path)?;
        Self::wait_for(directory, path.as_ref(), deadline, |_| {})
    }

    fn wait_for(
        file: File,
        path: &Path,
        deadline: Instant,
        tell: impl FnOnce(String),
    ) -> io::Result<Self> {
        let (mut tell, mut next_look) = (Some(tell), Instant::now() + HOLDER_POLL);
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Self(file)),
                Err(TryLockError::WouldBlock) => {}
                Err(TryLockError::Error(error)) => return Err(error).cannot("lock", path),
            }
            let now = Instant::now();
            if now >= deadline.min(next_look) {
                let holder = Holder::of(path);
                let name = (holder.as_ref()).map_or("another process".into(), Holder::to_string);
                if now >= deadline || holder.is_some_and(|holder| holder.is_stopped) {
                    let busy = io::Error::new(ErrorKind::TimedOut, format!("{name} holds it"));
                    return Err(busy).cannot("lock", path);
                }
                if let Some(tell) = tell.take() {
                    tell(format!("waiting, as {name} holds {}", path.display()));
                }
                next_look = now + HOLDER_POLL;
            }
            std::thread::sleep(POLL);
        }
    }

    pub fn file(&self) -> &File {
        &self.0
    }
}

impl Holder {
    /// `None` if the lock is free, or its holder is outside our PID namespace.
    pub fn of(path: impl AsRef<Path>) -> Option<Self> {
        let path = path.as_ref();
        // Lines are like `1: FLOCK ADVISORY WRITE 4711 00:19:1234 0 EOF`. On overlayfs and btrfs the
        // device is not the one that `stat` gives, so the process's open files settle the matter.
        let inode = format!(":{}", path.metadata().ok()?.ino());
        let table = file::read_text("/proc/locks", 64 * MIB).ok()?;
        let mut candidates =
            table.lines().filter_map(
                |line| match line.split_whitespace().collect::<Vec<_>>()[..] {
                    [_, "FLOCK", _, _, pid, file, ..] if file.ends_with(&inode) => pid.parse().ok(),
                    _ => None,
                },
            );
        let pid: u32 = candidates.find(|pid| {
            let open = file::list(format!("/proc/{pid}/fd")).unwrap_or_default();
            open.iter().any(|file| program::is_same(file, path))
        })?;
        // It is like `4711 (gpukit) T 1 …`, and the name may hold anything.
        let stat = file::read_text(format!("/proc/{pid}/stat"), 4 * KIB).ok()?;
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
        Some(Self {
            pid,
            name: name.escape_debug().to_string(),
            is_stopped: rest.starts_with('T'),
        })
    }

    /// What to do about a lock that could not be taken: `usual`, unless its holder is stopped.
    pub fn remedy(path: impl AsRef<Path>, usual: &str) -> String {
        match Self::of(path).filter(|holder| holder.is_stopped) {
            Some(Self { pid, .. }) => {
                format!("let it go on with `sudo kill -CONT {pid}`, and try again")
            }
            None => usual.to_owned(),
        }
    }
}

impl Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = if self.is_stopped { "the stopped " } else { "" };
        write!(f, "{state}process {} ({})", self.pid, self.name)
    }
}
