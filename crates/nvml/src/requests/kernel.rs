//! The GPUs that the kernel module lists in /proc. This needs no NVML, but reading a GPU's
//! description takes the driver's lock, and so can hang as NVML does.

use std::io;
use std::path::Path;

use gpukit_model::inventory::normal_bus_id;
use gpukit_model::{Problem, Result};
use gpukit_node::{kernel, lookup};
use serde::{Deserialize, Serialize};

use crate::protocol::Request;
use crate::session::Session;

#[derive(Default, Serialize, Deserialize)]
pub struct ListKernelGpus {
    /// The PCI addresses of GPUs to leave out.
    pub except: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct KernelGpu {
    pub pci_bus_id: String,
    pub minor: Option<u32>,
    pub uuid: Option<String>,
    pub model: String,
    /// The module's parameters tell the driver not to use it.
    pub is_excluded: bool,
    /// Why nothing but its address is known.
    pub unreadable: Option<Problem>,
}

impl Request for ListKernelGpus {
    type Reply = Vec<KernelGpu>;

    fn answer(self, _: &Session) -> Result<Self::Reply> {
        kernel_gpus(&self.except).map_err(lookup::problem)
    }
}

/// Answers [`ListKernelGpus`] in this process, without a deadline.
pub fn kernel_gpus(except: &[String]) -> io::Result<Vec<KernelGpu>> {
    let directories = lookup::list(kernel::PROC_GPUS)?;
    let gpus = directories.iter().filter_map(|directory| {
        let address = normal_bus_id(directory.file_name()?.to_str()?)?;
        (!except.contains(&address)).then(|| describe(address, directory))
    });
    Ok(gpus.collect())
}

fn describe(pci_bus_id: String, directory: &Path) -> KernelGpu {
    let text = lookup::text(directory.join("information"));
    let field = |name| kernel::field(text.as_ref().ok()?, name).map(str::to_owned);
    KernelGpu {
        pci_bus_id,
        minor: field("Device Minor").and_then(|minor| gpukit_model::version::parse_number(&minor)),
        // A GPU that has never answered has question marks.
        uuid: field("GPU UUID").filter(|uuid| !uuid.contains('?')),
        model: field("Model").unwrap_or_default(),
        is_excluded: field("GPU Excluded").as_deref() == Some("Yes"),
        unreadable: text.err().map(lookup::problem),
    }
}
