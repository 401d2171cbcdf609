//! Loads a host driver's kernel modules.

use std::io;
use std::time::Duration;

use gpukit_linux::host::Host;
use gpukit_linux::program;
use gpukit_model::{Remedy, Result};
use gpukit_node::kernel::Majors;
use gpukit_node::lookup;

/// Loading `nvidia` probes every GPU.
const TIMEOUT: Duration = Duration::from_secs(60);

pub fn load(host: &Host, module: &str) -> Result<()> {
    let loaded = program::run(host.command("modprobe").arg(module), TIMEOUT);
    loaded
        .map(drop)
        .remedy("see `dmesg`, and check that the driver is built for this kernel")
}

/// Loads the modules that go with `nvidia`, and returns warnings.
pub(crate) fn load_companions(host: &Host) -> io::Result<Vec<String>> {
    let mut warnings = Vec::new();
    if Majors::read()?.get("nvidia-uvm").is_none()
        && let Err(problem) = load(host, "nvidia-uvm")
    {
        warnings.push(format!("CUDA needs the module nvidia-uvm, but {problem}"));
    }
    if !lookup::exists("/sys/module/nvidia_modeset")? {
        // Only displays need it, and drivers for servers often come without it.
        let _ = load(host, "nvidia-modeset");
    }
    Ok(warnings)
}
