//! Resets one GPU.

use std::time::Duration;

use gpukit_discover::{Search, discover};
use gpukit_model::inventory::{Driver, DriverSettings};
use gpukit_model::{Problem, Result};

use crate::smi::Smi;
use crate::snapshot::Device;

pub struct Reset {
    pub pci_bus_id: String,
    smi: Smi,
}

impl Reset {
    pub const TIMEOUT: Duration = Duration::from_secs(300);

    /// Finds the GPU among `devices`, and the program. It changes nothing.
    pub fn prepare(devices: &[Device], name: &str, settings: DriverSettings) -> Result<Self> {
        let mut gpus = devices.iter().filter(|device| device.parent.is_none());
        let gpu = gpus.find(|gpu| gpu.answers_to(name)).ok_or_else(|| {
            let cause = format!("this node has no whole GPU {name:?}");
            Problem::invalid(cause, "name one that `gpukit health` lists")
        })?;
        let search = Search {
            prepare: false,
            use_nvml: false,
            ..Search::new(settings)
        };
        let found = discover(&search).reply.map_err(|why| why.problem)?;
        Self::of(&gpu.pci_bus_id, &found.inventory.driver)
    }

    pub fn of(pci_bus_id: &str, driver: &Driver) -> Result<Self> {
        driver
            .platform
            .require_ordinary("a reset of the GPU alone")
            .map_err(|problem| problem.with_remedy("reboot the machine"))?;
        Ok(Self {
            pci_bus_id: pci_bus_id.to_owned(),
            smi: Smi::of(driver, "reboot the node")?,
        })
    }

    /// The driver refuses while any process uses the GPU, so this stops no work.
    pub fn run(&self) -> Result<()> {
        self.smi.run(
            &["--gpu-reset", "--id", &self.pci_bus_id],
            Self::TIMEOUT,
            &format!("reset {}", self.pci_bus_id),
            "stop all that uses the GPU and run this again as root, or reboot",
        )
    }
}
