//! The socket of one resource, and its registration with the kubelet.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpukit_config::plugin::ResourceName;
use gpukit_model::{Problem, Result};

use super::handover;
use super::offer::Offer;
use super::server::Server;
use super::socket;
use crate::listener::Listener;
use crate::stamp::Stamp;

/// How long after a registration the kubelet may take to ask for the devices.
const WATCH_DEADLINE: Duration = Duration::from_secs(5);
/// The pause between closing a connection and registering again. If the kubelet notices the old
/// connection's end only after the new registration, it drops the new one.
pub(super) const SETTLE: Duration = Duration::from_millis(200);
/// The same while a bridge serves the kubelet, so that no pod waits for it.
const BRIDGED_SETTLE: Duration = Duration::from_secs(1);
/// The least time between repeated lists, each of which costs the kubelet a synced write.
const REPEAT_PAUSE: Duration = Duration::from_secs(5);

pub(super) struct Endpoint {
    name: ResourceName,
    server: Arc<Server>,
    socket: Option<Listener>,
    /// See [`handover`].
    bridge: Option<Listener>,
    registered: Option<Registration>,
    repeated: Option<Instant>,
}

struct Registration {
    kubelet: Option<Stamp>,
    time: Instant,
    /// The streams that were open before, on a bridge.
    other_watchers: usize,
}

impl Endpoint {
    pub(super) fn new(name: ResourceName, offer: Offer) -> Self {
        Self {
            name,
            server: Arc::new(Server::new(offer)),
            socket: None,
            bridge: None,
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

    /// Listens on a bridge, which the leading agent registers when it stops.
    pub(super) async fn stand_by(&mut self) -> Result<()> {
        if !self.bridge.as_ref().is_some_and(Listener::is_in_place) {
            let file_name = handover::new_bridge(&self.name);
            self.bridge = Some(socket::listen(&file_name, &self.name, self.server.clone()).await?);
        }
        Ok(())
    }

    pub(super) async fn hand_over(&self, kubelet: &Path, bridge: &str) -> Result<()> {
        handover::pass(kubelet, &self.name, bridge, &self.server).await
    }

    /// Keeps the leader, and this agent's own search, from finding the bridge.
    pub(super) fn hide_bridge(&self) {
        self.bridge.iter().for_each(Listener::remove_file);
    }

    /// Whether the kubelet uses only the bridge. It would then not notice this plugin's end.
    pub(super) fn is_bridged(&self) -> bool {
        self.registered.is_none() && self.watchers() > 0
    }

    /// Waits until the kubelet has noticed the end of the plugin that served before.
    pub(super) async fn await_predecessor(endpoints: impl IntoIterator<Item = &Self>) {
        let wait = |endpoint: &Self| {
            if endpoint.is_bridged() {
                BRIDGED_SETTLE
            } else {
                SETTLE
            }
        };
        tokio::time::sleep(endpoints.into_iter().map(wait).min().unwrap_or_default()).await;
    }

    /// Listens and registers, unless both are still in effect.
    pub(super) async fn maintain(&mut self, kubelet: Option<&Path>) -> Result<()> {
        if let Some(socket) = &self.socket
            && (!socket.is_in_place() || self.is_forgotten_by(kubelet))
        {
            (self.socket, self.bridge) = (None, None);
            // A new kubelet has no old connection, and is about to admit its pods.
            if (self.registered.take())
                .is_some_and(|old| old.kubelet == kubelet.and_then(Stamp::of))
            {
                tokio::time::sleep(SETTLE).await;
            }
        }
        let file_name = self.file_name();
        if self.socket.is_none() {
            self.hide_bridge();
            self.socket = Some(socket::listen(&file_name, &self.name, self.server.clone()).await?);
        }
        let Some(kubelet) = kubelet.filter(|_| self.registered.is_none()) else {
            return Ok(());
        };
        let registration = Registration {
            kubelet: Stamp::of(kubelet),
            time: Instant::now(),
            other_watchers: self.bridge.as_ref().map_or(0, |_| self.watchers()),
        };
        socket::register(kubelet, &self.name, &file_name).await?;
        self.registered = Some(registration);
        tracing::info!("registered {} with the kubelet", self.name);
        Ok(())
    }

    fn file_name(&self) -> String {
        format!("nvidia-{}.sock", self.name.short())
    }

    pub(super) fn listens_at(&self, file_name: &str) -> bool {
        self.socket.as_ref().is_some_and(Listener::is_in_place) && self.file_name() == file_name
    }

    fn watchers(&self) -> usize {
        self.server.list.receiver_count()
    }

    /// Whether the kubelet has restarted since the registration, or does not watch the devices.
    fn is_forgotten_by(&self, kubelet: Option<&Path>) -> bool {
        self.registered.as_ref().is_some_and(|last| {
            last.kubelet != kubelet.and_then(Stamp::of)
                || (self.watchers() <= last.other_watchers && last.time.elapsed() > WATCH_DEADLINE)
        })
    }
}
