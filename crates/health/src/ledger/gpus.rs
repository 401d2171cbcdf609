//! Remembers the GPUs, so that one that is lost keeps its name.

use gpukit_model::inventory::Inventory;
use gpukit_model::platform::Platform;
use gpukit_node::faults::{Action, Cause, Ends, Fault, KnownGpu, State};

use super::state::Ledger;
use crate::catalogue::OFF_THE_BUS;
use crate::probe::{Probe, has_another_driver, may_open};

/// Whether this is the fault of a GPU that has been missing since a reboot.
pub(super) fn is_absence(fault: &Fault) -> bool {
    (fault.cause, fault.ends) == (Cause::NoAnswer, Ends::OnClear)
}

impl Ledger {
    pub(crate) fn enter_gpus(&mut self, probe: &Probe) {
        if let Ok(inventory) = &probe.inventory {
            self.update_gpus(inventory, probe);
        }
    }

    /// Returns the addresses of the GPUs that should be in the inventory and are not.
    pub(super) fn update_gpus(&mut self, inventory: &Inventory, probe: &Probe) -> Vec<String> {
        let known = self.gpus.iter().filter(|gpu| gpu.present || gpu.expected);
        let known_before = known.count();
        for gpu in &inventory.gpus {
            self.follow_move(&gpu.uuid, &gpu.pci_bus_id);
        }
        for gpu in &inventory.gpus {
            self.enter_gpu(&gpu.pci_bus_id, Some(&gpu.uuid), &gpu.name);
            self.gpu_mut(&gpu.pci_bus_id)
                .into_iter()
                .for_each(|known| known.update(gpu));
        }
        if inventory.driver.platform.is_ordinary() {
            self.enter_failed_gpus(inventory, probe);
        } else {
            // On Jetson, the same driver logs the troubles of the display controller.
            self.faults.retain(|fault| {
                !matches!(fault.cause, Cause::NoAnswer | Cause::Xid(_))
                    || self.gpus.iter().any(|gpu| gpu.address == fault.address)
            });
        }
        // Under WSL2 it is Windows that takes a GPU away, as when it is unplugged or switched off.
        if inventory.driver.platform == Platform::Wsl2 {
            (self.gpus).retain(|known| {
                inventory
                    .gpus
                    .iter()
                    .any(|it| it.pci_bus_id == known.address)
            });
        }
        self.enter_missing_gpus(known_before, probe);
        self.gpus.sort_by(|a, b| a.address.cmp(&b.address));

        let mut lost = Vec::new();
        for gpu in self.gpus.iter_mut().filter(|gpu| gpu.present) {
            let is_listed = (inventory.gpus.iter()).any(|listed| listed.pci_bus_id == gpu.address);
            let is_absent =
                (self.faults.iter()).any(|fault| fault.address == gpu.address && is_absence(fault));
            if !is_listed && !is_absent {
                gpu.present = !inventory.withheld_gpus.contains(&gpu.address)
                    && !has_another_driver(&gpu.address);
                lost.extend(gpu.present.then_some(gpu));
            }
        }
        // NVML numbers GPUs in the order of their addresses. If it no longer counts every lost GPU,
        // their indices cannot be told.
        let all_counted = lost.len() == inventory.lost_gpus.len();
        for (at, gpu) in lost.iter_mut().enumerate() {
            gpu.index =
                (inventory.lost_gpus.get(at).filter(|_| all_counted)).map(|lost| lost.index);
        }
        lost.iter().map(|gpu| gpu.address.clone()).collect()
    }

