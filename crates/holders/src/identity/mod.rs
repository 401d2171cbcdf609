//! What a container is called, and what it runs. No engine has to answer for this, so it also works
//! while one is starting a container or is down.
//!
//! Nothing is decided by a name. So a file that cannot be read only leaves a value out.

mod bundle;
mod docker;
mod podman;
mod runtime;

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::time::{Duration, Instant};

use gpukit_linux::Root;
use gpukit_linux::file::MIB;
use gpukit_linux::process::{Proc, ProcessId};
use nix::unistd::{Uid, User};
use serde::de::DeserializeOwned;

use crate::containers::Container;

/// podman keeps all containers in one file, at about 1 KB each.
const MAX_SIZE: u64 = 16 * MIB;
/// An engine may not have written all of a younger container's files.
const SETTLED: Duration = Duration::from_secs(10);
/// A container can be renamed, and a read can have failed.
const REMEMBERED: Duration = Duration::from_secs(60);

/// A value that the engine does not keep, or that this user may not read, is `None`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Identity {
    pub container_id: Option<String>,
    /// In a pod, the name that the pod's spec gives the container. On the host, the program's.
    pub name: Option<String>,
    pub pod: Option<String>,
    pub namespace: Option<String>,
    pub image: Option<String>,
    /// The owner of a rootless container, or else the user that its first process runs as.
    pub user: Option<String>,
}

#[derive(Default)]
pub(crate) struct Identities {
    settled: HashMap<ProcessId, (Instant, Identity)>,
    /// These are for one search.
    young: HashMap<ProcessId, (Instant, Identity)>,
    users: HashMap<u32, String>,
    docker: docker::Listing,
    podman: podman::Stores,
    runtimes: runtime::States,
}

impl Identities {
    /// Starts a search.
    pub(crate) fn keep_only(&mut self, running: impl Iterator<Item = ProcessId>) {
        let running = HashSet::<_>::from_iter(running);
        let mut settled = std::mem::take(&mut self.settled);
        settled.retain(|process, (at, _)| running.contains(process) && at.elapsed() < REMEMBERED);
        *self = Self {
            settled,
            ..Self::default()
        };
    }

    pub(crate) fn of_container(&mut self, proc: &Proc, container: &Container) -> Identity {
        let process = container.process;
        if let Some((_, known)) = self.settled.get(&process).or(self.young.get(&process)) {
            return known.clone();
        }
        let identity = self.look_up(proc, container);
        let known = if process.age() < SETTLED {
            &mut self.young
        } else {
            &mut self.settled
        };
        known.insert(process, (Instant::now(), identity.clone()));
        identity
    }

    pub(crate) fn user_of(&mut self, proc: &Proc, pid: u32) -> Option<String> {
        let uid = proc.user(pid).ok()??;
        let name = self.users.entry(uid).or_insert_with(|| {
            let user = User::from_uid(Uid::from_raw(uid)).ok().flatten();
            user.map_or_else(|| uid.to_string(), |user| user.name)
        });
        Some(name.clone())
    }

    fn look_up(&mut self, proc: &Proc, container: &Container) -> Identity {
        let pid = container.process.pid;
        let process = proc.process(pid).ok().flatten();
        let monitor = process.as_ref().map_or(0, |process| process.parent);
        let command = proc
            .command_line(monitor)
            .ok()
            .flatten()
            .unwrap_or_default();
        let is_roots = matches!(proc.user(monitor), Ok(Some(0)));
        let mut identity = Identity {
            container_id: container.record.container_id.clone(),
            user: self.user_of(proc, if is_roots { pid } else { monitor }),
            ..Identity::default()
        };
        let id = &mut identity.container_id;
        // A path of the engine's means what it does to the monitor, which may be in another namespace.
        let root = proc.path(monitor, "root");
        if command.program().starts_with("containerd-shim") {
            // The shim runs in the bundle of its first container. A pod's others lie beside that.
            *id = id.take().or(command.option(&["-id"]).map(str::to_owned));
            let name = id
                .clone()
                .filter(|id| !id.contains('/'))
                .unwrap_or_default();
            let config = bundle::Config::read(&proc.path(monitor, "cwd/..").join(name));
            if command.option(&["-namespace"]) == Some("moby") {
                self.docker.describe(&mut identity, &config, &root);
            } else {
                config.describe(&mut identity, &bundle::CONTAINERD);
            }
        } else if command.program() == "conmon" {
            *id = id
                .take()
                .or(command.option(&["-c", "--cid"]).map(str::to_owned));
            identity.name = command.option(&["-n", "--name"]).map(str::to_owned);
            if let Some(bundle) = command.option(&["-b", "--bundle"]) {
                let bundle = gpukit_model::beneath(&root, bundle);
                self.podman.describe(&mut identity, &bundle);
                bundle::Config::read(&bundle).describe(&mut identity, &bundle::CRIO);
            }
        } else if let Some(state) = self.runtimes.of(proc, pid) {
            *id = Some(state.id);
            let config = bundle::Config::read(&state.bundle);
            config.describe(&mut identity, &bundle::CRIO);
            config.describe(&mut identity, &bundle::CONTAINERD);
        }
        if !is_roots {
            // Any user can start a process that looks like a monitor, and so pose as a pod.
            (identity.pod, identity.namespace) = (None, None);
        }
        // ctr and runc know a container by its id alone. Without either, the program must do.
        if identity.name.is_none() {
            identity.name = match &identity.container_id {
                Some(id) => Some(id.clone()).filter(|id| id.len() != 64),
                None => process.map(|process| process.name),
            };
        }
        identity
    }
}

/// Any user can pose as a monitor and so choose the path. Through a `Root` no device is opened.
fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let directory = Root::open(path.parent()?).ok()?;
    serde_json::from_slice(&directory.read(path.file_name()?, MAX_SIZE).ok()?).ok()
}
