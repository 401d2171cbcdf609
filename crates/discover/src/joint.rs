//! What the inventories of WSL2 and Jetson have in common: GPUs that share their device nodes.

use std::path::PathBuf;
use std::time::Instant;

use gpukit_model::capability::Capabilities;
use gpukit_model::inventory::{Driver, DriverFile, FileKind, Gpu, Inventory, Node};
use gpukit_model::platform::Platform;
use gpukit_model::{ErrorKind, Problem, Result, Version};
use gpukit_nvml::{ListGpus, Worker};

use crate::platform::Place;

pub(crate) fn unavailable(cause: impl std::fmt::Display, remedy: &str) -> Problem {
    Problem::new(cause, remedy).with_kind(ErrorKind::DriverUnavailable)
}

/// A file at its own path. Which of these files a program needs is not known, so no capability
/// leaves one out.
pub(crate) fn file(kind: FileKind, path: PathBuf) -> DriverFile {
    DriverFile {
        kind,
        source: path.clone(),
        path,
        capabilities: Capabilities::ALL,
        links: Vec::new(),
    }
}

/// A driver with no files yet.
pub(crate) fn driver(platform: Platform, place: &Place, version: Version) -> Driver {
    Driver {
        platform,
        version,
        cuda_version: None,
        roots: place.roots.clone(),
        files: Vec::new(),
        nvml: None,
        fault: None,
        loader_path: Vec::new(),
        compat_directory: None,
        control_nodes: Vec::new(),
        mig_config_node: None,
        mig_monitor_node: None,
    }
}

/// The CUDA version, and the GPUs without their device nodes. A GPU that does not answer is an
/// error, since a container could not be kept from it. `remedy` is for that.
pub(crate) fn ask_nvml(
    worker: &mut Worker,
    deadline: Instant,
    remedy: &str,
) -> Result<(Option<Version>, Vec<Gpu>)> {
    let list = worker.ask(ListGpus, deadline)?;
    if let Some(lost) = list.lost.first() {
        let cause = format!("GPU {} does not answer: {}", lost.index, lost.reason);
        return Err(unavailable(cause, remedy));
    }
    Ok((
        list.cuda_version,
        list.gpus.into_iter().map(|it| it.gpu).collect(),
    ))
}

/// The nodes are the GPUs' and not control nodes, so that a container that asks for `none` has none.
pub(crate) fn inventory(
    driver: Driver,
    mut gpus: Vec<Gpu>,
    node: &Node,
    others: &[Node],
) -> Inventory {
    for gpu in &mut gpus {
        (gpu.node, gpu.other_nodes) = (node.clone(), others.to_vec());
    }
    Inventory {
        driver,
        gpus,
        lost_gpus: Vec::new(),
        withheld_gpus: Vec::new(),
    }
}
