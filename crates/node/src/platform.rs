//! The signs of WSL2 and Jetson, which are there whether or not the driver works.

use std::io;

use gpukit_linux::host::Host;
use gpukit_model::platform::WSL2_NODE;

use crate::{lookup, pci};

pub const TEGRA_RELEASE: &str = "/etc/nv_tegra_release";
/// Windows provides it only with an NVIDIA driver.
pub const WSL2_CUDA: &str = "/usr/lib/wsl/lib/libcuda.so.1";
const SOC_FAMILY: &str = "/sys/devices/soc0/family";

pub fn has_tegra_processor() -> io::Result<bool> {
    Ok(lookup::text(SOC_FAMILY)?
        .to_lowercase()
        .starts_with("tegra"))
}

fn is_tegra(host: &Host) -> io::Result<bool> {
    Ok(has_tegra_processor()? || lookup::exists(host.seen(TEGRA_RELEASE))?)
}

/// Whether the node can have a driver without the `nvidia` module.
pub fn is_wsl2_or_tegra() -> io::Result<bool> {
    let host = Host::likeliest();
    Ok(is_tegra(&host)? || lookup::exists(host.seen(WSL2_NODE))?)
}

/// Whether the node has an NVIDIA GPU, with or without a working driver.
pub fn has_gpu_hardware() -> io::Result<bool> {
    let host = Host::likeliest();
    Ok(!pci::gpus()?.is_empty() || is_tegra(&host)? || lookup::exists(host.seen(WSL2_CUDA))?)
}
