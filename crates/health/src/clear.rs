//! Ends faults on the administrator's word, in each ledger that this process may write.

use gpukit_model::Result;

use crate::Options;
use crate::ledger::Cleared;
use crate::look::Look;
use crate::once::{enter_log, look_within};
use crate::records::Records;
use crate::store::Store;

/// Ends the faults of the device with this index, UUID or PCI address, or those of `all`. What
/// a probe still shows stays. Monitors notice at their next probe. The inner error is that there is
/// no such device.
pub fn clear(options: &Options, device: &str) -> Result<Result<Cleared>> {
    // The caller's monitor keeps only its own ledger up to date.
    match options.directories.other_if_writable() {
        Some(_) => probe_and_clear(options, device),
        None => clear_after(None, options, device),
    }
}

/// Like [`clear`], where no monitor has stored the GPUs' names and what their sensors show.
pub fn probe_and_clear(options: &Options, device: &str) -> Result<Result<Cleared>> {
    let look = look_within(&options.driver, options.driver.timeout);
    clear_after(Some(&look), options, device)
}

fn clear_after(look: Option<&Look>, options: &Options, device: &str) -> Result<Result<Cleared>> {
    let device = Some(device).filter(|device| *device != "all");
    let mut records = Records::new(&options.directories);
    records.read();
    let other = records
        .other()
        .filter(|_| options.directories.other_if_writable().is_some());
    let mut directories = Vec::from_iter(other.map(|_| &options.directories.other));
    // A second ledger that no monitor keeps would only grow stale.
    if records.own.has_file() || directories.is_empty() {
        directories.insert(0, &options.directories.own);
    }

    let mut outcomes = Vec::new();
    for directory in directories {
        Store::new(directory).update(records.seed(), |store| {
            outcomes.push(clear_in(store, look, options, device));
        })?;
    }
    let Some(mut outcome) = outcomes.iter().flatten().cloned().reduce(Cleared::join) else {
        return Ok(outcomes.swap_remove(0));
    };
    if let (None, Some(host)) = (other, records.other()) {
        let reasons = match device.map(|name| host.ledger.find(name)) {
            Some(None) => Vec::new(),
            place => host.ledger.remaining(place.flatten().as_ref()),
        };
        let reasons = reasons
            .into_iter()
            .chain(host.doubt().map(|problem| problem.cause));
        let hint = |reason| format!("{reason} (run `gpukit health clear` on the host too)");
        outcome.remaining.extend(reasons.map(hint));
    }
    Ok(Ok(outcome))
}

fn clear_in(
    store: &mut Store,
    look: Option<&Look>,
    options: &Options,
    device: Option<&str>,
) -> Result<Cleared> {
    let damage = store
        .problem()
        .filter(|_| store.is_damaged() && device.is_none());
    if damage.is_some() {
        store.accept_loss();
    }
    let ledger = &mut store.ledger;
    // Otherwise the next reader of the log would raise its XIDs again.
    let _ = enter_log(ledger, options);
    if let Some(look) = look {
        ledger.enter_look(look, options.quiet_period);
    }
    if let Some(damage) = damage {
        // The administrator has asked to get past the damage, and has not yet seen these faults.
        return Ok(Cleared {
            cleared: vec![damage.cause],
            remaining: ledger.remaining(None),
        });
    }
    ledger.clear(device)
}
