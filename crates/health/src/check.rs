//! The one-shot check, which needs no monitor and changes nothing.

use std::collections::BTreeSet;
use std::time::Duration;

use gpukit_model::{ErrorKind, Problem, Result};
use gpukit_node::faults::{Time, XidFilter};
use gpukit_nvml::{Reading, Usage};

use crate::config::HealthConfig;
use crate::ledgers::Ledgers;
use crate::probe::Probe;
use crate::snapshot::Snapshot;
use crate::view::View;

/// What one start of NVML gave.
pub struct Measurement {
    pub snapshot: Snapshot,
    pub readings: Vec<Reading>,
    pub timed_out: bool,
}

/// Reads the stored faults and the kernel log, and probes once. NVML gets at most `timeout`.
///
/// Container starts obey only the stored faults, so there is a warning wherever the result differs
/// from those.
pub fn check(config: &HealthConfig, timeout: Duration) -> Snapshot {
    let probe = Probe::once(&config.driver, timeout, false);
    let (Measurement { mut snapshot, .. }, differences) = examine(config, &probe);
    snapshot.warnings.extend(differences);
    snapshot
}

/// Like [`check`], with the sensors' readings and without those warnings.
pub fn measure(config: &HealthConfig, timeout: Duration) -> Measurement {
    examine(config, &Probe::once(&config.driver, timeout, false)).0
}

/// Like [`measure`], with the processes on each device instead of the sensors.
pub fn check_with_usage(
    config: &HealthConfig,
    timeout: Duration,
) -> (Snapshot, Result<Vec<Usage>>) {
    let mut probe = Probe::once(&config.driver, timeout, true);
    let snapshot = examine(config, &probe).0.snapshot;
    let failure = probe.problem().cloned();
    let usage = probe.usage.take();
    (
        snapshot,
        usage.unwrap_or_else(|| Err(failure.unwrap_or_else(gpukit_nvml::hung))),
    )
}

fn examine(config: &HealthConfig, probe: &Probe) -> (Measurement, Vec<Problem>) {
    let mut ledgers = Ledgers::new(&config.directories);
    ledgers.read();
    let filters = ledgers.stored_filters();
    let blocked = |ledgers: &Ledgers| -> BTreeSet<_> {
        let fatal = ledgers.faults().filter(|fault| fault.is_fatal(&filters));
        fatal.map(|fault| fault.address.clone()).collect()
    };
    let stored = blocked(&ledgers);
    let ledger = &mut ledgers.own.ledger;
    let warnings = Vec::from_iter(ledger.enter_log(config.quiet_period).err());
    ledger.enter_probe(probe, config.quiet_period);
    let view = View {
        ledgers: &ledgers,
        probe,
        failing_since: Time::now(),
        expected_gpus: config.expected_gpus,
        filters: if config.xids == XidFilter::default() {
            &filters
        } else {
            std::slice::from_ref(&config.xids)
        },
    };
    let differences = match ledgers.why_unknown() {
        None => differences(&stored, &blocked(&ledgers)),
        Some(_) => Vec::new(),
    };
    let measurement = Measurement {
        snapshot: view.snapshot(warnings),
        readings: probe.readings().to_vec(),
        timed_out: (probe.problem()).is_some_and(|problem| problem.kind == ErrorKind::TimedOut),
    };
    (measurement, differences)
}

fn differences(stored: &BTreeSet<String>, found: &BTreeSet<String>) -> Vec<Problem> {
    let recovered = stored.difference(found).map(|address| {
        Problem::new(
            format!("containers are still kept from {address}, as no agent has recorded the end of its fault"),
            format!("run `gpukit health clear {address}`"),
        )
    });
    let unrecorded = found.difference(stored).map(|address| {
        Problem::new(
            format!("containers are not kept from {address}, as no agent has recorded its fault"),
            "run `systemctl enable --now gpukit-agent`, or `gpukit agent`",
        )
        .with_kind(ErrorKind::FaultyGpu)
    });
    recovered.chain(unrecorded).collect()
}
