//! Enters XIDs and SXIDs.

use std::time::Duration;

use gpukit_model::Result;
use gpukit_node::faults::{Action, Cause, DOUBLE_BIT_ERROR, Ends, Fault, State, Uptime};

use super::state::{Ledger, MAX_ENTRIES, Tally, new_fault, push_bounded};
use crate::catalogue::{self, Class, RECOVERY_ACTION};
use crate::kernel_log::{KernelLog, Message, Record, Source, Xid};

/// The reports of one error by several sources come within this of each other.
const ECHO_WITHIN: Duration = Duration::from_secs(2);
/// Enough for the kernel log's two forms and the workers of a few monitors.
const MAX_SOURCES: usize = 8;

/// How often a GPU has had an XID, or an NVSwitch an SXID, in this boot.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ErrorCount {
    pub pci_bus_id: String,
    pub is_sxid: bool,
    pub code: u32,
    pub count: u64,
}

impl Ledger {
    /// Enters what the kernel log holds now, and returns it so that the caller can follow it.
    pub(crate) fn enter_log(&mut self, quiet: Duration) -> Result<KernelLog> {
        let mut log = KernelLog::open()?;
        while let Some(mut record) = log.next_record()? {
            // The log has its own clock. If that is ahead of ours, a transient fault would clear late.
            record.at = record.at.min(Uptime::now());
            self.enter_record(&record, quiet);
        }
        Ok(log)
    }

    /// Skips a record that this process or another has entered before.
    pub(crate) fn enter_record(&mut self, record: &Record, quiet: Duration) {
        if record.number < self.next_record {
            return;
        }
        self.next_record = record.number.saturating_add(1);
        match record.message {
            Message::Xid(ref xid) => self.enter_xid(xid, record.at, quiet),
            Message::Sxid {
                ref address,
                code,
                severity,
            } => {
                let (class, meaning) = catalogue::sxid(code, severity);
                let reason = format!("SXID {code} on {address}: {meaning}");
                let fault = fault(address, Cause::Sxid(code), class, reason, record.at, quiet);
                self.count(&fault, Source::Log, record.at);
                self.note(Some(address), fault.since, fault.reason.clone());
                self.raise(fault);
            }
            // The driver tries again whenever the GPU is opened, so a probe can end this fault.
            Message::StartFailed { ref address } => {
                let reason = "the driver could not start the GPU: RmInitAdapter failed".to_owned();
                let finding = (Cause::NoAnswer, State::Unhealthy, Action::Reboot, reason);
                self.enter_fault(address, finding, Ends::WhenGone, record.at);
            }
            // A monitor that cannot read the log may have stored faults that came after this.
            Message::DriverLoaded => {
                self.end("loading the driver", |fault| {
                    fault.ends == Ends::OnReset && fault.raised <= record.at
                });
            }
        }
    }

    pub(crate) fn enter_xid(&mut self, xid: &Xid, at: Uptime, quiet: Duration) {
        let Xid { address, code, .. } = xid;
        let (class, meaning) = catalogue::xid(*code, &xid.text);
        let reason = format!("XID {code}: {meaning}");
        let mut fault = fault(address, Cause::Xid(*code), class, reason, at, quiet);
        fault.instance = xid.instance;
        let is_new = self.count(&fault, xid.source, at);
        let tells_more = catalogue::needs_text(*code) && !xid.text.is_empty();
        if !(is_new || tells_more) {
            return;
        }
        if is_new || class != Class::Harmless {
            let mut message = fault.reason.clone();
            message.extend(xid.instance.map(|id| format!(", in GPU instance {id}")));
            self.note(Some(address), fault.since, message);
        }
        // A MIG instance has its own memory. Any other fatal fault is in hardware that all share.
        if matches!(class, Class::Fatal(_)) && *code != DOUBLE_BIT_ERROR {
            fault.instance = None;
        }
        if *code == RECOVERY_ACTION && catalogue::asked_recovery(&xid.text) == Some(0) {
            self.end("the driver", |old| {
                old.is_same(&fault) && old.ends < Ends::OnClear
            });
        }
        // While an old log is entered, no probe ends a transient fault whose quiet period is over.
        // End it here, so that this error counts as a new occurrence.
        self.faults
            .retain(|old| !(old.is_same(&fault) && old.ends <= Ends::After(at)));
        if let Some(gpu) = self
            .gpu_mut(address)
            .filter(|_| fault.ends >= Ends::OnReset)
        {
            // A reset before this error must not end it.
            gpu.energy_mark = None;
        }
        self.raise(fault);
    }

