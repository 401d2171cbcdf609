//! Locates the driver of a Jetson board, which is whatever JetPack's CSV files list.

pub mod csv;
mod describe;
mod files;
mod lists;

use std::io::{self, ErrorKind};
use std::path::PathBuf;

use gpukit_model::inventory::{DriverFile, FileKind};
use gpukit_model::{Problem, Result, Version, beneath};
use gpukit_node::fingerprint::Fingerprint;
use gpukit_node::kernel;
use gpukit_node::lookup::{self, problem};
use gpukit_nvml::DriverLibrary;

use self::lists::Lists;
use crate::joint::unavailable;
use crate::platform::Place;
use crate::search::{self, Search};
use crate::tree::Tree;

/// One of these exists once `nvgpu` has found the GPU.
const NVGPU_NODES: [&str; 2] = ["/dev/nvgpu", "/dev/nvhost-ctrl-gpu"];
/// JetPack 7.2 has the libraries for both kernel drivers.
const LIBRARIES_FOR_NVGPU: &str = "/opt/nvidia/l4t-gpu-libs/nvgpu";
const LIBRARIES_FOR_OPEN_DRIVER: &str = "/opt/nvidia/l4t-gpu-libs/openrm";
const NVML: &str = "libnvidia-ml.so";

#[derive(Debug)]
enum KernelDriver {
    /// Up to Orin. Its NVML, if it has one, reports no sensor, memory or process, so CUDA is asked.
    Nvgpu { cuda: PathBuf, has_nvml: bool },
    /// Thor's, which is the `nvidia` module of servers.
    Open { nvml: PathBuf },
}

#[derive(Debug)]
pub struct Board {
    pub(crate) place: Place,
    pub(crate) version: Version,
    pub(crate) flaws: Vec<Problem>,
    kernel_driver: KernelDriver,
    files: Vec<DriverFile>,
    loader_path: Vec<PathBuf>,
    /// From the `dev` rows, with their wildcards.
    node_patterns: Vec<PathBuf>,
}

impl Board {
    pub(crate) fn locate(
        search: &Search,
        place: Place,
        fingerprint: &mut Fingerprint,
    ) -> Result<Self> {
        let mut lists = lists::read(search, &place, fingerprint)?;
        let mut has_nvgpu = false;
        for node in NVGPU_NODES {
            has_nvgpu |= lookup::exists(beneath(&place.roots.dev_root, node)).map_err(problem)?;
        }
        // JetPack's module may give `TempVersion` as its version, so that says nothing.
        let has_open_driver = !has_nvgpu && lookup::exists(kernel::SYS_MODULE).map_err(problem)?;

        let mut tree = Tree {
            root: &place.root,
            fingerprint,
        };
        let mut files = listed_files(search, &mut tree, &mut lists)?;
        let unused = match has_open_driver {
            true => LIBRARIES_FOR_NVGPU,
            false => LIBRARIES_FOR_OPEN_DRIVER,
        };
        files.retain(|file| !file.path.starts_with(unused));

        let Some(cuda) = files.iter().find(|file| file.is_libcuda()) else {
            let why = lists.flaws.first().map(|flaw| format!(" ({})", flaw.cause));
            return Err(unavailable(
                format!(
                    "{} list no libcuda that exists{}",
                    lists.origin,
                    why.unwrap_or_default()
                ),
                match search.settings.platform {
                    Some(_) => {
                        "on Jetson, reinstall the package nvidia-l4t-init, which has those files; elsewhere use the mode auto"
                    }
                    None => "reinstall JetPack's packages nvidia-l4t-init and nvidia-l4t-cuda",
                },
            ));
        };
        let nvml = files.iter().find(|file| name_of(file).starts_with(NVML));
        let kernel_driver = match nvml.filter(|_| has_open_driver) {
            Some(nvml) => KernelDriver::Open {
                nvml: nvml.path.clone(),
            },
            None if has_nvgpu => KernelDriver::Nvgpu {
                cuda: cuda.path.clone(),
                has_nvml: nvml.is_some(),
            },
            None => {
                return Err(unavailable(
                    "this Jetson's GPU has no kernel driver: neither nvgpu has it, nor nvidia with NVML",
                    "run `modprobe nvgpu`, or on Thor `modprobe nvidia`, and read `dmesg`",
                ));
            }
        };
        Ok(Self {
            version: version_of(&files),
            loader_path: loader_path(&mut tree, &files).map_err(problem)?,
            node_patterns: lists.node_patterns(),
            flaws: lists.flaws,
            kernel_driver,
            files,
            place,
        })
    }

