//! How the GPUs reach each other. These facts only guide a choice, so a failed call costs no GPU.

use gpukit_model::inventory::{PciePath, Peer, normal_bus_id};
use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::TopologyLevel;

use crate::nvml::{GpuFacts, calls};

pub(crate) fn add_peers(nvml: &Nvml, gpus: &mut [GpuFacts]) {
    if gpus.len() < 2 {
        return;
    }
    let links: Vec<_> = gpus.iter().map(|gpu| far_ends(nvml, gpu, gpus)).collect();
    let count = |from: usize, to: Option<usize>| -> u32 {
        links[from].iter().map(|end| u32::from(*end == to)).sum()
    };
    for a in 0..gpus.len() {
        for b in a + 1..gpus.len() {
            let pcie = pcie_path(nvml, gpus[a].index, gpus[b].index);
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
}

/// For each active link, the place in `gpus` of its far end. `None` is a switch, which need not
/// have a PCI address here. A link to a GPU that is lost or not ours is left out.
fn far_ends(nvml: &Nvml, gpu: &GpuFacts, gpus: &[GpuFacts]) -> Vec<Option<usize>> {
    let Ok(device) = nvml.device_by_index(gpu.index) else {
        return Vec::new();
    };
    let peer = |link| {
        let far_end = device.link_wrapper_for(link).remote_pci_info().ok()?;
        let address = normal_bus_id(&far_end.bus_id)?;
        gpus.iter().position(|other| other.pci_bus_id == address)
    };
    let may_be_switch = |link| calls::leads_to_switch(&device, link).unwrap_or(true);
    let up = calls::nvlinks(&device).into_iter().filter(|(_, up)| *up);
    up.filter_map(|(link, _)| match peer(link) {
        None => may_be_switch(link).then_some(None),
        place => Some(place),
    })
    .collect()
}

fn pcie_path(nvml: &Nvml, a: u32, b: u32) -> Option<PciePath> {
    let (a, b) = (nvml.device_by_index(a).ok()?, nvml.device_by_index(b).ok()?);
    Some(match a.topology_common_ancestor(b).ok()? {
        TopologyLevel::Internal => PciePath::Board,
        TopologyLevel::Single => PciePath::OneSwitch,
        TopologyLevel::Multiple => PciePath::Switches,
        TopologyLevel::HostBridge => PciePath::HostBridge,
        TopologyLevel::Node => PciePath::SameCpu,
        TopologyLevel::System => PciePath::OtherCpu,
    })
}
