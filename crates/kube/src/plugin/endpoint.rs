//! The socket of one resource, and its registration with the kubelet.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpukit_linux::{Context, file};
use gpukit_model::{Problem, Remedy, Result};
use prost::Message;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};

use super::offer::Offer;
use super::stamp::Stamp;
use crate::Log;
use crate::api::{self, Options, Registration};
use crate::config::ResourceName;
use crate::grpc::{self, Call};

const OPTIONS: Options = Options {
    pre_start_required: false,
    get_preferred_allocation_available: true,
};
const NEEDS_DIRECTORY: &str =
    "run as root on a node with a kubelet; in a pod, mount that directory from the host";
/// How long after a registration the kubelet may take to ask for the devices.
const WATCH_DEADLINE: Duration = Duration::from_secs(5);
/// A kubelet that learns of an old connection's end after a new registration drops the new one.
const SETTLE: Duration = Duration::from_millis(200);
/// Each list costs the kubelet a synced write.
const REPEAT_PAUSE: Duration = Duration::from_secs(5);

pub(super) struct Endpoint {
    name: ResourceName,
    pub(super) offer: watch::Sender<Arc<Offer>>,
    server: Option<Server>,
    repeated: Option<Instant>,
    log: Log,
}

struct Server {
    path: PathBuf,
    stamp: Option<Stamp>,
    task: JoinHandle<()>,
    /// Has a receiver for each `ListAndWatch` under way, which answers a signal with its list.
    watchers: watch::Sender<()>,
    /// The kubelet's socket at that time.
    registered: Option<(Option<Stamp>, Instant)>,
}

impl Endpoint {
    pub(super) fn new(name: ResourceName, offer: Offer, log: Log) -> Self {
        Self {
            name,
            offer: watch::Sender::new(Arc::new(offer)),
            server: None,
            repeated: None,
            log,
        }
    }

    pub(super) fn update(&self, offer: Offer) {
        if **self.offer.borrow() != offer {
            self.offer.send_replace(Arc::new(offer));
        }
    }

    /// Sends the device list although it has not changed, which makes the kubelet write its
    /// checkpoint.
    pub(super) fn repeat_list(&mut self) {
        if let Some(server) = &self.server
            && self
                .repeated
                .is_none_or(|time| time.elapsed() > REPEAT_PAUSE)
        {
            server.watchers.send_replace(());
            self.repeated = Some(Instant::now());
        }
    }

    /// Does whatever is missing for the kubelet to know of the resource.
    pub(super) async fn maintain(&mut self, kubelet: Option<&Path>) -> Result<()> {
        if self
            .server
            .as_ref()
            .is_some_and(|server| !server.is_in_place(kubelet))
        {
            self.server = None;
            tokio::time::sleep(SETTLE).await;
        }
        let server = match &mut self.server {
            Some(server) => server,
            None => self
                .server
                .insert(Server::start(&self.name, self.offer.subscribe(), self.log).await?),
        };
        let Some(kubelet) = kubelet.filter(|_| server.registered.is_none()) else {
            return Ok(());
        };
        let registration = Registration {
            version: api::VERSION.to_owned(),
            endpoint: socket_name(&self.name),
            resource_name: self.name.to_string(),
            options: Some(OPTIONS),
        };
        let stamp = Stamp::of(kubelet);
        grpc::call::<()>(kubelet, api::REGISTER, &registration)
            .await
            .map_err(|error| {
                Problem::new(
                    format!(
                        "cannot register with the kubelet at {}: {error}",
                        kubelet.display()
                    ),
                    "start the kubelet; in a pod, mount that directory from the host",
                )
            })?;
        server.registered = Some((stamp, Instant::now()));
        (self.log.note)(&format_args!("registered {} with the kubelet", self.name));
        Ok(())
    }

    /// Ends a resource for good. Merely hanging up would leave its capacity on the node for minutes.
    pub(super) async fn withdraw(self) {
        self.offer
            .send_modify(|offer| Arc::make_mut(offer).devices.clear());
        tokio::time::sleep(SETTLE).await;
    }
}

fn socket_name(name: &ResourceName) -> String {
    format!("nvidia-{}.sock", name.short())
}