    /// Enters the GPUs that NVML does not describe because they have failed. In a container the
    /// kernel also lists working GPUs, which NVML may not open.
    fn enter_failed_gpus(&mut self, inventory: &Inventory, probe: &Probe) {
        for gpu in &probe.unlisted {
            let address = &gpu.pci_bus_id;
            let has_fault = (self.faults.iter())
                .any(|fault| fault.address == *address && fault.state == State::Unhealthy);
            let fails_probe = (probe.reading(address)).is_some_and(|it| it.failure.is_some());
            let has_failed = has_fault
                || !inventory.lost_gpus.is_empty()
                || (fails_probe && may_open(gpu, inventory));
            if has_failed && !inventory.withheld_gpus.contains(address) {
                self.enter_gpu(address, gpu.uuid.as_deref(), &gpu.model);
            }
        }
        // A GPU that failed while the driver was loading is in the kernel log and nowhere else.
        let dead = self.faults.iter().filter(|fault| {
            matches!(fault.cause, Cause::NoAnswer | Cause::Xid(OFF_THE_BUS))
                && !fault.outlasts_reboot()
        });
        for address in dead.map(|fault| fault.address.clone()).collect::<Vec<_>>() {
            self.enter_gpu(&address, None, "");
        }
    }

    /// A GPU that an earlier boot had and this one lacks is missing, unless another has taken its
    /// place, as when a virtual machine starts on another server.
    fn enter_missing_gpus(&mut self, known_before: usize, probe: &Probe) {
        let all_replaced = self.gpus.iter().filter(|gpu| gpu.present).count() >= known_before;
        let mut missing = Vec::new();
        for gpu in self.gpus.iter_mut().filter(|gpu| gpu.expected) {
            if (probe.unlisted.iter()).any(|hidden| hidden.pci_bus_id == gpu.address) {
                continue;
            }
            gpu.expected = false;
            if !all_replaced && !has_another_driver(&gpu.address) {
                gpu.present = true;
                missing.push(gpu.address.clone());
            }
        }
        for address in missing {
            let reason = "the GPU is missing: it was there before a reboot".to_owned();
            let action = Action::InspectHardware;
            let finding = (Cause::NoAnswer, State::Unhealthy, action, reason);
            self.enter_fault(&address, finding, Ends::OnClear, probe.at);
        }
    }

    /// A GPU keeps its faults in another slot, or when the firmware numbers the buses anew.
    fn follow_move(&mut self, uuid: &str, address: &str) {
        let has_moved =
            |gpu: &&KnownGpu| gpu.uuid.as_deref() == Some(uuid) && gpu.address != address;
        let moved = self.gpus.iter().find(has_moved);
        let Some(old) = moved.map(|gpu| gpu.address.clone()) else {
            return;
        };
        // The two addresses are swapped, since the GPU that had the new one may have moved as well.
        let lasting = (self.faults.iter_mut()).filter(|fault| fault.outlasts_reboot());
        let places = (lasting.map(|fault| &mut fault.address))
            .chain(self.gpus.iter_mut().map(|gpu| &mut gpu.address))
            .chain(self.strikes.iter_mut().map(|strike| &mut strike.address));
        for place in places {
            if *place == old {
                address.clone_into(place);
            } else if place == address {
                place.clone_from(&old);
            }
        }
    }

    /// Marks a GPU as present. If another card was at its address, that one's history is dropped.
    fn enter_gpu(&mut self, address: &str, uuid: Option<&str>, name: &str) {
        let is_there = |gpu: &KnownGpu| gpu.address == address;
        let is_another =
            |gpu: &KnownGpu| uuid.zip(gpu.uuid.as_deref()).is_some_and(|(a, b)| a != b);
        if self.gpus.iter().any(|gpu| is_there(gpu) && is_another(gpu)) {
            self.gpus.retain(|gpu| !is_there(gpu));
            self.strikes.retain(|strike| strike.address != address);
            // The old GPU's other faults have ended with the reboot.
            self.end("a new GPU", |fault| {
                fault.address == address && fault.outlasts_reboot()
            });
        }
        self.end("its return", |fault| {
            fault.address == address && is_absence(fault)
        });
        if !self.gpus.iter().any(is_there) {
            self.gpus.push(KnownGpu {
                address: address.to_owned(),
                ..KnownGpu::default()
            });
        }
        if let Some(gpu) = self.gpu_mut(address) {
            (gpu.present, gpu.expected) = (true, false);
            gpu.uuid = uuid.map(str::to_owned).or(gpu.uuid.take());
            if !name.is_empty() {
                name.clone_into(&mut gpu.name);
            }
        }
    }
}
