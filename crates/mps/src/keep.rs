//! Starts, checks and stops a daemon. Each step is recorded first, so that any keeper can go on after
//! one that was killed. The caller sees to it that there is one at a time.

use std::collections::BTreeMap;
use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use gpukit_linux::file::optional;
use gpukit_linux::process::{Proc, ProcessId};
use gpukit_linux::{Context, socket};
use gpukit_model::inventory::Driver;
use gpukit_model::{ErrorKind, Problem, Remedy, Result};
use gpukit_node::faults::Uptime;
use gpukit_nvml::{EXCLUSIVE_PROCESS, SwapComputeMode, Worker};
use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};

use crate::control::Control;
use crate::daemon::{Daemon, Record, not_yet};
use crate::root::AS_ROOT;
use crate::spec::Spec;

/// Between questions to a daemon that works, and between starts of one that does not.
const INTERVAL: Duration = Duration::from_secs(10);
/// For a daemon to listen, or to end.
const WAIT: Duration = Duration::from_secs(10);
const NVML_TIMEOUT: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(5);
/// Only this socket takes commands that change anything.
const PRIVILEGED: &str = "control_privileged";

impl Daemon {
    /// Starts it if it does not run, and checks it if that is due. Call this about once a second.
    /// One that runs with another spec must be stopped first. The result is that of [`Self::serves`].
    pub fn keep(&self, spec: &Spec, driver: &Driver) -> Result<()> {
        self.root.check_reach()?;
        let mut record = self.load()?.unwrap_or_else(|| Record {
            spec: spec.clone(),
            driver: driver.version.clone(),
            modes: BTreeMap::new(),
            process: None,
            orphaning: Vec::new(),
            problem: None,
            awaits_server: false,
            next_check: Uptime::now(),
        });
        let is_running = runs(record.process)?;
        if record.next_check <= Uptime::now() || (!is_running && record.problem.is_none()) {
            let started = if is_running {
                Ok(())
            } else {
                self.start(&mut record, driver)
            };
            record.problem = started.and_then(|()| self.check(&mut record, driver)).err();
            let is_starting = (record.problem.as_ref())
                .map_or(record.awaits_server, |it| it.kind == ErrorKind::Busy);
            record.next_check = Uptime::now().plus(if is_starting {
                Duration::ZERO
            } else {
                INTERVAL
            });
            self.save(&record)?;
            self.trim_log();
        }
        self.serves(spec)
    }

    fn start(&self, record: &mut Record, driver: &Driver) -> Result<()> {
        // A failure stands until the new start has done better.
        record.problem.get_or_insert_with(|| not_yet("is starting"));
        (record.awaits_server, record.driver) = (false, driver.version.clone());
        record.orphaning.extend(record.process.take());
        record
            .orphaning
            .retain(|daemon| group_of(*daemon).is_ok_and(|group| group.is_some()));
        self.make_exclusive(record, driver)?;
        self.spawn(&record.spec.clone(), driver, |process| {
            record.process = Some(process);
            self.save(record)
        })
    }

    /// Otherwise a client that misses the daemon would use the GPU without limits, and say nothing. A
    /// MIG device has no such mode.
    fn make_exclusive(&self, record: &mut Record, driver: &Driver) -> Result<()> {
        let (mut worker, deadline) = (Worker::of(driver)?, Instant::now() + NVML_TIMEOUT);
        let uuids = record.spec.devices.iter().map(|device| device.uuid.clone());
        for uuid in Vec::from_iter(uuids.filter(|uuid| uuid.starts_with("GPU-"))) {
            let mut swap = |new| {
                worker.ask(
                    SwapComputeMode {
                        uuid: uuid.clone(),
                        new,
                    },
                    deadline,
                )
            };
            record.modes.entry(uuid.clone()).or_insert(swap(None)?);
            self.save(record)?;
            swap(Some(EXCLUSIVE_PROCESS))?;
        }
        Ok(())
    }

    /// A daemon answers although its servers die at their start, so one is kept running as proof.
    fn check(&self, record: &mut Record, driver: &Driver) -> Result<()> {
        self.take_admin_socket(record)?;
        let control = Control {
            daemon: self,
            driver,
        };
        let unchanged = record.problem.clone().map_or(Ok(()), Err);
        let Some(&server) = control.pids("get_server_list")?.first() else {
            let reason = self.last_words(&["Failed to start", "exited with"]);
            control.set_limits(&record.spec)?;
            control.ask("start_server -uid 0")?;
            return match std::mem::replace(&mut record.awaits_server, true) {
                true => Err(Problem::new(
                    format!("its MPS server ends at its start: {reason}"),
                    self.see_log(),
                )),
                false => unchanged,
            };
        };
        let status = control.ask(&format!("get_server_status {server}"))?;
        match status.first().map(String::as_str) {
            Some("ACTIVE") => {
                record.awaits_server = false;
                Ok(())
            }
            Some("FAULT") => Err(Problem::new(
                "its MPS server has a fault",
                "end its clients, and the server recovers",
            )),
            _ => unchanged,
        }
    }

