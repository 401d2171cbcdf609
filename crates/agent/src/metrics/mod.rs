//! `/metrics` and `/healthz`, the routes that may also be served on TCP.
//!
//! NVML's values come from the latest probe, so a scrape wakes no GPU. The holders are looked up for
//! each scrape, so a container's series end with it and an idle agent does no work for them.

mod counters_file;
mod dcgm;
mod fields;
mod health;
mod holders;
mod text;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::header;
use axum::routing::get;
use gpukit_cluster::pod_labels::PodLabels;
use gpukit_health::cordons::Cordons;
use gpukit_health::{Measurements, Monitor, Snapshot, Telemetry};
use gpukit_holders::{DeviceHolders, Finder, Holders};
use gpukit_kube::pod_resources;
use gpukit_linux::host::Host;
use gpukit_model::{ErrorKind, Problem, Result};
use tokio::sync::{Mutex, watch};

pub use self::counters_file::Selection;
pub use self::dcgm::DcgmOptions;
use self::text::Text;
use crate::supervisor::{Statuses, blocking};

/// More than the kubelet gets. With the next, it is less than Prometheus waits by default.
const HOLDERS_TIMEOUT: Duration = Duration::from_secs(7);
/// The first scrape starts the telemetry, and waits this long for it.
const FIRST_READING: Duration = Duration::from_secs(2);

/// Where the pods' GPUs are asked for.
#[derive(Debug, Clone)]
pub enum Kubelet {
    Search,
    At(PathBuf),
    Never,
}

pub(crate) struct Exporter {
    monitor: Arc<Monitor>,
    dcgm: DcgmOptions,
    pub(crate) node: String,
    pub(crate) pod_labels: watch::Sender<PodLabels>,
    /// One search runs at a time, so a file system that hangs takes one thread.
    search: Arc<Mutex<Search>>,
}

struct Search {
    finder: Finder,
    host: Option<Host>,
    kubelet: Kubelet,
    /// What was last logged.
    warnings: Vec<Problem>,
}

/// What one reply is made from.
struct Scrape {
    snapshot: Snapshot,
    measured: Measurements,
    telemetry: Telemetry,
    cordons: Result<Cordons>,
    holders: Result<Holders>,
}

impl Scrape {
    fn holders_of(&self, uuid: &str) -> Option<&DeviceHolders> {
        self.holders.as_ref().ok()?.devices.get(uuid)
    }
}

impl Exporter {
    pub(crate) fn new(monitor: Arc<Monitor>, dcgm: DcgmOptions, kubelet: Kubelet) -> Arc<Self> {
        // A pod's own host name changes with the pod.
        let node = std::env::var("NODE_NAME")
            .ok()
            .filter(|name| !name.is_empty());
        let own_name = || {
            rustix::system::uname()
                .nodename()
                .to_string_lossy()
                .into_owned()
        };
        let search = Search {
            finder: Finder::new(Host::visible()),
            host: Host::visible(),
            kubelet,
            warnings: Vec::new(),
        };
        Arc::new(Self {
            monitor,
            dcgm,
            node: node.unwrap_or_else(own_name),
            pod_labels: watch::Sender::default(),
            search: Arc::new(Mutex::new(search)),
        })
    }

    pub(crate) fn routes(self: Arc<Self>, statuses: watch::Receiver<Statuses>) -> Router {
        let metrics = async move || {
            let (scrape, mut text) = (self.scrape().await, Text::default());
            health::render(&scrape, &self.node, &mut text);
            health::render_services(&statuses.borrow(), &self.node, &mut text);
            holders::render(&scrape, &self.node, &mut text);
            (self.dcgm).render(&scrape, &self.node, &self.pod_labels.borrow(), &mut text);
            ([(header::CONTENT_TYPE, text::CONTENT_TYPE)], text.0)
        };
        Router::new()
            // It ignores the GPUs, or a liveness probe would restart the agent for each fault.
            .route("/healthz", get(async || "ok\n"))
            .route("/metrics", get(metrics))
    }

    async fn scrape(&self) -> Scrape {
        let mut readings = self.monitor.telemetry();
        let _ = tokio::time::timeout(FIRST_READING, readings.wait_for(Option::is_some)).await;
        let telemetry = readings.borrow().clone().unwrap_or_default();
        let snapshot = self.monitor.snapshot();
        let inputs = (snapshot.clone(), telemetry.clone());
        let search = async {
            let mut search = self.search.clone().lock_owned().await;
            blocking(move || search.run(&inputs.0, &inputs.1)).await
        };
        let found = tokio::time::timeout(HOLDERS_TIMEOUT, search)
            .await
            .unwrap_or_else(|_| {
                let problem = Problem::new(
                    "the search for the GPUs' holders hangs",
                    "look for a mount that hangs",
                );
                Err(problem.with_kind(ErrorKind::TimedOut))
            });
        let (cordons, holders) =
            found.unwrap_or_else(|problem| (Err(problem.clone()), Err(problem)));
        Scrape {
            snapshot,
            measured: self.monitor.measurements(),
            telemetry,
            cordons,
            holders,
        }
    }
}

impl Search {
    fn run(
        &mut self,
        snapshot: &Snapshot,
        telemetry: &Telemetry,
    ) -> (Result<Cordons>, Result<Holders>) {
        let allocations = match &self.kubelet {
            Kubelet::Search => pod_resources::list(self.host.as_ref(), None),
            Kubelet::At(socket) => pod_resources::list(None, Some(socket)),
            Kubelet::Never => Ok(Vec::new()),
        };
        let cordons = Cordons::read();
        let listed = allocations.as_deref().unwrap_or_default();
        let mut holders = self.finder.find(snapshot, &telemetry.usage, listed);
        let warnings = match &mut holders {
            Ok(found) => {
                found
                    .warnings
                    .extend(allocations.err().into_iter().chain(cordons.clone().err()));
                found.warnings.extend(telemetry.problems.iter().cloned());
                found.warnings.clone()
            }
            // The health monitor has said so.
            Err(_) if snapshot.inventory.is_err() => Vec::new(),
            Err(problem) => vec![problem.clone()],
        };
        for warning in warnings.iter().filter(|new| !self.warnings.contains(new)) {
            tracing::warn!("{warning}");
        }
        self.warnings = warnings;
        (cordons, holders)
    }
}
