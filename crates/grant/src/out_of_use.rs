//! Keeps GPUs that have a recorded fatal fault, or are cordoned, from new containers.

use std::io;
use std::path::{Path, PathBuf};

use gpukit_model::edits::Edits;
use gpukit_model::inventory::DriverSettings;
use gpukit_model::request::Container;
use gpukit_model::select::Device;
use gpukit_model::{ErrorKind, Problem, Remedy, Result};
use gpukit_node::cordons::{self, Cordon, Purpose};
use gpukit_node::devices::{is_gpu_node, is_joint_node};
use gpukit_node::extras::CAPS_DIRECTORY;
use gpukit_node::faults::{self, FatalFault};
use gpukit_node::kernel::{self, MigMinors};

use crate::cache;
use crate::kubelet::PodContainer;
use crate::outcome::{Failure, Warnings};

/// Which of those GPUs a container may have all the same.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Exemption {
    #[default]
    None,
    /// A diagnostic container must be able to open a faulty GPU. Jobs have `CAP_SYS_ADMIN` too, for
    /// profiling, so it does not lift a cordon.
    Faults,
    /// For device plugins, exporters and the like.
    Monitoring,
}

impl Exemption {
    pub fn of(container: &Container) -> Self {
        match PodContainer::of(container) {
            Some(pod) if pod.is_node_agent() => Self::Monitoring,
            _ if container.privileged => Self::Faults,
            _ => Self::None,
        }
    }
}

/// Why a device is out of use.
enum Reason {
    Fault(FatalFault),
    Cordon(Cordon),
}

impl Reason {
    /// A file that does not concern the container is not read, so its damage cannot stop it.
    fn all(exemption: Exemption) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        if exemption == Exemption::None {
            all.extend(faults::fatal()?.into_iter().map(Self::Fault));
        }
        if exemption != Exemption::Monitoring {
            all.extend(cordons::all()?.into_iter().map(Self::Cordon));
        }
        Ok(all)
    }

    /// A fault without an address applies to every GPU. A replacement card in the same slot has
    /// another UUID, and so is not faulty.
    fn is_of_gpu(&self, address: &str, uuid: Option<&str>) -> bool {
        match self {
            Self::Cordon(cordon) => cordon.is_of_gpu(address, uuid),
            Self::Fault(fault) => fault.address.as_ref().is_none_or(|faulty| {
                let uuids = fault.uuid.as_deref().zip(uuid);
                faulty == address && uuids.is_none_or(|(faulty, present)| faulty == present)
            }),
        }
    }

    /// The instance to which it is confined now. If that no longer `exists`, its part of the GPU may
    /// belong to any other, so the whole GPU is withheld.
    fn instance(&self, exists: impl FnOnce(&u32) -> bool) -> Option<u32> {
        match self {
            Self::Fault(fault) => fault.instance.filter(exists),
            Self::Cordon(cordon) => cordon.confined_to(exists),
        }
    }

    fn is_of_device(&self, Device { gpu, mig }: &Device<'_>) -> bool {
        let exists = |id: &u32| gpu.mig_devices.iter().any(|mig| mig.gpu_instance == *id);
        let instance = self.instance(exists);
        self.is_of_gpu(&gpu.pci_bus_id, Some(&gpu.uuid))
            && instance.is_none_or(|id| mig.is_some_and(|mig| mig.gpu_instance == id))
    }

    fn describe(&self, device: std::fmt::Arguments<'_>) -> Problem {
        match self {
            Self::Fault(fault) => {
                let cause = format!("{device} has a fatal fault ({})", fault.reason);
                Problem::new(cause, &fault.remedy).with_kind(ErrorKind::FaultyGpu)
            }
            Self::Cordon(cordon) if cordon.purpose == Purpose::Test => Problem::refused(
                format!("{device} {}", cordon.describe()),
                "ask for another GPU, or try again when the test has ended",
            ),
            Self::Cordon(cordon) if cordon.purpose == Purpose::Mig => Problem::refused(
                format!("{device} {}", cordon.describe()),
                "ask for another GPU, or have the administrator see `gpukit mig`",
            ),
            Self::Cordon(cordon) => Problem::refused(
                format!("{device} {}", cordon.describe()),
                format!(
                    "ask for another GPU, or have the administrator run `gpukit uncordon {}`",
                    cordon.gpu()
                ),
            ),
        }
    }
}

/// False if the faults or the cordons cannot be read.
pub fn is_everything_in_use() -> bool {
    Reason::all(Exemption::None).is_ok_and(|reasons| reasons.is_empty())
}

/// A GPU or MIG instance that is out of use, as a CDI spec or an OCI config knows it: by its device
/// nodes.
#[derive(Debug)]
pub struct OutOfUse {
    pub why: Problem,
    /// A container that has this node has the device.
    pub node: PathBuf,
    /// Its other nodes, which are of no use without that one.
    others: Vec<PathBuf>,
}

impl OutOfUse {
    /// Asks the kernel for the nodes, since minors move when the module is loaded again.
    fn all(exemption: Exemption) -> Result<Vec<Self>> {
        let mut found = Vec::new();
        for reason in Reason::all(exemption)? {
            let remedy = "check that /proc and /sys are mounted and can be read";
            for directory in kernel::list(kernel::PROC_GPUS).remedy(remedy)? {
                found.extend(Self::at(&directory, &reason).remedy(remedy)?);
            }
        }
        Ok(found)
    }

