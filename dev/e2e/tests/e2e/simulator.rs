//! The simulated node, as a program that uses NVML and the kernel's files sees it.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, thread};

use gpukit_e2e::*;
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{Brand as NvmlBrand, TopologyLevel};
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;

fn bare() -> Sandbox {
    Sandbox::plain().without_product()
}

/// By its versioned name, since the loader would reuse an older copy of the same name.
fn start_nvml(node: &Node) -> Result<nvml_wrapper::Nvml, NvmlError> {
    let library = node
        .driver
        .library(&format!("libnvidia-ml.so.{}", node.driver.version));
    nvml_wrapper::Nvml::builder()
        .lib_path(library.as_os_str())
        .init()
}

fn device_number(path: &str) -> String {
    let number = fs::metadata(path).unwrap().rdev();
    format!(
        "{}:{}",
        rustix::fs::major(number),
        rustix::fs::minor(number)
    )
}

fn exists(path: &str) -> bool {
    Path::new(path).exists()
}

#[test]
fn nvml_and_the_kernel_agree_on_eight_gpus_whose_minors_are_not_their_indices() {
    sandboxed(bare(), || {
        let node = Node::default()
            .with(|node| node.gpus[7] = Gpu::geforce(7))
            .install();
        let nvml = start_nvml(&node).unwrap();
        assert_eq!(nvml.sys_driver_version().unwrap(), "570.124.06");
        assert_eq!(read("/sys/module/nvidia/version"), "570.124.06\n");
        assert_eq!(nvml.sys_nvml_version().unwrap(), "12.570.124.06");
        // This one loads libcuda, which is not on the loader's path.
        assert!(matches!(
            nvml.sys_cuda_driver_version(),
            Err(NvmlError::LibraryNotFound)
        ));
        assert_eq!(nvml.device_count().unwrap(), 8);
        assert!(matches!(
            nvml.device_by_index(8),
            Err(NvmlError::InvalidArg)
        ));

        for (index, minor) in (0..).zip([2, 3, 0, 1, 6, 7, 4, 5]) {
            let device = nvml.device_by_index(index).unwrap();
            let (uuid, bus_id) = (device.uuid().unwrap(), device.pci_info().unwrap().bus_id);
            assert_eq!(device.minor_number().unwrap(), minor);
            assert_eq!(
                device_number(&format!("/dev/nvidia{minor}")),
                format!("195:{minor}")
            );
            assert_eq!(
                nvml.device_by_uuid(uuid.as_str()).unwrap().index().unwrap(),
                index
            );
            assert_eq!(
                nvml.device_by_pci_bus_id(bus_id.as_str())
                    .unwrap()
                    .index()
                    .unwrap(),
                index
            );

            let bus_id = bus_id[4..].to_lowercase();
            let information = read(format!("/proc/driver/nvidia/gpus/{bus_id}/information"));
            assert!(
                information.contains(&uuid)
                    && information.contains(&format!("Minor: \t {minor}\n"))
            );
            assert_eq!(
                read(format!("/sys/bus/pci/drivers/nvidia/{bus_id}/vendor")),
                "0x10de\n"
            );
            assert!(exists(&format!(
                "/sys/bus/pci/devices/{bus_id}/drm/card{index}"
            )));
            assert_eq!(
                device_number(&format!("/dev/dri/by-path/pci-{bus_id}-card")),
                format!("226:{index}")
            );
        }

        let (a100, geforce) = (
            nvml.device_by_index(0).unwrap(),
            nvml.device_by_index(7).unwrap(),
        );
        assert_eq!(a100.pci_info().unwrap().bus_id, "00000000:1A:00.0");
        assert_eq!(a100.name().unwrap(), "NVIDIA A100 80GB PCIe");
        assert_eq!(a100.memory_info().unwrap().total, 80 << 30);
        assert!(a100.is_in_persistent_mode().unwrap());
        assert_eq!(geforce.brand().unwrap(), NvmlBrand::GeForce);
        assert_eq!(geforce.cuda_compute_capability().unwrap().minor, 9);
        assert!(matches!(geforce.mig_mode(), Err(NvmlError::NotSupported)));
    });
}

