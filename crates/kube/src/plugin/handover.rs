//! Passes a node's GPUs from one agent to the next, with no moment at which the kubelet would
//! reject a pod.
//!
//! One agent *leads*: it holds a lock, is registered, and writes the node's files. Its successor
//! stands by, and serves each resource on a *bridge*, a socket that the kubelet does not know yet.
//! When the leader is told to stop:
//!
//! 1. It registers the bridge. The kubelet now asks the successor for allocations.
//! 2. It makes a registration that fails. Kubelets that know one plugin for each resource, such as
//!    1.34, mark all devices unhealthy when any stream of that resource ends, even an old one,
//!    unless the last registration failed. Kubelets that know several ignore this step.
//! 3. It closes its sockets and frees the lock.
//! 4. The successor registers the usual socket, so that the kubelet notices its end again. The
//!    bridge stays connected, since its stream's end would count too.

use std::io::ErrorKind::TimedOut;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpukit_config::plugin::ResourceName;
use gpukit_linux::atomic;
use gpukit_linux::lock::Lock;
use gpukit_model::{Remedy, Result};

use super::server::Server;
use super::socket::{self, NEEDS_DIRECTORY};
use super::stored;
use crate::proto::device_plugin::KUBELET_SOCKET;
use crate::stamp::Stamp;

/// No resource has it in its name.
const MARK: char = '@';
/// How long another plugin may take to come back after a restart of the kubelet.
const RETURN_TIME: Duration = Duration::from_secs(15);
const DECOY: &str = "gpukit-decoy.sock";
/// A successor holds it. It has no bridge while DRA has every GPU.
const QUEUE_LOCK: &str = "successor.lock";

#[derive(Default)]
pub(super) struct Lead {
    lock: Option<Lock>,
    queue: Option<Lock>,
    is_taken: bool,
    /// Another program's plugin, and the kubelet's socket when that plugin was last seen.
    foreign: Option<(String, Option<Stamp>, Instant)>,
}

impl Lead {
    pub(super) fn is_taken(&self) -> bool {
        self.is_taken
    }

    pub(super) fn leave_queue(&mut self) {
        self.queue = None;
    }

    pub(super) fn has_successor(&self) -> bool {
        let lock = Lock::acquire(stored::path(QUEUE_LOCK), Instant::now());
        lock.is_err_and(|error| error.kind() == TimedOut)
    }

    /// Returns who is in the way. Once the lead is taken, it is kept.
    pub(super) async fn take(&mut self) -> Result<Option<String>> {
        if self.lock.is_none() {
            let directory = atomic::create_directories(stored::path(""));
            match directory.and_then(|()| Lock::acquire(stored::path("lead.lock"), Instant::now()))
            {
                Err(error) if error.kind() == TimedOut => {
                    let join = || Lock::acquire(stored::path(QUEUE_LOCK), Instant::now()).ok();
                    self.queue = self.queue.take().or_else(join);
                    return Ok(Some("another agent".into()));
                }
                lock => (self.lock, self.queue) = (Some(lock.remedy(NEEDS_DIRECTORY)?), None),
            }
        }
        if !self.is_taken {
            let kubelet = Stamp::of(Path::new(KUBELET_SOCKET));
            let kubelet_answers = socket::is_served(Path::new(KUBELET_SOCKET)).await?;
            // Any resource counts, since two names may stand for the same GPUs.
            let served = socket::served().await?;
            if let Some(other) = served.iter().find(|name| !is_bridge(name)) {
                self.foreign = Some((other.clone(), kubelet, Instant::now()));
            } else if kubelet_answers {
                // A kubelet that starts removes all sockets, and their plugins take a while to notice.
                self.foreign
                    .take_if(|(_, known, seen)| *known == kubelet || seen.elapsed() > RETURN_TIME);
            }
            if let Some((other, ..)) = &self.foreign {
                return Ok(Some(format!("the device plugin at {other}")));
            }
        }
        self.is_taken = true;
        Ok(None)
    }
}

/// Each bridge has a name of its own, as newer kubelets refuse one that is still connected.
pub(super) fn new_bridge(name: &ResourceName) -> String {
    format!(
        "nvidia-{}{MARK}{:08x}.sock",
        name.short(),
        fastrand::u32(..)
    )
}

pub(super) fn is_bridge(file_name: &str) -> bool {
    file_name.contains(MARK)
}

/// The bridges of the agents that stand by.
pub(super) struct Bridges(Vec<String>);

impl Bridges {
    pub(super) async fn find() -> Result<Self> {
        let mut served = socket::served().await?;
        served.retain(|name| is_bridge(name));
        Ok(Self(served))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn of(&self, name: &ResourceName) -> Option<&str> {
        let prefix = format!("nvidia-{}{MARK}", name.short());
        let mut names = self.0.iter().map(String::as_str);
        names.find(|bridge| bridge.starts_with(&prefix))
    }
}

/// Steps 1 and 2.
pub(super) async fn pass(
    kubelet: &Path,
    name: &ResourceName,
    bridge: &str,
    server: &Server,
) -> Result<()> {
    let _decoy = socket::listen(DECOY, name, Arc::new(server.refusing())).await?;
    socket::register(kubelet, name, bridge).await?;
    let _expected = socket::register(kubelet, name, DECOY).await;
    tracing::info!("handed {name} over to the next agent");
    Ok(())
}
