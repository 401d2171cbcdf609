//! A driver's user-space files.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::layout::GKE_FIRMWARE;
use crate::tree::{Entry, Tree};
use crate::{Layout, Library, TRIPLET, must, nvml, packaged, patched};

pub(crate) const CUDA: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/cuda.so"));
const MPS_CONTROL: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/mps-control"));

#[derive(Clone, Debug, PartialEq)]
pub enum Files {
    /// Tiny libraries, each of which has its file name as its identity.
    Generated,
    /// NVIDIA's own but for NVML, from Debian's packages as unpacked in this directory.
    Real(PathBuf),
    /// None: the root is an empty directory.
    Absent,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Driver {
    pub version: String,
    pub root: PathBuf,
    pub layout: Layout,
    pub files: Files,
    /// Adds generated 32-bit libraries, where the layout has a directory for them.
    pub compat32: bool,
    /// Makes `libcuda` the stand-in that runs kernels, which has no identity.
    pub runs_kernels: bool,
}

impl Default for Driver {
    fn default() -> Self {
        Self {
            version: "570.124.06".into(),
            root: "/".into(),
            layout: Layout::Lib64,
            files: Files::Generated,
            compat32: false,
            runs_kernels: false,
        }
    }
}

/// A driver's files, before a layout gives them their places.
#[derive(Default)]
pub(crate) struct Contents {
    /// By path below the library directory.
    pub(crate) libraries: Vec<(String, Entry)>,
    pub(crate) programs: Vec<(String, Entry)>,
    pub(crate) firmware: Vec<(String, Entry)>,
    /// By absolute path.
    pub(crate) others: Tree,
}

/// Libraries with the number that ends their SONAME. Without one, the SONAME is the file name.
const LIBRARIES: &[(&str, Option<u32>)] = &[
    ("libEGL_nvidia", Some(0)),
    ("libGLESv1_CM_nvidia", Some(1)),
    ("libGLESv2_nvidia", Some(2)),
    ("libGLX_nvidia", Some(0)),
    ("libcuda", Some(1)),
    ("libcudadebugger", Some(1)),
    ("libnvcuvid", Some(1)),
    ("libnvidia-allocator", Some(1)),
    ("libnvidia-cfg", Some(1)),
    ("libnvidia-eglcore", None),
    ("libnvidia-encode", Some(1)),
    ("libnvidia-fbc", Some(1)),
    ("libnvidia-glcore", None),
    ("libnvidia-glsi", None),
    ("libnvidia-glvkspirv", None),
    ("libnvidia-gpucomp", None),
    ("libnvidia-ml", Some(1)),
    ("libnvidia-ngx", Some(1)),
    ("libnvidia-nvvm", Some(4)),
    ("libnvidia-opencl", Some(1)),
    ("libnvidia-opticalflow", Some(1)),
    ("libnvidia-ptxjitcompiler", Some(1)),
    ("libnvidia-rtcore", None),
    ("libnvidia-tls", None),
    ("libnvoptix", Some(1)),
];

const PROGRAMS: &[&str] = &[
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
    "nvidia-debugdump",
    "nvidia-persistenced",
    "nvidia-smi",
];

/// Loader configs, with the library that each names.
const ICD_FILES: &[(&str, &str)] = &[
    (
        "/usr/share/egl/egl_external_platform.d/10_nvidia_wayland.json",
        "libnvidia-egl-wayland.so.1",
    ),
    (
        "/usr/share/egl/egl_external_platform.d/15_nvidia_gbm.json",
        "libnvidia-egl-gbm.so.1",
    ),
    (
        "/usr/share/glvnd/egl_vendor.d/10_nvidia.json",
        "libEGL_nvidia.so.0",
    ),
    (
        "/usr/share/vulkan/icd.d/nvidia_icd.json",
        "libGLX_nvidia.so.0",
    ),
    (
        "/usr/share/vulkan/implicit_layer.d/nvidia_layers.json",
        "libGLX_nvidia.so.0",
    ),
];

fn libraries(version: &str) -> impl Iterator<Item = Library> {
    let versioned = LIBRARIES.iter().map(move |(stem, number)| {
        let ending = number.map_or(version.into(), |number| number.to_string());
        Library::new(format!("{stem}.so.{version}")).soname(format!("{stem}.so.{ending}"))
    });
    versioned.chain(
        [
            "libnvidia-egl-gbm.so.1.1.2",
            "libnvidia-egl-wayland.so.1.1.19",
        ]
        .map(Library::new),
    )
}

/// The library and its SONAME link, in a directory that is empty or ends in a slash.
fn with_link(directory: &str, library: &Library) -> Vec<(String, Entry)> {
    let name = library.file_name();
    let mut entries = vec![(
        format!("{directory}{name}"),
        Entry::program(library.bytes()),
    )];
    entries.extend(
        library
            .soname_link()
            .map(|link| (format!("{directory}{link}"), Entry::Link(name.into()))),
    );
    entries
}

fn generated(version: &str) -> Contents {
    let mut contents = Contents::default();
    contents
        .libraries
        .extend(libraries(version).flat_map(|library| with_link("", &library)));
    let vdpau =
        Library::new(format!("libvdpau_nvidia.so.{version}")).soname("libvdpau_nvidia.so.1");
    contents.libraries.extend(with_link("vdpau/", &vdpau));
    for name in [
        "nvidia_drv.so".into(),
        format!("libglxserver_nvidia.so.{version}"),
    ] {
        contents.libraries.extend(with_link(
            "nvidia/xorg/",
            &Library::new(name).without_soname(),
        ));
    }
    for stem in ["libcuda", "libnvcuvid", "libnvidia-encode", "libnvidia-ml"] {
        contents.libraries.push((
            format!("{stem}.so"),
            Entry::Link(format!("{stem}.so.1").into()),
        ));
    }
    for name in PROGRAMS {
        let greeting = format!("echo '{name} {version} (simulated)'\n");
        let program = match *name {
            "nvidia-cuda-mps-control" => Entry::program(patched(
                MPS_CONTROL,
                "VERSION-OF-THIS-COPY-GOES-HERE",
                version,
            )),
            "nvidia-smi" => Entry::program(format!("{}{greeting}", include_str!("smi.sh"))),
            _ => Entry::program(format!("#!/bin/sh\n{greeting}")),
        };
        contents.programs.push((name.to_string(), program));
    }
    for name in ["gsp_ga10x.bin", "gsp_tu10x.bin"] {
        contents
            .firmware
            .push((name.into(), Entry::file(format!("{name} {version}\n"))));
    }
    for (path, library) in ICD_FILES {
        let json = format!(
            r#"{{"file_format_version": "1.0.0", "ICD": {{"library_path": "{library}"}}}}"#
        );
        contents.others.file(path, json + "\n");
    }
    contents
        .others
        .file("/etc/OpenCL/vendors/nvidia.icd", "libnvidia-opencl.so.1\n");
    contents.others.file(
        "/usr/share/nvidia/nvoptix.bin",
        format!("nvoptix.bin {version}\n"),
    );
    contents
}

pub(crate) fn run_ldconfig() {
    let output = must("ldconfig", Command::new("ldconfig").arg("-X").output());
    assert!(output.status.success(), "ldconfig failed: {output:?}");
}

impl Driver {
    /// Writes files that belong to no simulated node, such as those that an old driver left.
    pub fn install(&self) {
        self.tree().replace(&Tree::default());
        self.update_linker_cache();
    }

