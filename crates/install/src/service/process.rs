//! An engine's process: finding it, signalling it and waiting for it.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use gpukit_linux::Context;
use gpukit_linux::file::{self, MIB};
use gpukit_model::{Problem, Remedy, Result};
use gpukit_node::kernel;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use crate::engine::Kind;
use crate::socket;
use crate::target::{Restart, Target};

/// systemd starts an engine again 5 seconds after it exits, so it may be briefly absent.
const MAX_ABSENCE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(100);

/// One run of an engine's process.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Instance {
    boot: String,
    pub(super) pid: i32,
    /// In clock ticks since the boot.
    started: u64,
}

impl Target {
    /// The process that answers on the socket.
    pub(crate) fn instance(&self) -> io::Result<Instance> {
        let socket = &self.service.socket;
        let speaks_first = self.engine.kind == Kind::Containerd;
        let pid = socket::answering_pid(socket, speaks_first).cannot("reach", socket)?;
        // It is absent for a process outside our PID namespace.
        let stat = kernel::read(format!("/proc/{pid}/stat"))?.unwrap_or_default();
        // Field 22. The name before it may hold anything, but ends at the last bracket.
        let started = stat
            .rsplit(')')
            .next()
            .and_then(|rest| rest.split_whitespace().nth(19));
        Ok(Instance {
            boot: kernel::read(kernel::BOOT_ID)?.unwrap_or_default(),
            pid,
            started: started.and_then(|ticks| ticks.parse().ok()).unwrap_or(0),
        })
    }

    /// `None` only if nothing listens: an engine that does not answer may still run on its old
    /// config. One that is to be signalled is waited for, as only its answer names its process.
    pub(crate) fn running(&self) -> io::Result<Option<Instance>> {
        let wait = match self.service.restart {
            Restart::Signal => self.service.timeout(),
            _ => Duration::ZERO,
        };
        retry(wait, || match self.instance() {
            Err(error) if is_absent(&error) => Ok(None),
            answer => answer.map(Some),
        })
    }

    pub(crate) fn serves_cri(&self) -> bool {
        self.engine.kind != Kind::Docker
            && gpukit_kube::cri::answers(&self.service.socket).unwrap_or(false)
    }

    /// Fails, before anything is edited, if the engine could not be signalled afterwards.
    pub(crate) fn check_reachable(&self) -> Result<()> {
        if self.service.restart != Restart::Signal {
            return Ok(());
        }
        let wait = MAX_ABSENCE.min(self.service.timeout());
        let instance = retry(wait, || self.instance()).remedy(
            "start the engine, name its socket with --socket, or use --restart-mode=none",
        )?;
        instance.signal(None)
    }

    pub(crate) fn await_service(&self, needs_cri: bool) -> Result<()> {
        let serving = || {
            self.instance()?;
            if needs_cri && !self.serves_cri() {
                return Err(io::Error::other(
                    "it runs, but does not serve Kubernetes (CRI)",
                ));
            }
            Ok(())
        };
        retry(self.service.timeout(), serving).map_err(|error| {
            let (name, seconds) = (&self.name, self.service.timeout_seconds);
            let cause = format!("{name} did not come back within {seconds} s: {error}");
            Problem::new(cause, self.read_its_log()).with_kind(gpukit_model::ErrorKind::TimedOut)
        })
    }

    /// The first of its units for which `systemctl QUESTION` says yes.
    pub(super) fn unit(&self, question: &str) -> Option<&String> {
        let has_systemd = self.engine.host.has_systemd();
        let mut units = self.service.units.iter();
        units.find(|unit| has_systemd && self.systemctl(&[question, unit]).is_ok())
    }

    /// The unit that systemd has given up starting, if any.
    pub fn failed_unit(&self) -> Option<&String> {
        self.unit("is-failed")
    }

    pub(super) fn systemctl(&self, arguments: &[&str]) -> io::Result<String> {
        (self.engine.host).systemctl(arguments, self.service.timeout())
    }

    pub(super) fn read_its_log(&self) -> String {
        let unit = self.service.units.first().unwrap_or(&self.name);
        format!("read the engine's log, as with `journalctl -u {unit}`")
    }
}

impl Instance {
    /// The directories in its `PATH`.
    pub(crate) fn search_path(&self) -> io::Result<Vec<PathBuf>> {
        let environment = file::read(format!("/proc/{}/environ", self.pid), MIB)?;
        let mut entries = environment.split(|byte| *byte == 0);
        let path = entries.find_map(|entry| entry.strip_prefix(b"PATH="));
        Ok(std::env::split_paths(OsStr::from_bytes(path.unwrap_or_default())).collect())
    }

    /// `None` only checks that we may.
    pub(super) fn signal(&self, signal: Option<Signal>) -> Result<()> {
        // To `kill`, 0 means our own process group.
        if self.pid <= 0 {
            return Err(Problem::new(
                "the engine's process is outside this PID namespace, so it cannot be signalled",
                "give the pod hostPID, or use another --restart-mode",
            ));
        }
        kill(Pid::from_raw(self.pid), signal)
            .map_err(|error| format!("cannot signal process {}: {error}", self.pid))
            .remedy("run as root")
    }
}

/// Whether nothing listens on a socket.
pub(crate) fn is_absent(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::NotFound | ErrorKind::ConnectionRefused
    )
}

pub(super) fn retry<T, E>(
    time: Duration,
    mut attempt: impl FnMut() -> Result<T, E>,
) -> Result<T, E> {
    let deadline = Instant::now() + time;
    loop {
        match attempt() {
            Err(_) if Instant::now() < deadline => std::thread::sleep(POLL),
            result => return result,
        }
    }
}
