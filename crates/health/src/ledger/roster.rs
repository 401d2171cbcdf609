//! Remembers the GPUs, so that one that is lost keeps its name.

use gpukit_model::inventory::{Inventory, normal_bus_id};

use super::{KnownGpu, Ledger};
use crate::State;
use crate::look::{self, Unlisted};

impl Ledger {
    pub(super) fn gpu_mut(&mut self, address: &str) -> Option<&mut KnownGpu> {
        self.gpus.iter_mut().find(|gpu| gpu.address == address)
    }

    /// Returns the addresses of the GPUs that should be in the inventory and are not.
    pub(super) fn learn(&mut self, inventory: &Inventory, unlisted: &[Unlisted]) -> Vec<String> {
        for gpu in &inventory.gpus {
            self.meet(&gpu.pci_bus_id, Some(&gpu.uuid), &gpu.name);
            self.gpu_mut(&gpu.pci_bus_id)
                .into_iter()
                .for_each(|known| known.update(gpu));
        }
        // In a container the kernel also lists sound GPUs that NVML may not open.
        for Unlisted {
            address,
            uuid,
            name,
        } in unlisted
        {
            let has_failed = (self.faults.iter())
                .any(|fault| fault.address == *address && fault.state == State::Unhealthy);
            if has_failed || !inventory.lost_gpus.is_empty() {
                self.meet(address, uuid.as_deref(), name);
            }
        }
        self.gpus.sort_by(|a, b| a.address.cmp(&b.address));

        let mut missing = Vec::new();
        for gpu in self.gpus.iter_mut().filter(|gpu| gpu.present) {
            if inventory
                .gpus
                .iter()
                .all(|listed| listed.pci_bus_id != gpu.address)
            {
                gpu.present = !look::has_another_driver(&gpu.address);
                missing.extend(gpu.present.then_some(gpu));
            }
        }
        // NVML counts in the order of the addresses. One that it has dropped has no index any more.
        let all_counted = missing.len() == inventory.lost_gpus.len();
        for (at, gpu) in missing.iter_mut().enumerate() {
            gpu.index =
                (inventory.lost_gpus.get(at).filter(|_| all_counted)).map(|lost| lost.index);
        }
        missing.iter().map(|gpu| gpu.address.clone()).collect()
    }

    fn meet(&mut self, address: &str, uuid: Option<&str>, name: &str) {
        let is_there = |gpu: &KnownGpu| gpu.address == address;
        let is_another =
            |gpu: &KnownGpu| uuid.zip(gpu.uuid.as_deref()).is_some_and(|(a, b)| a != b);
        if self.gpus.iter().any(|gpu| is_there(gpu) && is_another(gpu)) {
            self.gpus.retain(|gpu| !is_there(gpu));
            self.strikes.retain(|strike| strike.address != address);
            // Only these outlive the boot in which the old GPU was there.
            self.end("a new GPU", |fault| {
                fault.address == address && fault.outlasts_reboot()
            });
        }
        if !self.gpus.iter().any(is_there) {
            let (address, name) = (address.to_owned(), name.to_owned());
            self.gpus.push(KnownGpu {
                address,
                name,
                ..KnownGpu::default()
            });
        }
        if let Some(gpu) = self.gpu_mut(address) {
            gpu.present = true;
            gpu.uuid = uuid.map(str::to_owned).or(gpu.uuid.take());
        }
    }

    /// The address and the MIG instance that an index, a UUID or a PCI address means.
    pub(super) fn find(&self, name: &str) -> Option<(String, Option<u32>)> {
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
        Some((address.filter(has_fault)?, None))
    }
}
