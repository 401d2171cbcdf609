//! A running engine: finding its process, restarting it, and waiting for it to come back.

pub(crate) mod docker;
mod docker_api;
mod docker_gpus;
pub(crate) mod docker_users;
mod impact;
pub(crate) mod pending;
pub(crate) mod socket;

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use gpukit_linux::Context;
use gpukit_model::engines::EnginePaths;
use gpukit_model::{Problem, Remedy, Result};
use gpukit_node::kernel;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

pub(crate) use self::docker_api::SHORT_ID;
use self::pending::Missing;
pub use self::pending::PendingRestart;
use crate::Run;
use crate::engine::Kind;
use crate::target::Target;

/// containerd reloads the state of every container before it answers.
const DEFAULT_TIMEOUT_SECONDS: u32 = 120;
/// systemd starts an engine again 5 seconds after its end.
const ABSENCE: Duration = Duration::from_secs(10);
/// How long a process may outlive SIGHUP before it counts as having taken it for a reload.
const SURVIVAL: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Restart {
    /// The site sees to it.
    None,
    /// SIGHUP. Docker reloads; containerd exits, for its supervisor to start it again.
    Signal,
    Systemd,
    /// The gentlest way that will do, and nothing if the engine is not running.
    Auto,
    /// Not now, but remember that it is due.
    Later,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Service {
    pub socket: PathBuf,
    /// Its systemd unit is the first of these that is active, or else the first.
    pub units: Vec<String>,
    pub restart: Restart,
    /// How long it may take to come back.
    pub timeout_seconds: u32,
    /// The administrator has allowed a restart that stops containers. That holds for one command,
    /// so it is never stored.
    #[serde(skip)]
    pub may_stop_containers: bool,
    #[serde(skip)]
    pub caller: Caller,
}

/// The command at work. Advice on how to finish a restart is given in its terms.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Caller {
    #[default]
    Install,
    Uninstall,
    /// `nvidia-ctk-installer`.
    Installer,
    PackageRemoval,
}

/// How an engine is made to read its config again.
#[derive(Debug, PartialEq, Eq)]
enum Means {
    Reload,
    /// SIGHUP to this process, if there is one, which then exits.
    Signal(Option<Instance>),
    Unit(String),
    /// Nothing that we know of supervises it.
    ByHand,
}

/// How far a restart has got. Whatever is left, the administrator has been told.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Restarted {
    Fully,
    /// Docker has its new config, and still needs a restart for `--gpus`.
    OnlyReloaded,
    No,
}

/// One run of an engine's process.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Instance {
    boot: String,
    pid: i32,
    /// In clock ticks since the boot.
    started: u64,
}

impl Service {
    pub(crate) fn new(paths: &EnginePaths) -> Self {
        Self {
            socket: paths.socket.into(),
            units: paths.units.iter().map(|unit| (*unit).to_owned()).collect(),
            restart: Restart::Auto,
            timeout_seconds: DEFAULT_TIMEOUT_SECONDS,
            may_stop_containers: false,
            caller: Caller::default(),
        }
    }

