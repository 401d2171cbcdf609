//! Runs the driver's own nvidia-smi, from the host or from a pod that mounts it, for the few changes
//! that NVML has no public call for.

use std::path::PathBuf;
use std::time::Duration;

use gpukit_linux::host::Host;
use gpukit_linux::program;
use gpukit_model::inventory::Driver;
use gpukit_model::{Problem, Remedy, Result};

pub struct Smi {
    /// Both are the host's paths.
    program: PathBuf,
    nvml: PathBuf,
}

impl Smi {
    /// `remedy` is for a driver that lacks the program.
    pub fn of(driver: &Driver, remedy: &str) -> Result<Self> {
        let program =
            (driver.program("nvidia-smi")).map_err(|problem| problem.with_remedy(remedy))?;
        let nvml = driver
            .require_nvml()
            .map_err(|problem| problem.with_remedy(remedy))?;
        Ok(Self {
            program: driver.roots.file_on_host(&program.source),
            nvml: driver.roots.file_on_host(nvml),
        })
    }

    /// `action` completes "nvidia-smi did not".
    pub fn run(
        &self,
        arguments: &[&str],
        timeout: Duration,
        action: &str,
        remedy: &str,
    ) -> Result<()> {
        let mut command = Host::likeliest().command(&self.program);
        // The host's linker cache does not know the libraries of a driver container.
        command.env("LD_PRELOAD", &self.nvml).args(arguments);
        let output = program::output(&mut command, timeout).remedy(remedy)?;
        if output.status.success() {
            return Ok(());
        }
        // It gives its reasons on standard output.
        let said = [output.stdout, output.stderr].join(&b' ');
        let said = String::from_utf8_lossy(&said).trim().replace('\n', "; ");
        Err(Problem::new(
            format!("nvidia-smi did not {action}: {said}"),
            remedy,
        ))
    }
}
