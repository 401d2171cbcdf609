//! Has the driver enforce a container's limits on GPU memory, or says why it cannot.

use std::path::PathBuf;
use std::time::Duration;

use gpukit_linux::cgroup;
use gpukit_linux::host::Host;
use gpukit_linux::namespace::we_are_in_a_user_namespace;
use gpukit_model::inventory::DriverSettings;
use gpukit_model::memory::{MemoryLimits, check_driver};
use gpukit_model::{ErrorKind, Problem, Remedy, Result};
use gpukit_node::gpu_nodes::GpuNodes;
use gpukit_node::{kernel, platform};
use serde::{Deserialize, Serialize};

use crate::helper;

/// The subcommand of `gpukit` that takes a [`Limiting`] as JSON and prints a `Result<()>`.
pub const LIMIT_COMMAND: &str = "limit-memory-for-runtime";
const GRACE: Duration = Duration::from_secs(10);

#[derive(Debug, Serialize, Deserialize)]
pub struct Limiting {
    pub settings: DriverSettings,
    pub limits: MemoryLimits,
    pub cgroup: PathBuf,
    /// The container's.
    pub nodes: GpuNodes,
    /// If there are any, only these GPUs are limited.
    pub uuids: Vec<String>,
}

fn unsupported(cause: &str, remedy: &str) -> Problem {
    Problem::new(cause, format!("{remedy}, or do without the limit"))
        .with_kind(ErrorKind::Unsupported)
}

/// NVIDIA supports the limits only there. With both versions mounted, they might be set and not hold.
pub fn check_cgroups(host: &Host) -> Result<()> {
    match cgroup::is_unified(host) {
        true => Ok(()),
        false => Err(unsupported(
            "it needs cgroup v2, and this node has v1",
            "boot with systemd.unified_cgroup_hierarchy=1",
        )),
    }
}

/// What can be told before the container has a process.
pub fn check_node(limits: &MemoryLimits) -> Result<()> {
    let check = || {
        let version = kernel::module_version().remedy("check that /sys is mounted")?;
        let is_recent = version.as_ref().is_some_and(|it| check_driver(it).is_ok());
        if !is_recent && platform::is_wsl2_or_tegra().remedy("check that /sys is mounted")? {
            return Err(unsupported(
                "it is not available on WSL2 or Jetson",
                "use another node",
            ));
        }
        version.as_ref().map_or(Ok(()), check_driver)?;
        check_cgroups(&Host::here())?;
        match rustix::process::geteuid().is_root() && !we_are_in_a_user_namespace() {
            true => Ok(()),
            false => Err(unsupported(
                "it needs root, and this engine is rootless",
                "use root's engine",
            )),
        }
    };
    check().map_err(|problem| limits.refusal(problem))
}

/// `pid` is the container's first process. `uuids` and `nodes` are as in [`Limiting`].
pub fn enforce(
    limits: MemoryLimits,
    pid: Option<u32>,
    nodes: GpuNodes,
    uuids: Vec<String>,
    settings: DriverSettings,
) -> Result<()> {
    if nodes.is_empty() && uuids.is_empty() {
        return Ok(());
    }
    check_node(&limits)?;
    let ask = || {
        let cgroup = pid
            .map(cgroup::own_directory)
            .transpose()
            .remedy("mount cgroup v2 at /sys/fs/cgroup")?;
        let shared = || {
            unsupported(
                "it needs a cgroup of the container's own on the host",
                "use a runtime such as runc",
            )
        };
        let (cgroup, timeout) = (
            cgroup.flatten().ok_or_else(shared)?,
            2 * settings.timeout + GRACE,
        );
        let limiting = Limiting {
            settings,
            limits: limits.clone(),
            cgroup,
            nodes,
            uuids,
        };
        helper::ask::<Result<()>>(
            LIMIT_COMMAND,
            &limiting,
            timeout,
            "see whether `gpukit info` answers",
        )?
    };
    ask().map_err(|problem| limits.refusal(problem))
}
