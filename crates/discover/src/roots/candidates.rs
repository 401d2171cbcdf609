//! The roots to try, in order, and the dev root that goes with each.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};

use gpukit_linux::host::Host;
use gpukit_model::inventory::{DriverSettings, Roots};
use gpukit_node::devices::JOINT_NODES;
use gpukit_node::fingerprint::{Aspect, Fingerprint};
use gpukit_node::{devices, lookup};
use serde::Serialize;

use crate::driver_ready::{self, DriverReady};

/// Where the GPU Operator mounts its driver container.
pub const OPERATOR_ROOT: &str = "/run/nvidia/driver";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Origin {
    Configured,
    Host,
    DriverReady,
    /// The GPU Operator's usual place.
    Operator,
}

#[derive(Debug)]
pub(crate) struct Candidate {
    pub(crate) host: Host,
    pub(crate) origin: Origin,
    pub(crate) is_driver_container: bool,
    /// On the host.
    root: PathBuf,
    dev_root: Option<PathBuf>,
}

pub(crate) fn list(
    settings: &DriverSettings,
    fingerprint: &mut Fingerprint,
) -> io::Result<Vec<Candidate>> {
    let mut candidates = Vec::new();
    let hosts = Host::candidates();
    for host in &hosts {
        // Its identity is watched and not its content, which only root can read: other users check
        // the cached inventory too.
        fingerprint.watch(Aspect::Identity, host.seen(driver_ready::PATH));
        let ready = DriverReady::read(host)?;
        let named = ready.roots.iter().map(|root| canonical(host, root));
        let named = named.collect::<io::Result<Vec<_>>>()?;
        let operator_root = canonical(host, Path::new(OPERATOR_ROOT))?;
        let mut roots = match &settings.root {
            Some(root) => vec![(Origin::Configured, canonical(host, &host.on_host(root))?)],
            None => vec![(Origin::Host, "/".into())],
        };
        if settings.root.is_none() {
            roots.extend(named.iter().map(|root| (Origin::DriverReady, root.clone())));
            roots.push((Origin::Operator, operator_root.clone()));
        }
        for (origin, root) in roots {
            let is_named = root != Path::new("/") && named.contains(&root);
            let dev_root = settings.dev_root.as_deref().map(|path| host.on_host(path));
            let dev_root = dev_root.or(ready.dev_root.clone().filter(|_| is_named));
            candidates.push(Candidate {
                host: host.clone(),
                origin,
                is_driver_container: is_named
                    || root == operator_root
                    || (origin == Origin::Configured && settings.driver_container),
                dev_root: dev_root.map(|path| canonical(host, &path)).transpose()?,
                root,
            });
        }
    }
    // Inside a container, `/` holds at most what a runtime mounted there, so it comes last.
    if hosts.first().is_some_and(|host| !host.is_here()) {
        candidates
            .sort_by_key(|candidate| candidate.host.is_here() && candidate.origin == Origin::Host);
    }
    let mut seen = HashSet::new();
    candidates.retain(|candidate| seen.insert(candidate.seen()));
    // A root that appears later may outrank the one that wins now. `/` itself is always there.
    for candidate in candidates
        .iter()
        .filter(|candidate| candidate.root != Path::new("/"))
    {
        fingerprint.watch(Aspect::Identity, candidate.seen());
    }
    Ok(candidates)
}

impl Candidate {
    pub(crate) fn seen(&self) -> PathBuf {
        self.host.seen(&self.root)
    }

    pub(crate) fn roots(&self) -> io::Result<Roots> {
        let has_nodes = |root: &Path| {
            let mut paths = ["/dev/nvidiactl"].into_iter().chain(JOINT_NODES);
            let found = paths.find_map(|path| devices::existing(root, path).transpose());
            found.transpose().map(|node| node.is_some())
        };
        let dev_root_on_host = match &self.dev_root {
            Some(dev_root) => dev_root.clone(),
            None if has_nodes(&self.seen())? => self.root.clone(),
            // A root that a user named may hold nodes other than the GPUs'.
            None if self.origin == Origin::Configured
                && lookup::metadata(self.seen().join("dev"))?.is_some_and(|dev| dev.is_dir())
                && !has_nodes(&self.host.view)? =>
            {
                self.root.clone()
            }
            None => "/".into(),
        };
        let mut dev_root = self.host.seen(&dev_root_on_host);
        // If the host's root was not mounted recursively, its /dev is empty.
        if dev_root == self.host.view && !has_nodes(&dev_root)? && has_nodes(Path::new("/"))? {
            dev_root = "/".into();
        }
        Ok(Roots {
            root: self.seen(),
            dev_root,
            root_on_host: self.root.clone(),
            dev_root_on_host,
        })
    }
}

/// A path of the host with its links resolved, if it exists. A failed lookup is an error.
fn canonical(host: &Host, path: &Path) -> io::Result<PathBuf> {
    let resolved = lookup::found(host.try_resolve(path))?;
    Ok(resolved.unwrap_or_else(|| Host::normal(path)))
}