#[test]
#[allow(unsafe_code, reason = "nvml-wrapper does not wrap these calls")]
fn mig_devices_come_and_go_in_nvml_proc_and_dev() {
    sandboxed(bare(), || {
        let mut node = Node::default().with_mig(1, &[3, 1]).install();
        let nvml = start_nvml(&node).unwrap();
        let gpu = nvml.device_by_index(1).unwrap();
        assert_eq!(gpu.mig_mode().unwrap().current, 1);
        assert_eq!(gpu.mig_device_count().unwrap(), 7);
        assert!(matches!(
            gpu.mig_device_by_index(2),
            Err(NvmlError::NotFound)
        ));
        let first = gpu.mig_device_by_index(0).unwrap();
        assert_eq!(first.name().unwrap(), "NVIDIA A100 80GB PCIe MIG 3g.40gb");
        assert_eq!(first.attributes().unwrap().gpu_instance_slice_count, 3);

        let second = nvml
            .device_by_uuid(node.gpus[1].mig_devices()[1].uuid.as_str())
            .unwrap();
        let (mut gi, mut ci, mut short) = (9, 9, [0; 40]);
        // SAFETY: the handle is live, and each pointer is to memory of the size that is passed.
        let codes = unsafe {
            [
                nvml.lib()
                    .nvmlDeviceGetGpuInstanceId(second.handle(), &raw mut gi),
                nvml.lib()
                    .nvmlDeviceGetComputeInstanceId(second.handle(), &raw mut ci),
                nvml.lib()
                    .nvmlDeviceGetUUID(second.handle(), short.as_mut_ptr(), 40),
            ]
        };
        assert_eq!((gi, ci), (2, 0));
        // A UUID has 40 characters, which leaves no room for its NUL.
        assert_eq!((codes, short), ([0, 0, 7], [0; 40]));

        let access = "/proc/driver/nvidia/capabilities/gpu3/mig/gi2/ci0/access";
        assert!(
            read("/proc/driver/nvidia-caps/mig-minors").contains("\ngpu3/gi2/ci0/access 427\n")
        );
        assert!(read(access).starts_with("DeviceFileMinor: 427\n"));
        assert_eq!(device_number("/dev/nvidia-caps/nvidia-cap427"), "508:427");

        let libraries = || fs::metadata("/usr/lib64").unwrap().modified().unwrap();
        let before = libraries();
        node.change(|node| node.gpus[1].set_mig(&[7]));
        assert!(gpu.mig_device_by_index(1).is_err());
        assert!(!exists("/proc/driver/nvidia/capabilities/gpu3/mig/gi2"));
        assert!(!exists("/dev/nvidia-caps/nvidia-cap427"));
        assert_eq!(libraries(), before);
    });
}

#[test]
fn topology_shows_numa_nvlink_and_nvswitches() {
    sandboxed(bare(), || {
        let mut node = Node::default().with_nvlink_pairs().install();
        let nvml = start_nvml(&node).unwrap();
        let gpu = |index| nvml.device_by_index(index).unwrap();
        assert_eq!(
            [3, 4].map(|index| gpu(index).numa_node_id().unwrap()),
            [0, 1]
        );
        assert_eq!(
            read(format!(
                "/sys/bus/pci/devices/{}/numa_node",
                node.gpus[4].bus_id
            )),
            "1\n"
        );
        let levels = [1, 2, 4].map(|other| gpu(0).topology_common_ancestor(gpu(other)).unwrap());
        assert_eq!(
            levels,
            [
                TopologyLevel::Single,
                TopologyLevel::Node,
                TopologyLevel::System
            ]
        );

        let far_end = |link| {
            gpu(2)
                .link_wrapper_for(link)
                .remote_pci_info()
                .map(|info| info.bus_id)
        };
        assert_eq!(far_end(11).unwrap(), gpu(3).pci_info().unwrap().bus_id);
        assert!(matches!(far_end(12), Err(NvmlError::NotSupported)));

        node.change(|node| {
            *node = node.clone().with_nvswitches();
            node.gpus[2].nvlinks[1] = Link::Down;
        });
        assert_eq!(
            [0, 1].map(|link| gpu(2).link_wrapper_for(link).is_active().unwrap()),
            [true, false]
        );
        assert_eq!(far_end(0).unwrap(), "00000001:C4:00.0");
        assert_eq!(
            read("/sys/bus/pci/devices/0001:c4:00.0/class"),
            "0x068000\n"
        );
        assert!(exists("/dev/nvidia-nvswitch5"));
    });
}