    /// Where a file of the library directory is on the node: `library("libcuda.so.1")`.
    pub fn library(&self, name: &str) -> PathBuf {
        self.root
            .join(&self.layout.library_directory(&self.version)[1..])
            .join(name)
    }

    /// The CUDA version that came with this driver's branch, as NVML gives it.
    pub fn cuda_version(&self) -> u32 {
        let branch = self
            .version
            .split('.')
            .next()
            .and_then(|branch| branch.parse().ok())
            .unwrap_or(0);
        let known = [
            (615, 13040),
            (580, 13000),
            (575, 12090),
            (570, 12080),
            (560, 12060),
            (550, 12040),
            // JetPack 6.2 is newer than its number says.
            (540, 12060),
            (535, 12020),
            (525, 12000),
        ];
        known
            .into_iter()
            .find(|&(first, _)| branch >= first)
            .map_or(11040, |(_, cuda)| cuda)
    }

    /// Running ldconfig is slow, so it is done only where tools find the driver by the cache.
    pub(crate) fn update_linker_cache(&self) {
        let by_cache =
            self.layout == Layout::UsrLib || self.layout.configured_directory().is_some();
        if by_cache && self.root == Path::new("/") {
            run_ldconfig();
        }
    }

    pub(crate) fn tree(&self) -> Tree {
        let mut tree = Tree::default();
        tree.add(&self.root, Entry::Directory);
        match &self.files {
            Files::Generated => tree.graft(&self.root, self.laid_out(generated(&self.version))),
            Files::Real(unpacked) => {
                tree.graft(&self.root, self.laid_out(packaged::contents(unpacked)))
            }
            Files::Absent => {}
        }
        tree
    }

    fn laid_out(&self, contents: Contents) -> Tree {
        let Self {
            version, layout, ..
        } = self;
        let Contents {
            libraries,
            programs,
            firmware,
            others: mut tree,
        } = contents;
        let directory = layout.library_directory(version);

        let mut switched = Vec::new();
        for (name, entry) in &libraries {
            // Debian keeps a library in the common directory if its SONAME holds the driver's version,
            // or if it is released apart from the driver.
            let linked = libraries
                .iter()
                .any(|(_, other)| *other == Entry::Link(name.into()));
            let common = name.starts_with("libnvidia-egl-")
                || !(linked || name.contains('/') || matches!(entry, Entry::Link(_)));
            if *layout == Layout::Debian && common {
                tree.add(format!("/usr/lib/{TRIPLET}/{name}"), entry.clone());
            } else {
                tree.add(format!("{directory}/{name}"), entry.clone());
                switched.push(name.clone());
            }
        }
        tree.add(
            format!("{directory}/libnvidia-ml.so.{version}"),
            Entry::program(nvml::library(version)),
        );
        if self.runs_kernels {
            tree.add(
                format!("{directory}/libcuda.so.{version}"),
                Entry::program(CUDA),
            );
        }
        if let (true, Some(directory)) = (self.compat32, layout.compat32_directory()) {
            for (name, entry) in
                self::libraries(version).flat_map(|library| with_link("", &library.i386()))
            {
                tree.add(format!("{directory}/{name}"), entry);
            }
        }

        let names: Vec<String> = programs.iter().map(|(name, _)| name.clone()).collect();
        layout.add_links(&mut tree, version, &switched, &names);
        for (name, entry) in programs {
            tree.add(
                format!("{}/{name}", layout.program_directory(version)),
                entry,
            );
        }
        let firmware_directory = if *layout == Layout::Gke {
            GKE_FIRMWARE
        } else {
            "/lib/firmware"
        };
        for (name, entry) in firmware {
            tree.add(
                format!("{firmware_directory}/nvidia/{version}/{name}"),
                entry,
            );
        }
        tree
    }
}
