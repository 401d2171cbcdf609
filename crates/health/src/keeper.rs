//! The monitor's thread: gathers what the sources say into the ledger, and publishes the result.

use std::sync::mpsc::{Receiver, Sender, SyncSender};
use std::time::{Duration, Instant};

use gpukit_model::{Problem, Result};
use gpukit_node::faults::Uptime;
use tokio::sync::watch;

use crate::catalogue::NO_DETAILS;
use crate::kernel_log::{KernelLog, Record};
use crate::ledger::{Ledger, Xid};
use crate::look::Look;
use crate::monitor::Input;
use crate::records::Records;
use crate::view::View;
use crate::worker::spawn;
use crate::{Measurements, Options, Snapshot, Time, once};

/// Under a flood, what comes within this of a write is stored together.
const WRITE_PAUSE: Duration = Duration::from_millis(250);
const MAX_BATCH: usize = 10_000;

/// How far the kernel log has been read.
enum Log {
    /// It waits for the ledger, which says where to go on.
    Unread,
    Followed,
    /// It is tried again with each look.
    Failed(Problem),
}

pub(crate) struct Keeper {
    options: Options,
    records: Records,
    inputs: SyncSender<Input>,
    look: Option<Look>,
    trouble_since: Time,
    log: Log,
    snapshots: watch::Sender<Snapshot>,
    measurements: watch::Sender<Measurements>,
}

impl Keeper {
    pub(crate) fn new(
        options: Options,
        inputs: SyncSender<Input>,
        snapshots: watch::Sender<Snapshot>,
        measurements: watch::Sender<Measurements>,
    ) -> Self {
        Self {
            records: Records::new(&options.directories),
            options,
            inputs,
            look: None,
            trouble_since: Time::now(),
            log: Log::Unread,
            snapshots,
            measurements,
        }
    }

    /// Makes the state directory, and enters the kernel log before NVML can tell of the same XIDs.
    pub(crate) fn prepare(&mut self) {
        // The next update reports it if this one fails.
        let _ = self.update(&[]);
    }

    /// `first_look` is dropped when the first look is published.
    pub(crate) fn run(&mut self, inputs: &Receiver<Input>, first_look: Sender<()>) {
        let mut first_look = Some(first_look);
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
            let stored = self.update(&batch);
            if stored != Ok(false) {
                not_before = Instant::now() + WRITE_PAUSE;
            }
            let mut waiting = Vec::new();
            for input in batch {
                match input {
                    Input::Look(look) => {
                        if self.look.as_ref().is_none_or(Look::is_whole) && !look.is_whole() {
                            self.trouble_since = Time::now();
                        }
                        self.look = Some(*look);
                        waiting.extend(first_look.take());
                    }
                    Input::LogFailed(problem) => self.log = Log::Failed(problem),
                    Input::Flush(sender) => waiting.push(sender),
                    Input::Stop => return,
                    Input::Record(_) | Input::Xid(..) => {}
                }
            }
            self.publish(stored.err());
            drop(waiting);
        }
    }

    fn update(&mut self, batch: &[Input]) -> Result<bool> {
        let Self {
            options,
            log,
            inputs,
            ..
        } = self;
        let quiet = options.quiet_period;
        let mut trouble = self.look.as_ref().and_then(Look::trouble);
        self.records.update(|store| {
            let is_due = match log {
                Log::Unread => store.is_loaded(),
                Log::Followed => false,
                Log::Failed(_) => batch.iter().any(|input| matches!(input, Input::Look(_))),
            };
            let ledger = &mut store.ledger;
            if is_due {
                if matches!(log, Log::Unread) {
                    ledger.forget_exceptions(&options.program);
                }
                *log = follow_log(ledger, options, inputs)
                    .map_or_else(Log::Failed, |()| Log::Followed);
            }
            ledger.enter_exceptions(&options.program, &options.xids);
            for input in batch {
                match input {
                    Input::Record(record) => ledger.enter_record(record, quiet),
                    Input::Xid(xid, at) if matches!(log, Log::Failed(_)) => {
                        let text = NO_DETAILS.to_owned();
                        ledger.enter_xid(
                            &Xid {
                                text,
                                ..xid.clone()
                            },
                            *at,
                            quiet,
                        );
                    }
                    Input::Xid(xid, at) => ledger.enter_xid(xid, *at, quiet),
                    Input::Look(look) => {
                        ledger.enter_look(look, quiet);
                        if std::mem::replace(&mut trouble, look.trouble()) != trouble {
                            let message = trouble.map_or("the driver answers", |why| &why.cause);
                            ledger.note(None, Time::now(), message.to_owned());
                        }
                    }
                    Input::LogFailed(_) | Input::Flush(_) | Input::Stop => {}
                }
            }
        })
    }

    fn publish(&self, store_problem: Option<Problem>) {
        let Some(look) = &self.look else {
            return;
        };
        self.measurements.send_modify(|measurements| {
            measurements.readings = look.readings().to_vec();
            measurements.errors = self.records.own.ledger.error_counts();
            if matches!(look.probe, Some(Ok(_))) {
                measurements.probed = Some(look.at.time());
            }
        });
        // The view gives the warning for a ledger that is in doubt.
        let store_problem = store_problem
            .filter(|problem| self.records.doubt().as_ref() != Some(problem))
            .map(|problem| {
                problem.within(
                    "new faults cannot be stored, so containers are not kept from those GPUs",
                )
            });
        let log_problem = match &self.log {
            Log::Failed(problem) => Some(problem.clone()),
            Log::Unread | Log::Followed => None,
        };
        let view = View {
            records: &self.records,
            look,
            trouble_since: self.trouble_since,
            filters: std::slice::from_ref(&self.options.xids),
        };
        let snapshot = view.snapshot(log_problem.into_iter().chain(store_problem).collect());
        self.snapshots
            .send_if_modified(|old| std::mem::replace(old, snapshot) != *old);
    }
}

/// Enters what the kernel log holds, and starts a thread that sends what follows.
fn follow_log(ledger: &mut Ledger, options: &Options, inputs: &SyncSender<Input>) -> Result<()> {
    let (log, inputs) = (once::enter_log(ledger, options)?, inputs.clone());
    spawn("kernel-log", move || forward(log, &inputs))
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