#[test]
fn an_xid_reaches_those_who_watch_that_gpu_and_a_lost_gpu_spares_the_rest() {
    sandboxed(bare(), || {
        let mut node = Node::default().install();
        let nvml = start_nvml(&node).unwrap();
        node.raise_xid(3, 13, None);
        let (gpu, set) = (
            nvml.device_by_index(3).unwrap(),
            nvml.create_event_set().unwrap(),
        );
        let set = gpu
            .register_events(EventTypes::CRITICAL_XID_ERROR, set)
            .unwrap();
        node.raise_xid(2, 48, None);
        assert!(matches!(set.wait(1), Err(NvmlError::Timeout)));

        node.raise_xid(3, 79, None);
        node.change(|node| node.gpus[3].lost = true);
        let event = set.wait(60_000).unwrap();
        assert_eq!(event.event_data, Some(XidError::Value(79)));
        assert!(matches!(gpu.uuid(), Err(NvmlError::GpuLost)));
        assert!(matches!(nvml.device_by_index(3), Err(NvmlError::GpuLost)));
        assert_eq!(nvml.device_count().unwrap(), 8);
        assert_eq!(
            nvml.device_by_index(4).unwrap().uuid().unwrap(),
            node.gpus[4].uuid
        );
    });
}

#[test]
fn nvml_can_be_slow_or_hang_and_its_starts_are_counted() {
    sandboxed(bare(), || {
        let delay = Duration::from_millis(200);
        let mut node = Node {
            nvml: Nvml::Slow(delay),
            ..Node::default()
        }
        .install();
        let began = Instant::now();
        start_nvml(&node).unwrap();
        assert!(began.elapsed() >= delay);
        assert_eq!(node.nvml_starts(), 1);

        node.change(|node| node.nvml = Nvml::Hung);
        let description = node.clone();
        let starter = thread::spawn(move || start_nvml(&description).is_ok());
        eventually("NVML is being started", || node.nvml_starts() == 2);
        thread::sleep(delay);
        assert!(!starter.is_finished());
        node.change(|node| node.nvml = Nvml::Sound);
        assert!(starter.join().unwrap());
    });
}

#[test]
fn an_upgrade_is_a_mismatch_until_the_reboot() {
    sandboxed(bare(), || {
        let mut node = Node::default().install();
        node.change(|node| node.driver.version = "580.65.06".into());
        assert!(!exists("/usr/lib64/libcuda.so.570.124.06"));
        assert_eq!(
            sh("readlink /usr/lib64/libcuda.so.1").ok(),
            "libcuda.so.580.65.06"
        );
        assert!(matches!(
            start_nvml(&node),
            Err(NvmlError::LibRmVersionMismatch)
        ));

        let boot_id = read("/proc/sys/kernel/random/boot_id");
        write("/run/left/behind", "");
        symlink("../nvidia0", "/dev/char/195:0");
        node.reboot();
        assert_ne!(read("/proc/sys/kernel/random/boot_id"), boot_id);
        assert!(!exists("/run/left") && !exists("/dev/char") && exists("/dev/nvidia0"));
        assert!(read("/proc/driver/nvidia/version").contains("  580.65.06  "));
        assert_eq!(
            start_nvml(&node).unwrap().sys_nvml_version().unwrap(),
            "13.580.65.06"
        );

        node.change(|node| node.uvm_major = 505);
        assert!(read("/proc/devices").contains("\n505 nvidia-uvm\n"));
        assert_eq!(device_number("/dev/nvidia-uvm-tools"), "505:1");
    });
}

#[test]
fn modprobe_loads_a_host_drivers_modules_and_makes_no_nodes() {
    sandboxed(bare(), || {
        let mut node = Node {
            modules: Vec::new(),
            device_nodes: false,
            ..Node::default()
        }
        .install();
        let unloaded = |node: &Node| {
            assert!(matches!(start_nvml(node), Err(NvmlError::DriverNotLoaded)));
            assert_eq!(
                sh("ls /sys/module /proc/driver | grep -c nvidia || true").ok(),
                "0"
            );
            assert!(!read("/proc/devices").contains("nvidia"));
        };
        unloaded(&node);

        run("modprobe", &["-q", "nvidia-uvm"]).ok();
        run("modprobe", &["nouveau"]).fails(&["not found"]);
        assert_eq!(node.modprobe_calls(), ["-q nvidia-uvm", "nouveau"]);
        assert_eq!(start_nvml(&node).unwrap().device_count().unwrap(), 8);
        assert!(
            read("/proc/devices").contains("508 nvidia-caps\n510 nvidia-uvm\n\nBlock devices:")
        );
        assert!(exists("/sys/module/nvidia_uvm/version") && exists("/proc/driver/nvidia/params"));
        assert!(!exists("/sys/module/nvidia_modeset") && !exists("/dev/nvidiactl"));

        node.change(|node| node.modules.clear());
        unloaded(&node);
    });
}

