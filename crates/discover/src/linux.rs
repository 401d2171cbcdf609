//! The inventory of an ordinary Linux node: the driver's files, its device nodes, and NVML's GPUs.

use std::io;
use std::path::Path;
use std::time::Instant;

use gpukit_grant::cache::Discovery;
use gpukit_model::Result;
use gpukit_model::inventory::{Driver, DriverFile, Gpu, Inventory, MigDevice, Peer};
use gpukit_model::platform::Platform;
use gpukit_model::rootfs::{CUDA_COMPAT_DIRECTORY, Link};
use gpukit_model::version::parse_number;
use gpukit_node::fingerprint::{Aspect, Fingerprint};
use gpukit_node::kernel;
use gpukit_node::lookup::{self, problem};
use gpukit_nvml::{GpuInfo, GpuList, ListGpus, ListKernelGpus, ReadTopology, Worker};

use crate::files;
use crate::nodes::{Nodes, gpu_minors};
use crate::roots::Located;
use crate::search::Search;

pub(crate) fn describe(
    search: &Search,
    located: &Located,
    mut fingerprint: Fingerprint,
    worker: &mut Worker,
) -> Result<Discovery> {
    // What can change under a loaded driver: the set of GPUs, and MIG instances.
    fingerprint.watch(Aspect::Identity, kernel::SYS_MODULE);
    fingerprint.watch(Aspect::Identity, kernel::MIG_MINORS);
    fingerprint.watch(Aspect::Tree, kernel::PROC_GPUS);
    fingerprint.watch(Aspect::Tree, kernel::PROC_CAPABILITIES);
    let files = files::collect(located, search, &mut fingerprint).map_err(problem)?;
    let mut warnings = located.warnings.clone();
    if !files.iter().any(DriverFile::is_libcuda) {
        warnings.push("the driver has no libcuda, so CUDA will not work; install it".to_owned());
    }

    // NVML opens the device nodes, so they are made first.
    let deadline = Instant::now() + search.settings.timeout;
    let mut nodes = Nodes::new(&located.roots, &located.host, search.prepare).map_err(problem)?;
    let control_nodes = nodes.control().map_err(problem)?;
    let (mut offered, mut withheld_gpus) = (0, Vec::new());
    for (address, minor) in gpu_minors(worker.ask(ListKernelGpus::default(), deadline)?)? {
        match nodes.gpu(minor).map_err(problem)? {
            Some(_) => offered += 1,
            None => withheld_gpus.push(address),
        }
    }
    let mig_config_node = nodes.mig_control("config").map_err(problem)?;
    let mig_monitor_node = nodes.mig_control("monitor").map_err(problem)?;

    let (mut list, peers) = match search.use_nvml {
        true => ask_nvml(worker, deadline)?,
        false => Default::default(),
    };
    let mut gpus = Vec::new();
    for (gpu, peers) in list.gpus.into_iter().zip(peers) {
        gpus.extend(with_nodes(gpu, peers, &mut nodes).map_err(problem)?);
    }
    let indices: Vec<_> = gpus.iter().map(|gpu| gpu.index).collect();
    for gpu in &mut gpus {
        gpu.peers.retain(|peer| indices.contains(&peer.index));
    }
    // NVML may count a withheld GPU as lost, and does not tell which GPU that is.
    if !withheld_gpus.is_empty() && offered == gpus.len() {
        list.lost.clear();
    }
    warnings.extend(list.warnings);
    warnings.extend(nodes.finish(&mut fingerprint));

    let driver = Driver {
        platform: Platform::Linux,
        nvml: Some(located.nvml.clone()),
        loader_path: Vec::new(),
        fault: None,
        compat_directory: Some(CUDA_COMPAT_DIRECTORY.into()),
        version: located.version.clone(),
        cuda_version: list.cuda_version,
        roots: located.roots.clone(),
        files,
        control_nodes,
        mig_config_node,
        mig_monitor_node,
    };
    let inventory = Inventory {
        driver,
        gpus,
        lost_gpus: list.lost,
        withheld_gpus,
    };
    Ok(Discovery {
        inventory,
        fingerprint,
        warnings,
    })
}

fn ask_nvml(worker: &mut Worker, deadline: Instant) -> Result<(GpuList, Vec<Vec<Peer>>)> {
    let list = worker.ask(ListGpus, deadline)?;
    let gpus = (list.gpus.iter())
        .map(|GpuInfo { gpu, .. }| (gpu.index, gpu.pci_bus_id.clone()))
        .collect();
    Ok((list, worker.ask(ReadTopology { gpus }, deadline)?))
}

/// Adds what the kernel knows of a GPU. Returns `None` if the administrator withholds it.
fn with_nodes(info: GpuInfo, peers: Vec<Peer>, nodes: &mut Nodes) -> io::Result<Option<Gpu>> {
    let gpu = info.gpu;
    let unnumbered = || io::Error::other(format!("NVML gives GPU {} no minor", gpu.index));
    let minor = info.minor.ok_or_else(unnumbered)?;
    let Some(node) = nodes.gpu(minor)? else {
        return Ok(None);
    };
    let sysfs = Path::new(kernel::PCI_DEVICES).join(&gpu.pci_bus_id);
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
            let path = format!("/dev/dri/by-path/pci-{}-{role}", gpu.pci_bus_id).into();
            drm_links.push(Link {
                path,
                target: Path::new("..").join(&*name),
            });
        }
    }
    let mut mig_devices = Vec::new();
    for mig in info.mig_devices {
        let outer = format!("gi{}", mig.gpu_instance);
        let inner = format!("{outer}/ci{}", mig.compute_instance);
        if let Some(outer) = nodes.mig_instance(minor, &outer)?
            && let Some(inner) = nodes.mig_instance(minor, &inner)?
        {
            let nodes = vec![outer, inner];
            mig_devices.push(MigDevice { nodes, ..mig });
        }
    }
    Ok(Some(Gpu {
        mig_devices,
        node,
        // The file holds -1 on a machine without NUMA.
        numa_node: parse_number(lookup::text(sysfs.join("numa_node"))?.trim()),
        drm_nodes,
        drm_links,
        minor,
        mig_capable: info.mig_capable,
        mig_enabled: info.mig_enabled,
        peers,
        ..gpu
    }))
}
