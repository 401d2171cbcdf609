//! The thread that enters a monitor's inputs into the ledger, and publishes the result.

use std::sync::mpsc::{Receiver, Sender, SyncSender};
use std::time::{Duration, Instant};

use gpukit_model::{Problem, Result};
use gpukit_node::faults::{Time, Uptime};
use gpukit_node::rdma::Rdma;
use gpukit_nvml::Reading;
use tokio::sync::watch;

use super::input::{Input, spawn};
use crate::catalogue::NO_DETAILS;
use crate::config::HealthConfig;
use crate::kernel_log::KernelLog;
use crate::ledger::{ErrorCount, Ledger};
use crate::ledgers::Ledgers;
use crate::probe::Probe;
use crate::snapshot::Snapshot;
use crate::view::{LatestXid, View};

/// The shortest time between two writes. What arrives meanwhile is stored in one batch.
const WRITE_PAUSE: Duration = Duration::from_millis(250);
const MAX_BATCH: usize = 10_000;

/// What changes too often to be part of a [`Snapshot`].
#[derive(Debug, Clone, Default)]
pub struct Measurements {
    /// Empty unless the latest probe succeeded.
    pub readings: Vec<Reading>,
    /// When a probe last succeeded.
    pub probed: Option<Time>,
    pub errors: Vec<ErrorCount>,
    pub xids: Vec<LatestXid>,
    pub rdma: Option<Rdma>,
    pub expected_gpus: Option<u16>,
}

/// How far the kernel log has been read.
enum Log {
    /// The ledger, which holds the position in the log, has not been read yet.
    Unread,
    Followed,
    /// It is tried again with each probe.
    Failed(Problem),
}

pub(super) struct Recorder {
    config: HealthConfig,
    ledgers: Ledgers,
    inputs: SyncSender<Input>,
    probe: Option<Probe>,
    failing_since: Time,
    log: Log,
    snapshots: watch::Sender<Snapshot>,
    measurements: watch::Sender<Measurements>,
}

impl Recorder {
    pub(super) fn new(
        config: HealthConfig,
        inputs: SyncSender<Input>,
        snapshots: watch::Sender<Snapshot>,
        measurements: watch::Sender<Measurements>,
    ) -> Self {
        Self {
            ledgers: Ledgers::new(&config.directories),
            config,
            inputs,
            probe: None,
            failing_since: Time::now(),
            log: Log::Unread,
            snapshots,
            measurements,
        }
    }

    /// Makes the state directory, and enters the kernel log before NVML can report the same XIDs.
    pub(super) fn prepare(&mut self) {
        // The next update reports it if this one fails.
        let _ = self.update(&[]);
    }

    /// `first_probe` is dropped when the first probe is published.
    pub(super) fn run(&mut self, inputs: &Receiver<Input>, first_probe: Sender<()>) {
        let mut first_probe = Some(first_probe);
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
            for input in &batch {
                if let Input::Filter(filter) = input {
                    self.config.xids = filter.clone();
                }
            }
            let stored = self.update(&batch);
            if stored != Ok(false) {
                not_before = Instant::now() + WRITE_PAUSE;
            }
            let mut waiting = Vec::new();
            for input in batch {
                match input {
                    Input::Probe(probe) => {
                        if self.probe.as_ref().is_none_or(Probe::is_complete)
                            && !probe.is_complete()
                        {
                            self.failing_since = Time::now();
                        }
                        self.probe = Some(*probe);
                        waiting.extend(first_probe.take());
                    }
                    Input::LogFailed(problem) => self.log = Log::Failed(problem),
                    Input::Flush(sender) => waiting.push(sender),
                    Input::Stop => return,
                    Input::Record(_) | Input::Xid(..) | Input::Filter(_) => {}
                }
            }
            self.publish(stored.err());
            drop(waiting);
        }
    }

    /// Tells whether the ledger's file was written.
    fn update(&mut self, batch: &[Input]) -> Result<bool> {
        let (config, log, inputs) = (&self.config, &mut self.log, &self.inputs);
        let quiet = config.quiet_period;
        let mut problem = self.probe.as_ref().and_then(Probe::problem);
        self.ledgers.update(|store| {
            let is_due = match log {
                Log::Unread => store.is_loaded(),
                Log::Followed => false,
                Log::Failed(_) => batch.iter().any(|input| matches!(input, Input::Probe(_))),
            };
            let ledger = &mut store.ledger;
            if is_due {
                if matches!(log, Log::Unread) {
                    ledger.forget_exceptions(&config.program);
                }
                *log =
                    follow_log(ledger, config, inputs).map_or_else(Log::Failed, |()| Log::Followed);
            }
            ledger.enter_exceptions(&config.program, &config.xids);
            for input in batch {
                match input {
                    Input::Record(record) => ledger.enter_record(record, quiet),
                    Input::Xid(xid, at) => {
                        let mut xid = xid.clone();
                        if matches!(log, Log::Failed(_)) {
                            NO_DETAILS.clone_into(&mut xid.text);
                        }
                        ledger.enter_xid(&xid, *at, quiet);
                    }
                    Input::Probe(probe) => {
                        ledger.enter_probe(probe, quiet);
                        if std::mem::replace(&mut problem, probe.problem()) != problem {
                            let message = problem.map_or("the driver answers", |why| &why.cause);
                            ledger.note(None, Time::now(), message.to_owned());
                        }
                    }
                    Input::LogFailed(_) | Input::Filter(_) | Input::Flush(_) | Input::Stop => {}
                }
            }
        })
    }

    fn publish(&self, store_problem: Option<Problem>) {
        let Some(probe) = &self.probe else {
            return;
        };
        let view = View {
            ledgers: &self.ledgers,
            probe,
            failing_since: self.failing_since,
            expected_gpus: self.config.expected_gpus,
            filters: std::slice::from_ref(&self.config.xids),
        };
        self.measurements.send_modify(|measurements| {
            (measurements.rdma, measurements.expected_gpus) =
                (probe.rdma.clone(), view.expected_gpus);
            measurements.xids = view.latest_xids();
            measurements.readings = probe.readings().to_vec();
            measurements.errors = self.ledgers.own.ledger.error_counts();
            if matches!(probe.sensors, Some(Ok(_))) {
                measurements.probed = Some(probe.at.time());
            }
        });
        // The view already warns of a ledger that cannot be read.
        let store_problem = store_problem
            .filter(|problem| self.ledgers.why_unknown().as_ref() != Some(problem))
            .map(|problem| {
                problem.within(
                    "new faults cannot be stored, so containers are not kept from those GPUs",
                )
            });
        let log_problem = match &self.log {
            Log::Failed(problem) => Some(problem.clone()),
            Log::Unread | Log::Followed => None,
        };
        let snapshot = view.snapshot(log_problem.into_iter().chain(store_problem).collect());
        self.snapshots
            .send_if_modified(|old| std::mem::replace(old, snapshot) != *old);
    }
}

/// Enters what the kernel log holds, and starts a thread that sends what follows.
fn follow_log(
    ledger: &mut Ledger,
    config: &HealthConfig,
    inputs: &SyncSender<Input>,
) -> Result<()> {
    let (log, inputs) = (ledger.enter_log(config.quiet_period)?, inputs.clone());
    spawn("kernel-log", move || forward(log, &inputs))
}

fn forward(mut log: KernelLog, inputs: &SyncSender<Input>) {
    loop {
        match log.next_record() {
            Ok(Some(mut record)) => {
                // The log's own clock drifts from ours as the months go by.
                record.at = Uptime::now();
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
