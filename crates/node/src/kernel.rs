//! What the kernel driver tells through /proc and /sys. None of this wakes a GPU.

use std::io;
use std::path::{Path, PathBuf};

use gpukit_linux::file;
use gpukit_model::Version;
use gpukit_model::version::parse_number;

use crate::lookup;

pub const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
pub const PCI_DEVICES: &str = "/sys/bus/pci/devices";
pub const SYS_MODULE: &str = "/sys/module/nvidia";
pub const SYS_VERSION: &str = "/sys/module/nvidia/version";
pub const PROC_VERSION: &str = "/proc/driver/nvidia/version";
pub const PROC_DEVICES: &str = "/proc/devices";
pub const PROC_PARAMS: &str = "/proc/driver/nvidia/params";
pub const PROC_GPUS: &str = "/proc/driver/nvidia/gpus";
/// Holds a directory for each MIG instance that exists.
pub const PROC_CAPABILITIES: &str = "/proc/driver/nvidia/capabilities";
pub const MIG_MINORS: &str = "/proc/driver/nvidia-caps/mig-minors";

/// `None` if the file is absent, as the driver's files are while its module is not loaded.
pub fn read(path: impl AsRef<Path>) -> io::Result<Option<String>> {
    file::optional(file::read_text(path, lookup::MAX_TEXT_SIZE))
}

/// The paths in a directory, sorted; none if it is absent.
pub fn list(directory: impl AsRef<Path>) -> io::Result<Vec<PathBuf>> {
    Ok(file::optional(file::list(directory))?.unwrap_or_default())
}

/// The value on the line `name: value`.
pub fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines()
        .find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim()))
}

pub fn number_field(text: &str, name: &str) -> Option<u32> {
    parse_number(field(text, name)?)
}

/// `None` while the module is not loaded.
pub fn module_version() -> io::Result<Option<Version>> {
    match lookup::text(SYS_VERSION)?.trim().parse() {
        Ok(version) => Ok(Some(version)),
        Err(_) => Ok(read(PROC_VERSION)?.and_then(|banner| version_in_banner(&banner))),
    }
}

/// The module's parameters. There are none while it is not loaded.
#[derive(Debug)]
pub struct Params(Option<String>);

impl Params {
    pub fn read() -> io::Result<Self> {
        // For a user who may not read them they are empty, which does not allow making device
        // nodes.
        let text = lookup::found(read(PROC_PARAMS))?;
        Ok(Self(text.unwrap_or(Some(String::new()))))
    }

    pub fn number(&self, name: &str) -> Option<u32> {
        number_field(self.0.as_deref()?, name)
    }

    /// With `ModifyDeviceFiles: 0` the administrator decides which device nodes exist.
    pub fn allow_making_nodes(&self) -> bool {
        self.0.is_none() || self.number("ModifyDeviceFiles").is_some_and(|on| on != 0)
    }
}

/// The words around the version differ between the open and the proprietary module.
pub fn version_in_banner(banner: &str) -> Option<Version> {
    let mut words = field(banner, "NVRM version")?.split_whitespace();
    words.find_map(|word| word.parse().ok().filter(|_| word.contains('.')))
}

/// The character majors in /proc/devices. Those of UVM and the capabilities change between boots.
#[derive(Debug)]
pub struct Majors(pub String);

impl Majors {
    pub fn read() -> io::Result<Self> {
        Ok(Self(read(PROC_DEVICES)?.unwrap_or_default()))
    }

    pub fn get(&self, name: &str) -> Option<u32> {
        let mut lines = self.0.lines().take_while(|line| !line.starts_with("Block"));
        lines.find_map(|line| {
            let (major, listed) = line.trim().split_once(' ')?;
            parse_number(major).filter(|_| listed.trim() == name)
        })
    }

    /// The major of the GPUs, under its name before and since driver 550.
    pub fn gpus(&self) -> Option<u32> {
        ["nvidia-frontend", "nvidia", "nvidiactl"]
            .iter()
            .find_map(|name| self.get(name))
    }
}

/// The minors of the capabilities of MIG instances.
#[derive(Debug)]
pub struct MigMinors(pub String);

impl MigMinors {
    pub fn read() -> io::Result<Self> {
        lookup::text(MIG_MINORS).map(Self)
    }

    /// Names are `config`, `monitor` or like `gpu0/gi1/ci0/access`, where 0 is the GPU's minor.
    pub fn all(&self) -> impl Iterator<Item = (&str, u32)> {
        let pairs = self.0.lines().filter_map(|line| line.split_once(' '));
        pairs.filter_map(|(name, minor)| Some((name, parse_number(minor)?)))
    }

    pub fn get(&self, name: &str) -> Option<u32> {
        self.all()
            .find(|(listed, _)| *listed == name)
            .map(|(_, minor)| minor)
    }

    /// Whether `minor` is listed for an instance that does not exist now.
    pub fn is_gone(&self, minor: u32) -> io::Result<bool> {
        let listed = self.all().find(|(_, listed)| *listed == minor);
        let Some((gpu, rest)) = listed.and_then(|(name, _)| name.split_once('/')) else {
            return Ok(false);
        };
        let root = Path::new(PROC_CAPABILITIES);
        Ok(lookup::exists(root)? && !lookup::exists(root.join(gpu).join("mig").join(rest))?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_banners_of_both_modules() {
        for (banner, expected) in [
            (
                "NVIDIA UNIX x86_64 Kernel Module  535.54.03  Tue Jun  6 22:20:39 UTC 2023",
                "535.54.03",
            ),
            (
                "NVIDIA UNIX Open Kernel Module for x86_64  580.178.04  Release Build",
                "580.178.04",
            ),
        ] {
            let text = format!("NVRM version: {banner}\nGCC version:  gcc version 16.2.0\n");
            assert_eq!(version_in_banner(&text).unwrap().as_str(), expected);
        }
    }

    #[test]
    fn a_block_device_is_no_major_of_ours() {
        let text =
            "Character devices:\n195 nvidia\n239 nvidia-uvm\n\nBlock devices:\n  7 nvidia-caps\n";
        let majors = Majors(text.to_owned());
        let found = [
            majors.gpus(),
            majors.get("nvidia-uvm"),
            majors.get("nvidia-caps"),
        ];
        assert_eq!(found, [Some(195), Some(239), None]);
    }
}
