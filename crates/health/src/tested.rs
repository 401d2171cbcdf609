//! Stores what a test of the GPUs has found.

use gpukit_model::Result;
use gpukit_node::faults::{Action, Cause, Ends, State, Uptime};

use crate::config::HealthConfig;
use crate::ledgers::Ledgers;
use crate::probe::Probe;

/// From the mildest to the worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Flaw {
    SlowCopies,
    /// The test did not get to its end. The cause may well be outside the GPU.
    NoResult,
    WrongAnswer,
}

/// A GPU's PCI address, and what is wrong with it and why.
pub type TestResult = (String, Option<(Flaw, String)>);

/// Each result takes the place of that GPU's last, but a wrong answer stands until it is cleared,
/// since it may come only now and then.
pub fn record_tests(config: &HealthConfig, results: &[TestResult], is_of_boot: bool) -> Result<()> {
    // Where no monitor has run, the ledger must learn the GPUs' names.
    let probe = Probe::once(&config.driver, config.driver.timeout, false);
    let updated = Ledgers::new(&config.directories).update(|store| {
        let ledger = &mut store.ledger;
        if ledger.gpus.iter().all(|gpu| !gpu.present) {
            ledger.enter_gpus(&probe);
        }
        ledger.is_tested |= is_of_boot;
        for (address, flaw) in results {
            let finding = flaw.clone().map(|(flaw, reason)| match flaw {
                Flaw::SlowCopies => (
                    Cause::SlowCopies,
                    State::Degraded,
                    Action::CheckLinks,
                    reason,
                ),
                Flaw::NoResult => (
                    Cause::TestFailed,
                    State::Unhealthy,
                    Action::CheckDriver,
                    reason,
                ),
                Flaw::WrongAnswer => (
                    Cause::WrongAnswer,
                    State::Unhealthy,
                    Action::InspectHardware,
                    reason,
                ),
            });
            ledger.end("a test", |fault| {
                fault.address == *address
                    && matches!(fault.cause, Cause::SlowCopies | Cause::TestFailed)
                    && finding
                        .as_ref()
                        .is_none_or(|(cause, ..)| *cause != fault.cause)
            });
            if let Some(finding) = finding {
                let ends = if finding.0 == Cause::WrongAnswer {
                    Ends::OnClear
                } else {
                    Ends::OnReset
                };
                ledger.enter_fault(address, finding, ends, Uptime::now());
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