    pub(crate) fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout_seconds.into())
    }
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
            && socket::serves_cri(&self.service.socket).unwrap_or(false)
    }

    /// Fails, before anything is edited, if the engine could not be signalled afterwards.
    pub(crate) fn check_reachable(&self) -> Result<()> {
        if self.service.restart != Restart::Signal {
            return Ok(());
        }
        let wait = ABSENCE.min(self.service.timeout());
        let instance = retry(wait, || self.instance()).remedy(
            "start the engine, name its socket with --socket, or use --restart-mode=none",
        )?;
        instance.signal(None)
    }

    /// Makes the engine read its config again, and waits until it serves as it did. Every restart
    /// goes through here, and one that would stop containers is made only if it was allowed.
    pub(crate) fn restart(&self, needs_cri: bool, run: Run<'_>) -> Result<Restarted> {
        let name = &self.name;
        let before = match (self.service.restart, self.running()) {
            (Restart::None, _) => {
                run.say(format_args!(
                    "note: {name} uses its new config once it is restarted"
                ));
                return Ok(Restarted::Fully);
            }
            (Restart::Auto | Restart::Later, Ok(None)) => {
                run.say(format_args!(
                    "note: {name} is not running; it uses its new config at its start"
                ));
                return Ok(Restarted::Fully);
            }
            (Restart::Auto | Restart::Later, Err(error)) => {
                run.warn(format_args!(
                    "{name} must be restarted, but does not answer: {error}"
                ));
                return Ok(Restarted::No);
            }
            (Restart::Signal, Err(error)) => {
                let cause = format!("{name} does not answer: {error}");
                return Err(Problem::new(cause, self.read_its_log()));
            }
            (_, before) => before.ok().flatten(),
        };
        let lacks_gpus = self.needs_restart_for_gpus(run);
        if self.service.restart == Restart::Later {
            run.warn(self.pending_restart(Missing::Config, lacks_gpus).problem());
            return Ok(Restarted::No);
        }
        let means = self.means(before.clone(), lacks_gpus);
        let missing = match lacks_gpus {
            true => Missing::Gpus { has_handler: true },
            false => Missing::Config,
        };
        let pending = self.describe_restart(&means, missing);
        if !self.may_restart(&means, &pending) {
            if lacks_gpus {
                self.hang_up(before, needs_cri, run)?;
            }
            run.warn(pending.problem());
            return Ok(match lacks_gpus {
                true => Restarted::OnlyReloaded,
                false => Restarted::No,
            });
        }
        if let Some(names) = pending.containers.filter(|names| !names.is_empty()) {
            run.warn(format_args!(
                "the restart of {name} stops {}",
                pending::containers(&names)
            ));
        }
        let Means::Unit(unit) = means else {
            self.hang_up(before, needs_cri, run)?;
            return Ok(Restarted::Fully);
        };
        if run.step(format_args!("restart {name}: systemctl restart {unit}")) {
            self.systemctl(&["restart", &unit])
                .remedy(self.read_its_log())?;
            // CRI-O's socket is not mounted into the GPU Operator's pod.
            if before.is_some() {
                self.await_service(needs_cri)?;
            }
        }
        Ok(Restarted::Fully)
    }

    /// For a Docker that lacks only `--gpus`: why it cannot be restarted now, if it cannot.
    pub(crate) fn held_back_restart(&self) -> Option<PendingRestart> {
        let pending = self.pending_restart(Missing::Gpus { has_handler: true }, true);
        (!self.may_restart(&self.means(None, true), &pending)).then_some(pending)
    }

    fn may_restart(&self, means: &Means, pending: &PendingRestart) -> bool {
        *means != Means::ByHand && (pending.stops_nothing() || self.service.may_stop_containers)
    }

    fn means(&self, process: Option<Instance>, lacks_gpus: bool) -> Means {
        let is_docker = self.engine.kind == Kind::Docker;
        let unit = match self.service.restart {
            Restart::Signal | Restart::Auto if is_docker && !lacks_gpus => return Means::Reload,
            Restart::Signal => return Means::Signal(process),
            Restart::Systemd => self.unit("is-active").or(self.service.units.first()),
            Restart::Auto => self.unit("is-active"),
            Restart::None | Restart::Later => None,
        };
        unit.cloned().map_or(Means::ByHand, Means::Unit)
    }

    /// Brings the engine back once its old config is restored.
    pub(crate) fn revive(&self, needs_cri: bool, run: Run<'_>) -> Result<()> {
        // After several failures in a row systemd gives up, and refuses a plain restart too.
        if let Some(unit) = self.unit("is-failed") {
            let _ = self.systemctl(&["reset-failed", unit]);
            self.systemctl(&["start", unit])
                .remedy(self.read_its_log())?;
        } else if self.instance().is_ok() || self.service.restart == Restart::Systemd {
            return match self.restart(needs_cri, run)? {
                Restarted::Fully | Restarted::OnlyReloaded => Ok(()),
                Restarted::No => Err(Problem::new(
                    format!("{} has yet to be restarted for it", self.name),
                    "restart the engine",
                )),
            };
        }
        self.await_service(needs_cri)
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
            Problem::new(cause, self.read_its_log())
        })
    }

    fn hang_up(&self, before: Option<Instance>, needs_cri: bool, run: Run<'_>) -> Result<()> {
        let Some(before) = before else {
            // Its next process reads the config anyway.
            return self.await_service(needs_cri);
        };
        let (name, pid) = (&self.name, before.pid);
        let is_docker = self.engine.kind == Kind::Docker;
        let verb = if is_docker { "reload" } else { "restart" };
        if !run.step(format_args!("{verb} {name}: SIGHUP to process {pid}")) {
            return Ok(());
        }
        before.signal(Some(Signal::SIGHUP))?;
        if is_docker {
            self.await_service(false)?;
            return docker::await_reload(self);
        }
        let gone = || {
            self.instance()
                .ok()
                .filter(|now| *now == before)
                .map_or(Ok(()), Err)
        };
        if retry(SURVIVAL, gone).is_err() {
            run.warn(format_args!(
                "{name} is still the same process; restart it if it ignores SIGHUP"
            ));
        }
        self.await_service(needs_cri)
    }

    /// The first of its units for which `systemctl QUESTION` says yes.
    fn unit(&self, question: &str) -> Option<&String> {
        let has_systemd = self.engine.host.has_systemd();
        let mut units = self.service.units.iter();
        units.find(|unit| has_systemd && self.systemctl(&[question, unit]).is_ok())
    }

    fn systemctl(&self, arguments: &[&str]) -> io::Result<String> {
        (self.engine.host).systemctl(arguments, self.service.timeout())
    }

    fn read_its_log(&self) -> String {
        let unit = self.service.units.first().unwrap_or(&self.name);
        format!("read the engine's log, as with `journalctl -u {unit}`")
    }
}

impl Instance {
    /// `None` only checks that we may.
    fn signal(&self, signal: Option<Signal>) -> Result<()> {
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

fn retry<T, E>(time: Duration, mut attempt: impl FnMut() -> Result<T, E>) -> Result<T, E> {
    let deadline = Instant::now() + time;
    loop {
        match attempt() {
            Err(_) if Instant::now() < deadline => std::thread::sleep(POLL),
            result => return result,
        }
    }
}
