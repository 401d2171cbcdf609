//! Puts a plan into a container whose config is final: its mounts are made, and its root is not
//! switched yet. This serves Docker's `--gpus` and `nvidia-container-cli configure`.

pub(crate) mod access;
mod files;

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use gpukit_linux::bind::{Mounter, Source};
use gpukit_linux::namespace::Namespaces;
use gpukit_linux::{Context, Root};
use gpukit_model::plan::Plan;
use gpukit_model::{Problem, Remedy, Result};
use gpukit_node::kernel::PROC_GPUS;

use crate::log::Log;
use crate::rootfs::{self, Container};

#[derive(Debug)]
pub struct Target {
    /// A process of the container. With none, this process is in the container's namespaces.
    pub pid: Option<u32>,
    /// Absolute.
    pub rootfs: PathBuf,
    /// The user and group that get those device nodes that the host gives to no group.
    pub user: (u32, u32),
    pub device_rules: bool,
    pub device_nodes: bool,
}

/// The host's files, by their path there.
type Sources = HashMap<PathBuf, Source>;

/// This leaves the process in the container's namespaces, so it must have one thread, and nothing
/// left to do on the host. A running process cannot be given the plan's variables and groups.
pub fn apply(mut plan: Plan, target: &Target, log: &Log) -> Result<()> {
    plan.edits.tidy();
    let not_in_time = "call this as root or as the container's owner, while the container is \
                       being created and before its root is switched";
    let mut namespaces = Namespaces::of(target.pid).remedy(not_in_time)?;
    let nodes = plan.edits.device_nodes.iter().map(|node| node.source());
    let mounts = plan.edits.mounts.iter().map(|mount| &*mount.host_path);
    let on_host = (nodes.filter(|_| target.device_nodes).chain(mounts))
        .map(|path| Ok((path.to_owned(), rustix::fs::stat(path).cannot("use", path)?)))
        .collect::<io::Result<Vec<_>>>()
        .remedy("run `gpukit info` as root to check the driver")?;
    if target.device_rules {
        access::allow(target.pid, &plan.edits, log)?;
    }

    log.open_recent();
    namespaces.enter_mounts().remedy(not_in_time)?;
    let root = Root::open_image(&target.rootfs).remedy(not_in_time)?;
    let sources = (on_host.into_iter())
        .map(|(path, seen)| Source::open(&path, &seen).map(|source| (path, source)))
        .collect::<io::Result<Sources>>()
        .remedy(not_in_time)?;
    namespaces.become_root_inside().remedy(not_in_time)?;

    let container = Container::new(&root, log)?;
    let mounter = Mounter::new(&container.writer);
    files::mount_all(&mut plan, &sources, &mounter, log)?;
    for node in (plan.edits.device_nodes.iter()).filter(|_| target.device_nodes) {
        let owner = (target.user.0, node.gid.unwrap_or(target.user.1));
        (mounter.add_node(&sources[node.source()], &node.path, owner, node.file_mode))
            .remedy("give the container a writable /dev of its own")?;
    }
    let is_chosen = |name: &_| plan.bus_ids.iter().any(|id| name == id.as_str());
    if let Err(error) = mounter.show_only(Path::new(PROC_GPUS), is_chosen) {
        let problem = Problem::io(&error, "give the container a /proc of its own");
        log.warn(problem.within("the container will see GPUs that it cannot open"));
    }
    plan.rootfs.links.sort_unstable();
    plan.rootfs.links.dedup();
    rootfs::apply(&container, &plan.rootfs)
}
