//! The inventory of a Jetson board, whose driver is whatever JetPack's CSV files list.

pub mod csv;
mod files;
mod lists;

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Instant;

use gpukit_grant::cache::Discovery;
use gpukit_linux::Root;
use gpukit_model::inventory::{Driver, DriverFile, FileKind, Gpu, Node};
use gpukit_model::platform::{INTEGRATED, Platform, TEGRA_ID, TEGRA_NODE};
use gpukit_model::rootfs::CUDA_COMPAT_DIRECTORY;
use gpukit_model::{Problem, Result, Version, beneath};
use gpukit_node::devices::{is_gpu_node, is_joint_node};
use gpukit_node::fingerprint::Fingerprint;
use gpukit_node::kernel;
use gpukit_node::lookup::{self, problem};
use gpukit_node::platform::TEGRA_RELEASE;
use gpukit_nvml::{CudaGpu, DescribeByCuda, DriverLibrary, ListKernelGpus, Worker};

use self::csv::{Kind, Row};
use crate::joint::{self, unavailable};
use crate::nodes::{Nodes, gpu_minors};
use crate::platform::Place;
use crate::search::{self, Search};
use crate::tree::Tree;

/// One of these exists once `nvgpu` has found the GPU.
const NVGPU_NODES: [&str; 2] = ["/dev/nvgpu", "/dev/nvhost-ctrl-gpu"];
/// JetPack 7.2 has the libraries for both kernel drivers.
const LIBRARIES_FOR_NVGPU: &str = "/opt/nvidia/l4t-gpu-libs/nvgpu";
const LIBRARIES_FOR_OPEN_DRIVER: &str = "/opt/nvidia/l4t-gpu-libs/openrm";
const ORIN_COMPAT_DIRECTORY: &str = "/usr/local/cuda/compat_orin";
const NVML: &str = "libnvidia-ml.so";
const ASK_THE_KERNEL: &str = "see `dmesg | grep -i -e nvgpu -e NVRM`, and reboot";

#[derive(Debug)]
enum KernelDriver {
    /// Up to Orin. Its NVML, if it has one, reports no sensor, memory or process, so CUDA is asked.
    Nvgpu { cuda: PathBuf, has_nvml: bool },
    /// Thor's, which is the `nvidia` module of servers.
    Open { nvml: PathBuf },
}

impl KernelDriver {
    fn has_gpu_at(&self, node: &Path) -> bool {
        match self {
            Self::Nvgpu { .. } => NVGPU_NODES.iter().any(|own| node.starts_with(own)),
            Self::Open { .. } => is_gpu_node(node) && !is_joint_node(node),
        }
    }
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
        let origin = &lists.origin;
        let has_nvgpu =
            NVGPU_NODES.map(|node| lookup::exists(beneath(&place.roots.dev_root, node)));
        let has_nvgpu = io::Result::<Vec<_>>::from_iter(has_nvgpu)
            .map_err(problem)?
            .contains(&true);
        // JetPack's module may give `TempVersion` as its version, so that says nothing.
        let has_open_driver = !has_nvgpu && lookup::exists(kernel::SYS_MODULE).map_err(problem)?;

        // With these, a pod that is given the GPU can find the driver too, as a device plugin must.
        let own = lists
            .files
            .iter()
            .map(|path| path.to_string_lossy().into_owned());
        let own = own.chain([TEGRA_RELEASE.to_owned()]);
        lists.rows.extend(own.map(|path| Row {
            kind: Kind::File,
            path,
        }));
        let mut tree = Tree {
            root: &place.root,
            fingerprint,
        };
        let prefixes = search::inside(place.root.path(), &search.library_directories);
        let mut files = files::collect(&mut tree, &lists.rows, &prefixes).map_err(|error| {
            match error.kind() {
                ErrorKind::InvalidData => {
                    Problem::invalid(format!("{origin}: {error}"), "narrow their wildcards")
                }
                _ => problem(error),
            }
        })?;
        let unused = match has_open_driver {
            true => LIBRARIES_FOR_NVGPU,
            false => LIBRARIES_FOR_OPEN_DRIVER,
        };
        files.retain(|file| !file.path.starts_with(unused));
        let node_patterns = lists.node_patterns();
        let hides_nodes =
            |file: &mut DriverFile| node_patterns.iter().any(|it| it.starts_with(&file.path));
        lists
            .flaws
            .extend(files.extract_if(.., hides_nodes).map(|directory| {
            let cause = format!(
                "{origin}: {} is left out, since no device node in a mounted directory would open",
                directory.path.display()
            );
            Problem::invalid(
                cause,
                "remove that `dir` row, and name the nodes in `dev` rows",
            )
        }));

