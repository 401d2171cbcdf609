//! Asks the kubelet which devices it has given to pods.

use std::io;
use std::path::Path;

use gpukit_linux::Context;
use gpukit_linux::host::Host;
use gpukit_model::{Remedy, Result};
use gpukit_node::lookup;

use crate::claims::{DRIVER, records};
use crate::proto::device_plugin::DIRECTORY;
use crate::proto::pod_resources::pod_resources_lister_client::PodResourcesListerClient as Client;
use crate::proto::pod_resources::{ListPodResourcesRequest, PodResources};
use crate::{proto, sockets};

/// One device of one container. Init containers are not listed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PodDevice {
    pub namespace: String,
    pub pod: String,
    pub container: String,
    /// For a claim's device these are the DRA driver and the device's name.
    pub resource: String,
    pub id: String,
}

pub(crate) async fn list_at(socket: &Path) -> io::Result<Vec<PodDevice>> {
    Ok(devices(&pods_at(socket).await?))
}

async fn pods_at(socket: &Path) -> io::Result<Vec<PodResources>> {
    let send = |channel| async { Client::new(channel).list(ListPodResourcesRequest {}).await };
    Ok(proto::call(socket, send).await?.pod_resources)
}

fn devices(pods: &[PodResources]) -> Vec<PodDevice> {
    // The kubelet does not tell a claim with admin access, which holds nothing. Without the
    // records, such a claim counts as a holder, which errs on the safe side.
    let records = records::readable().unwrap_or_default();
    let mut devices = Vec::new();
    for pod in pods {
        for container in &pod.containers {
            let mut add = |resource: &str, id: &str| {
                devices.push(PodDevice {
                    namespace: pod.namespace.clone(),
                    pod: pod.name.clone(),
                    container: container.name.clone(),
                    resource: resource.to_owned(),
                    id: id.to_owned(),
                });
            };
            for held in &container.devices {
                held.device_ids
                    .iter()
                    .for_each(|id| add(&held.resource_name, id));
            }
            for claim in &container.dynamic_resources {
                let own = records
                    .iter()
                    .filter(|it| it.namespace == pod.namespace && it.name == claim.claim_name);
                let only_watched = |name: &str| {
                    let mut uses = own
                        .clone()
                        .flat_map(|it| &it.devices)
                        .filter(|it| it.name == name)
                        .peekable();
                    uses.peek().is_some() && uses.all(|it| it.admin_access)
                };
                let ours = claim
                    .claim_resources
                    .iter()
                    .filter(|it| it.driver_name == DRIVER);
                ours.filter(|it| !only_watched(&it.device_name))
                    .for_each(|it| add(DRIVER, &it.device_name));
            }
        }
    }
    devices
}

/// There are none if this process can see no kubelet, unless its socket is `named`. This blocks, so
/// async code must not call it.
pub fn list(host: Option<&Host>, named: Option<&Path>) -> Result<Vec<PodDevice>> {
    pods(host, named).map(|pods| devices(&pods))
}

/// The CDI names of the devices that pods have by claims. This blocks too.
pub fn claims(host: Option<&Host>) -> Result<Vec<String>> {
    let containers = pods(host, None)?.into_iter().flat_map(|pod| pod.containers);
    let devices =
        (containers.flat_map(|it| it.dynamic_resources)).flat_map(|it| it.claim_resources);
    Ok(devices
        .flat_map(|it| it.cdi_devices)
        .map(|it| it.name)
        .collect())
}

fn pods(host: Option<&Host>, named: Option<&Path>) -> Result<Vec<PodResources>> {
    let listed = named.map_or_else(|| search(host), ask);
    let remedy = "start the kubelet, and run as root with its pod-resources directory in reach";
    (listed.remedy(remedy)).map_err(|why| why.within("the kubelet's allocations are not known"))
}

fn search(host: Option<&Host>) -> io::Result<Vec<PodResources>> {
    // The search reads the node's table of sockets, which a node without a kubelet is spared.
    if !lookup::exists(host.map_or(DIRECTORY.into(), |host| host.seen(DIRECTORY)))? {
        return Ok(Vec::new());
    }
    let mut failure = None;
    for socket in sockets::pod_resources(host) {
        match lookup::exists(&socket)?.then(|| ask(&socket)) {
            Some(Ok(pods)) => return Ok(pods),
            Some(Err(error)) => _ = failure.get_or_insert(error),
            None => {}
        }
    }
    failure.map_or(Ok(Vec::new()), Err)
}

fn ask(socket: &Path) -> io::Result<Vec<PodResources>> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder
        .enable_all()
        .build()?
        .block_on(pods_at(socket))
        .cannot("ask", socket)
}
