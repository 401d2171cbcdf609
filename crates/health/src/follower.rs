//! Follows the driver as it comes, changes and goes, and has it probed. All that can hang is here,
//! on a thread that nothing else waits for.

use std::fs::File;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

use gpukit_discover::{Search, roots};
use gpukit_grant::cache::{self, Discovery};
use gpukit_model::inventory::DriverSettings;
use gpukit_model::{Problem, Result};
use gpukit_node::faults::Uptime;
use gpukit_node::fingerprint::Fingerprint;

use crate::look::{self, Look, Unlisted};
use crate::monitor::Input;
use crate::reading::Reading;
use crate::worker::{self, Worker};
use crate::{Options, release};

/// How often to see whether the driver has changed, which wakes no GPU.
const GLANCE: Duration = Duration::from_secs(5);
/// A discovery that hangs may leave a process that cannot be killed, so tries get rarer.
const LONGEST_RETRY: Duration = Duration::from_secs(5 * 60);

pub(crate) enum Order {
    LookNow,
    Follow(DriverSettings),
}

struct Driver {
    discovery: Discovery,
    unlisted: Vec<Unlisted>,
    /// The GPUs that did not answer when the inventory was last checked against a probe.
    silent: Vec<String>,
}

pub(crate) struct Follower {
    options: Options,
    inputs: SyncSender<Input>,
    driver: Option<Driver>,
    /// Why discovery failed although the driver is there, when, and how long to leave it alone.
    failure: Option<(Problem, Instant, Duration)>,
    worker: Option<Worker>,
    /// A worker that was killed and has not ended. No other is started beside it.
    stuck: Option<Worker>,
    hold: Option<File>,
    released: bool,
    is_first_look: bool,
}

impl Follower {
    pub(crate) fn new(options: Options, inputs: SyncSender<Input>) -> Self {
        Self {
            options,
            inputs,
            driver: None,
            failure: None,
            worker: None,
            stuck: None,
            hold: None,
            released: false,
            is_first_look: true,
        }
    }

