//! Ends faults at an administrator's request.

use gpukit_model::inventory::normal_bus_id;
use gpukit_model::{ErrorKind, Problem, Result};
use gpukit_node::faults::{Cause, Ends, Fault, State};
use serde::{Deserialize, Serialize};

use super::gpus::is_absence;
use super::state::Ledger;

/// The reasons of the faults that a clear has ended, and of those that probes still show.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cleared {
    pub cleared: Vec<String>,
    pub remaining: Vec<String>,
}

impl Cleared {
    /// Drops duplicates, since two ledgers mostly hold the same faults.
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
    /// Ends the faults of the device that a user has named, or of all.
    pub(crate) fn clear(&mut self, device: Option<&str>) -> Result<Cleared> {
        let unknown = |name| {
            Problem::new(
                format!("no GPU, MIG device or faulty NVSwitch or port is called {name:?}"),
                "give an index, a UUID or a PCI address that `gpukit health` shows",
            )
            .with_kind(ErrorKind::NotFound)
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
        self.rdma.forget(|name| is_at(name) && instance.is_none());
        let missing = self
            .faults
            .iter()
            .filter(|fault| is_named(fault) && is_absence(fault));
        for fault in missing {
            self.gpus.retain(|gpu| gpu.address != fault.address);
        }
        let cleared = self.end("hand", |fault| {
            let is_shown = fault.ends == Ends::WhenGone && !fault.unconfirmed;
            is_named(fault)
                && (!is_shown
                    || matches!(
                        fault.cause,
                        Cause::LinkDown | Cause::PortDown | Cause::PortFlaps | Cause::NoPeermem
                    ))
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

    /// The address and the MIG instance that an index, a UUID or a PCI address means.
    pub(crate) fn find(&self, name: &str) -> Option<(String, Option<u32>)> {
        let name = name.trim();
        let address = normal_bus_id(name);
        let is_called = |uuid: &str, index: Option<String>| {
            uuid.eq_ignore_ascii_case(name) || index.as_deref() == Some(name)
        };
        for gpu in &self.gpus {
            if is_called(gpu.id(), gpu.index.map(|index| index.to_string()))
                || address.as_ref() == Some(&gpu.address)
            {
                return Some((gpu.address.clone(), None));
            }
            if let Some(mig) =
                (gpu.mig_devices.iter()).find(|mig| is_called(&mig.uuid, gpu.index_of(mig)))
            {
                return Some((gpu.address.clone(), Some(mig.instance)));
            }
        }
        let has_fault =
            |address: &String| self.faults.iter().any(|fault| fault.address == *address);
        Some((address.or(Some(name.to_owned())).filter(has_fault)?, None))
    }
}
