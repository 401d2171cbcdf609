//! The socket by which the kubelet finds the driver and calls it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use futures_util::stream::unfold;
use gpukit_kube::claims::DRIVER;
use gpukit_kube::claims::records::Uid;
use gpukit_kube::listener::{Listener, is_served};
use gpukit_kube::proto::dra::dra_plugin_server::{DraPlugin, DraPluginServer};
use gpukit_kube::proto::dra::{
    Claim, Device, NodePrepareResourceResponse, NodePrepareResourcesRequest,
    NodePrepareResourcesResponse, NodeUnprepareResourceResponse, NodeUnprepareResourcesRequest,
    NodeUnprepareResourcesResponse,
};
use gpukit_kube::proto::dra_health::dra_resource_health_server::{
    DraResourceHealth, DraResourceHealthServer,
};
use gpukit_kube::proto::dra_health::{NodeWatchResourcesRequest, NodeWatchResourcesResponse};
use gpukit_kube::proto::plugin_registration::registration_server::{self, RegistrationServer};
use gpukit_kube::proto::plugin_registration::{
    InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse,
};
use gpukit_kube::sockets::plugin_registry;
use gpukit_model::{ErrorKind, Problem, Remedy, Result};
use gpukit_node::lookup;
use tokio::sync::watch;
use tonic::codegen::BoxStream;
use tonic::service::Routes;
use tonic::{Request, Response};

use crate::driver::Driver;
use crate::{health, specs};

/// The kubelet sends the socket's path, percent-encoded, as the HTTP/2 authority, which may have
/// such escapes only before an `@`. So the name of each of our sockets starts with this.
const PREFIX: &str = "gpu.nvidia.com@";
/// The kubelet looks for new sockets once a second.
const REGISTRATION_TIME: Duration = Duration::from_secs(10);
/// The kubelet forgets a device's health after 30 seconds.
const HEALTH_INTERVAL: Duration = Duration::from_secs(5);
const NAME_ROOT: &str =
    "start the kubelet; if it has another --root-dir, name that in the chart's kubeletDir";

/// Dropping it takes the driver from the kubelet.
pub struct Registration {
    services: Arc<Services>,
    listener: Option<(Listener, PathBuf, Instant)>,
}

struct Services {
    driver: Arc<Driver>,
    /// What the kubelet last said of the registration.
    status: watch::Sender<Option<RegistrationStatus>>,
}

impl Registration {
    pub fn new(driver: Arc<Driver>) -> Self {
        let status = watch::Sender::new(None);
        Self {
            services: Arc::new(Services { driver, status }),
            listener: None,
        }
    }

    /// Changes when the kubelet accepts or refuses the driver.
    pub fn changes(&self) -> watch::Receiver<Option<RegistrationStatus>> {
        self.services.status.subscribe()
    }

    /// Tells whether the kubelet has accepted the driver yet. One that restarts finds the socket
    /// again by itself.
    pub async fn maintain(&mut self) -> Result<bool> {
        self.listener
            .take_if(|(listener, ..)| !listener.is_in_place());
        let registry = self
            .listener
            .as_ref()
            .map_or_else(plugin_registry, |(_, registry, _)| registry.clone());
        if let Err(problem) = make_way(&registry).await {
            self.listener = None;
            return Err(problem);
        }
        let (.., since) = match &self.listener {
            Some(listener) => listener,
            None => {
                self.services.status.send_replace(None);
                let routes = Routes::new(RegistrationServer::from_arc(self.services.clone()))
                    .add_service(DraPluginServer::from_arc(self.services.clone()))
                    .add_service(DraResourceHealthServer::from_arc(self.services.clone()));
                let path = registry.join(format!("{PREFIX}{:08x}-reg.sock", fastrand::u32(..)));
                let listener = Listener::bind(path, routes).remedy(NAME_ROOT)?;
                self.listener.insert((listener, registry, Instant::now()))
            }
        };
        let has_waited = since.elapsed() > REGISTRATION_TIME;
        let status = self.services.status.borrow().clone();
        match status {
            Some(status) if status.plugin_registered => Ok(true),
            Some(status) => Err(Problem::new(
                format!("the kubelet refuses the driver: {}", status.error),
                "use Kubernetes 1.34 or later",
            )),
            None if has_waited => {
                // The kubelet may have started meanwhile, with its directory elsewhere.
                self.listener
                    .take_if(|(_, registry, _)| *registry != plugin_registry());
                Err(Problem::new(
                    "the kubelet has not found the driver's socket",
                    NAME_ROOT,
                ))
            }
            None => Ok(false),
        }
    }
}