    /// `directory` is a GPU's directory in /proc. `None` if the reason is another GPU's.
    fn at(directory: &Path, reason: &Reason) -> io::Result<Option<Self>> {
        let address = directory.file_name().unwrap_or_default().to_string_lossy();
        // Reading `information` takes the driver's lock, so for a fault only its GPU's is read.
        if matches!(reason, Reason::Fault(_)) && !reason.is_of_gpu(&address, None) {
            return Ok(None);
        }
        let information = kernel::read(directory.join("information"))?.unwrap_or_default();
        // The driver shows question marks for the UUID of a GPU that it cannot reach.
        let uuid = kernel::field(&information, "GPU UUID").filter(|uuid| !uuid.contains('?'));
        let minor = kernel::number_field(&information, "Device Minor");
        let Some(minor) = minor.filter(|_| reason.is_of_gpu(&address, uuid)) else {
            return Ok(None);
        };
        let mig_minors = MigMinors::read()?;
        let capabilities = |prefix: String| -> Vec<_> {
            let own = mig_minors
                .all()
                .filter(|(name, _)| name.starts_with(&prefix));
            own.map(|(_, minor)| capability_node(minor)).collect()
        };
        let access = |id: u32| mig_minors.get(&format!("gpu{minor}/gi{id}/access"));
        let is_gone = reason
            .instance(|_| true)
            .and_then(access)
            .map(|access| mig_minors.is_gone(access));
        let exists = is_gone.transpose()? == Some(false);
        let instance = reason
            .instance(|_| exists)
            .and_then(|id| Some((id, access(id)?)));
        let (node, others) = match instance {
            Some((id, access)) => (
                capability_node(access),
                capabilities(format!("gpu{minor}/gi{id}/")),
            ),
            _ => {
                let drm = kernel::list(Path::new(kernel::PCI_DEVICES).join(&*address).join("drm"))?;
                let drm = drm
                    .iter()
                    .filter_map(|path| Some(Path::new("/dev/dri").join(path.file_name()?)));
                let others = drm.chain(capabilities(format!("gpu{minor}/"))).collect();
                (format!("/dev/nvidia{minor}").into(), others)
            }
        };
        let why = reason.describe(format_args!("the GPU at {address}"));
        Ok(Some(Self { why, node, others }))
    }

    pub fn has_node(&self, path: &Path) -> bool {
        self.node == path || self.others.iter().any(|other| other == path)
    }
}

fn capability_node(minor: u32) -> PathBuf {
    Path::new(CAPS_DIRECTORY).join(format!("nvidia-cap{minor}"))
}

/// The warning for a GPU that `all` does not bring.
pub fn left_out(why: &Problem) -> String {
    format!("leaving out a GPU: {why}")
}

/// The error for an `all` that would bring no GPU.
pub fn none_left(why: Problem) -> Problem {
    match why.kind {
        ErrorKind::FaultyGpu => why.within("no healthy GPU is left"),
        _ => why.within("no GPU is left"),
    }
}

/// Takes those devices out of `devices`, or refuses if the request has named them.
pub(crate) fn withhold(
    devices: &mut Vec<Device<'_>>,
    are_named: bool,
    exemption: Exemption,
    warnings: &mut Warnings,
) -> Result<(), Failure> {
    if devices.is_empty() {
        return Ok(());
    }
    for reason in Reason::all(exemption).map_err(Failure::node)? {
        let Some(device) = devices.iter().find(|device| reason.is_of_device(device)) else {
            continue;
        };
        let problem = reason.describe(format_args!("GPU {}", device.index()));
        devices.retain(|device| !reason.is_of_device(device));
        leave_out(problem, are_named, devices.is_empty(), warnings)?;
    }
    Ok(())
}

/// What is out of use for a container that has the nodes at `paths`. On WSL2 and Jetson it has
/// every GPU, so it is refused if any is out of use, and the kernel does not tell which those are.
pub fn out_of_use_for<'a>(
    mut paths: impl Iterator<Item = &'a Path>,
    exemption: Exemption,
    settings: &DriverSettings,
) -> Result<Vec<OutOfUse>> {
    if paths.any(is_joint_node) && !Reason::all(exemption)?.is_empty() {
        let inventory = cache::load(settings).map_err(|why| why.problem)?.inventory;
        if !inventory.driver.platform.is_ordinary() {
            let (mut devices, mut warnings) = (inventory.devices().collect(), Warnings::default());
            let withheld = withhold(&mut devices, true, exemption, &mut warnings);
            return withheld.map(|()| Vec::new()).map_err(Failure::into_problem);
        }
    }
    OutOfUse::all(exemption)
}

/// Like [`withhold`], for the edits of one device of a CDI spec.
pub(crate) fn withhold_nodes(
    edits: &mut Edits,
    is_named: bool,
    exemption: Exemption,
    settings: &DriverSettings,
    warnings: &mut Warnings,
) -> Result<(), Failure> {
    let has_gpu = |edits: &Edits| edits.node_paths().any(is_gpu_node);
    if !has_gpu(edits) {
        return Ok(());
    }
    for device in out_of_use_for(edits.node_paths(), exemption, settings).map_err(Failure::node)? {
        if edits.node_paths().any(|path| path == device.node) {
            (edits.device_nodes).retain(|node| !device.has_node(&node.path));
            leave_out(device.why, is_named, !has_gpu(edits), warnings)?;
        }
    }
    Ok(())
}

fn leave_out(
    why: Problem,
    is_named: bool,
    was_last: bool,
    warnings: &mut Warnings,
) -> Result<(), Failure> {
    if is_named {
        return Err(Failure::Request(why));
    }
    if was_last {
        return Err(Failure::node(none_left(why)));
    }
    warnings.for_user.push(left_out(&why));
    Ok(())
}
