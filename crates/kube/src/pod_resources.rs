//! Asks the kubelet which devices it has given to pods.

use std::io;
use std::path::Path;

use gpukit_linux::Context;
use gpukit_linux::host::Host;
use gpukit_model::{Remedy, Result};
use gpukit_node::lookup;

use crate::proto::device_plugin::DIRECTORY;
use crate::proto::pod_resources::ListPodResourcesRequest;
use crate::proto::pod_resources::pod_resources_lister_client::PodResourcesListerClient as Client;
use crate::{proto, sockets};

/// One device of one container. Init containers are not listed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PodDevice {
    pub namespace: String,
    pub pod: String,
    pub container: String,
    pub resource: String,
    pub id: String,
}

pub(crate) async fn list_at(socket: &Path) -> io::Result<Vec<PodDevice>> {
    let send = |channel| async { Client::new(channel).list(ListPodResourcesRequest {}).await };
    let mut devices = Vec::new();
    for pod in &proto::call(socket, send).await?.pod_resources {
        for container in &pod.containers {
            for held in &container.devices {
                devices.extend(held.device_ids.iter().map(|id| PodDevice {
                    namespace: pod.namespace.clone(),
                    pod: pod.name.clone(),
                    container: container.name.clone(),
                    resource: held.resource_name.clone(),
                    id: id.clone(),
                }));
            }
        }
    }
    Ok(devices)
}

/// There are none if this process can see no kubelet, unless its socket is `named`. This blocks, so
/// async code must not call it.
pub fn list(host: Option<&Host>, named: Option<&Path>) -> Result<Vec<PodDevice>> {
    let listed = named.map_or_else(|| search(host), ask);
    let remedy = "start the kubelet, and run as root with its pod-resources directory in reach";
    (listed.remedy(remedy)).map_err(|why| why.within("the kubelet's allocations are not known"))
}

fn search(host: Option<&Host>) -> io::Result<Vec<PodDevice>> {
    // The search reads the node's table of sockets, which a node without a kubelet is spared.
    if !lookup::exists(host.map_or(DIRECTORY.into(), |host| host.seen(DIRECTORY)))? {
        return Ok(Vec::new());
    }
    let mut failure = None;
    for socket in sockets::pod_resources(host) {
        match lookup::exists(&socket)?.then(|| ask(&socket)) {
            Some(Ok(devices)) => return Ok(devices),
            Some(Err(error)) => _ = failure.get_or_insert(error),
            None => {}
        }
    }
    failure.map_or(Ok(Vec::new()), Err)
}

fn ask(socket: &Path) -> io::Result<Vec<PodDevice>> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder
        .enable_all()
        .build()?
        .block_on(list_at(socket))
        .cannot("ask", socket)
}
