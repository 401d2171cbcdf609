//! What can be done without a monitor.

use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use gpukit_model::Result;
use gpukit_model::config::DriverSettings;
use gpukit_node::cache;
use gpukit_node::faults::Uptime;

use crate::kernel_log::KernelLog;
use crate::ledger::{Cleared, Ledger};
use crate::look::{self, Look};
use crate::store::Store;
use crate::view::View;
use crate::worker::{self, Worker};
use crate::{Options, Reading, Snapshot, Time};

/// Of a check's deadline, what is kept for killing a worker that hangs.
const KILLING: Duration = Duration::from_millis(300);

/// Looks once: the inventory, stored faults, the kernel log and the sensors. It changes nothing,
/// needs no agent, and returns within `deadline` even if NVML hangs.
pub fn check(options: &Options, deadline: Duration) -> Snapshot {
    measure(options, deadline).0
}

/// Like [`check`], with what the sensors read.
pub fn measure(options: &Options, deadline: Duration) -> (Snapshot, Vec<Reading>) {
    let look = look_within(&options.driver, deadline);
    let mut store = Store::new(&options.state_folder);
    let mut warnings = Vec::from_iter(store.read().err());
    warnings.extend(enter_log(&mut store.ledger, options).err());
    store.ledger.enter_look(&look, options.quiet_period);
    let view = View {
        ledger: &store.ledger,
        look: &look,
        trouble_since: Time::now(),
        filter: &options.xids,
    };
    (view.snapshot(warnings), look.readings().to_vec())
}

fn look_within(settings: &DriverSettings, limit: Duration) -> Look {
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
        look.unlisted = look::unlisted(inventory);
        look.probe = Some(worker.probe(look::addresses(inventory, &look.unlisted), deadline));
    }
    send(&look);
}

/// Enters what the kernel log holds now, and returns it for reading on.
pub(crate) fn enter_log(ledger: &mut Ledger, options: &Options) -> Result<KernelLog> {
    let mut log = KernelLog::open()?;
    while let Some(mut record) = log.next_record()? {
        // The log has a clock of its own. If that is ahead, a passing fault would wait for ours.
        record.at = record.at.min(Uptime::now());
        ledger.enter_record(&record, options.quiet_period);
    }
    Ok(log)
}

/// Ends the faults of the device with this index, UUID or PCI address, or those of `all`. What
/// a probe still shows stays. Monitors notice at their next probe. The inner error is that there is
/// no such device.
pub fn clear(options: &Options, device: &str) -> Result<Result<Cleared>> {
    clear_after(None, options, device)
}

/// Like [`clear`], where no monitor has stored the GPUs' names and what their sensors show.
pub fn probe_and_clear(options: &Options, device: &str) -> Result<Result<Cleared>> {
    let look = look_within(&options.driver, options.driver.timeout);
    clear_after(Some(&look), options, device)
}

fn clear_after(look: Option<&Look>, options: &Options, device: &str) -> Result<Result<Cleared>> {
    let mut store = Store::new(&options.state_folder);
    let mut cleared = Ok(Cleared::default());
    store.update(|ledger| {
        // Otherwise the next reader of the log would raise its XIDs again.
        let _ = enter_log(ledger, options);
        if let Some(look) = look {
            ledger.enter_look(look, options.quiet_period);
        }
        cleared = ledger.clear(Some(device).filter(|device| *device != "all"));
    })?;
    Ok(cleared)
}
