//! Turns the ledger and the latest probe into each device's state.

use std::cmp::Reverse;

use gpukit_model::Problem;
use gpukit_model::platform::Platform;
use gpukit_node::faults::{Action, Cause, Fault, KnownGpu, State, Time, XidFilter};

use crate::catalogue;
use crate::ledger::Event;
use crate::ledgers::Ledgers;
use crate::probe::Probe;
use crate::snapshot::{Device, GPU_COUNT, NO_ACCESS, NO_DRIVER, NO_LEDGER, Snapshot};

/// An XID whose fault or quiet period has not ended.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LatestXid {
    pub pci_bus_id: String,
    /// The MIG GPU instance to which it is confined.
    pub instance: Option<u32>,
    pub code: u32,
    pub meaning: &'static str,
}

pub(crate) struct View<'a> {
    pub(crate) ledgers: &'a Ledgers,
    pub(crate) probe: &'a Probe,
    /// When probes began to fail.
    pub(crate) failing_since: Time,
    pub(crate) filters: &'a [XidFilter],
    pub(crate) expected_gpus: Option<u16>,
}

impl View<'_> {
    pub(crate) fn snapshot(&self, mut warnings: Vec<Problem>) -> Snapshot {
        let ledger = &self.ledgers.own.ledger;
        warnings.extend(self.ledgers.why_unknown());
        let released = self.probe.released.then(|| {
            Problem::new(
                "the driver is released, so only the kernel log is watched",
                "unless a MIG change or a reset is under way, run `gpukit health resume`",
            )
        });
        warnings.extend(released.clone());
        warnings.extend((self.probe.inventory.iter()).find_map(|it| it.driver.fault.clone()));
        // There the usual remedy, which is in the `nvidia` module's log, would mislead.
        let is_windows =
            (self.probe.inventory.iter()).any(|it| it.driver.platform == Platform::Wsl2);
        warnings.extend(self.probe.problem().filter(|_| is_windows).cloned());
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
            inventory: self.probe.inventory.clone(),
            devices: gpus
                .iter()
                .flat_map(|gpu| self.devices(gpu))
                .chain(self.missing(gpus.len()))
                .collect(),
            unprobed: self.probe.problem().cloned().or(released),
            events: events.collect(),
            warnings,
        }
    }

    /// Oldest first.
    pub(crate) fn latest_xids(&self) -> Vec<LatestXid> {
        let mut faults = Vec::from_iter(self.ledgers.faults());
        faults.sort_by_key(|fault| (fault.since, fault.raised));
        let xids = faults.into_iter().filter_map(|fault| match fault.cause {
            Cause::Xid(code) => Some(LatestXid {
                pci_bus_id: fault.address.clone(),
                instance: fault.instance,
                code,
                meaning: catalogue::xid(code, "").1,
            }),
            _ => None,
        });
        xids.collect()
    }

    /// A GPU that was never seen is listed like one that was lost, so that the others stay in use.
    fn missing(&self, found: usize) -> impl Iterator<Item = Device> {
        let expected = self.expected_gpus.filter(|_| self.probe.inventory.is_ok());
        let expected = expected.map_or(0, usize::from);
        (found + 1..=expected).map(move |number| Device {
            uuid: format!("missing-{number}"),
            index: None,
            name: String::new(),
            pci_bus_id: format!("missing-{number}"),
            parent: None,
            profile: None,
            state: State::Unhealthy,
            reason: Some(format!(
                "the node has {found} of the {expected} GPUs that are expected"
            )),
            since: Some(self.failing_since),
            action: Some(Action::InspectHardware),
            fault: Some(GPU_COUNT.to_owned()),
        })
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
            fault: None,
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
        let faults = self.ledgers.faults().map(|fault| {
            let state = self.effect(fault, gpu, instance);
            (
                state,
                fault.action,
                fault.since,
                &*fault.reason,
                fault.cause.to_string(),
            )
        });
        // A device whose state is unknown is unhealthy too.
        let (mut unknown, since) = (Vec::new(), self.failing_since);
        if let Some(problem) = self.probe.problem() {
            let state = XidFilter::mildest(self.filters, None, State::Unhealthy);
            unknown.push((
                state,
                Action::CheckDriver,
                since,
                &*problem.cause,
                NO_DRIVER.into(),
            ));
        }
        if self.probe.is_forbidden(&gpu.address) {
            let reason = "this process may not open the GPU";
            unknown.push((
                State::Unhealthy,
                Action::CheckAccess,
                since,
                reason,
                NO_ACCESS.into(),
            ));
        }
        let unreadable = self.ledgers.why_unknown();
        if let Some(Problem { cause, .. }) = &unreadable {
            unknown.push((
                State::Unhealthy,
                Action::CheckLedger,
                since,
                cause,
                NO_LEDGER.into(),
            ));
        }
        // Of equally bad faults, the first is likeliest to have caused the others.
        let worst =
            (faults.chain(unknown)).min_by_key(|(state, action, ..)| Reverse((*state, *action)));
        match worst {
            None | Some((State::Healthy, ..)) => device,
            Some((state, action, since, reason, fault)) => Device {
                fault: Some(fault),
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
