//! Allows the GPUs in the container's device cgroup, where that is possible and needed.

use std::io;
use std::path::Path;

use gpukit_linux::cgroup::{CharDevice, DeviceCgroup};
use gpukit_linux::namespace::we_are_in_a_user_namespace;
use gpukit_model::edits::Edits;
use gpukit_model::{Problem, Remedy, Result};
use gpukit_node::devices::{self, CHAR_LINKS};

use crate::log::Log;

const REMEDY: &str = "use --runtime=nvidia or a CDI device, for which the runtime sets the rules; \
                      or, if devices are not restricted here, switch on no-cgroups";

/// The cgroup in which the container's device rules can be changed, if there is one.
pub(crate) fn own_cgroup(pid: Option<u32>) -> io::Result<Option<DeviceCgroup>> {
    // Only the host's root can set device rules, so a rootless engine has set none either.
    if !rustix::process::geteuid().is_root() || we_are_in_a_user_namespace() {
        return Ok(None);
    }
    // A container without a cgroup of its own is in the engine's, which must stay as it is.
    Ok(DeviceCgroup::of(pid)?.filter(|cgroup| pid.is_none() || !cgroup.is_ours_too))
}

pub(super) fn allow(pid: Option<u32>, edits: &Edits, log: &Log) -> Result<()> {
    let Some(cgroup) = own_cgroup(pid).remedy(REMEDY)? else {
        log.debug("the container is rootless, or has no device cgroup of its own");
        return Ok(());
    };
    let rules = edits.device_rules.iter();
    let mut numbers = Vec::from_iter(rules.map(|&(major, minor)| CharDevice { major, minor }));
    for node in &edits.device_nodes {
        let (Some(major), Some(minor)) = (node.major, node.minor) else {
            continue;
        };
        // systemd before 240 finds a device only through this link.
        let links = Path::new(CHAR_LINKS);
        if let Err(error) = devices::link_by_number(links, major, minor, node.source()) {
            log.debug(error);
        }
        numbers.push(CharDevice { major, minor });
    }
    log.debug(format_args!("allowing {numbers:?} in {cgroup:?}"));
    if let Err(error) = cgroup.allow(&numbers).remedy(REMEDY)? {
        let problem = Problem::io(&error, "use --runtime=nvidia or a CDI device");
        log.warn(problem.within("`systemctl daemon-reload` may take this container's GPUs away"));
    }
    Ok(())
}
