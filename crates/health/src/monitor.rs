//! Gathers what the sources say into the ledger, and publishes the result.

use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::time::{Duration, Instant};

use gpukit_model::config::DriverSettings;
use gpukit_model::{Problem, Result};
use gpukit_node::faults::Uptime;
use tokio::sync::watch;

use crate::follower::{Follower, Order};
use crate::kernel_log::{KernelLog, Record};
use crate::ledger::{ErrorCount, Ledger, Xid};
use crate::look::Look;
use crate::store::Store;
use crate::view::View;
use crate::worker::spawn;
use crate::{Options, Reading, Snapshot, Time, once};

/// How long a start waits for the driver. One that is slow or hangs must not hold up the caller.
const FIRST_LOOK: Duration = Duration::from_secs(2);
/// Under a flood, what comes within this of a write is stored together.
const WRITE_PAUSE: Duration = Duration::from_millis(250);
const MAX_BATCH: usize = 10_000;
const QUEUE: usize = 256;
const REFRESH_WAIT: Duration = Duration::from_secs(10);

pub(crate) enum Input {
    Record(Record),
    Xid(Xid, Uptime),
    Look(Box<Look>),
    LogFailed(Problem),
    /// The sender is dropped once all that came before has been published.
    Flush(Sender<()>),
    Stop,
}

/// What changes too often to be part of a [`Snapshot`].
#[derive(Debug, Clone, Default)]
pub struct Measurements {
    /// Empty unless the latest probe succeeded.
    pub readings: Vec<Reading>,
    /// When a probe last succeeded.
    pub probed: Option<Time>,
    pub errors: Vec<ErrorCount>,
}

/// Stops when it is dropped.
pub struct Monitor {
    snapshots: watch::Receiver<Snapshot>,
    measurements: watch::Receiver<Measurements>,
    inputs: SyncSender<Input>,
    orders: Sender<Order>,
}

impl Monitor {
    /// Blocks for at most about two seconds. Until the driver has answered or failed, snapshots
    /// list no device; the first that does holds the stored faults, the XIDs that were already in
    /// the kernel log, and a probe. A missing driver is no error: snapshots tell of it.
    pub fn start(options: Options) -> Result<Self> {
        let (snapshots_in, snapshots) = watch::channel(Snapshot::starting());
        let (measurements_in, measurements) = watch::channel(Measurements::default());
        let (inputs, received) = mpsc::sync_channel(QUEUE);
        let (orders, ordered) = mpsc::channel();
        let (first_look, looked) = mpsc::channel();
        let mut keeper = Keeper {
            store: Store::new(&options.state_folder),
            look: None,
            trouble_since: Time::now(),
            log_problem: None,
            first_look: Some(first_look),
            snapshots: snapshots_in,
            measurements: measurements_in,
            options,
        };
        let sources = inputs.clone();
        spawn("health", move || {
            // If a thread cannot be had, the closed channel of snapshots tells the caller.
            if keeper.start_sources(sources, ordered).is_ok() {
                keeper.run(&received);
            }
        })?;
        let _ = looked.recv_timeout(FIRST_LOOK);
        Ok(Self {
            snapshots,
            measurements,
            inputs,
            orders,
        })
    }

    /// A new snapshot may differ from the last in its events alone.
    pub fn subscribe(&self) -> watch::Receiver<Snapshot> {
        let mut snapshots = self.snapshots.clone();
        snapshots.mark_unchanged();
        snapshots
    }

    pub fn snapshot(&self) -> Snapshot {
        self.snapshots.borrow().clone()
    }

    pub fn measurements(&self) -> Measurements {
        self.measurements.borrow().clone()
    }

    /// Follows another driver from now on, if these settings differ.
    pub fn follow(&self, settings: DriverSettings) {
        let _ = self.orders.send(Order::Follow(settings));
    }

    /// Starts a look at the driver, and blocks until what others have stored is published.
    pub fn refresh(&self) {
        let _ = self.orders.send(Order::LookNow);
        let (sender, flushed) = mpsc::channel();
        let _ = self.inputs.send(Input::Flush(sender));
        let _ = flushed.recv_timeout(REFRESH_WAIT);
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        let _ = self.inputs.try_send(Input::Stop);
    }
}

struct Keeper {
    options: Options,
    store: Store,
    look: Option<Look>,
    trouble_since: Time,
    log_problem: Option<Problem>,
    /// Dropped when the first look is published.
    first_look: Option<Sender<()>>,
    snapshots: watch::Sender<Snapshot>,
    measurements: watch::Sender<Measurements>,
}