#[test]
fn a_driver_container_keeps_its_files_and_nodes_under_its_root() {
    sandboxed(bare(), || {
        let mut node = Node::default().with_driver_container().install();
        node.reboot();
        assert_eq!(start_nvml(&node).unwrap().device_count().unwrap(), 8);
        assert!(exists("/run/nvidia/driver/dev/nvidia0") && !exists("/dev/nvidia0"));
        assert!(exists("/run/nvidia/driver/usr/bin/nvidia-smi") && !exists("/usr/bin/nvidia-smi"));

        node.change(|node| {
            (node.driver.files, node.dev_root) = (Files::Absent, "/".into());
            node.modules.clear();
        });
        assert_eq!(sh("ls -A /run/nvidia/driver").ok(), "");
        run("modprobe", &["nvidia"]).fails(&["not found"]);
    });
}

#[test]
fn each_layout_has_the_driver_where_that_system_looks() {
    let multiarch = format!("/usr/lib/{TRIPLET}");
    let places = [
        (Layout::Multiarch, multiarch.as_str(), "/usr/bin"),
        (Layout::Lib64, "/usr/lib64", "/usr/bin"),
        (Layout::UsrLib, "/usr/lib", "/usr/bin"),
        (Layout::Debian, &multiarch, "/usr/bin"),
        (
            Layout::Gke,
            "/home/kubernetes/bin/nvidia/lib64",
            "/home/kubernetes/bin/nvidia/bin",
        ),
        (
            Layout::Bottlerocket,
            "/usr/lib/nvidia/tesla",
            "/usr/libexec/nvidia/tesla/bin",
        ),
        (Layout::Talos, "/usr/local/glibc/usr/lib", "/usr/local/bin"),
        (Layout::Flatcar, "/opt/nvidia/current/usr/lib64", "/opt/bin"),
        (
            Layout::NixOs,
            "/run/opengl-driver/lib",
            "/run/current-system/sw/bin",
        ),
    ];
    assert_eq!(places.map(|(layout, ..)| layout), Layout::ALL);
    sandboxed(bare(), || {
        let mut node = Node::default().install();
        let probe = Image::distroless().path(PROBE);
        for (layout, libraries, programs) in places {
            node.change(|node| node.driver.layout = layout);
            for stem in ["libcuda", "libnvidia-ml"] {
                let (public, file) = (
                    format!("{libraries}/{stem}.so.1"),
                    format!("{stem}.so.570.124.06"),
                );
                let path = node.driver.library(&file).display().to_string();
                assert_eq!(
                    run(&probe, &[&public]).report().library(&public),
                    &Loaded {
                        path,
                        identity: file
                    }
                );
            }
            assert!(
                run(format!("{programs}/nvidia-smi"), &[])
                    .ok()
                    .contains("570.124.06")
            );
        }
    });
}

#[test]
fn nvidias_own_libraries_load_through_debians_alternatives() {
    sandboxed(bare().needs(Part::Driver), || {
        let node = Node::default()
            .with_layout(Layout::Debian)
            .with_real_driver(Part::Driver.directory())
            .install();
        assert!(
            start_nvml(&node)
                .unwrap()
                .sys_driver_version()
                .unwrap()
                .starts_with("535.")
        );
        let link = fs::read_link(format!("/usr/lib/{TRIPLET}/libcuda.so.1")).unwrap();
        assert!(link.starts_with("/etc/alternatives"));
        let names = [
            "libcuda.so.1",
            "libnvidia-encode.so.1",
            "libEGL_nvidia.so.0",
        ];
        let report = run(Image::distroless().path(PROBE), &names).report();
        for name in names {
            let Loaded { path, identity } = report.library(name);
            assert!(
                path.contains("/nvidia/current/") && identity.is_empty(),
                "{path}"
            );
        }
        assert!(exists(&format!(
            "/lib/firmware/nvidia/{}/gsp_ga10x.bin",
            node.driver.version
        )));
        assert!(exists("/usr/bin/nvidia-smi") && exists("/usr/share/vulkan/icd.d/nvidia_icd.json"));
    });
}
