//! What a ledger holds, and how a fault begins, escalates and ends.

use std::time::Duration;

use gpukit_node::faults::{Action, Cause, Ends, Exceptions, Fault, KnownGpu, State, Time, Uptime};
use serde::{Deserialize, Serialize};

use super::rdma::KnownRdma;
use crate::kernel_log::Source;

const MAX_EVENTS: usize = 200;
/// The limit on faults, on strikes and on tallies. Each is per device and code, so nodes have few.
pub(super) const MAX_ENTRIES: usize = 512;
/// An event that comes again within this is counted, not listed again.
const FOLD_WITHIN: Duration = Duration::from_secs(60);
/// How long a fault counts towards escalation.
const STRIKES_LAST: Duration = Duration::from_secs(3 * 24 * 60 * 60);
/// A fault escalates when it begins this many times.
const STRIKES_TO_ESCALATE: usize = 3;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Ledger {
    pub(super) boot: String,
    /// The kernel's records before this one have been entered.
    pub(super) next_record: u64,
    pub(crate) gpus: Vec<KnownGpu>,
    #[serde(flatten, with = "gpukit_node::faults::lists")]
    pub(crate) faults: Vec<Fault>,
    pub(super) strikes: Vec<Strike>,
    pub(super) tallies: Vec<Tally>,
    pub(crate) events: Vec<Event>,
    #[serde(default)]
    pub(super) exceptions: Vec<Exceptions>,
    #[serde(default)]
    pub(super) rdma: KnownRdma,
    /// The test that follows a boot has run.
    #[serde(default)]
    pub(crate) is_tested: bool,
}

/// One occurrence of a fault, which counts towards its escalation.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Strike {
    pub(super) address: String,
    cause: Cause,
    time: Time,
}

/// How often an XID or an SXID has occurred in this boot.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Tally {
    pub(super) address: String,
    pub(super) instance: Option<u32>,
    pub(super) cause: Cause,
    pub(super) count: u64,
    pub(super) last: Uptime,
    /// How many errors of the latest burst each source has reported. The highest is the true count.
    pub(super) burst: Vec<(Source, u64)>,
}

/// Something that happened. Repeats in quick succession are counted in one event.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    /// Of the latest repeat.
    pub time: Time,
    /// A UUID or a PCI address; none if it concerns the node.
    pub device: Option<String>,
    pub message: String,
    pub count: u64,
}

/// Something that is wrong with a device, and the reason as text.
pub(crate) type Finding = (Cause, State, Action, String);

pub(super) fn new_fault(address: &str, finding: Finding, ends: Ends, at: Uptime) -> Fault {
    let (cause, state, action, reason) = finding;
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

impl Ledger {
    pub(super) fn gpu_mut(&mut self, address: &str) -> Option<&mut KnownGpu> {
        self.gpus.iter_mut().find(|gpu| gpu.address == address)
    }

    pub(crate) fn enter_boot(&mut self, boot: String) {
        if self.boot != boot {
            self.end("the reboot", |fault| !fault.outlasts_reboot());
            self.gpus.iter_mut().for_each(KnownGpu::forget_boot);
            self.tallies.clear();
            self.rdma.forget_boot();
            self.is_tested = false;
            (self.boot, self.next_record) = (boot, 0);
        }
    }

    /// Adds an event.
    pub(crate) fn note(&mut self, address: Option<&str>, time: Time, message: String) {
        let earlier = self.events.iter().rposition(|event| {
            (event.device.as_deref(), &event.message) == (address, &message)
                && event.time.distance(time) <= FOLD_WITHIN
        });
        let count = earlier
            .map_or(0, |at| self.events.remove(at).count)
            .saturating_add(1);
        let device = address.map(str::to_owned);
        let event = Event {
            time,
            device,
            message,
            count,
        };
        push_bounded(&mut self.events, MAX_EVENTS, event);
    }

    /// Raises a fault, with an event if it is new.
    pub(crate) fn enter_fault(&mut self, address: &str, finding: Finding, ends: Ends, at: Uptime) {
        let fault = new_fault(address, finding, ends, at);
        let (since, message) = (fault.since, fault.reason.clone());
        if self.raise(fault) {
            self.note(Some(address), since, message);
        }
    }

    /// Begins a fault, or updates the one that is there unless that is worse. Tells whether it is new.
    pub(crate) fn raise(&mut self, mut fault: Fault) -> bool {
        if let Some(old) = self.faults.iter_mut().find(|old| old.is_same(&fault)) {
            if fault.ends != Ends::WhenGone {
                old.raised = old.raised.max(fault.raised);
            }
            if (fault.state, fault.ends) >= (old.state, old.ends) {
                *old = Fault {
                    since: old.since,
                    raised: old.raised,
                    ..fault
                };
            }
            return false;
        }
        // A test that comes too early after each boot says nothing against the GPU, and a wrong
        // answer has nothing left to escalate to.
        if fault.state == State::Unhealthy
            && fault.ends != Ends::WhenGone
            && !matches!(fault.cause, Cause::TestFailed | Cause::WrongAnswer)
        {
            self.escalate(&mut fault);
        }
        self.faults.push(fault);
        if self.faults.len() > MAX_ENTRIES {
            let mildest =
                (self.faults.iter().enumerate()).min_by_key(|(_, fault)| (fault.state, fault.ends));
            self.faults.remove(mildest.map_or(0, |(at, _)| at));
        }
        true
    }

    /// The third occurrence in three days escalates: a transient fault then needs a GPU reset, and a
    /// fatal one an inspection.
    fn escalate(&mut self, fault: &mut Fault) {
        let (address, cause, time) = (fault.address.clone(), fault.cause, fault.since);
        self.strikes
            .retain(|strike| strike.time.distance(time) <= STRIKES_LAST);
        // One error that hits several MIG instances is one strike.
        if !(self.faults.iter()).any(|old| old.address == address && old.cause == cause) {
            let strike = Strike {
                address,
                cause,
                time,
            };
            push_bounded(&mut self.strikes, MAX_ENTRIES, strike);
        }
        let is_alike = |strike: &&Strike| strike.address == fault.address && strike.cause == cause;
        let count = self.strikes.iter().filter(is_alike).count();
        if count >= STRIKES_TO_ESCALATE {
            fault.action = match fault.ends {
                Ends::After(_) => Action::ResetGpu,
                _ => Action::InspectHardware,
            };
            fault.ends = Ends::by(fault.action);
            fault.reason += &format!(" ({count} times in three days)");
        }
    }

    /// Ends faults, and returns the reasons of those that were not harmless.
    pub(crate) fn end(&mut self, by: &str, ends: impl Fn(&Fault) -> bool) -> Vec<String> {
        let mut ended: Vec<_> = self.faults.extract_if(.., |fault| ends(fault)).collect();
        ended.retain(|fault| fault.state != State::Healthy);
        for fault in &ended {
            let message = format!("cleared by {by}: {}", fault.reason);
            self.note(Some(&fault.address), Time::now(), message);
        }
        ended.into_iter().map(|fault| fault.reason).collect()
    }
}

pub(super) fn push_bounded<T>(list: &mut Vec<T>, limit: usize, item: T) {
    list.push(item);
    list.drain(..list.len().saturating_sub(limit));
}
