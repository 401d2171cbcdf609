//! Adds what the kernel knows of a GPU to what NVML said.

use std::io;
use std::path::Path;

use gpukit_model::inventory::{Gpu, Inventory, MigDevice};
use gpukit_model::rootfs::Link;
use gpukit_model::version::parse_number;
use gpukit_node::{kernel, lookup};

use crate::nodes::{KernelGpu, Nodes};
use crate::nvml::GpuFacts;

/// `None` for a GPU that the administrator withholds.
pub(crate) fn complete(facts: GpuFacts, nodes: &mut Nodes) -> io::Result<Option<Gpu>> {
    let Some(node) = nodes.gpu(facts.minor)? else {
        return Ok(None);
    };
    let sysfs = Path::new(kernel::PCI_DEVICES).join(&facts.pci_bus_id);
    let (mut drm_nodes, mut drm_links) = (Vec::new(), Vec::new());
    for path in lookup::list(sysfs.join("drm"))? {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let Some(node) = nodes.foreign(Path::new("/dev/dri").join(&*name))? else {
            continue;
        };
        drm_nodes.push(node);
        for role in ["card", "render"]
            .into_iter()
            .filter(|role| name.starts_with(role))
        {
            let path = format!("/dev/dri/by-path/pci-{}-{role}", facts.pci_bus_id).into();
            drm_links.push(Link {
                path,
                target: Path::new("..").join(&*name),
            });
        }
    }
    let mut mig_devices = Vec::new();
    for mig in facts.mig_devices {
        let outer = format!("gi{}", mig.gpu_instance);
        let inner = format!("{outer}/ci{}", mig.compute_instance);
        if let Some(outer) = nodes.mig_instance(facts.minor, &outer)?
            && let Some(inner) = nodes.mig_instance(facts.minor, &inner)?
        {
            let nodes = vec![outer, inner];
            mig_devices.push(MigDevice { nodes, ..mig });
        }
    }
    Ok(Some(Gpu {
        mig_devices,
        node,
        // -1 where the machine has one node only.
        numa_node: parse_number(lookup::text(sysfs.join("numa_node"))?.trim()),
        drm_nodes,
        drm_links,
        index: facts.index,
        uuid: facts.uuid,
        minor: facts.minor,
        pci_bus_id: facts.pci_bus_id,
        name: facts.name,
        brand: facts.brand.to_owned(),
        compute_capability: facts.compute_capability,
        memory_mib: facts.memory_mib,
        mig_enabled: facts.mig_enabled,
        peers: facts.peers,
    }))
}

/// Records the withheld GPUs, and removes what NVML said of them.
pub(crate) fn withhold(inventory: &mut Inventory, kernel_gpus: Vec<KernelGpu>) {
    let (withheld, offered): (Vec<_>, Vec<_>) =
        kernel_gpus.into_iter().partition(|gpu| gpu.is_withheld);
    if withheld.is_empty() {
        return;
    }
    inventory.withheld_gpus = withheld.into_iter().map(|gpu| gpu.pci_bus_id).collect();
    // NVML may count a GPU that it cannot open, and then does not tell which one that is.
    if offered.len() == inventory.gpus.len() {
        inventory.lost_gpus.clear();
    }
    let indices: Vec<_> = inventory.gpus.iter().map(|gpu| gpu.index).collect();
    for gpu in &mut inventory.gpus {
        gpu.peers.retain(|peer| indices.contains(&peer.index));
    }
}
