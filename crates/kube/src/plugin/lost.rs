//! Keeps lost GPUs in the kubelet's list, so that a node's capacity stays while its allocatable
//! count falls. Alerts compare the two.

use gpukit_health::cordons::{Cordons, Purpose};
use gpukit_health::{Device, Snapshot};
use gpukit_model::Result;
use gpukit_model::inventory::{Gpu, Inventory, MigDevice};

use super::sides::is_dras;
use crate::resources::{Resources, resources};
use gpukit_config::plugin::Config;

/// Like [`resources`], with the GPUs that only the health monitor remembers, and without DRA's.
pub(super) fn resources_with_lost(
    inventory: &Inventory,
    snapshot: &Snapshot,
    config: &Config,
    warnings: &mut Vec<String>,
) -> Result<Resources> {
    // The one device of such a node stands for however many GPUs it has.
    if inventory.driver.platform.joint_id().is_some() {
        return resources(inventory, config, warnings);
    }
    let mut all = inventory.clone();
    for device in snapshot
        .devices
        .iter()
        .filter(|device| device.parent.is_none())
    {
        if inventory.gpus.iter().all(|gpu| gpu.uuid != device.uuid) {
            let gpu = stand_in(device, snapshot);
            all.lost_gpus.retain(|lost| lost.index != gpu.index);
            all.gpus.push(gpu);
        }
    }
    all.gpus.sort_by_key(|gpu| gpu.index);
    let mut answering = inventory.clone();
    for inventory in [&mut all, &mut answering] {
        inventory
            .gpus
            .retain(|gpu| !is_dras(config, gpu.index, &gpu.uuid));
        inventory
            .lost_gpus
            .retain(|gpu| !is_dras(config, gpu.index, ""));
    }
    let mut remarks = Vec::new();
    match resources(&all, config, &mut remarks) {
        Ok(found) => {
            warnings.append(&mut remarks);
            Ok(found)
        }
        // The MIG layout of a lost GPU may be unknown, which must not take the others out of service.
        Err(_) => resources(&answering, config, warnings).or_else(|problem| {
            // Nor must a GPU that waits for the layout that the others have.
            let Cordons(mut cordons) = Cordons::read()?;
            cordons.retain(|cordon| cordon.purpose == Purpose::Mig);
            let waits = |gpu: &Gpu| cordons.iter().any(|it| it.uuid.as_ref() == Some(&gpu.uuid));
            answering.gpus.retain(|gpu| !waits(gpu));
            resources(&answering, config, warnings).or(Err(problem))
        }),
    }
}

/// A placeholder that only counts towards the capacity. It has no device nodes, and is never allocated.
fn stand_in(device: &Device, snapshot: &Snapshot) -> Gpu {
    let parts = (snapshot.devices.iter()).filter(|part| part.parent.as_ref() == Some(&device.uuid));
    let mig_devices: Vec<_> = parts
        .map(|part| MigDevice {
            index: own_index(part),
            uuid: part.uuid.clone(),
            profile: part.profile.clone().unwrap_or_default(),
            gpu_instance: 0,
            compute_instance: 0,
            attributes: None,
            placement: None,
            nodes: Vec::new(),
        })
        .collect();
    Gpu {
        index: own_index(device),
        uuid: device.uuid.clone(),
        pci_bus_id: device.pci_bus_id.clone(),
        name: device.name.clone(),
        mig_capable: !mig_devices.is_empty(),
        mig_enabled: !mig_devices.is_empty(),
        mig_devices,
        ..Gpu::default()
    }
}

/// The last number of `0` or `0:1`. A device that NVML no longer counts comes after all others.
fn own_index(device: &Device) -> u32 {
    let last = device
        .index
        .as_deref()
        .and_then(|index| index.rsplit(':').next());
    last.and_then(|number| number.parse().ok())
        .unwrap_or(u32::MAX)
}