        let Some(cuda) = files.iter().find(|file| file.is_libcuda()) else {
            let why = lists.flaws.first().map(|flaw| format!(" ({})", flaw.cause));
            return Err(unavailable(
                format!(
                    "{origin} list no libcuda that exists{}",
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
            node_patterns,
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

    pub(crate) fn describe(
        &self,
        search: &Search,
        mut fingerprint: Fingerprint,
        worker: &mut Worker,
    ) -> Result<Discovery> {
        let (place, deadline) = (&self.place, Instant::now() + search.settings.timeout);
        let mut nodes = Nodes::new(&place.roots, &place.host, search.prepare).map_err(problem)?;
        let mut warnings = Vec::from_iter(self.flaws.iter().map(Problem::to_string));
        let mut driver = Driver {
            files: self.files.clone(),
            loader_path: self.loader_path.clone(),
            ..joint::driver(Platform::Tegra, place, self.version.clone())
        };
        let mut given = Vec::new();
        let gpus = match &self.kernel_driver {
            KernelDriver::Nvgpu { has_nvml, .. } => {
                // The GPU's identity does not depend on this answer, so containers start without it.
                let gpu = worker
                    .ask(DescribeByCuda, deadline)
                    .unwrap_or_else(|problem| CudaGpu {
                        failure: Some(problem.cause),
                        ..CudaGpu::default()
                    });
                driver.fault = (gpu.failure.as_ref()).map(|cause| {
                    let remedy = format!(
                        "run as root or in the group video; if that does not help, {ASK_THE_KERNEL}"
                    );
                    unavailable(format!("CUDA cannot describe the GPU: {cause}"), &remedy)
                });
                warnings.extend(driver.fault.iter().map(Problem::to_string));
                let is_orin = gpu.name.as_ref().is_some_and(|name| name.contains("Orin"));
                let for_orin = search.settings.csv.compat_directory.clone();
                // JetPack has had forward compatibility for containers since it has had NVML.
                driver.compat_directory = (*has_nvml && is_orin)
                    .then(|| for_orin.unwrap_or(ORIN_COMPAT_DIRECTORY.into()));
                driver.cuda_version = gpu.cuda_version;
                vec![Gpu {
                    uuid: TEGRA_ID.to_owned(),
                    alias: gpu.uuid,
                    pci_bus_id: INTEGRATED.to_owned(),
                    name: gpu.name.unwrap_or("Tegra".to_owned()),
                    compute_capability: gpu.compute_capability,
                    ..Gpu::default()
                }]
            }
            KernelDriver::Open { nvml } => {
                // NVML opens the device nodes, so they are made first.
                given = nodes.control().map_err(problem)?;
                for (_, minor) in gpu_minors(worker.ask(ListKernelGpus::default(), deadline)?)? {
                    given.extend(nodes.gpu(minor).map_err(problem)?);
                }
                let (cuda_version, gpus) = joint::ask_nvml(worker, deadline, ASK_THE_KERNEL)?;
                // The lists have the nodes of the board's own GPU, and not those of a discrete one.
                given.retain(|_| gpus.len() > 1);
                driver.cuda_version = cuda_version;
                driver.nvml = Some(nvml.clone());
                driver.compat_directory = Some(CUDA_COMPAT_DIRECTORY.into());
                gpus
            }
        };
        // `nvgpu` makes most of its nodes when the GPU is first used, so they are listed last.
        given.extend(
            self.listed_nodes(&mut nodes, &mut fingerprint)
                .map_err(problem)?,
        );
        given.sort_by(|one, other| one.path.cmp(&other.path));
        given.dedup();
        let at = given
            .iter()
            .position(|node| node.path == Path::new(TEGRA_NODE));
        let has_gpu = given
            .iter()
            .any(|node| self.kernel_driver.has_gpu_at(&node.path));
        let node = given.remove(at.filter(|_| has_gpu).ok_or_else(|| {
            unavailable(
                format!("{TEGRA_NODE} or the GPU's own device nodes are missing, or in no CSV file"),
                "restore the `dev` rows by reinstalling the package nvidia-l4t-init; if they are there, see `dmesg`",
            )
        })?);
        warnings.extend(nodes.finish(&mut fingerprint));
        Ok(Discovery {
            inventory: joint::inventory(driver, gpus, &node, &given),
            fingerprint,
            warnings,
        })
    }

    fn listed_nodes(
        &self,
        nodes: &mut Nodes,
        fingerprint: &mut Fingerprint,
    ) -> io::Result<Vec<Node>> {
        let root = &Root::open(&self.place.roots.dev_root)?;
        let (mut tree, mut found) = (Tree { root, fingerprint }, Vec::new());
        for pattern in &self.node_patterns {
            for path in files::expand(&mut tree, pattern)? {
                found.extend(nodes.foreign(path)?);
            }
        }
        Ok(found)
    }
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
