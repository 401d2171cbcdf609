//! What the kernel and the driver's modules show in `/sys`, `/proc` and `/dev`.

use crate::layout::GKE_FIRMWARE;
use crate::tree::{Entry, Tree};
use crate::{Gpu, Layout, Module, Node, Platform};

const GPU_MAJOR: u32 = 195;
const DRM_MAJOR: u32 = 226;
const NVSWITCH_MAJOR: u32 = 506;
const NVLINK_MAJOR: u32 = 507;
pub(crate) const NVSWITCH_PCI_DEVICE: u32 = 0x1af1;

// The driver numbers every possible MIG capability in advance.
const MAX_GPUS: u32 = 32;
const MAX_GPU_INSTANCES: u32 = 15;
const MAX_COMPUTE_INSTANCES: u32 = 8;

pub(crate) fn cap_minor(gpu_minor: u32, gi: u32, ci: Option<u32>) -> u32 {
    3 + (gpu_minor * MAX_GPU_INSTANCES + gi) * (1 + MAX_COMPUTE_INSTANCES)
        + ci.map_or(0, |ci| ci + 1)
}

pub(crate) fn nvswitch_bus_id(number: u32) -> String {
    format!("0001:{:02x}:00.0", 0xc4 + number)
}

fn mig_minors() -> String {
    let mut text = String::from("config 1\nmonitor 2\n");
    for gpu in 0..MAX_GPUS {
        for gi in 0..MAX_GPU_INSTANCES {
            text += &format!("gpu{gpu}/gi{gi}/access {}\n", cap_minor(gpu, gi, None));
            for ci in 0..MAX_COMPUTE_INSTANCES {
                text += &format!(
                    "gpu{gpu}/gi{gi}/ci{ci}/access {}\n",
                    cap_minor(gpu, gi, Some(ci))
                );
            }
        }
    }
    text
}

/// Each capability that exists: its path below `capabilities/`, its minor and its node's mode.
fn capabilities(node: &Node) -> Vec<(String, u32, u32)> {
    let mut all = vec![
        ("mig/config".into(), 1, 0o400),
        ("mig/monitor".into(), 2, 0o444),
    ];
    for gpu in &node.gpus {
        for device in gpu.mig_devices() {
            let instance = format!("gpu{}/mig/gi{}", gpu.minor, device.gi);
            let [gi_minor, ci_minor] = gpu.cap_minors(device);
            all.push((format!("{instance}/access"), gi_minor, 0o444));
            all.push((
                format!("{instance}/ci{}/access", device.ci),
                ci_minor,
                0o444,
            ));
        }
    }
    all
}

/// The name, the kind that names its `by-path` link, and the minor of each DRM node.
fn drm_nodes(gpu: &Gpu) -> impl Iterator<Item = (String, &'static str, u32)> {
    let pair = |card| {
        [
            (format!("card{card}"), "card", card),
            (format!("renderD{}", 128 + card), "render", 128 + card),
        ]
    };
    gpu.drm.into_iter().flat_map(pair)
}

fn information(gpu: &Gpu) -> String {
    let fields = [
        ("Model: \t\t", gpu.name.as_str()),
        ("IRQ:   \t\t", "18"),
        ("GPU UUID: \t", &gpu.uuid),
        ("Video BIOS: \t", "92.00.90.00.08"),
        ("Bus Type: \t", "PCIe"),
        ("DMA Size: \t", "47 bits"),
        ("DMA Mask: \t", "0x7fffffffffff"),
        ("Bus Location: \t", &gpu.bus_id),
        ("Device Minor: \t", &gpu.minor.to_string()),
        ("GPU Excluded:\t", "No"),
    ];
    fields
        .map(|(label, value)| format!("{label} {value}\n"))
        .concat()
}

fn params(node: &Node) -> String {
    format!(
        "ResmanDebugLevel: 4294967295
RmLogonRC: 1
ModifyDeviceFiles: {}
DeviceFileUID: 0
DeviceFileGID: 0
DeviceFileMode: 438
InitializeSystemMemoryAllocations: 1
EnableMSI: 1
EnableGpuFirmware: 18
RegistryDwords: \"\"
ExcludedGpus: \"\"
",
        u8::from(node.modify_device_files)
    )
}

/// What is there whether or not a module is loaded.
pub(crate) fn hardware(node: &Node) -> Tree {
    let mut tree = Tree::default();
    let gpus = node.gpus.iter().map(|gpu| {
        (
            gpu.bus_id.clone(),
            gpu.pci_device,
            "0x030200",
            gpu.numa_node,
        )
    });
    let switches = (0..node.nvswitches)
        .map(|number| (nvswitch_bus_id(number), NVSWITCH_PCI_DEVICE, "0x068000", 0));
    for (bus_id, device, class, numa_node) in gpus.chain(switches) {
        let (device, numa_node) = (format!("{device:#06x}"), numa_node.to_string());
        for (name, value) in [
            ("vendor", "0x10de"),
            ("device", &device),
            ("subsystem_vendor", "0x10de"),
            ("subsystem_device", "0x134f"),
            ("class", class),
            ("numa_node", &numa_node),
            ("local_cpus", "ffffffff,ffffffff"),
        ] {
            tree.file(
                format!("/sys/bus/pci/devices/{bus_id}/{name}"),
                format!("{value}\n"),
            );
        }
    }
    for gpu in &node.gpus {
        tree.file(
            format!("/sys/bus/pci/devices/{}/config", gpu.bus_id),
            gpu.pci_config(),
        );
    }
    tree.add("/sys/bus/pci/devices", Entry::Directory);
    tree.add("/sys/bus/pci/drivers", Entry::Directory);
    let firmware = if node.driver.layout == Layout::Gke {
        GKE_FIRMWARE
    } else {
        ""
    };
    tree.file(
        "/sys/module/firmware_class/parameters/path",
        format!("{firmware}\n"),
    );
    tree
}