/// Removes the sockets of agents that were killed, and fails if NVIDIA's driver runs.
async fn make_way(registry: &std::path::Path) -> Result<()> {
    for path in lookup::list(registry).remedy(NAME_ROOT)? {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if !name.starts_with(DRIVER) {
            continue;
        }
        match (
            name.starts_with(PREFIX),
            is_served(&path).await.remedy(NAME_ROOT)?,
        ) {
            // If this fails, the kubelet goes on trying a dead socket, which harms nothing.
            (true, false) => _ = std::fs::remove_file(&path),
            (false, true) => {
                let cause = format!("another DRA driver serves {DRIVER} at {}", path.display());
                let remedy = "stop one of the two; this one takes over when the other has gone";
                return Err(Problem::new(cause, remedy).with_kind(ErrorKind::Busy));
            }
            _ => {}
        }
    }
    Ok(())
}

#[tonic::async_trait]
impl registration_server::Registration for Services {
    async fn get_info(&self, _: Request<InfoRequest>) -> tonic::Result<Response<PluginInfo>> {
        Ok(Response::new(PluginInfo {
            r#type: "DRAPlugin".to_owned(),
            name: DRIVER.to_owned(),
            supported_versions: ["v1.DRAPlugin", "v1alpha1.DRAResourceHealth"]
                .map(Into::into)
                .into(),
        }))
    }

    async fn notify_registration_status(
        &self,
        request: Request<RegistrationStatus>,
    ) -> tonic::Result<Response<RegistrationStatusResponse>> {
        self.status.send_replace(Some(request.into_inner()));
        Ok(RegistrationStatusResponse {}.into())
    }
}

impl Services {
    async fn prepare(&self, claim: &Claim) -> Result<Vec<Device>> {
        let uid = Uid::new(&claim.uid)?;
        let record = self
            .driver
            .prepare(&claim.namespace, &claim.name, uid.clone())
            .await?;
        let devices = record.devices.into_iter().map(|device| Device {
            cdi_device_ids: vec![specs::cdi_name(&uid, &device.name)],
            request_names: vec![device.request],
            pool_name: record.pool.clone(),
            device_name: device.name,
        });
        Ok(devices.collect())
    }
}

/// The kubelet puts this text into the events of the claim's pods.
fn refusal(problem: &Problem) -> String {
    format!("{}. To fix: {}", problem.cause, problem.remedy)
}

#[tonic::async_trait]
impl DraPlugin for Services {
    async fn node_prepare_resources(
        &self,
        request: Request<NodePrepareResourcesRequest>,
    ) -> tonic::Result<Response<NodePrepareResourcesResponse>> {
        let answers = request.get_ref().claims.iter().map(|claim| async {
            let (devices, error) = match self.prepare(claim).await {
                Ok(devices) => (devices, String::new()),
                Err(problem) => (Vec::new(), refusal(&problem)),
            };
            (
                claim.uid.clone(),
                NodePrepareResourceResponse { devices, error },
            )
        });
        let claims = join_all(answers).await.into_iter().collect();
        Ok(NodePrepareResourcesResponse { claims }.into())
    }

    async fn node_unprepare_resources(
        &self,
        request: Request<NodeUnprepareResourcesRequest>,
    ) -> tonic::Result<Response<NodeUnprepareResourcesResponse>> {
        let mut response = NodeUnprepareResourcesResponse::default();
        for claim in &request.get_ref().claims {
            let result = match Uid::new(&claim.uid) {
                Ok(uid) => self.driver.unprepare(uid).await,
                // It cannot have been prepared.
                Err(_) => Ok(()),
            };
            let error = result
                .err()
                .map(|problem| refusal(&problem))
                .unwrap_or_default();
            (response.claims).insert(claim.uid.clone(), NodeUnprepareResourceResponse { error });
        }
        Ok(response.into())
    }
}

#[tonic::async_trait]
impl DraResourceHealth for Services {
    type NodeWatchResourcesStream = BoxStream<NodeWatchResourcesResponse>;

    async fn node_watch_resources(
        &self,
        _: Request<NodeWatchResourcesRequest>,
    ) -> tonic::Result<Response<Self::NodeWatchResourcesStream>> {
        let mut offers = self.driver.offers.clone();
        offers.mark_changed();
        let reports = unfold(offers, |mut offers| async {
            if let Ok(Err(_)) = tokio::time::timeout(HEALTH_INTERVAL, offers.changed()).await {
                return None;
            }
            let offer = offers.borrow_and_update().clone();
            Some((Ok(health::report(&offer)), offers))
        });
        Ok(Response::new(Box::pin(reports)))
    }
}