    pub(crate) fn library(&self) -> DriverLibrary {
        let (KernelDriver::Nvgpu { cuda: path, .. } | KernelDriver::Open { nvml: path }) =
            &self.kernel_driver;
        DriverLibrary::beneath(&self.place.roots.root, path, &self.loader_path)
    }

    /// JetPack's own services load the other modules. This one waits for the first CUDA program.
    pub(crate) fn needs_uvm(&self, search: &Search) -> bool {
        let is_uvm = |pattern: &PathBuf| pattern.to_string_lossy().starts_with("/dev/nvidia-uvm");
        matches!(self.kernel_driver, KernelDriver::Open { .. })
            && search.prepare
            && search.settings.load_modules
            && self.node_patterns.iter().any(is_uvm)
    }
}

/// A directory that would hide device nodes is left out, and becomes a flaw of the lists.
fn listed_files(
    search: &Search,
    tree: &mut Tree<'_>,
    lists: &mut Lists,
) -> Result<Vec<DriverFile>> {
    let (origin, nodes) = (&lists.origin, lists.node_patterns());
    let prefixes = search::inside(tree.root.path(), &search.library_directories);
    let mut files =
        files::collect(tree, &lists.rows, &prefixes).map_err(|error| match error.kind() {
            ErrorKind::InvalidData => {
                Problem::invalid(format!("{origin}: {error}"), "narrow their wildcards")
            }
            _ => problem(error),
        })?;
    for directory in files.extract_if(.., |file| {
        nodes.iter().any(|node| node.starts_with(&file.path))
    }) {
        let path = directory.path.display();
        let cause = format!("{origin}: {path} is left out, since no device node in it would open");
        let remedy = "remove that `dir` row, and name the nodes in `dev` rows";
        lists.flaws.push(Problem::invalid(cause, remedy));
    }
    Ok(files)
}

fn name_of(file: &DriverFile) -> &str {
    let name = file.path.file_name().and_then(|name| name.to_str());
    name.unwrap_or_default()
}

/// `libcuda` has no driver version in its name, but `libnvidia-ptxjitcompiler` and others do. Those
/// with a version of their own have a low one.
fn version_of(files: &[DriverFile]) -> Version {
    let of_file = |file| {
        name_of(file)
            .strip_prefix("libnvidia-")?
            .split_once(".so.")?
            .1
            .parse()
            .ok()
    };
    (files.iter().filter_map(of_file).max()).unwrap_or(Version::major_minor(0, 0))
}

/// The directories of `libcuda`, NVML and the libraries beneath them. One that has the C library
/// too is left out, since a pod's worker would not run with the host's.
fn loader_path(tree: &mut Tree<'_>, files: &[DriverFile]) -> io::Result<Vec<PathBuf>> {
    let is_needed = |file: &&DriverFile| {
        let starts = ["libcuda.so", NVML, "libnvrm_"];
        file.kind == FileKind::Library && starts.iter().any(|it| name_of(file).starts_with(it))
    };
    let mut directories = Vec::new();
    for directory in files
        .iter()
        .filter(is_needed)
        .filter_map(|file| file.path.parent())
    {
        if !directories.contains(&directory.into())
            && tree.file(&directory.join("libc.so.6"))?.is_none()
        {
            directories.push(directory.to_owned());
        }
    }
    Ok(directories)
}
