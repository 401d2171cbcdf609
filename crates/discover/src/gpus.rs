//! Adds what the kernel knows of a GPU to what NVML said.

use std::path::Path;

use gpukit_model::inventory::{Gpu, MigDevice};
use gpukit_model::rootfs::Link;
use gpukit_model::version::parse_number;
use gpukit_node::kernel;

use crate::nodes::Nodes;
use crate::nvml::GpuFacts;

pub(crate) fn complete(facts: GpuFacts, nodes: &mut Nodes) -> Gpu {
    let sysfs = Path::new(kernel::PCI_DEVICES).join(&facts.pci_bus_id);
    let (mut drm_nodes, mut drm_links) = (Vec::new(), Vec::new());
    for path in kernel::list(sysfs.join("drm")) {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let Some(node) = nodes.foreign(Path::new("/dev/dri").join(&*name)) else {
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
    let mig_devices = facts.mig_devices.into_iter().filter_map(|mig| {
        let outer = format!("gi{}", mig.gpu_instance);
        let inner = format!("{outer}/ci{}", mig.compute_instance);
        let nodes = vec![
            nodes.mig_instance(facts.minor, &outer)?,
            nodes.mig_instance(facts.minor, &inner)?,
        ];
        Some(MigDevice { nodes, ..mig })
    });
    Gpu {
        mig_devices: mig_devices.collect(),
        node: nodes.gpu(facts.minor),
        // -1 where the machine has one node only.
        numa_node: parse_number(kernel::read(sysfs.join("numa_node")).trim()),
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
    }
}
