//! The thread that probes the GPUs, and follows the driver as it is loaded, changed and unloaded.
//! Everything that can be slow is here, and no other thread waits for it.

use std::fs::File;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

use gpukit_discover::{Search, locate};
use gpukit_grant::cache::{self, Discovery};
use gpukit_model::inventory::{DriverSettings, Gpu};
use gpukit_model::platform::Platform;
use gpukit_model::{ErrorKind, Problem, Result};
use gpukit_node::faults::Uptime;
use gpukit_node::fingerprint::Fingerprint;
use gpukit_nvml::{DriverLibrary, KernelGpu, ReadCounters, ReadUsage, Reading, WatchXids, Worker};
use tokio::sync::watch;

use super::input::{Input, spawn};
use super::telemetry::{Backoff, Telemetry, unless_paused};
use crate::config::HealthConfig;
use crate::kernel_log::{Source, Xid};
use crate::probe::{self, Probe};
use crate::release;

/// How often to check the driver's fingerprint, which wakes no GPU.
const POLL_INTERVAL: Duration = Duration::from_secs(5);
/// A discovery that hangs may leave a process that cannot be killed, so retries back off to this.
const MAX_BACKOFF: Duration = Duration::from_secs(5 * 60);

pub(super) enum Command {
    ProbeNow,
    StartTelemetry,
    Follow(DriverSettings),
}

struct Driver {
    library: DriverLibrary,
    discovery: Discovery,
    unlisted: Vec<KernelGpu>,
    /// The GPUs that did not answer when the inventory was last compared with a probe.
    silent: Vec<String>,
}

pub(super) struct Prober {
    config: HealthConfig,
    inputs: SyncSender<Input>,
    telemetry: watch::Sender<Option<Telemetry>>,
    driver: Option<Driver>,
    /// A discovery that failed although the driver is there.
    backoff: Option<Backoff>,
    /// When a doubtful inventory was last made again, and the pause before the next time.
    renewal: Option<(Instant, Duration)>,
    /// For the usage and for the counters. `None` until telemetry is asked for.
    pauses: Option<[Option<Backoff>; 2]>,
    worker: Option<Worker>,
    /// A worker that was killed and has not ended. While there is one, no other is started.
    stuck: Option<Worker>,
    /// Held while there is a worker. See [`mod@release`].
    driver_lock: Option<File>,
    released: bool,
    is_first_probe: bool,
}

impl Prober {
    pub(super) fn new(
        config: HealthConfig,
        inputs: SyncSender<Input>,
        telemetry: watch::Sender<Option<Telemetry>>,
    ) -> Self {
        Self {
            config,
            inputs,
            telemetry,
            driver: None,
            backoff: None,
            renewal: None,
            pauses: None,
            worker: None,
            stuck: None,
            driver_lock: None,
            released: false,
            is_first_probe: true,
        }
    }