    /// Moves it out of the clients' reach, where root in any container could lift the limits with it.
    fn take_admin_socket(&self, record: &Record) -> Result<()> {
        let (from, to) = (self.pipe(PRIVILEGED), self.path("admin").join(PRIVILEGED));
        let deadline = Instant::now() + WAIT;
        while !socket::is_served(&to) {
            if !runs(record.process)? {
                return Err(self.why_ended(&record.spec));
            } else if Instant::now() > deadline {
                return Err(Problem::new(
                    "its MPS daemon does not listen",
                    self.see_log(),
                ));
            } else if socket::is_served(&from) && socket::is_served(self.pipe("control")) {
                fs::rename(&from, &to)
                    .cannot("move", &from)
                    .remedy(AS_ROOT)?;
            } else {
                sleep(POLL);
            }
        }
        Ok(())
    }

    fn why_ended(&self, spec: &Spec) -> Problem {
        let reason = self.last_words(&[]);
        // A program that does not know `-M` takes itself for the front end.
        if spec.is_multi_user && reason.contains("Cannot find MPS control daemon") {
            let cause = "this driver's MPS serves one user at a time, so pods of different users would hang on each other";
            let remedy =
                "install a newer driver, or set multiUser to false if all pods run as one user";
            return Problem::new(cause, remedy).with_kind(ErrorKind::Unsupported);
        }
        Problem::new(
            format!("its MPS daemon has ended: {reason}"),
            self.see_log(),
        )
    }

    pub(crate) fn is_running(&self) -> Result<bool> {
        runs(self.load()?.and_then(|record| record.process))
    }

    /// Ends it with any clients, and gives each GPU the compute mode that it had. Without a driver that
    /// answers, it ends all the same, and another call must restore the modes.
    pub fn stop(&self, driver: Result<&Driver>) -> Result<()> {
        if let Some(mut record) = self.load()? {
            self.root.check_reach()?;
            record.problem = Some(not_yet("is stopping"));
            self.save(&record)?;
            if let (Ok(driver), true) = (&driver, runs(record.process)?) {
                // One that does not answer is killed.
                let _ = Control {
                    daemon: self,
                    driver,
                }
                .ask("quit -t 2");
            }
            record
                .process
                .into_iter()
                .chain(record.orphaning)
                .try_for_each(kill_with_servers)?;
            let restored = driver.and_then(|driver| restore(record.modes, driver));
            restored.map_err(|problem| {
                problem
                    .within("its MPS daemon has ended, and its compute mode is yet to be restored")
            })?;
        }
        // The Operator's pod stops its daemons under running pods, which have these two mounted.
        let mounted = [self.pipe(""), self.shared_memory(&self.root.here)];
        for directory in mounted
            .into_iter()
            .filter(|_| !self.root.is_in_pod())
            .chain([self.path("")])
        {
            optional(fs::remove_dir_all(&directory))
                .cannot("remove", &directory)
                .remedy(AS_ROOT)?;
        }
        Ok(())
    }
}

fn restore(modes: BTreeMap<String, u32>, driver: &Driver) -> Result<()> {
    let (mut worker, deadline) = (Worker::of(driver)?, Instant::now() + NVML_TIMEOUT);
    for (uuid, mode) in modes {
        let new = Some(mode);
        match worker.ask(SwapComputeMode { uuid, new }, deadline) {
            // Only a reset brings that GPU back, which also resets its mode.
            Err(problem) if problem.kind == ErrorKind::FaultyGpu => {}
            restored => _ = restored?,
        }
    }
    Ok(())
}

fn runs(process: Option<ProcessId>) -> Result<bool> {
    process.map_or(Ok(false), |it| {
        Proc::here().is_running(it).remedy("mount /proc")
    })
}

/// Its process group, which has its servers, unless that is empty. The kernel gives no process the
/// number of a group that still has members.
fn group_of(daemon: ProcessId) -> Result<Option<Pid>> {
    let holder = Proc::here().process(daemon.pid).remedy("mount /proc")?;
    let group = daemon.pid.try_into().ok().and_then(Pid::from_raw);
    Ok(group.filter(|group| {
        holder.is_none_or(|it| it.id == daemon) && test_kill_process_group(*group).is_ok()
    }))
}

fn kill_with_servers(daemon: ProcessId) -> Result<()> {
    if let Some(group) = group_of(daemon)? {
        let _ = kill_process_group(group, Signal::KILL);
    }
    let deadline = Instant::now() + WAIT;
    while runs(Some(daemon))? {
        if Instant::now() > deadline {
            return Err(Problem::new(
                format!("its MPS daemon, process {}, does not end", daemon.pid),
                "see `dmesg | grep NVRM`, and reboot",
            ));
        }
        sleep(POLL);
    }
    Ok(())
}
