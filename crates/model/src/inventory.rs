//! What discovery found on a node: the driver's files and the GPUs.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::capability::Capabilities;
use crate::platform::Platform;
use crate::rootfs::Link;
use crate::{ErrorKind, Problem, Result, Version, beneath};

/// All that the config says about finding the driver.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DriverSettings {
    /// If set, no other driver root is searched for.
    pub root: Option<PathBuf>,
    pub dev_root: Option<PathBuf>,
    /// `root` belongs to a driver container, wherever it is.
    pub driver_container: bool,
    pub load_modules: bool,
    pub timeout: Duration,
    /// If set, the platform is not detected.
    pub platform: Option<Platform>,
    /// During an upgrade, the shim that sends these may be of a release that has no such field.
    #[serde(default)]
    pub csv: CsvSettings,
}

pub const CSV_DIRECTORY: &str = "/etc/nvidia-container-runtime/host-files-for-container.d";

/// For the CSV files in which JetPack lists its driver.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CsvSettings {
    pub directory: PathBuf,
    /// Read every CSV file there, and not only those of the driver.
    pub every_file: bool,
    /// Where an image keeps the forward-compatible `libcuda` for Orin, if not in the usual place.
    pub compat_directory: Option<PathBuf>,
}

impl Default for CsvSettings {
    fn default() -> Self {
        Self {
            directory: CSV_DIRECTORY.into(),
            every_file: false,
            compat_directory: None,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inventory {
    pub driver: Driver,
    /// In NVML's order.
    pub gpus: Vec<Gpu>,
    pub lost_gpus: Vec<LostGpu>,
    /// The PCI addresses of the GPUs whose device nodes the administrator has removed, on a node
    /// with `ModifyDeviceFiles: 0`. They are not faulty, and no container gets them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub withheld_gpus: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Driver {
    pub platform: Platform,
    pub version: Version,
    pub cuda_version: Option<Version>,
    #[serde(flatten)]
    pub roots: Roots,
    pub files: Vec<DriverFile>,
    /// Beneath the root. `None` where NVML is absent or reports nothing.
    pub nvml: Option<PathBuf>,
    /// The directories, beneath the root, of the libraries that NVML loads by name.
    pub loader_path: Vec<PathBuf>,
    /// Where an image may have a forward-compatible `libcuda` that suits this driver.
    pub compat_directory: Option<PathBuf>,
    /// Why the driver could not describe a GPU that is served all the same. Such an inventory is
    /// made again for each container, since the cause may lie with the process that asked.
    pub fault: Option<Problem>,
    /// The nodes that every GPU container gets.
    pub control_nodes: Vec<Node>,
    pub mig_config_node: Option<Node>,
    pub mig_monitor_node: Option<Node>,
}

impl Driver {
    /// Whether NVML can tell which processes use a GPU. Under WSL2 it lacks those of Windows, and
    /// gives pids that need not be those of this distribution.
    pub fn lists_processes(&self) -> bool {
        self.nvml.is_some() && self.platform != Platform::Wsl2
    }

    pub fn program(&self, name: &str) -> Result<&DriverFile> {
        self.file(name, FileKind::Program)
    }

    pub fn require_nvml(&self) -> Result<&Path> {
        self.nvml.as_deref().ok_or_else(|| {
            let cause = format!(
                "this needs NVML, which reports nothing on this {}",
                self.platform
            );
            Problem::new(cause, "do without it on this node").with_kind(ErrorKind::Unsupported)
        })
    }

    /// For one such as `libcuda`.
    pub fn library(&self, stem: &str) -> Result<&DriverFile> {
        self.file(&format!("{stem}.so.{}", self.version), FileKind::Library)
    }

    fn file(&self, name: &str, kind: FileKind) -> Result<&DriverFile> {
        let mut files = self.files.iter();
        let file = files.find(|file| file.kind == kind && file.path.ends_with(name));
        let missing = || {
            Problem::new(
                format!("the driver has no {name}"),
                "install the driver's package that has it",
            )
        };
        file.ok_or_else(|| missing().with_kind(ErrorKind::NotFound))
    }
}

/// Where the driver is. The two pairs differ only when gpukit itself runs in a container.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roots {
    /// As this process sees it.
    pub root: PathBuf,
    /// The directory that holds `dev`, as this process sees it.
    pub dev_root: PathBuf,
    pub root_on_host: PathBuf,
    pub dev_root_on_host: PathBuf,
}

impl Roots {
    /// On the host itself.
    pub fn at(root: &Path, dev_root: &Path) -> Self {
        let (root, dev_root) = (root.to_owned(), dev_root.to_owned());
        Self {
            root_on_host: root.clone(),
            dev_root_on_host: dev_root.clone(),
            root,
            dev_root,
        }
    }

    /// The host's path of a file beneath the driver root.
    pub fn file_on_host(&self, source: &Path) -> PathBuf {
        beneath(&self.root_on_host, source)
    }

    pub fn node_on_host(&self, path: &Path) -> PathBuf {
        beneath(&self.dev_root_on_host, path)
    }

    /// The roots for edits that a runtime applies in our own mount namespace, where our paths are
    /// valid.
    #[must_use]
    pub fn as_seen_here(self) -> Self {
        Self::at(&self.root, &self.dev_root)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DriverFile {
    pub kind: FileKind,
    /// Beneath the driver root, with links resolved.
    pub source: PathBuf,
    /// In the container.
    pub path: PathBuf,
    /// On a legacy route, any one of these brings the file.
    pub capabilities: Capabilities,
    /// Links that lead to it in the container.
    pub links: Vec<Link>,
}

impl DriverFile {
    /// The native `libcuda`, whatever its version.
    pub fn is_libcuda(&self) -> bool {
        let name = self.path.file_name().and_then(|name| name.to_str());
        self.kind == FileKind::Library && name.is_some_and(|name| name.starts_with("libcuda.so."))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FileKind {
    Library,
    /// Needs the capability `compat32` as well.
    Library32,
    /// An EGL platform library, which has a version of its own.
    PlatformLibrary,
    /// Loaded by path, so not for the linker cache.
    XorgModule,
    Program,
    Firmware,
    Config,
    /// Mounted whole.
    Directory,
    /// Mounted whole, and searched by the container's loader.
    LibraryDirectory,
}

/// A character device.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    /// In the container, and beneath the dev root.
    pub path: PathBuf,
    pub major: u32,
    pub minor: u32,
    pub mode: u32,
    pub gid: u32,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    /// NVML's index, which need not be the minor number.
    pub index: u32,
    pub uuid: String,
    /// A second name: the UUID that CUDA reports, where `uuid` is not that.
    pub alias: Option<String>,
    /// 0 for every GPU on a platform where they share their device nodes.
    pub minor: u32,
    /// As in sysfs, such as `0000:3b:00.0`, or else [`INTEGRATED`](crate::platform::INTEGRATED).
    pub pci_bus_id: String,
    pub name: String,
    /// As `NVIDIA_REQUIRE_*` spells it.
    pub brand: String,
    pub compute_capability: Option<Version>,
    pub memory_mib: Option<u64>,
    pub numa_node: Option<u32>,
    /// `HMM`, `ATS` or `None`: how it reaches memory that the CPU has allocated.
    pub addressing_mode: Option<String>,
    /// A container that has this node has the GPU.
    pub node: Node,
    /// The nodes that come with it, whatever the capabilities.
    pub other_nodes: Vec<Node>,
    pub drm_nodes: Vec<Node>,
    pub drm_links: Vec<Link>,
    pub mig_capable: bool,
    pub mig_enabled: bool,
    pub mig_devices: Vec<MigDevice>,
    /// How it reaches the other GPUs, as far as the driver tells.
    #[serde(default)]
    pub peers: Vec<Peer>,
}

impl Gpu {
    /// Without those for graphics and MIG.
    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        std::iter::once(&self.node).chain(&self.other_nodes)
    }

    pub fn is_for_desktops(&self) -> bool {
        let brands = ["GeForce", "GeForceRTX", "TITAN", "TitanRTX", "NVS"];
        brands.contains(&self.brand.as_str()) || self.name.contains("GeForce")
    }

    /// With a forward-compatible `libcuda`, consumer GPUs fail every call with error 804.
    pub(crate) fn supports_cuda_compat(&self) -> bool {
        !self.is_for_desktops()
    }

    /// As NVIDIA writes it, such as `Ada Lovelace`. It follows from the compute capability.
    pub fn architecture(&self) -> Option<&'static str> {
        let capability = self.compute_capability.as_ref()?;
        Some(match (capability.major(), capability.minor()) {
            (1, _) => "Tesla",
            (2, _) => "Fermi",
            (3, _) => "Kepler",
            (5, _) => "Maxwell",
            (6, _) => "Pascal",
            (7, ..5) => "Volta",
            (7, _) => "Turing",
            (8, ..9) => "Ampere",
            (8, _) => "Ada Lovelace",
            (9, _) => "Hopper",
            (10..=12, _) => "Blackwell",
            (13, _) => "Rubin",
            _ => return None,
        })
    }

    /// The small card that drives the screen of a DGX Station. `all` leaves it out.
    pub fn is_dgx_display(&self) -> bool {
        self.name.trim_start_matches("NVIDIA ") == "DGX Display"
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    /// The other GPU's index.
    pub index: u32,
    pub pcie: Option<PciePath>,
    /// Active links, direct or through NVSwitches.
    pub nvlinks: u32,
}

/// What lies between two GPUs on PCIe, nearest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PciePath {
    Board,
    OneSwitch,
    Switches,
    HostBridge,
    SameCpu,
    OtherCpu,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MigDevice {
    /// The `1` of `0:1`.
    pub index: u32,
    pub uuid: String,
    /// Such as `1g.10gb`; empty where the driver does not tell.
    pub profile: String,
    pub gpu_instance: u32,
    pub compute_instance: u32,
    /// `None` where the driver does not tell.
    pub attributes: Option<MigAttributes>,
    /// `None` where the driver does not tell, as to a user other than root.
    pub placement: Option<MigPlacement>,
    /// The device nodes in /dev/nvidia-caps of its GPU instance and its compute instance.
    pub nodes: Vec<Node>,
}

/// Where a GPU instance lies among its GPU's memory slices.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct MigPlacement {
    pub profile_id: u32,
    pub start: u32,
    pub size: u32,
}

/// A MIG device's part of its GPU. It shares the engines with the other devices of its GPU instance.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct MigAttributes {
    pub memory_mib: u64,
    pub multiprocessors: u32,
    pub gpu_instance_slices: u32,
    pub compute_instance_slices: u32,
    pub copy_engines: u32,
    pub decoders: u32,
    pub encoders: u32,
    pub jpeg_engines: u32,
    pub ofa_engines: u32,
}

/// A GPU that NVML counts but cannot describe. It keeps its index, so the others keep theirs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LostGpu {
    pub index: u32,
    pub reason: String,
    /// The process that asked may not open it. The GPU itself may be healthy.
    #[serde(default)]
    pub forbidden: bool,
}

impl LostGpu {
    pub const FORBIDDEN_REMEDY: &str = "run as a user, and in a cgroup, that may open /dev/nvidia*";

    /// The warning to print beside a list of GPUs that lacks this one.
    pub fn warning(&self) -> String {
        format!("leaving out GPU {}: {}", self.index, self.reason)
    }
}

/// Writes a PCI address as sysfs does. NVML pads the domain to eight digits.
pub fn normal_bus_id(text: &str) -> Option<String> {
    let hex = |digits: &str| u32::from_str_radix(digits, 16).ok();
    let (address, function) = text.split_once('.')?;
    let [domain, bus, device] = address.split(':').collect::<Vec<_>>()[..] else {
        return None;
    };
    let (domain, bus, device) = (hex(domain)?, hex(bus)?, hex(device)?);
    Some(format!(
        "{domain:04x}:{bus:02x}:{device:02x}.{:x}",
        hex(function)?
    ))
}

/// The reverse of [`normal_bus_id`]. What is no address stays as it is.
pub fn nvmls_bus_id(address: &str) -> String {
    match normal_bus_id(address) {
        Some(_) => format!("{address:0>16}"),
        None => address.to_owned(),
    }
}
