//! What the PCI bus tells of NVIDIA's GPUs, with or without a driver.

use std::io;
use std::path::{Path, PathBuf};

use gpukit_linux::file::{self, KIB};

use crate::kernel::PCI_DEVICES;
use crate::lookup;

const NVIDIA_VENDOR: &str = "0x10de";
/// VGA and 3D controllers. NVIDIA also makes bridges and sound devices.
const DISPLAY_CLASS: &str = "0x03";

/// The part of the configuration space that holds the capabilities. Only root may read all of it.
const CONFIG_SIZE: usize = 256;
const STATUS: usize = 0x06;
const HAS_CAPABILITIES: u8 = 0x10;
const FIRST_CAPABILITY: usize = 0x34;
const VENDOR_SPECIFIC: u8 = 0x09;

/// The directory in sysfs of each GPU.
pub fn gpus() -> io::Result<Vec<PathBuf>> {
    let mut gpus = Vec::new();
    for device in lookup::list(PCI_DEVICES)? {
        let read = |file| lookup::text(device.join(file));
        if read("vendor")?.starts_with(NVIDIA_VENDOR) && read("class")?.starts_with(DISPLAY_CLASS) {
            gpus.push(device);
        }
    }
    Ok(gpus)
}

/// The root complex above the device at `device`, as in `pci0000:64`.
pub fn root_of(device: &Path) -> Option<String> {
    let target = device.read_link().ok()?;
    let mut names = target.iter().filter_map(|name| name.to_str());
    let root = names.find(|name| name.starts_with("pci") && name.contains(':'));
    root.map(Into::into)
}

/// A GPU that a hypervisor's vGPU manager provides.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Vgpu {
    /// The version and the branch of the hypervisor's driver, if it tells them.
    pub host_driver: Option<(String, String)>,
}

impl Vgpu {
    /// `None` if the GPU at `device` is a physical one.
    pub fn read(device: &Path) -> io::Result<Option<Self>> {
        let config = file::read(device.join("config"), 4 * KIB)?;
        match config.first_chunk() {
            Some(config) => Ok(Self::parse(config)),
            None => Err(io::ErrorKind::PermissionDenied.into()),
        }
    }

    /// A vGPU's vendor-specific capability holds `VF`, then records of an id, a length and data.
    pub fn parse(config: &[u8; CONFIG_SIZE]) -> Option<Self> {
        let mut records = vendor_capability(config)?.strip_prefix(b"VF")?;
        let text = |bytes: &[u8]| file::decode(bytes).trim_matches('\0').to_owned();
        let host_driver = loop {
            match *records {
                [0, _, ref data @ ..] if data.len() >= 20 => {
                    break Some((text(&data[..10]), text(&data[10..20])));
                }
                [1..=255, length @ 1..=255, ..] => {
                    records = records.get(length.into()..).unwrap_or(&[])
                }
                _ => break None,
            }
        };
        Some(Self { host_driver })
    }
}

/// What follows the capability's id, link and length.
fn vendor_capability(config: &[u8; CONFIG_SIZE]) -> Option<&[u8]> {
    let first = (config[STATUS] & HAS_CAPABILITIES != 0).then_some(config[FIRST_CAPABILITY]);
    let next = |at: &usize| config.get(at + 1).map(|next| usize::from(*next));
    let chain = std::iter::successors(first.map(usize::from), next);
    // The chain of a broken device may loop.
    let mut chain = chain.take_while(|at| *at != 0).take(CONFIG_SIZE);
    let at = chain.find(|at| config[*at] == VENDOR_SPECIFIC)?;
    config.get(at + 3..at + usize::from(*config.get(at + 2)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_root_complex_is_the_first_on_the_devices_path() {
        let directory = tempfile::tempdir().unwrap();
        for (number, (target, root)) in [
            (
                "../../../devices/pci0000:64/0000:64:00.0/0000:65:00.0",
                Some("pci0000:64"),
            ),
            (
                "../../../devices/platform/pcie/pci0009:00/0009:01:00.0",
                Some("pci0009:00"),
            ),
            ("../../../devices/virtual/gpu", None),
        ]
        .into_iter()
        .enumerate()
        {
            let device = directory.path().join(number.to_string());
            std::os::unix::fs::symlink(target, &device).unwrap();
            assert_eq!(root_of(&device).as_deref(), root);
        }
    }
}