    /// The XIDs and SXIDs that `saved` lacks. Unlike a probe's findings, they are reported only once.
    pub(crate) fn errors_not_in(&self, saved: Option<&Self>) -> Vec<Fault> {
        let errors = self.faults.iter().filter(|fault| {
            matches!(fault.cause, Cause::Xid(_) | Cause::Sxid(_))
                && saved.is_none_or(|saved| !saved.faults.contains(fault))
        });
        errors.cloned().collect()
    }

    /// Tells whether this is a new error, and not a known one that another source reports.
    fn count(&mut self, error: &Fault, source: Source, at: Uptime) -> bool {
        let key = (&error.address, error.instance, error.cause);
        let known = (self.tallies.iter())
            .position(|tally| (&tally.address, tally.instance, tally.cause) == key);
        let mut tally = known
            .map(|at| self.tallies.remove(at))
            .unwrap_or_else(|| Tally {
                address: error.address.clone(),
                instance: error.instance,
                cause: error.cause,
                count: 0,
                last: at,
                burst: Vec::new(),
            });
        if at > tally.last.plus(ECHO_WITHIN) {
            tally.burst.clear();
        }
        let size = tally
            .burst
            .iter()
            .map(|(_, reported)| *reported)
            .max()
            .unwrap_or(0);
        let own = tally.burst.iter().position(|(other, _)| *other == source);
        let reported = own
            .map_or(0, |at| tally.burst.remove(at).1)
            .saturating_add(1);
        push_bounded(&mut tally.burst, MAX_SOURCES, (source, reported));
        tally.count = tally.count.saturating_add((reported > size).into());
        tally.last = tally.last.max(at);
        push_bounded(&mut self.tallies, MAX_ENTRIES, tally);
        reported > size
    }

    pub(crate) fn error_counts(&self) -> Vec<ErrorCount> {
        let mut counts = std::collections::BTreeMap::<_, u64>::new();
        for tally in &self.tallies {
            if let Cause::Xid(code) | Cause::Sxid(code) = tally.cause {
                let is_sxid = matches!(tally.cause, Cause::Sxid(_));
                let sum = counts.entry((&tally.address, is_sxid, code)).or_default();
                *sum = sum.saturating_add(tally.count);
            }
        }
        let describe = |((address, is_sxid, code), count): ((&String, _, _), _)| ErrorCount {
            pci_bus_id: address.clone(),
            is_sxid,
            code,
            count,
        };
        counts.into_iter().map(describe).collect()
    }
}

fn fault(
    address: &str,
    cause: Cause,
    class: Class,
    reason: String,
    at: Uptime,
    quiet: Duration,
) -> Fault {
    let after_quiet = Ends::After(at.plus(quiet));
    let (state, action, ends) = match class {
        Class::Harmless => (State::Healthy, Action::Wait, after_quiet),
        Class::Warning => (State::Degraded, Action::Wait, after_quiet),
        Class::ImexDown => (State::Degraded, Action::CheckFabricManager, Ends::OnReset),
        Class::Transient => (State::Unhealthy, Action::Wait, after_quiet),
        Class::Fatal(action) => (State::Unhealthy, action, Ends::by(action)),
    };
    new_fault(address, (cause, state, action, reason), ends, at)
}
