//! The labels that come from sysfs instead of NVML.

use std::path::Path;

use gpukit_linux::file::{self, KIB};
use gpukit_model::inventory::Gpu;
use gpukit_node::kernel::PCI_DEVICES;
use gpukit_node::pci::Vgpu;

use super::Builder;

const UNKNOWN: &str = "unknown";

pub(super) struct Machine {
    product: String,
    mode: &'static str,
    /// `None` if that cannot be read, as without root.
    vgpus: Option<Vec<Vgpu>>,
}

impl Machine {
    pub(super) fn read(machine_type_file: &Path, gpus: &[&Gpu]) -> Self {
        let devices = (gpus.iter()).map(|gpu| Path::new(PCI_DEVICES).join(&gpu.pci_bus_id));
        let mut modes = devices.clone().map(|device| {
            match file::read_text(device.join("class"), 4 * KIB)
                .as_deref()
                .map(str::trim)
            {
                Ok("0x030200") => "compute",
                Ok("0x030000") => "graphics",
                _ => UNKNOWN,
            }
        });
        let mode = modes
            .next()
            .filter(|first| modes.all(|mode| mode == *first));
        let vgpus = devices.filter_map(|device| Vgpu::read(&device).transpose());
        Self {
            product: file::read_text(machine_type_file, 4 * KIB).unwrap_or(UNKNOWN.into()),
            mode: mode.unwrap_or(UNKNOWN),
            vgpus: vgpus.collect::<Result<_, _>>().ok(),
        }
    }

    pub(super) fn add_hardware(&self, labels: &mut Builder) {
        labels.set("gpu.machine", &self.product);
        labels.set("gpu.mode", self.mode);
    }

    pub(super) fn add_vgpu(&self, labels: &mut Builder) {
        let Some(vgpus) = &self.vgpus else { return };
        labels.set("vgpu.present", !vgpus.is_empty());
        if let Some((version, branch)) = vgpus.iter().find_map(|vgpu| vgpu.host_driver.as_ref()) {
            labels.set("vgpu.host-driver-version", version);
            labels.set("vgpu.host-driver-branch", branch);
        }
    }
}
