//! What can be done without a monitor.

use std::collections::BTreeSet;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use gpukit_grant::cache;
use gpukit_model::inventory::DriverSettings;
use gpukit_model::{Problem, Result};
use gpukit_node::faults::Uptime;

use crate::kernel_log::KernelLog;
use crate::ledger::{Fault, Ledger};
use crate::look::{self, Look};
use crate::records::Records;
use crate::view::View;
use crate::worker::{self, Worker};
use crate::{Options, Reading, Snapshot, Time, XidFilter};

/// Of a check's deadline, what is kept for killing a worker that hangs.
const KILLING: Duration = Duration::from_millis(300);

/// Looks once: the inventory, stored faults, the kernel log and the sensors. It changes nothing,
/// needs no agent, and returns within `deadline` even if NVML hangs.
pub fn check(options: &Options, deadline: Duration) -> Snapshot {
    let (mut snapshot, _, differences) = examine(options, deadline);
    snapshot.warnings.extend(differences);
    snapshot
}

/// Like [`check`], with what the sensors read, and without comparing it with what is stored.
pub fn measure(options: &Options, deadline: Duration) -> (Snapshot, Vec<Reading>) {
    let (snapshot, readings, _) = examine(options, deadline);
    (snapshot, readings)
}

/// Also tells where containers, which go by the stored faults alone, are treated differently.
fn examine(options: &Options, deadline: Duration) -> (Snapshot, Vec<Reading>, Vec<Problem>) {
    let look = look_within(&options.driver, deadline);
    let mut records = Records::new(&options.directories);
    records.read();
    let stored_filters = records.stored_filters();
    let fatal = |records: &Records| -> Vec<_> {
        let faults = records
            .faults()
            .filter(|fault| fault.is_fatal(&stored_filters));
        faults.cloned().collect()
    };
    let stored = fatal(&records);
    let warnings = Vec::from_iter(enter_log(&mut records.own.ledger, options).err());
    records.own.ledger.enter_look(&look, options.quiet_period);
    let view = View {
        records: &records,
        look: &look,
        trouble_since: Time::now(),
        filters: if options.xids == XidFilter::default() {
            &stored_filters
        } else {
            std::slice::from_ref(&options.xids)
        },
    };
    let differences = match records.doubt() {
        None => differences(&stored, &fatal(&records)),
        Some(_) => Vec::new(),
    };
    (
        view.snapshot(warnings),
        look.readings().to_vec(),
        differences,
    )
}

fn differences(stored: &[Fault], found: &[Fault]) -> Vec<Problem> {
    let only_in = |these: &[Fault], those: &[Fault]| -> BTreeSet<String> {
        let addresses = these.iter().map(|fault| fault.address.clone());
        addresses
            .filter(|address| those.iter().all(|fault| fault.address != *address))
            .collect()
    };
    let recovered = only_in(stored, found).into_iter().map(|address| {
        Problem::new(
            format!("containers are still kept from {address}, as no agent has recorded the end of its fault"),
            format!("run `gpukit health clear {address}`"),
        )
    });
    let unrecorded = only_in(found, stored).into_iter().map(|address| {
        Problem::new(
            format!("containers are not kept from {address}, as no agent has recorded its fault"),
            "run `systemctl enable --now gpukit-agent`, or `gpukit agent`",
        )
    });
    recovered.chain(unrecorded).collect()
}

pub(crate) fn look_within(settings: &DriverSettings, limit: Duration) -> Look {
    let deadline = Instant::now() + limit;
    let (sender, looks) = mpsc::channel();
    let settings = settings.clone();
    let started = worker::spawn("driver", move || {
        look(&settings, deadline - KILLING, &sender)
    });
    let next = || {
        looks
            .recv_timeout(deadline.saturating_duration_since(Instant::now()))
            .ok()
    };
    let look = std::iter::from_fn(next).last();
    look.unwrap_or_else(|| Look::without_probe(started.and(Err(worker::hangs()))))
}

/// Before each step that may hang, sends what is to be said if it does.
fn look(settings: &DriverSettings, deadline: Instant, sender: &Sender<Look>) {
    let send = |look: &Look| _ = sender.send(look.clone());
    let mut worker = match Worker::start(settings, drop) {
        Ok(worker) => worker,
        Err(problem) => return send(&Look::without_probe(Err(problem))),
    };
    let cached = cache::current(settings).map(|discovery| discovery.inventory);
    // One that lacks a GPU may be out of date, as nothing but a probe shows that the GPU is back.
    let complete = cached.filter(|inventory| inventory.lost_gpus.is_empty());
    let mut look = Look::without_probe(complete.map_or_else(|| worker.discover(deadline), Ok));
    if let Ok(inventory) = &look.inventory {
        look.probe = Some(Err(worker::hangs()));
        send(&look);
        look.probe = Some(look::unlisted(inventory).and_then(|unlisted| {
            look.unlisted = unlisted;
            worker.probe(look::addresses(inventory, &look.unlisted), deadline)
        }));
    }
    send(&look);
}

/// Enters what the kernel log holds now, and returns it for reading on.
pub(crate) fn enter_log(ledger: &mut Ledger, options: &Options) -> Result<KernelLog> {
    let mut log = KernelLog::open()?;
    while let Some(mut record) = log.next_record()? {
        // The log has a clock of its own. If that is ahead, a transient fault would wait for ours.
        record.at = record.at.min(Uptime::now());
        ledger.enter_record(&record, options.quiet_period);
    }
    Ok(log)
}
