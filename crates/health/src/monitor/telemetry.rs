//! What only the metrics need. Its calls share the worker with the health probe, so they are made
//! only once somebody scrapes, and ever more rarely while they fail.

use std::time::{Duration, Instant};

use gpukit_model::{Problem, Result};
use gpukit_nvml::{Counters, Usage};

const MAX_PAUSE: Duration = Duration::from_secs(60 * 60);

/// It is read after each probe, and is empty if that failed. It says nothing of a GPU's health.
#[derive(Debug, Clone, Default)]
pub struct Telemetry {
    pub usage: Vec<Usage>,
    pub counters: Vec<Counters>,
    /// Why one of the two is empty.
    pub problems: Vec<Problem>,
}

/// Work that has failed, and is not to be repeated yet.
pub(super) struct Backoff {
    pub(super) problem: Problem,
    pub(super) since: Instant,
    pub(super) period: Duration,
}

/// Calls `read`, unless it has failed too recently. Each failure in a row doubles the pause.
pub(super) fn unless_paused<T>(
    backoff: &mut Option<Backoff>,
    interval: Duration,
    read: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let period = match backoff.as_ref() {
        Some(last) if last.since.elapsed() < last.period => return Err(last.problem.clone()),
        Some(last) => MAX_PAUSE.min(last.period * 2),
        None => interval * 2,
    };
    let read = read().map_err(|why| why.within("some metrics are missing"));
    *backoff = read.as_ref().err().map(|problem| Backoff {
        problem: problem.clone(),
        since: Instant::now(),
        period,
    });
    read
}