    /// Runs until nobody can give orders any more.
    pub(crate) fn run(mut self, orders: &Receiver<Order>) {
        let mut due = Uptime::now();
        loop {
            if Uptime::now() >= due || self.has_news() {
                let look = self.look();
                due = Uptime::now().plus(self.options.probe_interval);
                if self.inputs.send(Input::Look(Box::new(look))).is_err() {
                    return;
                }
            }
            match orders.recv_timeout(due.0.saturating_sub(Uptime::now().0).min(GLANCE)) {
                Ok(Order::LookNow) => (due, self.failure) = (Uptime::now(), None),
                Ok(Order::Follow(settings)) if settings != self.options.driver => {
                    self.options.driver = settings;
                    (due, self.failure, self.driver) = (Uptime::now(), None, None);
                    self.stop_worker();
                }
                Ok(Order::Follow(_)) | Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn has_news(&self) -> bool {
        !self.driver_is_current()
            || self.stuck.is_some()
            || release::is_released(&self.options.directories.own) == Some(!self.released)
    }

    fn driver_is_current(&self) -> bool {
        (self.driver.as_ref()).is_some_and(|driver| driver.discovery.fingerprint.change().is_none())
    }

    fn look(&mut self) -> Look {
        let directory = &self.options.directories.own;
        self.hold = self.hold.take().or_else(|| release::hold_driver(directory));
        self.released = release::is_released(directory).unwrap_or(self.released);
        if !self.driver_is_current() {
            self.driver = None;
        }
        if self.released || self.driver.is_none() {
            self.stop_worker();
        }
        self.stuck.take_if(Worker::has_ended);

        let mut driver = self.driver.take().map_or_else(|| self.discover(), Ok);
        let at = Uptime::now();
        let probe =
            (driver.as_mut().ok().filter(|_| !self.released)).map(|driver| self.probe(driver));
        if self.worker.is_none() && self.stuck.is_none() {
            self.hold = None;
        }
        let inventory = (driver
            .as_ref()
            .map(|driver| driver.discovery.inventory.clone()))
        .map_err(Clone::clone);
        self.driver = driver.ok();
        Look {
            at,
            unlisted: self
                .driver
                .iter()
                .flat_map(|driver| driver.unlisted.clone())
                .collect(),
            probe,
            released: self.released,
            ..Look::without_probe(inventory)
        }
    }

    fn discover(&mut self) -> Result<Driver> {
        let settings = &self.options.driver;
        // Discovery loads a host's modules. That is right at boot, and wrong after an unload.
        let may_load = std::mem::take(&mut self.is_first_look) && !self.released;
        let mut search = Search::new(settings.clone());
        search.prepare = may_load;
        if let (_, Err(unavailable)) = roots::locate(&search, &mut Fingerprint::default()) {
            self.failure = None;
            return Err(unavailable.problem);
        }
        let discovery = match (cache::current(settings), &self.failure) {
            (Some(discovery), _) => discovery,
            (None, _) if self.released => {
                let cause = "the driver has changed while it is released";
                return Err(Problem::new(cause, "run `gpukit health resume`"));
            }
            (None, Some((problem, when, pause))) if when.elapsed() < *pause => {
                return Err(problem.clone());
            }
            (None, earlier) => {
                let pause = earlier
                    .as_ref()
                    .map_or(GLANCE.min(self.options.probe_interval), |(.., pause)| {
                        *pause * 2
                    });
                cache::load(settings)
                    .map_err(|unavailable| unavailable.problem)
                    .inspect_err(|problem| {
                        self.failure =
                            Some((problem.clone(), Instant::now(), pause.min(LONGEST_RETRY)));
                    })?
            }
        };
        self.failure = None;
        let unlisted = look::unlisted(&discovery.inventory)?;
        let silent = unlisted.iter().map(|gpu| gpu.address.clone()).collect();
        Ok(Driver {
            discovery,
            unlisted,
            silent,
        })
    }

    fn probe(&mut self, driver: &mut Driver) -> Result<Vec<Reading>> {
        let addresses = look::addresses(&driver.discovery.inventory, &driver.unlisted);
        let readings = self
            .ask_worker(addresses)
            .inspect_err(|_| self.stop_worker())?;
        // A listed GPU that only we may not open must stay in the inventory, for the shim's sake.
        let is_unlisted = |address: &str| driver.unlisted.iter().any(|gpu| gpu.address == *address);
        let silent = readings.iter().filter(|reading| {
            reading.failure.is_some() || (reading.forbidden && is_unlisted(&reading.pci_bus_id))
        });
        let mut silent: Vec<_> = silent.map(|reading| reading.pci_bus_id.clone()).collect();
        silent.sort();
        // The fingerprint cannot tell that a GPU was lost or is back, so the shim must be told. If
        // NVML no longer starts, the old inventory and the old worker still serve the other GPUs.
        if silent != driver.silent {
            let one_is_back = driver.silent.iter().any(|gpu| !silent.contains(gpu));
            if one_is_back {
                // A new one listens to the GPU that is back.
                self.stop_worker();
            }
            if let Ok(discovery) = cache::refresh(&self.options.driver) {
                driver.unlisted = look::unlisted(&discovery.inventory)?;
                driver.discovery = discovery;
            } else if one_is_back {
                // The next probe tries again.
                return Ok(readings);
            }
            driver.silent = silent;
        }
        Ok(readings)
    }

    fn ask_worker(&mut self, addresses: Vec<String>) -> Result<Vec<Reading>> {
        if self.stuck.is_some() {
            return Err(worker::hangs());
        }
        let deadline = Instant::now() + self.options.driver.timeout;
        self.worker.take_if(Worker::has_ended);
        if let Some(worker) = &mut self.worker {
            return worker.probe(addresses, deadline);
        }
        let inputs = self.inputs.clone();
        let on_xid = move |xid| _ = inputs.send(Input::Xid(xid, Uptime::now()));
        let worker = self
            .worker
            .insert(Worker::start(&self.options.driver, on_xid)?);
        worker.listen(deadline)?;
        worker.probe(addresses, deadline)
    }

    fn stop_worker(&mut self) {
        if let Some(mut worker) = self.worker.take() {
            // Closing the GPUs can take seconds, and must not be taken for a hang.
            let deadline = Instant::now() + self.options.driver.timeout;
            while !worker.kill() {
                if Instant::now() >= deadline {
                    self.stuck = Some(worker);
                    return;
                }
            }
        }
    }
}