    /// Runs until the monitor is dropped.
    pub(super) fn run(mut self, commands: &Receiver<Command>) {
        let mut due = Instant::now();
        loop {
            if Instant::now() >= due || self.needs_early_probe() {
                let probe = Box::new(self.probe());
                due = Instant::now() + self.config.probe_interval;
                let has_answered = matches!(probe.sensors, Some(Ok(_)));
                if self.inputs.send(Input::Probe(probe)).is_err() {
                    return;
                }
                if let Some(mut pauses) = self.pauses.take() {
                    let had_worker = self.worker.is_some();
                    let telemetry = (has_answered && had_worker)
                        .then(|| self.read_telemetry(&mut pauses))
                        .flatten();
                    self.pauses = Some(pauses);
                    self.telemetry
                        .send_replace(Some(telemetry.unwrap_or_default()));
                    // A reading that fails ends the worker, and only a probe starts its XIDs again.
                    if had_worker && self.worker.is_none() {
                        due = Instant::now();
                    }
                }
            }
            let wait = due.saturating_duration_since(Instant::now());
            match commands.recv_timeout(wait.min(POLL_INTERVAL)) {
                Ok(Command::ProbeNow) => {
                    (due, self.backoff, self.renewal) = (Instant::now(), None, None);
                }
                Ok(Command::StartTelemetry) if self.pauses.is_none() => {
                    (due, self.pauses) = (Instant::now(), Some(Default::default()));
                }
                Ok(Command::Follow(settings)) if settings != self.config.driver => {
                    self.config.driver = settings;
                    (due, self.backoff, self.driver) = (Instant::now(), None, None);
                }
                Ok(Command::Follow(_) | Command::StartTelemetry)
                | Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn needs_early_probe(&self) -> bool {
        !self.driver.as_ref().is_some_and(Driver::is_current)
            || self.stuck.is_some()
            || release::is_released(&self.config.directories.own) == Some(!self.released)
    }

    fn probe(&mut self) -> Probe {
        let directory = &self.config.directories.own;
        self.driver_lock = (self.driver_lock.take()).or_else(|| release::lock_driver(directory));
        self.released = release::is_released(directory).unwrap_or(self.released);
        self.stuck.take_if(Worker::has_ended);

        // Another process may have replaced an inventory that has a fault.
        let is_whole = |it: &Driver| it.discovery.inventory.driver.fault.is_none();
        let driver = (self.driver.take()).filter(|it| it.is_current() && is_whole(it));
        let probe = match driver.map_or_else(|| self.discover(), Ok) {
            Err(problem) => Probe::new(Err(problem)),
            Ok(mut driver) => {
                let at = Uptime::now();
                let sensors = (!self.released).then(|| self.read_sensors(&mut driver));
                let driver = self.driver.insert(driver);
                Probe {
                    at,
                    unlisted: driver.unlisted.clone(),
                    sensors,
                    ..Probe::new(Ok(driver.discovery.inventory.clone()))
                }
            }
        };
        self.renew_if_doubtful(&probe);
        if self.released {
            self.stop_worker();
        }
        if self.worker.is_none() && self.stuck.is_none() {
            self.driver_lock = None;
        }
        let released = self.released;
        Probe { released, ..probe }
    }

    /// The fingerprint does not show that Windows has changed its driver or its GPUs, nor that CUDA
    /// can describe Jetson's GPU again.
    fn renew_if_doubtful(&mut self, probe: &Probe) {
        let has_failed = probe.problem().is_some();
        let is_doubtful = probe.inventory.iter().any(|it| {
            it.driver.fault.is_some() || (has_failed && it.driver.platform == Platform::Wsl2)
        });
        if !is_doubtful {
            self.renewal.take_if(|_| !has_failed);
            return;
        }
        let is_paused = self
            .renewal
            .is_some_and(|(since, pause)| since.elapsed() < pause);
        if is_paused || self.released || self.stuck.is_some() {
            return;
        }
        if cache::refresh(&self.config.driver).is_ok() {
            self.driver = None;
        }
        let pause = self.next_pause(self.renewal.map(|(_, pause)| pause));
        self.renewal = Some((Instant::now(), pause));
    }

    /// How long to wait before the next discovery, given the last such pause.
    fn next_pause(&self, last: Option<Duration>) -> Duration {
        match last {
            Some(pause) => MAX_BACKOFF.min(pause * 2),
            None => POLL_INTERVAL.min(self.config.probe_interval),
        }
    }

    fn discover(&mut self) -> Result<Driver> {
        // It has the NVML of the driver that was there before.
        self.stop_worker();
        let mut search = Search::new(self.config.driver.clone());
        // Loading the host's modules is right at boot, but would undo an administrator's unload.
        search.prepare = std::mem::take(&mut self.is_first_probe) && !self.released;
        let (_, located) = locate(&search, &mut Fingerprint::default());
        self.backoff.take_if(|_| located.is_err());
        let library = located.map_err(|why| why.problem)?.library();
        let discovery = cache::current(&search.settings).map_or_else(|| self.renew_cache(), Ok)?;
        self.backoff = None;
        let unlisted = self.with_worker(&library, |worker, deadline| {
            probe::unlisted(&discovery.inventory, worker, deadline)
        })?;
        Ok(Driver {
            library,
            discovery,
            silent: unlisted.iter().map(|gpu| gpu.pci_bus_id.clone()).collect(),
            unlisted,
        })
    }

    fn renew_cache(&mut self) -> Result<Discovery> {
        if self.released {
            let cause = "the driver has changed while it is released";
            let problem = Problem::new(cause, "run `gpukit health resume`");
            return Err(problem.with_kind(ErrorKind::DriverUnavailable));
        }
        let period = match &self.backoff {
            Some(last) if last.since.elapsed() < last.period => return Err(last.problem.clone()),
            last => self.next_pause(last.as_ref().map(|last| last.period)),
        };
        cache::load(&self.config.driver).map_err(|unavailable| {
            self.backoff = Some(Backoff {
                problem: unavailable.problem.clone(),
                since: Instant::now(),
                period,
            });
            unavailable.problem
        })
    }

    fn read_sensors(&mut self, driver: &mut Driver) -> Result<Vec<Reading>> {
        if driver.discovery.inventory.driver.nvml.is_none() {
            self.stop_worker();
            return Ok(Vec::new());
        }
        let inputs = self.inputs.clone();
        let readings = self.with_worker(&driver.library, |worker, deadline| {
            watch_xids(worker, inputs, deadline)?;
            probe::read_sensors(
                &driver.discovery.inventory,
                &driver.unlisted,
                worker,
                deadline,
            )
        })?;
        // A GPU in the inventory that only this process may not open stays there, for the shim.
        let is_unlisted = |at: &str| driver.unlisted.iter().any(|gpu| gpu.pci_bus_id == at);
        let silent = readings.iter().filter(|reading| {
            reading.failure.is_some() || (reading.forbidden && is_unlisted(&reading.pci_bus_id))
        });
        let mut silent: Vec<_> = silent.map(|reading| reading.pci_bus_id.clone()).collect();
        silent.sort();
        let has_new_mode = |gpu: &Gpu| {
            let mut own = readings.iter().filter(|it| it.pci_bus_id == gpu.pci_bus_id);
            own.any(|reading| reading.mig_enabled == Some(!gpu.mig_enabled))
        };
        if silent == driver.silent && !driver.discovery.inventory.gpus.iter().any(has_new_mode) {
            return Ok(readings);
        }
        // The fingerprint does not show that a GPU was lost or is back, nor the MIG mode of a GPU
        // without instances, so the cache is renewed here.
        // If NVML no longer starts, the old inventory and the old worker still serve the other GPUs.
        let one_is_back = driver.silent.iter().any(|gpu| !silent.contains(gpu));
        if one_is_back {
            // Only a new worker gets the events of that GPU.
            self.stop_worker();
        }
        if let Ok(discovery) = cache::refresh(&self.config.driver) {
            driver.unlisted = self.with_worker(&driver.library, |worker, deadline| {
                probe::unlisted(&discovery.inventory, worker, deadline)
            })?;
            driver.discovery = discovery;
        } else if one_is_back {
            // The next probe tries again.
            return Ok(readings);
        }
        driver.silent = silent;
        Ok(readings)
    }

    fn read_telemetry(
        &mut self,
        [for_usage, for_counters]: &mut [Option<Backoff>; 2],
    ) -> Option<Telemetry> {
        let driver = self.driver.as_ref()?;
        let (library, inventory) = (driver.library.clone(), &driver.discovery.inventory);
        let window = self.config.probe_interval.max(probe::MIN_USAGE_WINDOW);
        let (usage, counters) = (
            ReadUsage::new(inventory, window),
            ReadCounters::new(inventory),
        );
        let interval = self.config.probe_interval;
        let usage = unless_paused(for_usage, interval, || {
            self.with_worker(&library, |worker, deadline| worker.ask(usage, deadline))
        });
        // The next worker is the probe's to start.
        let counters = match self.worker {
            Some(_) => unless_paused(for_counters, interval, || {
                self.with_worker(&library, |worker, deadline| worker.ask(counters, deadline))
            }),
            None => Ok(Vec::new()),
        };
        let problems = [usage.as_ref().err(), counters.as_ref().err()];
        Some(Telemetry {
            problems: problems.into_iter().flatten().cloned().collect(),
            usage: usage.unwrap_or_default(),
            counters: counters.unwrap_or_default(),
        })
    }

    /// Starts a worker if there is none, and stops it if `ask` fails.
    fn with_worker<T>(
        &mut self,
        library: &DriverLibrary,
        ask: impl FnOnce(&mut Worker, Instant) -> Result<T>,
    ) -> Result<T> {
        if self.stuck.is_some() {
            return Err(gpukit_nvml::hung());
        }
        self.worker.take_if(Worker::has_ended);
        let worker = match &mut self.worker {
            Some(worker) => worker,
            none => none.insert(Worker::start(library)?),
        };
        ask(worker, Instant::now() + self.config.driver.timeout).inspect_err(|_| self.stop_worker())
    }

    fn stop_worker(&mut self) {
        if let Some(mut worker) = self.worker.take()
            && !worker.stop(Instant::now() + self.config.driver.timeout)
        {
            self.stuck = Some(worker);
        }
    }
}

impl Driver {
    fn is_current(&self) -> bool {
        self.discovery.fingerprint.change().is_none()
    }
}

/// Has the worker's XID events sent to the recorder, unless they already are.
fn watch_xids(worker: &mut Worker, inputs: SyncSender<Input>, deadline: Instant) -> Result<()> {
    let Some(events) = worker.take_xids() else {
        return Ok(());
    };
    let source = Source::new_listener();
    spawn("nvml-xids", move || {
        for event in events {
            let xid = Xid {
                address: event.pci_bus_id,
                instance: event.instance,
                code: event.code,
                text: String::new(),
                source,
            };
            let _ = inputs.send(Input::Xid(xid, Uptime::now()));
        }
    })?;
    worker.ask(WatchXids, deadline)
}
