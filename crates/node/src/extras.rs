//! Sockets and device nodes that come and go while the driver stays loaded. They are not in the
//! inventory, and are looked up at each start.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gpukit_linux::root::Entry;
use gpukit_linux::{Context, Root};
use gpukit_model::capability::Capabilities;
use gpukit_model::edits::Mount;
use gpukit_model::inventory::{Node, Roots};
use gpukit_model::plan::{Plan, PlanOptions};
use gpukit_model::request::Extra;
use gpukit_model::version::parse_number;
use gpukit_model::{ErrorKind, Problem, Remedy, Result, beneath};
use rustix::fs::FileType;
use rustix::process::geteuid;

use crate::kernel::{Majors, Params};
use crate::{devices, lookup};

pub const IMEX_DIRECTORY: &str = "/dev/nvidia-caps-imex-channels";
pub const CAPS_DIRECTORY: &str = "/dev/nvidia-caps";
const MPS_PIPES: &str = "/tmp/nvidia-mps";
/// A channel's number is its minor, which has 20 bits.
const IMEX_CHANNEL_LIMIT: u32 = 1 << 20;

/// The sockets of the persistence daemon and the fabric manager, and the pipes of MPS.
pub fn add_sockets(plan: &mut Plan, roots: &Roots, options: &PlanOptions) -> Result<()> {
    if options.sockets {
        for (entry, path) in sockets(roots, options.capabilities).map_err(lookup::problem)? {
            let source = roots.file_on_host(&entry.path);
            plan.edits.mounts.push(Mount::socket(source, path));
        }
    }
    Ok(())
}

/// Each with its path in the container.
fn sockets(roots: &Roots, capabilities: Capabilities) -> io::Result<Vec<(Entry, PathBuf)>> {
    let mut found = Vec::new();
    let Some(root) = lookup::found(Root::open(&roots.root))? else {
        return Ok(found);
    };
    if capabilities.overlaps(Capabilities::UTILITY) {
        for daemon in ["nvidia-persistenced", "nvidia-fabricmanager"] {
            for path in ["/run", "/var/run"].map(|run| Path::new(run).join(daemon).join("socket")) {
                if let Some(entry) = lookup::found(root.find(&path))? {
                    let is_socket = entry.file_type() == FileType::Socket;
                    found.extend(is_socket.then_some((entry, path)));
                    break;
                }
            }
        }
    }
    if capabilities.overlaps(Capabilities::COMPUTE) {
        // This mount is writable, and any user can put a link in /tmp, or replace a directory of
        // theirs by one after we have checked. So it must belong to root or to us.
        let pipes = beneath(&roots.root, MPS_PIPES);
        let file = lookup::found(pipes.symlink_metadata().cannot("look at", &pipes))?;
        if file
            .is_some_and(|file| !file.is_symlink() && [0, geteuid().as_raw()].contains(&file.uid()))
        {
            let entry = lookup::found(root.find(MPS_PIPES))?;
            found.extend(entry.map(|entry| (entry, MPS_PIPES.into())));
        }
    }
    Ok(found)
}

/// Adds nothing where the node has no such device.
pub fn add_extra(
    plan: &mut Plan,
    extra: Extra,
    roots: &Roots,
    options: &PlanOptions,
) -> Result<()> {
    let places: &[_] = match extra {
        Extra::Gds => &[("/dev", "nvidia-fs")],
        Extra::Mofed => &[
            ("/dev/infiniband", "uverbs"),
            ("/dev/infiniband", "rdma_cm"),
        ],
        Extra::Nvswitch => &[("/dev", "nvidia-nvswitch")],
        Extra::Gdrcopy => &[("/dev", "gdrdrv")],
    };
    let nodes = nodes_in(&roots.dev_root, places)?;
    plan.add_nodes(roots, &nodes, options);
    if extra == Extra::Gds && !nodes.is_empty() {
        for path in ["/run/udev", "/etc/cufile.json"] {
            let entry = Root::open(&roots.root).and_then(|root| root.find(path));
            if let Some(entry) = lookup::found(entry).map_err(lookup::problem)? {
                let source = roots.file_on_host(&entry.path);
                plan.edits
                    .mounts
                    .push(Mount::read_only(source, path.into()));
            }
        }
    }
    Ok(())
}

/// Each place is a directory and the start of a name.
fn nodes_in(dev_root: &Path, places: &[(&str, &str)]) -> Result<Vec<Node>> {
    let mut nodes = Vec::new();
    for (directory, prefix) in places {
        nodes.extend(devices::matching(dev_root, directory, prefix).map_err(lookup::problem)?);
    }
    Ok(nodes)
}

/// The node of an IMEX channel. With `create`, a missing one is made if the driver allows that.
pub fn imex_channel(dev_root: &Path, channel: &str, create: bool) -> Result<Node> {
    let number = parse_number(channel).filter(|number| *number < IMEX_CHANNEL_LIMIT);
    let minor = number.ok_or_else(|| {
        let remedy = format!("give a number below {IMEX_CHANNEL_LIMIT}");
        Problem::invalid(format!("{channel:?} is not an IMEX channel"), remedy)
    })?;
    let path = format!("{IMEX_DIRECTORY}/channel{minor}");
    let remedy = format!("make it with `nvidia-modprobe -i {minor}:1`");
    if let Some(node) = devices::existing(dev_root, &path).map_err(lookup::problem)? {
        return Ok(node);
    }
    let majors = Majors::read().map_err(lookup::problem)?;
    let params = Params::read().map_err(lookup::problem)?;
    let may_create = create && params.allow_making_nodes();
    let Some(major) = (majors.get("nvidia-caps-imex-channels")).filter(|_| may_create) else {
        let cause = format!("{} does not exist", beneath(dev_root, path).display());
        return Err(Problem::new(cause, remedy).with_kind(ErrorKind::NotFound));
    };
    let wanted = Node {
        path: path.into(),
        major,
        minor,
        mode: 0o666,
        gid: 0,
    };
    devices::ensure(dev_root, &wanted).remedy(remedy)
}

/// Every node of the driver but those of GDS and the switches, for containers that manage GPUs.
pub fn management_nodes(dev_root: &Path) -> Result<Vec<Node>> {
    let places = [
        ("/dev", "nvidia"),
        (CAPS_DIRECTORY, "nvidia-cap"),
        (IMEX_DIRECTORY, "channel"),
    ];
    let mut nodes = nodes_in(dev_root, &places)?;
    let others = [
        "/dev/nvidia-fs",
        "/dev/nvidia-nvswitch",
        "/dev/nvidia-nvlink",
    ];
    nodes.retain(|node| {
        !others
            .iter()
            .any(|prefix| node.path.to_string_lossy().starts_with(prefix))
    });
    Ok(nodes)
}

/// The numbers of every MIG instance that these GPUs can come to have. A container that makes an
/// instance must be able to open it, and the driver's libraries make its node.
pub fn possible_mig_devices(gpu_minors: &[u32]) -> Result<Vec<(u32, u32)>> {
    let majors = crate::kernel::Majors::read().map_err(lookup::problem)?;
    let minors = crate::kernel::MigMinors::read().map_err(lookup::problem)?;
    let prefixes = Vec::from_iter(gpu_minors.iter().map(|minor| format!("gpu{minor}/")));
    let own = (minors.all()).filter(|(name, _)| prefixes.iter().any(|gpu| name.starts_with(gpu)));
    Ok(own
        .filter_map(|(_, minor)| Some((majors.get("nvidia-caps")?, minor)))
        .collect())
}
