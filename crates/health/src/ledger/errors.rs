//! Enters XIDs and SXIDs.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use gpukit_node::faults::Uptime;
use serde::{Deserialize, Serialize};

use super::{Cause, Ends, Fault, Ledger, MAX_ENTRIES, push_bounded};
use crate::catalogue::{self, Class, DOUBLE_BIT_ERROR, RECOVERY_ACTION};
use crate::kernel_log::{Record, Report};
use crate::{Action, State};

/// The reports of one error by several sources come within this of each other.
const ECHO_WITHIN: Duration = Duration::from_secs(2);
/// The kernel log's two forms, and the workers of a few monitors.
const MAX_SOURCES: usize = 8;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Xid {
    pub address: String,
    pub instance: Option<u32>,
    pub code: u32,
    pub(crate) text: String,
    pub(crate) source: Source,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Source {
    Log,
    /// The line that says in words that a GPU has fallen off the bus.
    LogWithoutCode,
    /// One worker's NVML events.
    Listener(u64),
}

impl Source {
    /// Process ids would not do: monitors in two containers may have the same.
    pub(crate) fn new_listener() -> Self {
        Self::Listener(RandomState::new().hash_one(()))
    }
}

/// How often an error has come in this boot.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Tally {
    address: String,
    instance: Option<u32>,
    cause: Cause,
    count: u64,
    last: Uptime,
    /// How many of the latest burst each source has told of. The burst's size is the greatest.
    burst: Vec<(Source, u64)>,
}

/// How often a GPU has had an XID, or an NVSwitch an SXID, in this boot.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ErrorCount {
    pub pci_bus_id: String,
    pub is_sxid: bool,
    pub code: u32,
    pub count: u64,
}

impl Ledger {
    /// Skips a record that this process or another has entered before.
    pub(crate) fn enter_record(&mut self, record: &Record, quiet: Duration) {
        if record.number < self.next_record {
            return;
        }
        self.next_record = record.number.saturating_add(1);
        match record.report {
            Report::Xid(ref xid) => self.enter_xid(xid, record.at, quiet),
            Report::Sxid {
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
            Report::StartFailed { ref address } => self.enter_failed_start(address, record.at),
            // A monitor that cannot read the log may have stored faults that came after this.
            Report::DriverLoaded => {
                self.end("loading the driver", |fault| {
                    fault.ends == Ends::OnReset && fault.raised <= record.at
                });
            }
        }
    }

    pub(crate) fn enter_xid(&mut self, xid: &Xid, at: Uptime, quiet: Duration) {
        let Xid { address, code, .. } = xid;
        let (class, meaning) = catalogue::xid(*code, &xid.text);
        let mut fault = fault(
            address,
            Cause::Xid(*code),
            class,
            format!("XID {code}: {meaning}"),
            at,
            quiet,
        );
        fault.instance = xid.instance;
        let is_new = self.count(&fault, xid.source, at);
        let tells_more = catalogue::needs_text(*code) && !xid.text.is_empty();
        if !(is_new || tells_more) {
            return;
        }
        if is_new || class != Class::Harmless {
            let place = xid
                .instance
                .map(|id| format!(", in GPU instance {id}"))
                .unwrap_or_default();
            self.note(
                Some(address),
                fault.since,
                format!("{}{place}", fault.reason),
            );
        }
        // An instance has memory of its own, but shares the rest of what can fail for good.
        if matches!(class, Class::Fatal(_)) && *code != DOUBLE_BIT_ERROR {
            fault.instance = None;
        }
        if *code == RECOVERY_ACTION && catalogue::asked_recovery(&xid.text) == Some(0) {
            self.end("the driver", |old| {
                old.is_same(&fault) && old.ends < Ends::OnClear
            });
        }
        // In an old log no probe lies between two errors, and yet they may be far apart.
        self.faults
            .retain(|old| !(old.is_same(&fault) && old.ends <= Ends::After(at)));
        if let Some(gpu) = self
            .gpu_mut(address)
            .filter(|_| fault.ends >= Ends::OnReset)
        {
            // A reset before this error must not be taken for its cure.
            gpu.energy_mark = None;
        }
        self.raise(fault);
    }

    /// The XIDs and SXIDs that `saved` lacks. Unlike what a probe finds, they are told only once.
    pub(crate) fn errors_not_in(&self, saved: Option<&Self>) -> Vec<Fault> {
        let errors = self.faults.iter().filter(|fault| {
            matches!(fault.cause, Cause::Xid(_) | Cause::Sxid(_))
                && saved.is_none_or(|saved| !saved.faults.contains(fault))
        });
        errors.cloned().collect()
    }

    pub(crate) fn adopt(&mut self, errors: Vec<Fault>) {
        for fault in errors {
            self.raise(fault);
        }
    }

    /// Tells whether this is a new error, and not another source's word of a known one.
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
        let size = tally.burst.iter().map(|(_, told)| *told).max().unwrap_or(0);
        let own = tally.burst.iter().position(|(teller, _)| *teller == source);
        let told = own
            .map_or(0, |at| tally.burst.remove(at).1)
            .saturating_add(1);
        push_bounded(&mut tally.burst, MAX_SOURCES, (source, told));
        tally.count = tally.count.saturating_add((told > size).into());
        tally.last = tally.last.max(at);
        push_bounded(&mut self.tallies, MAX_ENTRIES, tally);
        told > size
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
    Fault {
        address: address.to_owned(),
        instance: None,
        cause,
        state,
        reason,
        action,
        since: at.time(),
        raised: at,
        unconfirmed: false,
        ends,
    }
}