impl Server {
    async fn start(
        name: &ResourceName,
        offer: watch::Receiver<Arc<Offer>>,
        log: Log,
    ) -> Result<Self> {
        let path = Path::new(api::DIRECTORY).join(socket_name(name));
        // NVIDIA's plugin has the same socket. Two plugins would take the resource from each other.
        let served_by_another = match UnixStream::connect(&path)
            .await
            .map_err(|error| (error.kind(), error))
        {
            Ok(_) | Err((ErrorKind::WouldBlock, _)) => true,
            Err((ErrorKind::NotFound | ErrorKind::ConnectionRefused, _)) => false,
            Err((_, error)) => Err(error)
                .cannot("connect to", &path)
                .remedy(NEEDS_DIRECTORY)?,
        };
        if served_by_another {
            return Err(Problem::new(
                format!(
                    "another device plugin is serving {name} at {}",
                    path.display()
                ),
                "stop one of the two; this one takes over when the other has gone",
            ));
        }
        let listener = file::optional(std::fs::remove_file(&path))
            .and_then(|_| UnixListener::bind(&path))
            .cannot("listen on", &path)
            .remedy(NEEDS_DIRECTORY)?;
        let watchers = watch::Sender::new(());
        Ok(Self {
            stamp: Stamp::of(&path),
            task: tokio::spawn(accept(
                listener,
                Service {
                    offer,
                    watchers: watchers.clone(),
                    log,
                },
            )),
            path,
            watchers,
            registered: None,
        })
    }

    fn is_in_place(&self, kubelet: Option<&Path>) -> bool {
        let is_known = self.registered.is_none_or(|(stamp, time)| {
            stamp == kubelet.and_then(Stamp::of)
                && (self.watchers.receiver_count() > 0 || time.elapsed() < WATCH_DEADLINE)
        });
        is_known && self.stamp.is_some() && self.stamp == Stamp::of(&self.path)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.task.abort();
        if Stamp::of(&self.path) == self.stamp {
            // The next plugin removes one that stays.
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

async fn accept(listener: UnixListener, service: Service) {
    // Dropping the set ends the connections, and with them their calls.
    let mut connections = JoinSet::new();
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                let service = service.clone();
                connections.spawn(grpc::serve(stream, move |call| {
                    service.clone().handle(call)
                }));
            }
            // Out of descriptors, which passes.
            Err(_) => tokio::time::sleep(SETTLE).await,
        }
        while connections.try_join_next().is_some() {}
    }
}

#[derive(Clone)]
struct Service {
    offer: watch::Receiver<Arc<Offer>>,
    watchers: watch::Sender<()>,
    log: Log,
}

impl Service {
    async fn handle(self, call: Call) {
        match call.method.as_str() {
            api::LIST_AND_WATCH => self.list_and_watch(call).await,
            api::GET_OPTIONS => self.answer(call, |_, (): &()| Ok(OPTIONS)).await,
            api::PREFER => self.answer(call, Offer::prefer).await,
            api::ALLOCATE => self.answer(call, Offer::allocate).await,
            api::PRE_START => self.answer(call, |_, (): &()| Ok(())).await,
            _ => call.end(grpc::UNIMPLEMENTED, "a device plugin has no such method"),
        }
    }

    async fn answer<Q: Message + Default, A: Message>(
        self,
        mut call: Call,
        work: fn(&Offer, &Q) -> Result<A>,
    ) {
        let request = call
            .request
            .next()
            .await
            .remedy("send a request of the API v1beta1");
        let answer = request.and_then(|request| work(&self.offer.borrow(), &request));
        if let Err(problem) = &answer {
            (self.log.warn)(&format_args!("refusing the kubelet's request: {problem}"));
        }
        call.answer(answer);
    }

    async fn list_and_watch(mut self, mut call: Call) {
        let mut repeats = self.watchers.subscribe();
        let mut sent = None;
        loop {
            let list = self.offer.borrow_and_update().list();
            if sent.as_ref() != Some(&list) && call.send(sent.insert(list)).is_err() {
                return;
            }
            tokio::select! {
                changed = self.offer.changed() => if changed.is_err() { return },
                Ok(()) = repeats.changed() => sent = None,
                () = call.abandoned() => return,
            }
        }
    }
}
