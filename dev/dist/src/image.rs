//! The container image.

use std::io;
use std::path::Path;

use serde_json::json;

use crate::files::{Entry, Files};
use crate::oci_archive::archive;
use crate::tools::read;
use crate::{Arch, VERSION, repository};

/// What the chart runs by default.
pub const NAME: &str = concat!("localhost/gpukit:", env!("CARGO_PKG_VERSION"));

/// Enough for NVIDIA's libraries, and for programs written in Rust.
pub const LIBRARIES: [&str; 6] = [
    "libc.so.6",
    "libdl.so.2",
    "libgcc_s.so.1",
    "libm.so.6",
    "libpthread.so.0",
    "librt.so.1",
];

/// What the GPU Operator's entry scripts call, and `chroot`, by which we run the host's programs.
const APPLETS: [&str; 6] = ["cat", "chroot", "grep", "lsmod", "sh", "sleep"];

/// Where an image's files come from.
pub struct Sources<'a> {
    pub arch: Arch,
    /// The directory that holds both executables.
    pub programs: &'a Path,
    /// A Debian root with libc6 and libgcc-s1.
    pub libraries: &'a Path,
    /// One with busybox-static.
    pub busybox: &'a Path,
    /// The text of [`crate::licences::third_party`].
    pub licences: &'a str,
}

/// An OCI archive. `name` is the image's full name.
pub fn build(sources: &Sources<'_>, name: &str) -> io::Result<Vec<u8>> {
    let Sources {
        arch,
        libraries,
        busybox,
        ..
    } = *sources;
    let mut root = Files::default();
    root.add_product("/usr/bin", sources.programs)?;
    // The packages lack these names, so that they can be installed beside NVIDIA's programs.
    for name in [
        "config-manager",
        "dcgm-exporter",
        "gpu-feature-discovery",
        "mps-control-daemon",
        "nvidia-mig-parted",
    ] {
        root.add_link(format!("/usr/bin/{name}"), "gpukit");
    }
    let program =
        read(busybox.join("usr/bin/busybox")).or_else(|_| read(busybox.join("bin/busybox")));
    root.add_program("/usr/bin/busybox", program?);
    for applet in APPLETS {
        root.add_link(format!("/usr/bin/{applet}"), "busybox");
    }
    let directory = format!("lib/{}", arch.triplet());
    let library = |name: &str| read(libraries.join(&directory).join(name));
    // Its usual path is an absolute link, which would lead out of the root.
    let loader = arch.loader().rsplit('/').next().unwrap_or_default();
    root.add_program(format!("/usr{}", arch.loader()), library(loader)?);
    for name in LIBRARIES {
        root.add_program(format!("/usr/{directory}/{name}"), library(name)?);
    }
    let copyright = |root: &Path, package| root.join(format!("usr/share/doc/{package}/copyright"));
    for (package, licence) in [
        ("gpukit", repository().join("LICENSE")),
        ("busybox", copyright(busybox, "busybox-static")),
        ("glibc", copyright(libraries, "libc6")),
        ("libgcc", copyright(libraries, "libgcc-s1")),
    ] {
        root.add_data(
            format!("/usr/share/doc/{package}/copyright"),
            read(licence)?,
        );
    }
    // Those files refer to these.
    for licence in ["GPL-2", "GPL-3", "LGPL-2.1"] {
        let path = format!("/usr/share/common-licenses/{licence}");
        root.add_data(&path, read(&path)?);
    }
    root.add_data(
        format!("/usr/share/doc/gpukit/{}", crate::licences::FILE),
        sources.licences,
    );
    for directory in ["/etc", "/run", "/usr/lib64"] {
        root.add(directory, Entry::Directory { mode: 0o755 });
    }
    root.add("/tmp", Entry::Directory { mode: 0o1777 });
    root.add_link("/var/run", "../run");
    for directory in ["bin", "lib", "lib64"] {
        root.add_link(directory, format!("usr/{directory}"));
    }
    let settings = json!({
        // With `void`, a runtime that is broken or has no driver still starts the pod that fixes it.
        "Env": ["PATH=/usr/bin", "NVIDIA_VISIBLE_DEVICES=void"],
        "Cmd": ["gpukit", "agent"],
        "Labels": {
            "org.opencontainers.image.title": "gpukit",
            "org.opencontainers.image.version": VERSION,
        },
    });
    archive(name, arch, &root, &settings)
}
