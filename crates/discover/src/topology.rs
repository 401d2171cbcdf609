//! How the GPUs reach each other. These facts only guide a choice, so their lack costs no GPU.

use gpukit_model::inventory::{PciePath, Peer, normal_bus_id};
use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::TopologyLevel;
use nvml_wrapper::error::NvmlError;

use crate::nvml::{GpuFacts, calls, optional};

type Result<T> = std::result::Result<T, NvmlError>;

pub(crate) fn add_peers(nvml: &Nvml, gpus: &mut [GpuFacts]) -> Result<()> {
    if gpus.len() < 2 {
        return Ok(());
    }
    let links = gpus.iter().map(|gpu| far_ends(nvml, gpu, gpus));
    let links = links.collect::<Result<Vec<_>>>()?;
    let count = |from: usize, to: Option<usize>| -> u32 {
        links[from].iter().map(|end| u32::from(*end == to)).sum()
    };
    for a in 0..gpus.len() {
        for b in a + 1..gpus.len() {
            let pcie = pcie_path(nvml, gpus[a].index, gpus[b].index)?;
            let nvlinks = count(a, Some(b)) + count(a, None).min(count(b, None));
            for (from, to) in [(a, b), (b, a)] {
                let index = gpus[to].index;
                gpus[from].peers.push(Peer {
                    index,
                    pcie,
                    nvlinks,
                });
            }
        }
    }
    Ok(())
}

/// For each active link, the place in `gpus` of its far end. `None` is a switch, which need not
/// have a PCI address here. A link to a GPU that is lost or not ours is left out.
fn far_ends(nvml: &Nvml, gpu: &GpuFacts, gpus: &[GpuFacts]) -> Result<Vec<Option<usize>>> {
    let mut ends = Vec::new();
    let Some(device) = optional(nvml.device_by_index(gpu.index))? else {
        return Ok(ends);
    };
    for (link, _) in calls::nvlinks(&device)?.into_iter().filter(|(_, up)| *up) {
        let far_end = optional(device.link_wrapper_for(link).remote_pci_info())?;
        let address = far_end.and_then(|far_end| normal_bus_id(&far_end.bus_id));
        let place = (gpus.iter()).position(|other| Some(&other.pci_bus_id) == address.as_ref());
        if place.is_some() || optional(calls::leads_to_switch(&device, link))?.unwrap_or(true) {
            ends.push(place);
        }
    }
    Ok(ends)
}

fn pcie_path(nvml: &Nvml, a: u32, b: u32) -> Result<Option<PciePath>> {
    let level = nvml
        .device_by_index(a)
        .and_then(|a| a.topology_common_ancestor(nvml.device_by_index(b)?));
    Ok(optional(level)?.map(|level| match level {
        TopologyLevel::Internal => PciePath::Board,
        TopologyLevel::Single => PciePath::OneSwitch,
        TopologyLevel::Multiple => PciePath::Switches,
        TopologyLevel::HostBridge => PciePath::HostBridge,
        TopologyLevel::Node => PciePath::SameCpu,
        TopologyLevel::System => PciePath::OtherCpu,
    }))
}
