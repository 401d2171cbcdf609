//! Values that the unit tests share.

use crate::capability::Capabilities;
use crate::inventory::*;

/// A plain GPU, one with two MIG devices, a lost one and a DGX Display.
pub(crate) fn inventory() -> Inventory {
    let mut gpus = vec![
        gpu(0),
        gpu(1),
        Gpu {
            name: "NVIDIA DGX Display".into(),
            ..gpu(3)
        },
    ];
    gpus[1].mig_enabled = true;
    gpus[1].mig_devices = vec![mig(0), mig(1)];
    let driver = Driver {
        platform: crate::platform::Platform::Linux,
        nvml: None,
        fault: None,
        loader_path: Vec::new(),
        compat_directory: Some(crate::rootfs::CUDA_COMPAT_DIRECTORY.into()),
        version: "550.54.15".parse().unwrap(),
        cuda_version: "12.4".parse().ok(),
        roots: Roots {
            root: "/host/driver".into(),
            dev_root: "/host".into(),
            root_on_host: "/driver".into(),
            dev_root_on_host: "/".into(),
        },
        files: vec![
            file(
                FileKind::Library,
                "/usr/lib64/libcuda.so.550.54.15",
                Capabilities::COMPUTE,
            ),
            file(
                FileKind::Library32,
                "/usr/lib/libcuda.so.550.54.15",
                Capabilities::COMPUTE,
            ),
            file(
                FileKind::Program,
                "/usr/bin/nvidia-smi",
                Capabilities::UTILITY,
            ),
        ],
        control_nodes: vec![
            node("nvidiactl", 255),
            node("nvidia-modeset", 254),
            node("nvidia-uvm", 0),
        ],
        mig_config_node: None,
        mig_monitor_node: None,
    };
    let lost_gpus = vec![LostGpu {
        index: 2,
        reason: "fell off the bus".into(),
        forbidden: false,
    }];
    Inventory {
        driver,
        gpus,
        lost_gpus,
        withheld_gpus: Vec::new(),
    }
}

fn file(kind: FileKind, path: &str, capabilities: Capabilities) -> DriverFile {
    DriverFile {
        kind,
        source: path.into(),
        path: path.into(),
        capabilities,
        links: Vec::new(),
    }
}

fn node(name: &str, minor: u32) -> Node {
    Node {
        path: format!("/dev/{name}").into(),
        major: 195,
        minor,
        mode: 0o666,
        gid: 0,
    }
}

pub(crate) fn gpu(index: u32) -> Gpu {
    let minor = 7 - index;
    Gpu {
        index,
        uuid: format!("GPU-a{index}"),
        minor,
        pci_bus_id: format!("0000:{:02x}:00.0", 0x1a + index),
        name: "NVIDIA H100 80GB HBM3".into(),
        brand: "Nvidia".into(),
        compute_capability: "9.0".parse().ok(),
        memory_mib: Some(81_559),
        numa_node: None,
        alias: None,
        other_nodes: Vec::new(),
        addressing_mode: None,
        node: node(&format!("nvidia{minor}"), minor),
        drm_nodes: vec![Node {
            mode: 0o660,
            gid: 44,
            ..node(&format!("dri/card{minor}"), minor)
        }],
        drm_links: Vec::new(),
        mig_capable: true,
        mig_enabled: false,
        mig_devices: Vec::new(),
        peers: Vec::new(),
    }
}

fn mig(index: u32) -> MigDevice {
    MigDevice {
        index,
        uuid: format!("MIG-b{index}"),
        profile: "3g.40gb".into(),
        gpu_instance: index + 1,
        compute_instance: 0,
        attributes: None,
        placement: None,
        nodes: vec![node(
            &format!("nvidia-caps/nvidia-cap{}", 20 + index),
            20 + index,
        )],
    }
}
