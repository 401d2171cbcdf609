//! JetPack's files, device nodes and CSV files, in the shapes that its releases have.

use crate::driver::CUDA;
use crate::tree::{Entry, Tree};
use crate::{Library, Node, Platform, TRIPLET, nvml};

pub const CSV_DIRECTORY: &str = "/etc/nvidia-container-runtime/host-files-for-container.d";
/// The group that may open the GPU.
pub const VIDEO_GROUP: u32 = 44;
/// Rows for what this board lacks, of which JetPack's lists have many.
const ABSENT: &str = "dev, /dev/fb1\ndev, /dev/nvhost-ctrl-nvdla*\ndir, /usr/src/absent\n\
                      lib, /lib/firmware/tegra19x/absent.fw\nsym, /usr/lib/libabsent.so\n";

#[derive(Default)]
struct Lists {
    tree: Tree,
    devices: String,
    drivers: String,
}

impl Lists {
    fn file(&mut self, path: &str, bytes: impl Into<Vec<u8>>) {
        self.tree.add(path, Entry::program(bytes));
        self.drivers += &format!("lib, {path}\n");
    }

    fn library(&mut self, directory: &str, library: &Library) {
        self.file(
            &format!("{directory}/{}", library.file_name()),
            library.bytes(),
        );
    }

    fn link(&mut self, path: &str, target: &str) {
        self.tree.link(path, target);
        self.drivers += &format!("sym, {path}\n");
    }

    fn nodes(&mut self, major: u32, names: &[&str]) {
        for (minor, name) in (0..).zip(names) {
            let node = Entry::Device {
                major,
                minor,
                mode: 0o660,
                gid: VIDEO_GROUP,
            };
            self.tree.add(format!("/dev/{name}"), node);
            self.devices += &format!("dev, /dev/{name}\n");
        }
    }
}

pub(crate) fn tree(node: &Node) -> Tree {
    let (mut lists, version) = (Lists::default(), &node.driver.version);
    let (release, directory) = match node.platform {
        Platform::JetPack5 => (35, "tegra"),
        Platform::JetPack6 => (36, "nvidia"),
        _ => (38, "nvidia"),
    };
    let common = format!("/usr/lib/{TRIPLET}");
    let own = format!("{common}/{directory}");
    lists.file(&format!("{own}/libcuda.so.1.1"), CUDA);
    lists.link(&format!("{own}/libcuda.so.1"), "libcuda.so.1.1");
    lists.link(&format!("{own}/libcuda.so"), "libcuda.so.1");
    lists.link(
        &format!("{common}/libcuda.so"),
        &format!("{directory}/libcuda.so"),
    );
    lists.library(&own, &Library::new("libnvos.so"));
    lists.library(&own, &Library::new("libnvrm_gpu.so").needs("libnvos.so"));
    let compiler = Library::new(format!("libnvidia-ptxjitcompiler.so.{version}"));
    lists.library(&own, &compiler.soname("libnvidia-ptxjitcompiler.so.1"));
    lists.library(&own, &Library::new("libnvidia-egl-gbm.so.1.1.0"));
    lists.library(
        &format!("{common}/tegra-egl"),
        &Library::new("libEGL_nvidia.so.0"),
    );
    lists.library(
        &format!("{common}/gstreamer-1.0"),
        &Library::new("libgstnvvidconv.so"),
    );
    lists.file(&format!("{own}/nvidia_icd.json"), "{}\n");
    lists.link(
        "/etc/vulkan/icd.d/nvidia_icd.json",
        &format!("{own}/nvidia_icd.json"),
    );
    lists.file("/lib/firmware/tegra23x/nvhost_nvdec050_desc_prod.bin", "");
    if release >= 36 {
        lists.file(&format!("{own}/libnvidia-ml.so.1"), nvml::library(version));
        let smi = format!("#!/bin/sh\necho 'nvidia-smi {version} (simulated)'\n");
        lists.file("/usr/sbin/nvidia-smi", smi);
        lists.link(&format!("{common}/tegra"), "nvidia");
        // The display's driver has these nodes, also where `nvgpu` has the GPU.
        lists.devices += "dev, /dev/dri/card*\ndev, /dev/dri/renderD*\ndir, /dev/dri/by-path\n\
                          dev, /dev/nvidia-modeset\ndev, /dev/nvidia0\ndev, /dev/nvidiactl\n";
        lists.nodes(502, &["v4l2-nvdec"]);
    }
    if node.device_nodes {
        lists.nodes(500, &["nvmap"]);
    }
    match release {
        38 => lists.devices += "dev, /dev/nvidia1\n",
        _ if !node.device_nodes => {}
        _ => lists.nodes(
            501,
            &[
                "nvhost-ctrl-gpu",
                "nvhost-gpu",
                "nvgpu/igpu0/ctrl",
                "nvgpu/igpu0/power",
            ],
        ),
    }

    let Lists {
        mut tree,
        devices,
        drivers,
    } = lists;
    match release {
        35 => tree.file(
            format!("{CSV_DIRECTORY}/l4t.csv"),
            devices + &drivers + ABSENT,
        ),
        _ => {
            tree.file(format!("{CSV_DIRECTORY}/devices.csv"), devices);
            tree.file(format!("{CSV_DIRECTORY}/drivers.csv"), drivers + ABSENT);
        }
    }
    tree.file(
        format!("{CSV_DIRECTORY}/cuda.csv"),
        "dir, /usr/local/cuda-host\n",
    );
    tree.file("/usr/local/cuda-host/version.json", "{}\n");
    tree.file("/etc/ld.so.conf.d/nvidia-tegra.conf", format!("{own}\n"));
    tree.file(
        "/etc/nv_tegra_release",
        format!("# R{release} (release), REVISION: 4.0, EABI: aarch64\n"),
    );
    tree
}

/// The node as the `nvidia` module sees it: with the display controller as one more GPU, and under
/// `nvgpu` with nothing else.
pub(crate) fn for_kernel(node: &Node) -> Node {
    let mut display = node.gpus[0].clone();
    (display.bus_id, display.uuid) = ("0000:00:00.0".into(), "GPU-????????".into());
    node.clone().with(|node| match node.platform {
        Platform::JetPack5 => node.gpus.clear(),
        Platform::JetPack6 => node.gpus = vec![display],
        _ => {
            (display.minor, display.drm) = (u32::try_from(node.gpus.len()).unwrap_or(0), None);
            node.gpus.push(display);
        }
    })
}
