//! Divides the GPUs between the device plugin and DRA, and moves them from one side to the other.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use gpukit_config::plugin::{Config, ResourceName, Selection};
use gpukit_model::inventory::Inventory;

use super::holders::SETTLE_TIME;
use super::offer::Offers;
use crate::resources::Device;

/// A GPU's MIG devices go where it goes.
pub(super) fn is_dras(config: &Config, index: u32, uuid: &str) -> bool {
    config.dra
        && match &config.dra_devices {
            Selection::All => true,
            Selection::First(count) => index < *count,
            Selection::Listed(ids) => ids.iter().any(|id| names(id, index, uuid)),
        }
}

fn names(id: &str, index: u32, uuid: &str) -> bool {
    id.parse() == Ok(index) || id.eq_ignore_ascii_case(uuid)
}

pub(super) fn dra_devices(
    inventory: &Inventory,
    config: &Config,
    warnings: &mut Vec<String>,
) -> Vec<Device> {
    // It is no error, since one list serves many nodes, and a GPU may be lost.
    if let Selection::Listed(ids) = &config.dra_devices {
        let is_absent = |id: &&str| {
            !inventory
                .gpus
                .iter()
                .any(|gpu| names(id, gpu.index, &gpu.uuid))
        };
        let absent = Vec::from_iter(ids.iter().map(String::as_str).filter(is_absent));
        if !absent.is_empty() {
            warnings.push(format!(
                "dra.devices names GPUs that this node does not have: {}",
                absent.join(", ")
            ));
        }
    }
    let mut devices = Vec::new();
    let all = inventory.usable_devices();
    for device in all.filter(|device| is_dras(config, device.gpu.index, &device.gpu.uuid)) {
        match (device.mig, device.claim_name()) {
            (None, _) => devices.push(Device::whole(device.gpu)),
            (Some(mig), Some(_)) => devices.push(Device::mig(device.gpu, mig)),
            (Some(_), None) => warnings.push(format!(
                "leaving out MIG device {}, whose placement is not known; run `gpukit refresh` as root",
                device.index()
            )),
        }
    }
    devices
}

#[derive(Default)]
pub(super) struct Moves {
    /// By the GPU's index, whether it is DRA's, and when it changed sides.
    sides: BTreeMap<u32, (bool, Option<Instant>)>,
}

impl Moves {
    /// Withholds a GPU from its new side while the old one may still be giving it out, and while
    /// its UUID is `in_slices`, where the scheduler sees it.
    pub(super) fn withhold(
        &mut self,
        offers: &mut Offers,
        in_slices: &BTreeSet<String>,
        warnings: &mut Vec<String>,
    ) {
        for (name, offer) in offers {
            let is_dras = *name == ResourceName::claims();
            for device in &offer.devices {
                let (side, moved) = self
                    .sides
                    .entry(device.gpu_index)
                    .or_insert((is_dras, None));
                if std::mem::replace(side, is_dras) != is_dras {
                    *moved = Some(Instant::now());
                }
                let mut gpus = offer.common.inventory.gpus.iter();
                let is_in_slice =
                    gpus.any(|gpu| gpu.index == device.gpu_index && in_slices.contains(&gpu.uuid));
                if moved.is_some_and(|time| time.elapsed() < SETTLE_TIME) {
                    offer.unusable.insert(device.uuid.clone());
                } else if is_in_slice && !is_dras {
                    offer.unusable.insert(device.uuid.clone());
                    warnings.push(format!(
                        "device {} is withheld until it has left the ResourceSlice",
                        device.index
                    ));
                }
            }
        }
    }
}