/// The files that loading `module` brings.
pub(crate) fn module_files(node: &Node, module: Module, version: &str) -> Tree {
    let mut tree = Tree::default();
    let version = match node.platform {
        Platform::JetPack7 => "TempVersion",
        _ => version,
    };
    tree.file(
        format!("/sys/module/{}/version", module.name()),
        format!("{version}\n"),
    );
    tree.file(format!("/sys/module/{}/initstate", module.name()), "live\n");
    if module != Module::Nvidia {
        return tree;
    }
    let banner = format!(
        "NVRM version: NVIDIA UNIX {} Kernel Module  {version}  Wed Feb 26 02:12:04 UTC 2025\n\
         GCC version:  gcc version 12.2.0 (Debian 12.2.0-14) \n",
        std::env::consts::ARCH
    );
    tree.file("/proc/driver/nvidia/version", banner);
    tree.file("/proc/driver/nvidia/params", params(node));
    tree.file("/proc/driver/nvidia-caps/mig-minors", mig_minors());
    for (path, minor, mode) in capabilities(node) {
        let text =
            format!("DeviceFileMinor: {minor}\nDeviceFileMode: {mode}\nDeviceFileModify: 1\n");
        tree.file(format!("/proc/driver/nvidia/capabilities/{path}"), text);
    }
    tree.add("/sys/bus/pci/drivers/nvidia", Entry::Directory);
    for gpu in &node.gpus {
        let bus_id = &gpu.bus_id;
        tree.file(
            format!("/proc/driver/nvidia/gpus/{bus_id}/information"),
            information(gpu),
        );
        tree.add(
            format!("/proc/driver/nvidia/capabilities/gpu{}/mig", gpu.minor),
            Entry::Directory,
        );
        tree.link(
            format!("/sys/bus/pci/drivers/nvidia/{bus_id}"),
            format!("../../devices/{bus_id}"),
        );
        tree.link(
            format!("/sys/bus/pci/devices/{bus_id}/driver"),
            "../../drivers/nvidia",
        );
        for (name, _, minor) in drm_nodes(gpu) {
            tree.file(
                format!("/sys/bus/pci/devices/{bus_id}/drm/{name}/dev"),
                format!("{DRM_MAJOR}:{minor}\n"),
            );
        }
    }
    for number in 0..node.nvswitches {
        tree.add(
            format!(
                "/proc/driver/nvidia-nvswitch/devices/{}",
                nvswitch_bus_id(number)
            ),
            Entry::Directory,
        );
    }
    tree
}

/// The lines that loading `module` adds to `/proc/devices`.
pub(crate) fn module_majors(node: &Node, module: Module) -> String {
    match module {
        Module::Nvidia => format!(
            "{GPU_MAJOR} nvidia\n{GPU_MAJOR} nvidiactl\n{NVSWITCH_MAJOR} nvidia-nvswitch\n\
             {NVLINK_MAJOR} nvidia-nvlink\n{} nvidia-caps\n",
            node.caps_major
        ),
        Module::Uvm => format!("{} nvidia-uvm\n", node.uvm_major),
        Module::Modeset => format!("{GPU_MAJOR} nvidia-modeset\n"),
    }
}

pub(crate) fn proc_devices(node: &Node) -> String {
    let majors: String = node
        .modules
        .iter()
        .map(|&module| module_majors(node, module))
        .collect();
    format!(
        "Character devices:\n  1 mem\n  5 /dev/tty\n 10 misc\n136 pts\n{DRM_MAJOR} drm\n{majors}\n\
         Block devices:\n  7 loop\n259 blkext\n"
    )
}

pub(crate) fn device_nodes(node: &Node) -> Tree {
    let mut tree = Tree::default();
    let device = |major, minor, mode| Entry::Device {
        major,
        minor,
        mode,
        gid: 0,
    };
    tree.add("/dev", Entry::Directory);
    for gpu in &node.gpus {
        for (name, kind, minor) in drm_nodes(gpu) {
            tree.add(format!("/dev/dri/{name}"), device(DRM_MAJOR, minor, 0o666));
            tree.link(
                format!("/dev/dri/by-path/pci-{}-{kind}", gpu.bus_id),
                format!("../{name}"),
            );
        }
    }
    if !node.device_nodes {
        return tree;
    }
    tree.add("/dev/nvidiactl", device(GPU_MAJOR, 255, 0o666));
    tree.add("/dev/nvidia-modeset", device(GPU_MAJOR, 254, 0o666));
    tree.add("/dev/nvidia-uvm", device(node.uvm_major, 0, 0o666));
    tree.add("/dev/nvidia-uvm-tools", device(node.uvm_major, 1, 0o666));
    for gpu in &node.gpus {
        tree.add(gpu.node(), device(GPU_MAJOR, gpu.minor, 0o666));
    }
    for (_, minor, mode) in capabilities(node) {
        tree.add(
            format!("/dev/nvidia-caps/nvidia-cap{minor}"),
            device(node.caps_major, minor, mode),
        );
    }
    for number in 0..node.nvswitches {
        tree.add(
            "/dev/nvidia-nvswitchctl",
            device(NVSWITCH_MAJOR, 255, 0o666),
        );
        tree.add(
            format!("/dev/nvidia-nvswitch{number}"),
            device(NVSWITCH_MAJOR, number, 0o666),
        );
    }
    tree
}
