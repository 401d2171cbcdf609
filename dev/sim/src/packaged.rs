//! Reads NVIDIA's own driver out of Debian's unpacked packages.

use std::fs;
use std::path::Path;

use crate::driver::Contents;
use crate::tree::Entry;
use crate::{TRIPLET, must};

/// The files and links directly in a directory.
fn entries(directory: &Path) -> Vec<(String, Entry)> {
    let mut entries = Vec::new();
    for found in must(directory, fs::read_dir(directory)) {
        let found = must(directory, found);
        let entry = match fs::read_link(found.path()) {
            Ok(target) => Entry::Link(target),
            Err(_) if found.path().is_file() => Entry::Bound(found.path()),
            Err(_) => continue,
        };
        entries.push((found.file_name().to_string_lossy().into_owned(), entry));
    }
    entries
}

pub(crate) fn version(unpacked: &Path) -> String {
    let libraries = entries(&unpacked.join(format!("usr/lib/{TRIPLET}/nvidia/current")));
    let version = libraries.iter().find_map(|(name, _)| {
        name.strip_prefix("libcuda.so.")
            .filter(|end| end.contains('.'))
    });
    must(unpacked, version.ok_or("it has no libcuda")).to_owned()
}

pub(crate) fn contents(unpacked: &Path) -> Contents {
    let entries = |directory: &str| entries(&unpacked.join(directory));
    let mut contents = Contents {
        libraries: [
            format!("usr/lib/{TRIPLET}"),
            format!("usr/lib/{TRIPLET}/nvidia/current"),
        ]
        .iter()
        .flat_map(|directory| entries(directory))
        .collect(),
        programs: entries("usr/lib/nvidia/current"),
        firmware: entries(&format!("lib/firmware/nvidia/{}", version(unpacked))),
        ..Contents::default()
    };
    contents
        .programs
        .retain(|(name, _)| name.starts_with("nvidia-") && !name.contains('.'));
    for directory in [
        "etc/OpenCL/vendors",
        "usr/share/egl/egl_external_platform.d",
        "usr/share/glvnd/egl_vendor.d",
        "usr/share/vulkan/icd.d",
        "usr/share/vulkan/implicit_layer.d",
    ] {
        for (name, entry) in entries(directory) {
            contents.others.add(format!("/{directory}/{name}"), entry);
        }
    }
    contents
}
