//! All that is remembered of faults, and the rules by which they begin and end.
//!
//! Devices go by their PCI address, which is all that the kernel log gives.

mod errors;
mod exceptions;
mod probes;
mod roster;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use errors::ErrorCount;
use errors::Tally;
pub(crate) use errors::{Source, Xid};
use gpukit_model::{Problem, Result};
pub(crate) use gpukit_node::faults::{Cause, Fault, KnownGpu};
use gpukit_node::faults::{Ends, Exceptions};
use serde::{Deserialize, Serialize};

use crate::{Action, Event, State, Time};

const MAX_EVENTS: usize = 200;
/// Of faults, of strikes and of tallies. Each is per device and code, so real nodes have few.
const MAX_ENTRIES: usize = 512;
/// An event that comes again within this is counted, not listed again.
const FOLD_WITHIN: Duration = Duration::from_secs(60);
/// How long a fault counts towards escalation.
const STRIKES_LAST: Duration = Duration::from_secs(3 * 24 * 60 * 60);
/// A fault escalates when it begins this many times.
const STRIKES_TO_ESCALATE: usize = 3;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Ledger {
    boot: String,
    /// The kernel's records before this one have been entered.
    next_record: u64,
    pub(crate) gpus: Vec<KnownGpu>,
    pub(crate) faults: Vec<Fault>,
    strikes: Vec<Strike>,
    tallies: Vec<Tally>,
    pub(crate) events: Vec<Event>,
    #[serde(default)]
    exceptions: Vec<Exceptions>,
}

/// The beginning of a fault.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Strike {
    address: String,
    cause: Cause,
    time: Time,
}

/// The reasons of the faults that a clear has ended, and of those that probes still show.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cleared {
    pub cleared: Vec<String>,
    pub remaining: Vec<String>,
}

impl Cleared {
    /// Two ledgers mostly hold the same faults.
    pub(crate) fn join(mut self, other: Self) -> Self {
        for (own, mut more) in [
            (&mut self.cleared, other.cleared),
            (&mut self.remaining, other.remaining),
        ] {
            more.retain(|reason| !own.contains(reason));
            own.append(&mut more);
        }
        self
    }
}

impl Ledger {
    pub(crate) fn enter_boot(&mut self, boot: String) {
        if self.boot != boot {
            self.end("the reboot", |fault| !fault.outlasts_reboot());
            self.gpus.iter_mut().for_each(KnownGpu::forget_boot);
            self.tallies.clear();
            (self.boot, self.next_record) = (boot, 0);
        }
    }

    pub(crate) fn note(&mut self, address: Option<&str>, time: Time, message: String) {
        let earlier = self.events.iter().rposition(|event| {
            (event.device.as_deref(), &event.message) == (address, &message)
                && event.time.distance(time) <= FOLD_WITHIN
        });
        let count = earlier
            .map_or(0, |at| self.events.remove(at).count)
            .saturating_add(1);
        let device = address.map(str::to_owned);
        push_bounded(
            &mut self.events,
            MAX_EVENTS,
            Event {
                time,
                device,
                message,
                count,
            },
        );
    }

    /// Begins a fault, or prolongs or hardens the one that is there. Tells whether it is new.
    fn raise(&mut self, mut fault: Fault) -> bool {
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
        if fault.state == State::Unhealthy && fault.ends != Ends::WhenGone {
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

    fn escalate(&mut self, fault: &mut Fault) {
        let (address, cause, time) = (fault.address.clone(), fault.cause, fault.since);
        self.strikes
            .retain(|strike| strike.time.distance(time) <= STRIKES_LAST);
        // One error that hits several MIG instances is one strike.
        if !(self.faults.iter()).any(|old| old.address == address && old.cause == cause) {
            push_bounded(
                &mut self.strikes,
                MAX_ENTRIES,
                Strike {
                    address,
                    cause,
                    time,
                },
            );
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

    /// Ends faults, and returns the reasons of those that were more than harmless.
    fn end(&mut self, by: &str, ends: impl Fn(&Fault) -> bool) -> Vec<String> {
        let mut ended: Vec<_> = self.faults.extract_if(.., |fault| ends(fault)).collect();
        ended.retain(|fault| fault.state != State::Healthy);
        for Fault {
            address, reason, ..
        } in &ended
        {
            self.note(
                Some(address),
                Time::now(),
                format!("cleared by {by}: {reason}"),
            );
        }
        ended.into_iter().map(|fault| fault.reason).collect()
    }

    /// Ends the faults of the device that a user has named, or of all.
    pub(crate) fn clear(&mut self, device: Option<&str>) -> Result<Cleared> {
        let unknown = |name| {
            Problem::new(
                format!("no GPU, MIG device or faulty NVSwitch is called {name:?}"),
                "give an index, a UUID or a PCI address that `gpukit health` shows",
            )
        };
        let place = device
            .map(|name| self.find(name).ok_or_else(|| unknown(name)))
            .transpose()?;
        let is_at = |address: &str| place.as_ref().is_none_or(|(named, _)| named == address);
        let instance = place.as_ref().and_then(|(_, instance)| *instance);
        let is_named = |fault: &Fault| {
            is_at(&fault.address) && instance.is_none_or(|_| fault.instance == instance)
        };

        // The hardware has been inspected, so what it did before no longer counts against it.
        for fault in
            (self.faults.iter()).filter(|fault| is_named(fault) && fault.ends == Ends::OnClear)
        {
            self.strikes
                .retain(|strike| strike.address != fault.address);
        }
        for gpu in (self.gpus.iter_mut()).filter(|gpu| is_at(&gpu.address) && instance.is_none()) {
            gpu.most_nvlinks = 0;
        }
        let missing = self
            .faults
            .iter()
            .filter(|fault| is_named(fault) && roster::is_absence(fault));
        for fault in missing {
            self.gpus.retain(|gpu| gpu.address != fault.address);
        }
        let cleared = self.end("hand", |fault| {
            let is_shown = fault.ends == Ends::WhenGone && !fault.unconfirmed;
            is_named(fault) && (!is_shown || fault.cause == Cause::LinkDown)
        });
        let remaining = self.remaining(place.as_ref());
        Ok(Cleared { cleared, remaining })
    }

    /// The reasons of the faults that affect this GPU or MIG instance, or any.
    pub(crate) fn remaining(&self, place: Option<&(String, Option<u32>)>) -> Vec<String> {
        let faults = self.faults.iter().filter(|fault| {
            let reaches = place.is_none_or(|(address, instance)| {
                fault.address == *address
                    && instance.zip(fault.instance).is_none_or(|(a, b)| a == b)
            });
            fault.state != State::Healthy && (reaches || fault.affects_every_gpu())
        });
        faults.map(|fault| fault.reason.clone()).collect()
    }
}

fn push_bounded<T>(list: &mut Vec<T>, limit: usize, item: T) {
    list.push(item);
    list.drain(..list.len().saturating_sub(limit));
}