impl Keeper {
    fn start_sources(&mut self, inputs: SyncSender<Input>, orders: Receiver<Order>) -> Result<()> {
        let mut log = None;
        // The next update reports it if this one fails.
        let _ = self
            .store
            .update(|ledger| log = Some(once::enter_log(ledger, &self.options)));
        let follower = Follower::new(self.options.clone(), inputs.clone());
        spawn("driver", move || follower.run(&orders))?;
        match log.transpose() {
            Ok(Some(log)) => spawn("kernel-log", move || forward(log, &inputs))?,
            other => self.log_problem = other.err(),
        }
        Ok(())
    }

    fn run(&mut self, inputs: &Receiver<Input>) {
        let mut not_before = Instant::now();
        while let Ok(first) = inputs.recv() {
            let more = || {
                inputs
                    .recv_timeout(not_before.saturating_duration_since(Instant::now()))
                    .ok()
            };
            let batch: Vec<_> = std::iter::once(first)
                .chain(std::iter::from_fn(more))
                .take(MAX_BATCH)
                .collect();
            let mut trouble = self.look.as_ref().and_then(Look::trouble).cloned();
            let mut was_whole = self.look.as_ref().is_none_or(Look::is_whole);
            let stored = self.store.update(|ledger| {
                for input in &batch {
                    enter(ledger, input, self.options.quiet_period);
                    let Input::Look(look) = input else { continue };
                    if look.trouble() != trouble.as_ref() {
                        note_trouble(ledger, look.trouble());
                        trouble = look.trouble().cloned();
                    }
                    if std::mem::replace(&mut was_whole, look.is_whole()) && !was_whole {
                        self.trouble_since = Time::now();
                    }
                }
            });
            if stored != Ok(false) {
                not_before = Instant::now() + WRITE_PAUSE;
            }
            let mut waiting = Vec::new();
            for input in batch {
                match input {
                    Input::Look(look) => self.look = Some(*look),
                    Input::LogFailed(problem) => self.log_problem = Some(problem),
                    Input::Flush(sender) => waiting.push(sender),
                    Input::Stop => return,
                    Input::Record(_) | Input::Xid(..) => {}
                }
            }
            self.publish(stored.err());
            drop(waiting);
        }
    }

    fn publish(&mut self, store_problem: Option<Problem>) {
        let Some(look) = &self.look else {
            return;
        };
        let ledger = &self.store.ledger;
        self.measurements.send_modify(|measurements| {
            measurements.readings = look.readings().to_vec();
            measurements.errors = ledger.error_counts();
            if matches!(look.probe, Some(Ok(_))) {
                measurements.probed = Some(look.at.time());
            }
        });
        let store_problem =
            store_problem.map(|problem| problem.within("faults will not outlast a restart"));
        let warnings = self
            .log_problem
            .iter()
            .cloned()
            .chain(store_problem)
            .collect();
        let view = View {
            ledger,
            look,
            trouble_since: self.trouble_since,
            filter: &self.options.xids,
        };
        let snapshot = view.snapshot(warnings);
        self.snapshots
            .send_if_modified(|old| std::mem::replace(old, snapshot) != *old);
        self.first_look = None;
    }
}

fn enter(ledger: &mut Ledger, input: &Input, quiet: Duration) {
    match input {
        Input::Record(record) => ledger.enter_record(record, quiet),
        Input::Xid(xid, at) => ledger.enter_xid(xid, *at, quiet),
        Input::Look(look) => ledger.enter_look(look, quiet),
        Input::LogFailed(_) | Input::Flush(_) | Input::Stop => {}
    }
}

fn note_trouble(ledger: &mut Ledger, trouble: Option<&Problem>) {
    let message = trouble.map_or("the driver answers", |problem| &problem.cause);
    ledger.note(None, Time::now(), message.to_owned());
}

fn forward(mut log: KernelLog, inputs: &SyncSender<Input>) {
    loop {
        match log.next_record() {
            Ok(Some(record)) => {
                // The log's own clock drifts from ours as the months go by.
                let record = Record {
                    at: Uptime::now(),
                    ..record
                };
                if inputs.send(Input::Record(record)).is_err() {
                    return;
                }
            }
            Ok(None) => log.wait(),
            Err(problem) => {
                let _ = inputs.send(Input::LogFailed(problem));
                return;
            }
        }
    }
}
