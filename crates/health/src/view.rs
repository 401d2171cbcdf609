//! Turns the ledger and the latest look into each device's state.

use std::cmp::Reverse;

use gpukit_model::Problem;

use crate::ledger::{Fault, KnownGpu};
use crate::look::Look;
use crate::records::Records;
use crate::{Action, Device, Event, Snapshot, State, Time, XidFilter};

pub(crate) struct View<'a> {
    pub(crate) records: &'a Records,
    pub(crate) look: &'a Look,
    /// When the look's trouble began.
    pub(crate) trouble_since: Time,
    pub(crate) filters: &'a [XidFilter],
}

impl View<'_> {
    pub(crate) fn snapshot(&self, mut warnings: Vec<Problem>) -> Snapshot {
        let ledger = &self.records.own.ledger;
        warnings.extend(self.records.doubt());
        if self.look.released {
            warnings.push(Problem::new(
                "the driver is released, so only the kernel log is watched",
                "run `gpukit health resume`",
            ));
        }
        let mut gpus: Vec<_> = ledger.gpus.iter().filter(|gpu| gpu.present).collect();
        gpus.sort_by_key(|gpu| gpu.index.unwrap_or(u32::MAX));
        let name = |address: &String| {
            let gpu = gpus.iter().find(|gpu| gpu.address == *address);
            gpu.map_or(&**address, |gpu| gpu.id()).to_owned()
        };
        let events = ledger.events.iter().map(|event| Event {
            device: event.device.as_ref().map(name),
            ..event.clone()
        });
        Snapshot {
            inventory: self.look.inventory.clone(),
            devices: gpus.iter().flat_map(|gpu| self.devices(gpu)).collect(),
            events: events.collect(),
            warnings,
        }
    }

    fn devices(&self, gpu: &KnownGpu) -> Vec<Device> {
        let whole = Device {
            uuid: gpu.id().to_owned(),
            index: gpu.index.map(|index| index.to_string()),
            name: gpu.name.clone(),
            pci_bus_id: gpu.address.clone(),
            parent: None,
            profile: None,
            state: State::Healthy,
            reason: None,
            since: None,
            action: None,
        };
        let parts = gpu.mig_devices.iter().map(|mig| {
            let part = Device {
                uuid: mig.uuid.clone(),
                index: gpu.index_of(mig),
                parent: Some(whole.uuid.clone()),
                profile: Some(mig.profile.clone()),
                ..whole.clone()
            };
            self.judge(part, gpu, Some(mig.instance))
        });
        std::iter::once(self.judge(whole.clone(), gpu, None))
            .chain(parts)
            .collect()
    }

    fn judge(&self, device: Device, gpu: &KnownGpu, instance: Option<u32>) -> Device {
        let faults = self.records.faults().map(|fault| {
            (
                self.effect(fault, gpu, instance),
                fault.action,
                fault.since,
                &*fault.reason,
            )
        });
        let trouble = self.look.trouble().map(|problem| {
            (
                XidFilter::mildest(self.filters, None, State::Unhealthy),
                Action::CheckDriver,
                self.trouble_since,
                &*problem.cause,
            )
        });
        let forbidden = self.look.forbids(&gpu.address).then_some((
            State::Unhealthy,
            Action::CheckAccess,
            self.trouble_since,
            "this process may not open the GPU",
        ));
        let doubt = self.records.doubt();
        let doubt = doubt.as_ref().map(|problem| {
            (
                State::Unhealthy,
                Action::CheckLedger,
                self.trouble_since,
                &*problem.cause,
            )
        });
        // Of equals, the first is likeliest to be the cause of the others.
        let worst = faults
            .chain(trouble)
            .chain(forbidden)
            .chain(doubt)
            .min_by_key(|(state, action, ..)| Reverse((*state, *action)));
        match worst {
            None | Some((State::Healthy, ..)) => device,
            Some((state, action, since, reason)) => Device {
                state,
                reason: Some(reason.to_owned()),
                since: Some(since),
                action: Some(action),
                ..device
            },
        }
    }

    /// The state that one fault gives a GPU, or one of its instances.
    fn effect(&self, fault: &Fault, gpu: &KnownGpu, instance: Option<u32>) -> State {
        if fault.address != gpu.address && !fault.affects_every_gpu() {
            return State::Healthy;
        }
        let state = fault.state_under(self.filters);
        match (fault.confined_to(gpu), instance) {
            (Some(_), None) => state.min(State::Degraded),
            (Some(faulty), Some(this)) if faulty != this => State::Healthy,
            _ => state,
        }
    }
}
