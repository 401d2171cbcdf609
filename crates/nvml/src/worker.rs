//! Starts a worker, sends it requests, and kills it.

use std::any::type_name;
use std::io::ErrorKind::{InvalidData, WouldBlock};
use std::io::{self, BufReader, Read};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use gpukit_model::inventory::Driver;
use gpukit_model::{ErrorKind, Problem, Remedy, Result, beneath};
use rustix::process::Pid;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::errors::RAISE_LIMITS;
use crate::protocol::{self, Request};
use crate::requests::xids::XidEvent;

/// The hidden subcommand of `gpukit` that takes the library's path and calls [`crate::serve()`].
pub const WORKER_COMMAND: &str = "nvml-worker";

/// How long to wait for a killed worker. One that is stuck in the driver cannot end.
const KILL_WAIT: Duration = Duration::from_millis(200);

/// The library for a worker to load, by this process's paths.
#[derive(Debug, Clone)]
pub struct DriverLibrary {
    pub path: PathBuf,
    /// For the libraries that it loads in turn, which the loader does not find from inside a pod.
    pub search_path: Vec<PathBuf>,
}

impl DriverLibrary {
    pub fn beneath(root: &Path, path: &Path, search_path: &[PathBuf]) -> Self {
        Self {
            path: beneath(root, path),
            search_path: search_path.iter().map(|it| beneath(root, it)).collect(),
        }
    }
}

/// A child process that loads NVML. It is killed when this is dropped, or when this process ends.
pub struct Worker {
    process: Child,
    socket: UnixStream,
}

impl Worker {
    /// The running executable must be `gpukit`, under any of its names. The worker loads `library`
    /// at the first request that needs it.
    pub fn start(library: &DriverLibrary) -> Result<Self> {
        let search_path = std::env::join_paths(&library.search_path)
            .remedy("keep the driver in a directory without a colon in its name")?;
        let variable = (!search_path.is_empty()).then_some(("LD_LIBRARY_PATH", search_path));
        // What the worker finds is cached for others, so the caller's choice of GPUs must not count.
        Self::start_with(|it| {
            it.arg(WORKER_COMMAND)
                .arg(&library.path)
                .envs(variable)
                .env_remove("CUDA_VISIBLE_DEVICES")
        })
        .map_err(|why| why.within("cannot start a process for NVML"))
    }

    /// For another hidden subcommand, which calls [`crate::answer_parent`].
    pub fn start_with(arguments: impl FnOnce(&mut Command) -> &mut Command) -> Result<Self> {
        let start = || -> io::Result<Self> {
            let (socket, theirs) = UnixStream::pair()?;
            // This path leads to the running release, even after an upgrade has replaced its file.
            let process = arguments(Command::new("/proc/self/exe").arg0("gpukit"))
                .current_dir("/")
                // A signal to our process group must not look like a crash of NVML.
                .process_group(0)
                .stdin(OwnedFd::from(theirs))
                .stdout(Stdio::piped())
                .stderr(Stdio::null())
                .spawn()?;
            Ok(Self { process, socket })
        };
        start().remedy(RAISE_LIMITS)
    }

    /// For the driver of an inventory.
    pub fn of(driver: &Driver) -> Result<Self> {
        let nvml = driver.require_nvml()?;
        Self::start(&DriverLibrary::beneath(
            &driver.roots.root,
            nvml,
            &driver.loader_path,
        ))
    }

    /// Without an answer by `deadline` the worker is killed, and every later request fails.
    pub fn ask<R: Request>(&mut self, request: R, deadline: Instant) -> Result<R::Reply> {
        let reply = self.exchange(&(type_name::<R>(), request), deadline);
        reply.unwrap_or_else(|error| {
            Err(match error.kind() {
                WouldBlock => hung(),
                _ => Problem::new(
                    "the process that asks NVML has ended",
                    "see `dmesg` for a crash or a lack of memory",
                ),
            })
        })
    }

    /// Any error kills the worker. Its kind is `WouldBlock` if the deadline has passed.
    pub fn exchange<T: DeserializeOwned>(
        &mut self,
        message: &impl Serialize,
        deadline: Instant,
    ) -> io::Result<T> {
        let socket = &self.socket;
        let reply = time_left(deadline)
            .and_then(|left| socket.set_write_timeout(Some(left)))
            .and_then(|()| protocol::send(socket, message))
            .and_then(|()| protocol::receive(BufReader::new(Until { socket, deadline })));
        reply.inspect_err(|_| _ = self.stop(Instant::now()))
    }

    /// The events that follow a [`WatchXids`](crate::WatchXids), until the worker ends. Only the
    /// first call returns them.
    pub fn take_xids(&mut self) -> Option<impl Iterator<Item = XidEvent> + use<>> {
        let mut output = BufReader::new(self.process.stdout.take()?);
        Some(std::iter::from_fn(move || {
            loop {
                match protocol::receive(&mut output) {
                    // The library prints to standard output too.
                    Err(error) if error.kind() == InvalidData => {}
                    event => return event.ok(),
                }
            }
        }))
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.process)
    }

    pub fn has_ended(&mut self) -> bool {
        !matches!(self.process.try_wait(), Ok(None))
    }

    /// Kills the worker, and tells whether it has ended by `deadline`. Even a working one may need
    /// seconds to close the GPUs.
    pub fn stop(&mut self, deadline: Instant) -> bool {
        // A late answer must not be taken for that of another request.
        let _ = self.socket.shutdown(Shutdown::Both);
        let _ = self.process.kill();
        while !self.has_ended() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        self.has_ended()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop(Instant::now() + KILL_WAIT);
    }
}

/// Reads until a deadline. A socket's own timeout starts again whenever a signal interrupts a read.
struct Until<'a> {
    socket: &'a UnixStream,
    deadline: Instant,
}

impl Read for Until<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            // The kernel rounds a socket's timeout up by as much as an eighth, so it is kept short.
            let left = time_left(self.deadline)?.min(Duration::from_millis(500));
            self.socket.set_read_timeout(Some(left))?;
            match self.socket.read(buffer) {
                Err(error) if error.kind() == WouldBlock => {}
                read => return read,
            }
        }
    }
}

/// Fails as a socket does when its timeout has passed.
fn time_left(deadline: Instant) -> io::Result<Duration> {
    let left = deadline.checked_duration_since(Instant::now());
    left.filter(|left| !left.is_zero()).ok_or(WouldBlock.into())
}

/// The error of a request that has missed its deadline.
pub fn hung() -> Problem {
    let remedy = "see `dmesg | grep NVRM` and reset the GPUs or reboot; if they are only slow to \
                  wake, run nvidia-persistenced";
    Problem::new("NVML hangs: it gave no answer in time", remedy).with_kind(ErrorKind::TimedOut)
}
