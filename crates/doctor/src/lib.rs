//! Finds out why a container would get no GPU.
//!
//! The checks only read. The smoke test, which is run on request, starts a container.

pub mod bug_report;
mod checks;
mod facts;
mod report;
mod routes;
mod secrets;
mod setup;
mod smoke;

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

pub use report::{Finding, Outcome, Report, Status};
pub use smoke::{own_files, probe};

use crate::checks::{CHECKS, Check};
use crate::facts::Facts;
use crate::setup::Setup;

/// With the start and the printing, this keeps a run under ten seconds.
const DEADLINE: Duration = Duration::from_secs(9);

/// The calling process must be `gpukit`, which is run again for NVML and in the container.
pub fn examine(smoke: bool) -> Report {
    let facts = Arc::new(Facts::default());
    let mut checks = run(CHECKS, &facts, DEADLINE);
    if smoke {
        checks.push(Outcome::new("smoke", smoke::run(&facts)));
    }
    let mut report = Report { checks };
    if let Some(command) = facts.setup_if_read().and_then(Setup::gpukit_command) {
        report.call_gpukit(&command);
    }
    report
}

/// Even a read of /proc can hang in the driver, so each check has a thread that can be left behind.
fn run(checks: &[Check], facts: &Arc<Facts>, limit: Duration) -> Vec<Outcome> {
    let deadline = Instant::now() + limit;
    let start = |&Check { name, inspect }: &Check| {
        let (facts, (sender, receiver)) = (Arc::clone(facts), mpsc::channel());
        let thread = std::thread::Builder::new().spawn(move || sender.send(inspect(&facts)));
        (name, thread.map(|_| receiver))
    };
    let started: Vec<_> = checks.iter().map(start).collect();
    let outcomes = started.into_iter().map(|(name, receiver)| {
        let left = deadline.saturating_duration_since(Instant::now());
        let findings = match receiver.map(|receiver| receiver.recv_timeout(left)) {
            Ok(Ok(findings)) => findings,
            Ok(Err(_)) => vec![Finding::warn(
                format!("this check did not finish within {} s", limit.as_secs()),
                "see `dmesg` for a driver or a file system that hangs",
            )],
            Err(error) => vec![
                Finding::skip(format!("cannot start a thread: {error}"))
                    .remedy("raise the limit on processes"),
            ],
        };
        Outcome::new(name, findings)
    });
    outcomes.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_check_that_hangs_holds_up_no_other() {
        let hangs = Check {
            name: "hangs",
            inspect: |_| {
                loop {
                    std::thread::park();
                }
            },
        };
        let working = Check {
            name: "working",
            inspect: |_| vec![Finding::ok("fine")],
        };
        let outcomes = run(&[hangs, working], &Arc::default(), Duration::from_secs(2));
        let statuses: Vec<_> = outcomes.iter().map(Outcome::status).collect();
        assert_eq!(statuses, [Status::Warn, Status::Ok]);
    }
}
