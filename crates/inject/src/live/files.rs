//! Mounts the driver's files, moving those whose place is blocked.

use std::collections::HashSet;
use std::io;

use gpukit_linux::bind::Mounter;
use gpukit_model::edits::Mount;
use gpukit_model::plan::Plan;
use gpukit_model::{Remedy, Result};
use rustix::mount::MountFlags;

use super::Sources;
use crate::log::Log;
use crate::oci::{Place, fit_by};

pub(super) fn mount_all(
    plan: &mut Plan,
    sources: &Sources,
    mounter: &Mounter<'_>,
    log: &Log,
) -> Result<()> {
    let mut done = HashSet::new();
    let mut failure: Option<io::Error> = None;
    // Here we can try each mount, which tells more surely than the OCI config whether its place is
    // free.
    let mut place = |mount: &Mount| {
        if done.contains(&mount.container_path) {
            return Place::Free;
        }
        let source = &sources[&mount.host_path];
        match mounter.mount_point(source, &mount.container_path) {
            Ok(Some(point)) => {
                log.debug(format_args!("mounting {}", point.path.display()));
                let bound = mounter.bind(source, &point, flags(mount));
                failure = failure.take().or(bound.err());
            }
            Ok(None) => {}
            Err(error) => {
                log.debug(error);
                return Place::Blocked;
            }
        }
        done.insert(mount.container_path.clone());
        Place::Free
    };
    let mut warnings = Vec::new();
    for directory in fit_by(plan, &mut place, &mut warnings) {
        warnings.push(format!(
            "the driver's programs are in {}, since they cannot be mounted in their own directory",
            directory.display()
        ));
    }
    // The libraries of a directory move together, so some have a new place to be mounted at.
    for mount in &plan.edits.mounts {
        if place(mount) == Place::Blocked {
            warnings.push(format!("leaving out {}", mount.container_path.display()));
        }
    }
    warnings.iter().for_each(|warning| log.warn(warning));
    (failure.map_or(Ok(()), Err))
        .remedy("let this program mount in the container; see the log of AppArmor or SELinux")
}

fn flags(mount: &Mount) -> MountFlags {
    let mut flags = MountFlags::NOSUID | MountFlags::NODEV;
    flags.set(MountFlags::RDONLY, mount.has_option("ro"));
    flags.set(MountFlags::NOEXEC, mount.has_option("noexec"));
    flags
}
