//! How the GPUs reach each other. This only guides the choice of GPUs, so a query that fails leaves
//! a gap and is no error.

use gpukit_model::inventory::{PciePath, Peer, normal_bus_id};
use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::TopologyLevel;
use nvml_wrapper::error::NvmlError;
use serde::{Deserialize, Serialize};

use crate::calls;
use crate::errors::{cannot_describe, optional};
use crate::protocol::Request;
use crate::session::Session;

type Result<T, E = NvmlError> = std::result::Result<T, E>;

#[derive(Serialize, Deserialize)]
pub struct ReadTopology {
    /// The index and the PCI address of each GPU.
    pub gpus: Vec<(u32, String)>,
}

impl Request for ReadTopology {
    /// The peers of each GPU, in the order of the request.
    type Reply = Vec<Vec<Peer>>;

    fn answer(self, session: &Session) -> gpukit_model::Result<Self::Reply> {
        peers(session.nvml()?, &self.gpus).map_err(cannot_describe)
    }
}

fn peers(nvml: &Nvml, gpus: &[(u32, String)]) -> Result<Vec<Vec<Peer>>> {
    let mut peers = vec![Vec::new(); gpus.len()];
    if gpus.len() < 2 {
        return Ok(peers);
    }
    let links = gpus.iter().map(|(index, _)| far_ends(nvml, *index, gpus));
    let links = links.collect::<Result<Vec<_>>>()?;
    let count = |from: usize, to: Option<usize>| -> u32 {
        links[from].iter().map(|end| u32::from(*end == to)).sum()
    };
    for a in 0..gpus.len() {
        for b in a + 1..gpus.len() {
            let pcie = pcie_path(nvml, gpus[a].0, gpus[b].0)?;
            let nvlinks = count(a, Some(b)) + count(a, None).min(count(b, None));
            for (from, index) in [(a, gpus[b].0), (b, gpus[a].0)] {
                peers[from].push(Peer {
                    index,
                    pcie,
                    nvlinks,
                });
            }
        }
    }
    Ok(peers)
}

/// For each active link, the position in `gpus` of its far end. `None` is a switch, which need not
/// have a PCI address here. A link to a GPU that is not in `gpus` is left out.
fn far_ends(nvml: &Nvml, index: u32, gpus: &[(u32, String)]) -> Result<Vec<Option<usize>>> {
    let mut ends = Vec::new();
    let Some(device) = optional(nvml.device_by_index(index))? else {
        return Ok(ends);
    };
    for (link, _) in calls::nvlinks(&device)?.into_iter().filter(|(_, up)| *up) {
        let far_end = optional(device.link_wrapper_for(link).remote_pci_info())?;
        let address = far_end.and_then(|far_end| normal_bus_id(&far_end.bus_id));
        let place = (gpus.iter()).position(|(_, other)| Some(other) == address.as_ref());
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
