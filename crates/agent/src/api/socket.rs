//! The agent's Unix socket.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Instant;

use gpukit_linux::lock::Lock;
use gpukit_linux::{Context, atomic};
use gpukit_model::{Problem, Remedy, Result};
use rustix::fs::Mode;

const ELSEWHERE: &str = "run as root, or name another path with --socket-path";

/// A listening socket that no other agent can take. Dropping it removes its file.
pub(crate) struct Socket {
    listener: UnixListener,
    path: PathBuf,
    _lock: Lock,
}

impl Socket {
    /// Changes the umask for a moment, so call it before any thread starts.
    pub(crate) fn claim(path: &Path, group: Option<u32>) -> Result<Self> {
        let path = std::path::absolute(path).remedy(ELSEWHERE)?;
        atomic::create_directories(path.parent().unwrap_or(&path)).remedy(ELSEWHERE)?;
        let lock = match Lock::acquire(path.with_added_extension("lock"), Instant::now()) {
            Err(error) if error.kind() == ErrorKind::TimedOut => Err(taken(&path, "agent")),
            lock => lock.remedy(ELSEWHERE),
        }?;
        remove_stale(&path)?;
        // A later chmod would leave a moment in which anyone could connect.
        let umask = rustix::process::umask(Mode::from_raw_mode(0o117));
        let bound = UnixListener::bind(&path);
        rustix::process::umask(umask);
        let socket = Self {
            listener: bound.cannot("listen on", &path).remedy(ELSEWHERE)?,
            path,
            _lock: lock,
        };
        if group.is_some() {
            std::os::unix::fs::lchown(&socket.path, None, group)
                .cannot("change the group of", &socket.path)
                .remedy("run as root, or leave out --socket-gid")?;
        }
        Ok(socket)
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn listener(&self) -> Result<tokio::net::UnixListener> {
        (self.listener.set_nonblocking(true))
            .and_then(|()| tokio::net::UnixListener::from_std(self.listener.try_clone()?))
            .cannot("listen on", &self.path)
            .remedy("raise the limit on open files")
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // If this fails, the next agent removes the file.
        let _ = fs::remove_file(&self.path);
    }
}

fn taken(path: &Path, by: &str) -> Problem {
    Problem::new(
        format!("another {by} is serving {}", path.display()),
        "stop it, or name another path with --socket-path",
    )
    .with_kind(gpukit_model::ErrorKind::Busy)
}

/// Removes the socket of an agent that was killed, and nothing else.
fn remove_stale(path: &Path) -> Result<()> {
    match fs::symlink_metadata(path) {
        Err(_) => Ok(()),
        Ok(found) if !found.file_type().is_socket() => Err(Problem::new(
            format!("{} is there already, and is not a socket", path.display()),
            "move it away, or name another path with --socket-path",
        )),
        Ok(_) => match UnixStream::connect(path) {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => fs::remove_file(path)
                .cannot("remove", path)
                .remedy(ELSEWHERE),
            _ => Err(taken(path, "program")),
        },
    }
}
