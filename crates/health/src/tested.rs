//! Stores what a test of the GPUs has found.

use std::collections::BTreeMap;

use gpukit_model::Result;
use gpukit_node::faults::{Action, Cause, Ends, State, Uptime};

use crate::config::HealthConfig;
use crate::ledgers::Ledgers;
use crate::probe::Probe;

/// From the mildest to the worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Flaw {
    /// They are slow, or fail between two GPUs that are sound alone.
    BadCopies,
    /// The test did not get to its end. The cause may well be outside the GPU.
    NoResult,
    WrongAnswer,
}

#[derive(Debug, Clone, Default)]
pub struct TestResult {
    /// The worst, with the name of its check and what that has found.
    pub flaw: Option<(Flaw, &'static str, String)>,
    /// The checks that all of the GPU has passed.
    pub passed: Vec<&'static str>,
}

fn opening(check: &str) -> String {
    format!("the test {check} has failed: ")
}

/// `results` are by PCI address. A fault ends when its own check passes, but a wrong answer stands
/// until it is cleared, since it may come only now and then.
pub fn record_tests(
    config: &HealthConfig,
    results: &BTreeMap<String, TestResult>,
    is_of_boot: bool,
) -> Result<()> {
    // Where no monitor has run, the ledger must learn the GPUs' names.
    let probe = Probe::once(&config.driver, config.driver.timeout, false);
    let updated = Ledgers::new(&config.directories).update(|store| {
        let ledger = &mut store.ledger;
        if ledger.gpus.iter().all(|gpu| !gpu.present) {
            ledger.enter_gpus(&probe);
        }
        ledger.is_tested |= is_of_boot;
        for (address, result) in results {
            ledger.end("a test", |fault| {
                fault.address == *address
                    && matches!(fault.cause, Cause::BadCopies | Cause::TestFailed)
                    && (result.passed.iter()).any(|check| fault.reason.starts_with(&opening(check)))
            });
            if let Some((flaw, check, detail)) = &result.flaw {
                let (cause, state, action, ends) = match flaw {
                    Flaw::BadCopies => (
                        Cause::BadCopies,
                        State::Degraded,
                        Action::CheckLinks,
                        Ends::OnReset,
                    ),
                    Flaw::NoResult => (
                        Cause::TestFailed,
                        State::Unhealthy,
                        Action::CheckDriver,
                        Ends::OnReset,
                    ),
                    Flaw::WrongAnswer => (
                        Cause::WrongAnswer,
                        State::Unhealthy,
                        Action::InspectHardware,
                        Ends::OnClear,
                    ),
                };
                ledger.enter_fault(
                    address,
                    (cause, state, action, opening(check) + detail),
                    ends,
                    Uptime::now(),
                );
            }
        }
    });
    updated.map(drop)
}

/// Whether the test that follows a boot has run in this one.
pub fn is_tested(config: &HealthConfig) -> Result<bool> {
    let mut ledgers = Ledgers::new(&config.directories);
    ledgers.read();
    ledgers
        .why_unknown()
        .map_or(Ok(ledgers.own.ledger.is_tested), Err)
}
