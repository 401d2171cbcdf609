//! The socket of one resource, and its registration with the kubelet.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpukit_linux::{Context, file};
use gpukit_model::{ErrorKind, Problem, Remedy, Result};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::offer::Offer;
use super::server::{OPTIONS, Server};
use super::stamp::Stamp;
use crate::proto;
use crate::proto::device_plugin::registration_client::RegistrationClient;
use crate::proto::device_plugin::{DIRECTORY, RegisterRequest, VERSION};
use gpukit_config::plugin::ResourceName;

const NEEDS_DIRECTORY: &str =
    "run as root on a node with a kubelet; in a pod, mount that directory from the host";
/// How long after a registration the kubelet may take to ask for the devices.
const WATCH_DEADLINE: Duration = Duration::from_secs(5);
/// The pause between closing a connection and registering again. If the kubelet notices the old
/// connection's end only after the new registration, it drops the new one.
const SETTLE: Duration = Duration::from_millis(200);
/// The least time between repeated lists, each of which costs the kubelet a synced write.
const REPEAT_PAUSE: Duration = Duration::from_secs(5);

pub(super) struct Endpoint {
    name: ResourceName,
    server: Arc<Server>,
    socket: Option<Socket>,
    /// The kubelet's socket at the last registration, and the time.
    registered: Option<(Option<Stamp>, Instant)>,
    repeated: Option<Instant>,
}

impl Endpoint {
    pub(super) fn new(name: ResourceName, offer: Offer) -> Self {
        let server = Server {
            list: watch::Sender::new(offer.list()),
            offer: watch::Sender::new(offer),
        };
        Self {
            name,
            server: Arc::new(server),
            socket: None,
            registered: None,
            repeated: None,
        }
    }

    pub(super) fn update(&self, offer: Offer) {
        if *self.server.offer.borrow() != offer {
            let list = offer.list();
            self.server.offer.send_replace(offer);
            if *self.server.list.borrow() != list {
                self.server.list.send_replace(list);
            }
        }
    }

    /// Keeps the devices in the node's capacity, but makes all of them unhealthy.
    pub(super) fn suspend(&self, reason: &Problem) {
        let mut offer = self.server.offer.borrow().clone();
        offer.suspended = Some(reason.clone());
        self.update(offer);
    }

    /// Ends the resource. Only closing the socket would leave its capacity on the node for minutes.
    pub(super) async fn withdraw(self) {
        let mut offer = self.server.offer.borrow().clone();
        offer.devices.clear();
        self.update(offer);
        tokio::time::sleep(SETTLE).await;
    }

    /// Sends the unchanged device list again, which makes the kubelet write its checkpoint.
    pub(super) fn repeat_list(&mut self) {
        if (self.repeated).is_none_or(|time| time.elapsed() > REPEAT_PAUSE) {
            self.server.list.send_modify(|_| {});
            self.repeated = Some(Instant::now());
        }
    }

    pub(super) fn summary(&self) -> String {
        let (allocatable, capacity) = self.server.offer.borrow().counts();
        format!("{} has {allocatable} of {capacity} allocatable", self.name)
    }

    /// Listens and registers, unless both are still in effect.
    pub(super) async fn maintain(&mut self, kubelet: Option<&Path>) -> Result<()> {
        if let Some(socket) = &self.socket
            && (!socket.is_in_place() || self.is_forgotten_by(kubelet))
        {
            (self.socket, self.registered) = (None, None);
            tokio::time::sleep(SETTLE).await;
        }
        let file_name = format!("nvidia-{}.sock", self.name.short());
        if self.socket.is_none() {
            let path = Path::new(DIRECTORY).join(&file_name);
            self.socket = Some(Socket::listen(path, &self.name, self.server.clone()).await?);
        }
        let Some(kubelet) = kubelet.filter(|_| self.registered.is_none()) else {
            return Ok(());
        };
        let request = RegisterRequest {
            version: VERSION.to_owned(),
            endpoint: file_name,
            resource_name: self.name.to_string(),
            options: Some(OPTIONS),
        };
        let stamp = Stamp::of(kubelet);
        let register = |channel| async { RegistrationClient::new(channel).register(request).await };
        (proto::call(kubelet, register).await)
            .cannot("register with the kubelet at", kubelet)
            .remedy("start the kubelet; in a pod, mount that directory from the host")?;
        self.registered = Some((stamp, Instant::now()));
        tracing::info!("registered {} with the kubelet", self.name);
        Ok(())
    }

    /// Whether the kubelet has restarted since the registration, or does not watch the devices.
    fn is_forgotten_by(&self, kubelet: Option<&Path>) -> bool {
        self.registered.is_some_and(|(stamp, time)| {
            stamp != kubelet.and_then(Stamp::of)
                || (self.server.list.receiver_count() == 0 && time.elapsed() > WATCH_DEADLINE)
        })
    }
}

/// Dropping it closes the connections and removes the file.
struct Socket {
    path: PathBuf,
    stamp: Option<Stamp>,
    task: JoinHandle<()>,
}

impl Socket {
    async fn listen(path: PathBuf, name: &ResourceName, server: Arc<Server>) -> Result<Self> {
        // NVIDIA's plugin has the same socket. Two plugins would take the resource from each other.
        let is_served = is_served(&path).await.cannot("connect to", &path);
        if is_served.remedy(NEEDS_DIRECTORY)? {
            let path = path.display();
            let cause = format!("another device plugin is serving {name} at {path}");
            let remedy = "stop one of the two; this one takes over when the other has gone";
            return Err(Problem::new(cause, remedy).with_kind(ErrorKind::Busy));
        }
        let listener = file::optional(std::fs::remove_file(&path))
            .and_then(|_| UnixListener::bind(&path))
            .cannot("listen on", &path)
            .remedy(NEEDS_DIRECTORY)?;
        Ok(Self {
            stamp: Stamp::of(&path),
            task: tokio::spawn(server.serve(listener)),
            path,
        })
    }

    fn is_in_place(&self) -> bool {
        self.stamp.is_some() && self.stamp == Stamp::of(&self.path)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.task.abort();
        if self.is_in_place() {
            // If this fails, the next plugin removes the file.
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

async fn is_served(path: &Path) -> io::Result<bool> {
    let Err(error) = UnixStream::connect(path).await else {
        return Ok(true);
    };
    match error.kind() {
        // The server's backlog is full.
        io::ErrorKind::WouldBlock => Ok(true),
        io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => Ok(false),
        _ => Err(error),
    }
}
