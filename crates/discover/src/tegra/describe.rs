//! The inventory of a Jetson board: its GPU, and the device nodes that the lists name.

use std::io;
use std::path::Path;
use std::time::Instant;

use gpukit_grant::cache::Discovery;
use gpukit_linux::Root;
use gpukit_model::inventory::{Driver, Gpu, Node};
use gpukit_model::platform::{INTEGRATED, Platform, TEGRA_ID, TEGRA_NODE};
use gpukit_model::rootfs::CUDA_COMPAT_DIRECTORY;
use gpukit_model::{Problem, Result};
use gpukit_node::devices::{is_gpu_node, is_joint_node};
use gpukit_node::fingerprint::Fingerprint;
use gpukit_node::lookup::problem;
use gpukit_nvml::{CudaGpu, DescribeByCuda, ListKernelGpus, Worker};

use super::{Board, KernelDriver, NVGPU_NODES, files};
use crate::joint::{self, unavailable};
use crate::nodes::{Nodes, gpu_minors};
use crate::search::Search;
use crate::tree::Tree;

const ORIN_COMPAT_DIRECTORY: &str = "/usr/local/cuda/compat_orin";
const ASK_THE_KERNEL: &str = "see `dmesg | grep -i -e nvgpu -e NVRM`, and reboot";

impl Board {
    pub(crate) fn describe(
        &self,
        search: &Search,
        mut fingerprint: Fingerprint,
        worker: &mut Worker,
    ) -> Result<Discovery> {
        let (place, deadline) = (&self.place, Instant::now() + search.settings.timeout);
        let mut nodes = Nodes::new(&place.roots, &place.host, search.prepare).map_err(problem)?;
        let mut driver = Driver {
            files: self.files.clone(),
            loader_path: self.loader_path.clone(),
            ..joint::driver(Platform::Tegra, place, self.version.clone())
        };
        let mut given = Vec::new();
        let gpus = match &self.kernel_driver {
            KernelDriver::Nvgpu { has_nvml, .. } => {
                let gpu = ask_cuda(worker, deadline, &mut driver);
                // JetPack has had forward compatibility for containers since it has had NVML.
                if *has_nvml && gpu.name.contains("Orin") {
                    let chosen = search.settings.csv.compat_directory.clone();
                    driver.compat_directory = chosen.or(Some(ORIN_COMPAT_DIRECTORY.into()));
                }
                vec![gpu]
            }
            KernelDriver::Open { nvml } => {
                // NVML opens the device nodes, so they are made first.
                let mut own = nodes.control().map_err(problem)?;
                for (_, minor) in gpu_minors(worker.ask(ListKernelGpus::default(), deadline)?)? {
                    own.extend(nodes.gpu(minor).map_err(problem)?);
                }
                let (cuda_version, gpus) = joint::ask_nvml(worker, deadline, ASK_THE_KERNEL)?;
                // The lists have the nodes of the board's own GPU, and not those of a discrete one.
                if gpus.len() > 1 {
                    given = own;
                }
                driver.cuda_version = cuda_version;
                driver.nvml = Some(nvml.clone());
                driver.compat_directory = Some(CUDA_COMPAT_DIRECTORY.into());
                gpus
            }
        };
        // `nvgpu` makes most of its nodes when the GPU is first used, so they are listed last.
        let listed = self.listed_nodes(&mut nodes, &mut fingerprint);
        given.extend(listed.map_err(problem)?);
        let node = self.take_joint_node(&mut given)?;
        let problems = self.flaws.iter().chain(&driver.fault);
        let warnings = problems
            .map(Problem::to_string)
            .chain(nodes.finish(&mut fingerprint));
        Ok(Discovery {
            warnings: warnings.collect(),
            inventory: joint::inventory(driver, gpus, &node, &given),
            fingerprint,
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

    /// Leaves each of the other nodes once. Fails if they would give a container no GPU.
    fn take_joint_node(&self, nodes: &mut Vec<Node>) -> Result<Node> {
        nodes.sort_by(|one, other| one.path.cmp(&other.path));
        nodes.dedup();
        let has_gpu = nodes
            .iter()
            .any(|Node { path, .. }| match self.kernel_driver {
                KernelDriver::Nvgpu { .. } => NVGPU_NODES.iter().any(|own| path.starts_with(own)),
                KernelDriver::Open { .. } => is_gpu_node(path) && !is_joint_node(path),
            });
        match nodes.iter().position(|it| it.path == Path::new(TEGRA_NODE)) {
            Some(at) if has_gpu => Ok(nodes.remove(at)),
            _ => Err(unavailable(
                format!(
                    "{TEGRA_NODE} or the GPU's own device nodes are missing, or in no CSV file"
                ),
                "restore the `dev` rows by reinstalling the package nvidia-l4t-init; if they are there, see `dmesg`",
            )),
        }
    }
}

/// The GPU's identity does not depend on the answer, so containers start without one.
fn ask_cuda(worker: &mut Worker, deadline: Instant, driver: &mut Driver) -> Gpu {
    let answer = worker.ask(DescribeByCuda, deadline);
    let gpu = answer.unwrap_or_else(|problem| CudaGpu {
        failure: Some(problem.cause),
        ..CudaGpu::default()
    });
    driver.cuda_version = gpu.cuda_version;
    driver.fault = gpu.failure.map(|cause| {
        let remedy =
            format!("run as root or in the group video; if that does not help, {ASK_THE_KERNEL}");
        unavailable(format!("CUDA cannot describe the GPU: {cause}"), &remedy)
    });
    Gpu {
        uuid: TEGRA_ID.to_owned(),
        alias: gpu.uuid,
        pci_bus_id: INTEGRATED.to_owned(),
        name: gpu.name.unwrap_or("Tegra".to_owned()),
        compute_capability: gpu.compute_capability,
        ..Gpu::default()
    }
}
