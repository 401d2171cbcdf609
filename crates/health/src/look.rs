//! What one look at the driver found.

use std::path::Path;

use gpukit_model::inventory::{Inventory, normal_bus_id};
use gpukit_model::{Problem, Remedy, Result, beneath};
use gpukit_node::faults::Uptime;
use gpukit_node::kernel;
use rustix::fs::{Access, access};

use crate::Reading;

/// Every driver makes this directory's parent, with or without a switch.
const PROC_SWITCHES: &str = "/proc/driver/nvidia-nvswitch/devices";
const CHECK_PROC: &str =
    "check that /proc is mounted, and that the limit on open files is not reached";

#[derive(Debug, Clone)]
pub(crate) struct Look {
    /// When it began.
    pub(crate) at: Uptime,
    pub(crate) inventory: Result<Inventory>,
    /// The GPUs that the kernel driver has and the inventory lacks.
    pub(crate) unlisted: Vec<Unlisted>,
    pub(crate) has_nvswitch: bool,
    /// `None` while the driver is released, or there is none.
    pub(crate) probe: Option<Result<Vec<Reading>>>,
    pub(crate) released: bool,
}

#[derive(Debug, Clone)]
pub(crate) struct Unlisted {
    pub(crate) address: String,
    pub(crate) uuid: Option<String>,
    pub(crate) name: String,
    /// This process may open its device node, so nothing hides it from NVML.
    pub(crate) may_open: bool,
}

impl Look {
    pub(crate) fn without_probe(inventory: Result<Inventory>) -> Self {
        Self {
            at: Uptime::now(),
            inventory,
            unlisted: Vec::new(),
            has_nvswitch: !matches!(needs_fabric_manager(), Ok(Err(_))),
            probe: None,
            released: false,
        }
    }

    /// Why no GPU can be vouched for.
    pub(crate) fn trouble(&self) -> Option<&Problem> {
        (self.inventory.as_ref().err()).or_else(|| self.probe.as_ref()?.as_ref().err())
    }

    /// Whether nothing kept us from looking at any GPU.
    pub(crate) fn is_whole(&self) -> bool {
        self.trouble().is_none() && !self.readings().iter().any(|reading| reading.forbidden)
    }

    /// Other monitors that share the ledger may be allowed, so this is never stored as a fault.
    pub(crate) fn forbids(&self, address: &str) -> bool {
        let mut readings = self.readings().iter();
        readings.any(|reading| reading.forbidden && reading.pci_bus_id == address)
    }

    pub(crate) fn readings(&self) -> &[Reading] {
        match &self.probe {
            Some(Ok(readings)) => readings,
            _ => &[],
        }
    }
}

/// The inner error says why not.
pub fn needs_fabric_manager() -> Result<Result<(), &'static str>> {
    if kernel::list(PROC_SWITCHES).remedy(CHECK_PROC)?.is_empty() {
        return Ok(Err("there is no NVSwitch"));
    }
    let params = kernel::read(kernel::PROC_PARAMS).remedy(CHECK_PROC)?;
    Ok(
        match params.and_then(|text| kernel::number_field(&text, "NvLinkDisable")) {
            Some(1) => Err("NVLink is switched off"),
            _ => Ok(()),
        },
    )
}

/// Reading these files takes the driver's lock, so it can hang as NVML can.
pub(crate) fn unlisted(inventory: &Inventory) -> Result<Vec<Unlisted>> {
    let describe = |directory: std::path::PathBuf| {
        let address = normal_bus_id(directory.file_name()?.to_str()?)?;
        if inventory.gpus.iter().any(|gpu| gpu.pci_bus_id == address) {
            return None;
        }
        // A GPU that cannot even be described is still listed and probed, under its address.
        let text = kernel::read(directory.join("information")).ok().flatten();
        let field = |name| kernel::field(text.as_deref()?, name).map(str::to_owned);
        // Unlike `open`, this does not wake the GPU, and it consults the device cgroup all the same.
        let may_open = field("Device Minor").is_some_and(|minor| {
            let node = beneath(
                &inventory.driver.roots.dev_root,
                format!("/dev/nvidia{minor}"),
            );
            access(node, Access::READ_OK | Access::WRITE_OK).is_ok()
        });
        (field("GPU Excluded").as_deref() != Some("Yes")).then(|| Unlisted {
            address,
            // A GPU that never answered has question marks.
            uuid: field("GPU UUID").filter(|uuid| !uuid.contains('?')),
            name: field("Model").unwrap_or_default(),
            may_open,
        })
    };
    let directories = kernel::list(kernel::PROC_GPUS).remedy(CHECK_PROC)?;
    Ok(directories.into_iter().filter_map(describe).collect())
}

/// The GPUs to probe. Lost ones are among them, to see them come back.
pub(crate) fn addresses(inventory: &Inventory, unlisted: &[Unlisted]) -> Vec<String> {
    let listed = inventory.gpus.iter().map(|gpu| &gpu.pci_bus_id);
    listed
        .chain(unlisted.iter().map(|gpu| &gpu.address))
        .cloned()
        .collect()
}

/// A GPU that was given to a virtual machine is not lost.
pub(crate) fn has_another_driver(address: &str) -> bool {
    let link = Path::new(kernel::PCI_DEVICES).join(address).join("driver");
    link.read_link()
        .is_ok_and(|driver| !driver.ends_with("nvidia"))
}
