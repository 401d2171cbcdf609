//! What a process's root and mounts show of the GPUs of a container that has no record.

use std::io::{self, ErrorKind};
use std::path::Path;

use gpukit_linux::host::Host;
use gpukit_linux::process::Proc;
use gpukit_linux::{Root, mount_table};
use gpukit_model::request::VISIBLE_DEVICES;
use gpukit_node::gpu_nodes::GpuNodes;

use crate::cgroups;

/// Room for the UUIDs of hundreds of devices, within the size of a record.
const MAX_REQUEST: usize = 16 << 10;

/// `None` also for a process that this one may not look into.
pub(crate) fn if_allowed<T>(result: io::Result<Option<T>>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(None),
        result => result,
    }
}

/// NVIDIA's hook leaves the request in the container's environment.
pub(crate) fn request(proc: &Proc, pid: u32) -> io::Result<Option<String>> {
    let environment = if_allowed(proc.read(pid, "environ"))?.unwrap_or_default();
    let mut entries = environment.split('\0');
    let list = entries.find_map(|entry| entry.strip_prefix(VISIBLE_DEVICES)?.strip_prefix('='));
    Ok(list
        .filter(|list| list.len() <= MAX_REQUEST)
        .map(str::to_owned))
}

/// The device and inode of the host's `/`, and the device of its `/dev`.
#[derive(Clone, Copy)]
pub(crate) struct HostFiles {
    root: (u64, u64),
    dev: u64,
}

impl HostFiles {
    pub(crate) fn of(host: &Host) -> io::Result<Self> {
        let root = Root::open(host.seen("/"))?;
        Ok(Self {
            root: identity(&root)?,
            dev: root.find("/dev")?.stat.st_dev,
        })
    }

    /// The nodes in the root that these processes share. `None` if it is the host's own, or they have ended.
    pub(crate) fn nodes_in_root(self, proc: &Proc, pids: &[u32]) -> io::Result<Option<GpuNodes>> {
        for pid in pids {
            let root = match Root::open(proc.path(*pid, "root")) {
                Err(_) if proc.process(*pid)?.is_none() => continue,
                // A process that is ending has no root, and is no zombie yet.
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                root => root?,
            };
            // A container that is starting still has the host's root. So has a service with a
            // private /tmp, and one with a root of its own may have the host's /dev.
            let shares_dev = root
                .find("/dev")
                .is_ok_and(|dev| dev.stat.st_dev == self.dev);
            if shares_dev && (identity(&root)? == self.root || id_in_cgroups(proc, *pid)?.is_none())
            {
                break;
            }
            let nodes = match GpuNodes::in_root(&root) {
                Err(error) if error.kind() == ErrorKind::PermissionDenied => return Err(error),
                // A container decides what its /dev holds, so only a fault of the host is an error.
                nodes => nodes.unwrap_or_default(),
            };
            return root.check_reads().map(|()| Some(nodes));
        }
        Ok(None)
    }
}

fn identity(root: &Root) -> io::Result<(u64, u64)> {
    root.find("/")
        .map(|entry| (entry.stat.st_dev, entry.stat.st_ino))
}

/// What every user may read of a process.
pub(crate) struct Mounts {
    /// The first mount's id, which the processes of one mount namespace have in common.
    pub(crate) first: String,
    /// A rootless engine mounts each node, and so does NVIDIA's hook.
    pub(crate) nodes: GpuNodes,
    pub(crate) has_driver: bool,
}

impl Mounts {
    pub(crate) fn of(proc: &Proc, pid: u32) -> io::Result<Self> {
        let table = proc.read(pid, "mountinfo")?.unwrap_or_default();
        let mounts = Vec::from_iter(table.lines().filter_map(mount_table::parse));
        let points = || mounts.iter().map(|mount| Path::new(&mount.point));
        // A container that is starting has its mounts beneath its future root, and no record yet.
        let inner_roots = points()
            .filter(|point| point.ends_with("proc"))
            .filter_map(Path::parent);
        let inner_roots = Vec::from_iter(inner_roots.filter(|root| *root != Path::new("/")));
        let is_driver = |point: &Path| {
            point.to_string_lossy().contains("/libcuda.so")
                && !inner_roots.iter().any(|root| point.starts_with(root))
        };
        Ok(Self {
            first: table.split(' ').next().unwrap_or_default().to_owned(),
            nodes: GpuNodes::among(points()),
            has_driver: points().any(is_driver),
        })
    }
}

pub(crate) fn id_in_cgroups(proc: &Proc, pid: u32) -> io::Result<Option<String>> {
    let cgroups = proc.read(pid, "cgroup")?;
    Ok(cgroups.and_then(|cgroups| cgroups::container_id(&cgroups).map(str::to_owned)))
}
