//! Keeps GPUs with a recorded fatal fault from new containers.

use std::path::{Path, PathBuf};

use gpukit_model::edits::Edits;
use gpukit_model::request::Container;
use gpukit_model::select::Device;
use gpukit_model::{ErrorKind, Problem, Remedy, Result};
use gpukit_node::devices::is_gpu_node;
use gpukit_node::extras::CAPS_DIRECTORY;
use gpukit_node::faults::{self, FatalFault};
use gpukit_node::kernel::{self, MigMinors};

use crate::kubelet::PodContainer;
use crate::outcome::{Failure, Warnings};

/// Diagnostic and monitoring containers must be able to open a faulty GPU.
pub fn may_have_faulty_gpus(container: &Container) -> bool {
    container.privileged || PodContainer::of(container).is_some_and(|pod| pod.is_node_agent())
}

/// A faulty GPU or MIG instance, as a CDI spec or an OCI config knows it: by its device nodes.
#[derive(Debug)]
pub struct FaultyDevice {
    pub fault: Problem,
    /// A container that has this node has the device.
    pub node: PathBuf,
    /// Its other nodes, which are of no use without that one.
    others: Vec<PathBuf>,
}

impl FaultyDevice {
    /// Asks the kernel for the nodes, since minors move when the module is loaded again.
    pub fn all() -> Result<Vec<Self>> {
        let mut found = Vec::new();
        for fault in faults::fatal()? {
            let remedy = "check that /proc and /sys are mounted and can be read";
            for directory in kernel::list(kernel::PROC_GPUS).remedy(remedy)? {
                found.extend(Self::at(&directory, &fault).remedy(remedy)?);
            }
        }
        Ok(found)
    }

    /// `directory` is a GPU's directory in /proc. `None` if the fault is another GPU's.
    fn at(directory: &Path, fault: &FatalFault) -> std::io::Result<Option<Self>> {
        let address = directory.file_name().unwrap_or_default().to_string_lossy();
        // Reading `information` takes the driver's lock, so it is read only for the faulty GPU.
        if !is_of_gpu(fault, &address, None) {
            return Ok(None);
        }
        let information = kernel::read(directory.join("information"))?.unwrap_or_default();
        // The driver shows question marks for the UUID of a GPU that it cannot reach.
        let uuid = kernel::field(&information, "GPU UUID").filter(|uuid| !uuid.contains('?'));
        let minor = kernel::number_field(&information, "Device Minor");
        let Some(minor) = minor.filter(|_| is_of_gpu(fault, &address, uuid)) else {
            return Ok(None);
        };
        let mig_minors = MigMinors::read()?;
        let capabilities = |prefix: String| -> Vec<_> {
            let own = mig_minors
                .all()
                .filter(|(name, _)| name.starts_with(&prefix));
            own.map(|(_, minor)| capability_node(minor)).collect()
        };
        let instance = fault.instance.map(|id| format!("gpu{minor}/gi{id}/"));
        let access =
            instance.and_then(|prefix| Some((mig_minors.get(&format!("{prefix}access"))?, prefix)));
        // If the faulty instance no longer exists, its part of the GPU may now belong to any other,
        // so the whole GPU is withheld.
        let (node, others) = match access {
            Some((access, prefix)) if !mig_minors.is_gone(access)? => {
                (capability_node(access), capabilities(prefix))
            }
            _ => {
                let drm = kernel::list(Path::new(kernel::PCI_DEVICES).join(&*address).join("drm"))?;
                let drm = drm
                    .iter()
                    .filter_map(|path| Some(Path::new("/dev/dri").join(path.file_name()?)));
                let others = drm.chain(capabilities(format!("gpu{minor}/"))).collect();
                (format!("/dev/nvidia{minor}").into(), others)
            }
        };
        let fault = describe(fault, format_args!("the GPU at {address}"));
        Ok(Some(Self {
            fault,
            node,
            others,
        }))
    }

    pub fn has_node(&self, path: &Path) -> bool {
        self.node == path || self.others.iter().any(|other| other == path)
    }
}

fn capability_node(minor: u32) -> PathBuf {
    Path::new(CAPS_DIRECTORY).join(format!("nvidia-cap{minor}"))
}

/// A fault without an address applies to every GPU. A replacement card in the same slot has another
/// UUID, and so is not faulty.
fn is_of_gpu(fault: &FatalFault, address: &str, uuid: Option<&str>) -> bool {
    let Some(faulty) = &fault.address else {
        return true;
    };
    let uuids = fault.uuid.as_deref().zip(uuid);
    faulty == address && uuids.is_none_or(|(faulty, present)| faulty == present)
}

fn is_of_device(fault: &FatalFault, Device { gpu, mig }: &Device<'_>) -> bool {
    let exists = |id: &u32| gpu.mig_devices.iter().any(|mig| mig.gpu_instance == *id);
    let instance = fault.instance.filter(exists);
    is_of_gpu(fault, &gpu.pci_bus_id, Some(&gpu.uuid))
        && instance.is_none_or(|id| mig.is_some_and(|mig| mig.gpu_instance == id))
}

fn describe(fault: &FatalFault, device: std::fmt::Arguments<'_>) -> Problem {
    let cause = format!("{device} has a fatal fault ({})", fault.reason);
    Problem::new(cause, &fault.remedy).with_kind(ErrorKind::FaultyGpu)
}

/// The warning for a GPU that `all` does not bring.
pub fn left_out(fault: &Problem) -> String {
    format!("leaving out a GPU: {fault}")
}

/// The error for an `all` that would bring no GPU.
pub fn none_left(fault: Problem) -> Problem {
    fault.within("no healthy GPU is left")
}

/// Takes the faulty devices out of `devices`, or refuses if the request has named them.
pub(crate) fn withhold(
    devices: &mut Vec<Device<'_>>,
    are_named: bool,
    warnings: &mut Warnings,
) -> Result<(), Failure> {
    if devices.is_empty() {
        return Ok(());
    }
    for fault in faults::fatal().map_err(Failure::node)? {
        let Some(device) = devices.iter().find(|device| is_of_device(&fault, device)) else {
            continue;
        };
        let problem = describe(&fault, format_args!("GPU {}", device.index()));
        devices.retain(|device| !is_of_device(&fault, device));
        leave_out(problem, are_named, devices.is_empty(), warnings)?;
    }
    Ok(())
}

/// Like [`withhold`], for the edits of one device of a CDI spec.
pub(crate) fn withhold_nodes(
    edits: &mut Edits,
    is_named: bool,
    warnings: &mut Warnings,
) -> Result<(), Failure> {
    let has_gpu = |edits: &Edits| edits.node_paths().any(is_gpu_node);
    if !has_gpu(edits) {
        return Ok(());
    }
    for device in FaultyDevice::all().map_err(Failure::node)? {
        if edits.node_paths().any(|path| path == device.node) {
            (edits.device_nodes).retain(|node| !device.has_node(&node.path));
            leave_out(device.fault, is_named, !has_gpu(edits), warnings)?;
        }
    }
    Ok(())
}

fn leave_out(
    fault: Problem,
    is_named: bool,
    was_last: bool,
    warnings: &mut Warnings,
) -> Result<(), Failure> {
    if is_named {
        return Err(Failure::Request(fault));
    }
    if was_last {
        return Err(Failure::node(none_left(fault)));
    }
    warnings.for_user.push(left_out(&fault));
    Ok(())
}
