//! What Windows puts into a WSL2 distribution.

use crate::tree::{Entry, Tree};
use crate::{Files, Library, Node, nvml};

const DXCORE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/dxcore.so"));
const LOADER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/loader.so"));
const LIBRARIES: &str = "/usr/lib/wsl/lib";
const INTEL_STORE: &str = "/usr/lib/wsl/drivers/iigd_dch.inf_amd64_0123456789abcdef";
/// Windows keeps the store of this earlier driver, for an adapter that is too old for Linux.
const OLD_VERSION: &str = "516.94";

/// The directory of a driver's files. It is another for each version, as in Windows.
pub fn driver_store(version: &str) -> String {
    format!(
        "/usr/lib/wsl/drivers/nvfrwi.inf_amd64_{:0>16}",
        version.replace('.', "")
    )
}

fn add_store(tree: &mut Tree, version: &str) {
    let mut add = |name: &str, bytes| {
        tree.add(
            format!("{}/{name}", driver_store(version)),
            Entry::program(bytes),
        )
    };
    for name in [
        "libcuda.so.1.1",
        "libnvdxgdmal.so.1",
        "libnvidia-ptxjitcompiler.so.1",
        "libnvidia-gpucomp.so",
    ] {
        add(
            name,
            Library::new(name)
                .identity(format!("{name} {version}"))
                .bytes(),
        );
    }
    add("libcuda_loader.so", LOADER.into());
    add("libnvidia-ml.so.1", nvml::library(version));
    add("libnvidia-ml_loader.so", nvml::library(version));
    add("nvidia-smi", smi(version));
    for name in ["nvcubins.bin", "nvcuda64.dll", "nvlddmkm.sys"] {
        add(name, version.into());
    }
}

fn smi(version: &str) -> Vec<u8> {
    format!("#!/bin/sh\necho 'nvidia-smi {version} (simulated)'\n").into()
}

pub(crate) fn tree(node: &Node) -> Tree {
    let (mut tree, version) = (Tree::default(), &node.driver.version);
    let mut adapters = format!("2000 {}\n3100 {INTEL_STORE}\n", driver_store(OLD_VERSION));
    add_store(&mut tree, OLD_VERSION);
    tree.file(format!("{INTEL_STORE}/libigd12umd64.so"), "");
    let mut add =
        |name: &str, bytes| tree.add(format!("{LIBRARIES}/{name}"), Entry::program(bytes));
    add("libdxcore.so", DXCORE.into());
    add("libd3d12.so", Library::new("libd3d12.so").bytes());
    if node.driver.files != Files::Absent {
        // Windows' file system has copies where Linux would have links.
        for name in ["libcuda.so", "libcuda.so.1", "libcuda.so.1.1"] {
            add(name, LOADER.into());
        }
        for name in ["libnvcuvid.so.1", "libnvidia-encode.so.1"] {
            add(name, Library::new(name).bytes());
        }
        add("libnvidia-ml.so.1", nvml::library(version));
        add("nvidia-smi", smi(version));
        add_store(&mut tree, version);
        adapters += &format!("3100 {}\n", driver_store(version)).repeat(node.gpus.len());
    }
    tree.file("/usr/lib/wsl/drivers/.adapters", adapters);
    tree.file("/etc/ld.so.conf.d/ld.wsl.conf", format!("{LIBRARIES}\n"));
    if node.device_nodes {
        tree.add(
            "/dev/dxg",
            Entry::Device {
                major: 511,
                minor: 125,
                mode: 0o666,
                gid: 0,
            },
        );
    }
    tree
}
