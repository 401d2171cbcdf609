//! The description of one GPU.

use crate::{GpuProcess, ProcessList, Sensors};

/// NVML's brand numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Brand {
    Quadro = 1,
    Tesla = 2,
    GeForce = 5,
    NvidiaRtx = 13,
    Nvidia = 14,
}

/// The far end of an NVLink.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    /// The GPU of this index.
    Gpu(usize),
    /// The NVSwitch of this number.
    Switch(u32),
    Down,
    /// The GPU has no link of this number.
    Absent,
}

/// A compute instance in a GPU instance. Slices are 1, 2, 3, 4 or 7.
#[derive(Clone, Debug, PartialEq)]
pub struct MigDevice {
    pub uuid: String,
    pub gi: u32,
    pub ci: u32,
    pub gi_slices: u32,
    pub ci_slices: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Gpu {
    pub uuid: String,
    pub minor: u32,
    /// As sysfs writes it: `0000:3b:00.0`.
    pub bus_id: String,
    pub name: String,
    pub brand: Brand,
    pub pci_device: u32,
    pub compute_capability: (u32, u32),
    pub memory_mib: u64,
    pub persistence: bool,
    pub numa_node: u32,
    /// GPUs with the same number sit behind one PCIe switch.
    pub pcie_switch: u32,
    pub nvlinks: Vec<Link>,
    /// Its links that are up are saving power.
    pub nvlinks_asleep: bool,
    pub mig_capable: bool,
    /// The driver resets an idle Ampere GPU by itself for a new MIG mode. In a virtual machine it cannot.
    pub resets_itself: bool,
    /// `None` while MIG mode is off.
    pub mig: Option<Vec<MigDevice>>,
    /// `N` gives `/dev/dri/card<N>` and `/dev/dri/renderD<128 + N>`.
    pub drm: Option<u32>,
    /// It has fallen off the bus: NVML still counts it, but answers nothing about it.
    pub lost: bool,
    /// NVML's return code for whoever asks for this GPU's handle, such as 4 for no permission.
    pub refusal: Option<u32>,
    /// Registering it for events fails, and spoils the event set.
    pub spoils_events: bool,
    /// It is a vGPU, whose hypervisor has a driver of this version and branch.
    pub vgpu_host: Option<(&'static str, &'static str)>,
    pub sensors: Sensors,
    pub cuda: crate::Cuda,
    pub processes: Vec<GpuProcess>,
    pub process_list: ProcessList,
}

impl Gpu {
    /// An A100 for place `index` (at most 31) in a node. No minor equals its index: the first
    /// eight are 2, 3, 0, 1, 6, 7, 4, 5.
    pub fn new(index: u32) -> Self {
        Self {
            uuid: uuid("GPU", index),
            minor: index ^ 2,
            bus_id: format!("0000:{:02x}:00.0", 0x1a + 7 * index),
            name: "NVIDIA A100 80GB PCIe".into(),
            brand: Brand::Nvidia,
            pci_device: 0x20b5,
            compute_capability: (8, 0),
            memory_mib: 81920,
            persistence: true,
            numa_node: index / 4,
            pcie_switch: index / 2,
            nvlinks: Vec::new(),
            nvlinks_asleep: false,
            mig_capable: true,
            resets_itself: false,
            cuda: crate::Cuda::default(),
            mig: None,
            drm: Some(index),
            lost: false,
            refusal: None,
            spoils_events: false,
            vgpu_host: None,
            sensors: Sensors::default(),
            processes: Vec::new(),
            process_list: ProcessList::Given,
        }
    }

    /// A consumer card, which has neither MIG nor forward compatibility.
    pub fn geforce(index: u32) -> Self {
        Self {
            name: "NVIDIA GeForce RTX 4090".into(),
            brand: Brand::GeForce,
            pci_device: 0x2684,
            compute_capability: (8, 9),
            memory_mib: 24564,
            mig_capable: false,
            ..Self::new(index)
        }
    }

    /// It has four slices, where the others have seven.
    pub fn a30(index: u32) -> Self {
        Self {
            name: "NVIDIA A30".into(),
            pci_device: 0x20b7,
            memory_mib: 24576,
            ..Self::new(index)
        }
    }

    /// It has GPM, which the A100 lacks.
    pub fn h100(index: u32) -> Self {
        Self {
            name: "NVIDIA H100 80GB HBM3".into(),
            pci_device: 0x2330,
            compute_capability: (9, 0),
            ..Self::new(index)
        }
    }

    /// Turns MIG on, with one device of each given number of slices. GPU instance ids count from 1.
    pub fn set_mig(&mut self, slices: &[u32]) {
        let device = |(gi, &slices): (u32, &u32)| MigDevice {
            uuid: uuid("MIG", (self.minor << 16) | (gi << 8) | slices),
            gi,
            ci: 0,
            gi_slices: slices,
            ci_slices: slices,
        };
        self.mig = Some((1..).zip(slices).map(device).collect());
    }

    /// Its PCI configuration space, with a capability for power management and a vendor's own.
    pub fn pci_config(&self) -> Vec<u8> {
        let mut config = vec![0; 256];
        let mut put = |at: usize, bytes: &[u8]| config[at..at + bytes.len()].copy_from_slice(bytes);
        put(0, &[0xde, 0x10, 0, 0, 0, 0, 0x10]);
        put(0x34, &[0x60]);
        put(0x60, &[0x01, 0xb4]);
        put(0xb4, &[0x09, 0, 0x14]);
        if let Some((version, branch)) = self.vgpu_host {
            put(0xb6, b"\x1fVF\x01\x04xx\0\x16");
            put(0xbf, version.as_bytes());
            put(0xc9, branch.as_bytes());
        }
        config
    }

    /// The node in `/dev` that belongs to this GPU.
    pub fn node(&self) -> String {
        format!("/dev/nvidia{}", self.minor)
    }

    pub fn mig_devices(&self) -> &[MigDevice] {
        self.mig.as_deref().unwrap_or_default()
    }

    /// The minors in `/dev/nvidia-caps` of a MIG device's GPU instance and compute instance.
    pub fn cap_minors(&self, device: &MigDevice) -> [u32; 2] {
        [None, Some(device.ci)].map(|ci| crate::kernel::cap_minor(self.minor, device.gi, ci))
    }
}

/// The same on every run, and different from the first digit on.
fn uuid(prefix: &str, seed: u32) -> String {
    let bits = (u128::from(seed) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835);
    let hex = format!("{bits:032x}");
    [
        prefix,
        &hex[..8],
        &hex[8..12],
        &hex[12..16],
        &hex[16..20],
        &hex[20..],
    ]
    .join("-")
}
