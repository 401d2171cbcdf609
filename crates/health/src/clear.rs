//! Ends faults at an administrator's request, in each ledger that this process may write.

use gpukit_model::Result;

use crate::config::HealthConfig;
use crate::ledger::Cleared;
use crate::ledgers::Ledgers;
use crate::probe::Probe;
use crate::store::Store;

/// Ends the faults of the device with this index, UUID or PCI address, or those of `all`. A fault
/// that a probe still shows stays. Monitors notice at their next probe. The inner error means that
/// there is no such device.
pub fn clear(config: &HealthConfig, device: &str) -> Result<Result<Cleared>> {
    let probe = Probe::once(&config.driver, config.driver.timeout, false);
    clear_after(Some(&probe), config, device)
}

/// For a monitor, which keeps its own ledger current, so that only the other one needs a probe.
pub(crate) fn clear_for_monitor(config: &HealthConfig, device: &str) -> Result<Result<Cleared>> {
    match config.directories.other_if_writable() {
        Some(_) => clear(config, device),
        None => clear_after(None, config, device),
    }
}

fn clear_after(
    probe: Option<&Probe>,
    config: &HealthConfig,
    device: &str,
) -> Result<Result<Cleared>> {
    let device = Some(device).filter(|device| *device != "all");
    let mut ledgers = Ledgers::new(&config.directories);
    ledgers.read();
    let other = ledgers
        .other()
        .filter(|_| config.directories.other_if_writable().is_some());
    let mut directories = Vec::from_iter(other.map(|_| &config.directories.other));
    // Do not create a second ledger, which no monitor would keep current.
    if ledgers.own.has_file() || directories.is_empty() {
        directories.insert(0, &config.directories.own);
    }

    let mut outcomes = Vec::new();
    for directory in directories {
        Store::new(directory).update(ledgers.seed(), |store| {
            outcomes.push(clear_in(store, probe, config, device));
        })?;
    }
    let Some(mut outcome) = outcomes.iter().flatten().cloned().reduce(Cleared::join) else {
        return Ok(outcomes.swap_remove(0));
    };
    if let (None, Some(host)) = (other, ledgers.other()) {
        let reasons = match device.map(|name| host.ledger.find(name)) {
            Some(None) => Vec::new(),
            place => host.ledger.remaining(place.flatten().as_ref()),
        };
        let reasons = reasons
            .into_iter()
            .chain(host.why_unknown().map(|problem| problem.cause));
        let hint = |reason| format!("{reason} (run `gpukit health clear` on the host too)");
        outcome.remaining.extend(reasons.map(hint));
    }
    Ok(Ok(outcome))
}

fn clear_in(
    store: &mut Store,
    probe: Option<&Probe>,
    config: &HealthConfig,
    device: Option<&str>,
) -> Result<Cleared> {
    let damage = store.damage().filter(|_| device.is_none()).cloned();
    if damage.is_some() {
        store.accept_loss();
    }
    let ledger = &mut store.ledger;
    // Enter the log first, or its next reader would raise the cleared XIDs again.
    let _ = ledger.enter_log(config.quiet_period);
    if let Some(probe) = probe {
        ledger.enter_probe(probe, config.quiet_period);
    }
    if let Some(damage) = damage {
        // Only the damage is cleared, since the administrator has not yet seen these faults.
        return Ok(Cleared {
            cleared: vec![damage.cause],
            remaining: ledger.remaining(None),
        });
    }
    ledger.clear(device)
}
