//! Resets one GPU with the driver's own nvidia-smi, from the host or from a pod that mounts it.

use std::path::PathBuf;
use std::time::Duration;

use gpukit_discover::{Search, discover};
use gpukit_linux::host::Host;
use gpukit_linux::program;
use gpukit_model::inventory::{DriverSettings, FileKind, normal_bus_id};
use gpukit_model::{ErrorKind, Problem, Remedy, Result};

use crate::snapshot::Device;

pub struct Reset {
    pub pci_bus_id: String,
    /// These two are the host's paths.
    program: PathBuf,
    nvml: PathBuf,
}

impl Reset {
    pub const TIMEOUT: Duration = Duration::from_secs(300);

    /// Finds the GPU among `devices`, and the program. It changes nothing.
    pub fn prepare(devices: &[Device], name: &str, settings: DriverSettings) -> Result<Self> {
        let is_named = |device: &&Device| {
            [device.index.as_deref(), Some(&device.uuid)].contains(&Some(name))
                || normal_bus_id(name).as_ref() == Some(&device.pci_bus_id)
        };
        let mut gpus = devices.iter().filter(|device| device.parent.is_none());
        let gpu = gpus.find(is_named).ok_or_else(|| {
            let cause = format!("this node has no whole GPU {name:?}");
            Problem::invalid(cause, "name one that `gpukit health` lists")
        })?;
        let search = Search {
            prepare: false,
            use_nvml: false,
            ..Search::new(settings)
        };
        let found = discover(&search).reply.map_err(|why| why.problem)?;
        let driver = found.inventory.driver;
        let on_host = |name: &str, kind| {
            let mut files = driver.files.iter();
            let file = files.find(|file| file.kind == kind && file.path.ends_with(name));
            let missing = Problem::new(format!("the driver has no {name}"), "reboot the node");
            let file = file.ok_or(missing.with_kind(ErrorKind::NotFound))?;
            Ok::<_, Problem>(driver.roots.file_on_host(&file.source))
        };
        let nvml = format!("libnvidia-ml.so.{}", driver.version);
        Ok(Self {
            pci_bus_id: gpu.pci_bus_id.clone(),
            program: on_host("nvidia-smi", FileKind::Program)?,
            nvml: on_host(&nvml, FileKind::Library)?,
        })
    }

    /// The driver refuses while any process uses the GPU, so this stops no work.
    pub fn run(&self) -> Result<()> {
        let mut command = Host::likeliest().command(&self.program);
        // The host's linker cache does not know the libraries of a driver container.
        command.env("LD_PRELOAD", &self.nvml);
        command.args(["--gpu-reset", "--id", &self.pci_bus_id]);
        let remedy = "stop all that uses the GPU and run this again as root, or reboot";
        let output = program::output(&mut command, Self::TIMEOUT).remedy(remedy)?;
        if output.status.success() {
            return Ok(());
        }
        // It gives its reasons on standard output.
        let said = [output.stdout, output.stderr].join(&b' ');
        let said = String::from_utf8_lossy(&said).trim().replace('\n', "; ");
        let cause = format!("nvidia-smi did not reset {}: {said}", self.pci_bus_id);
        Err(Problem::new(cause, remedy))
    }
}
