//! The sockets in the kubelet's directory: ours, and those of other plugins.

use std::path::Path;
use std::sync::Arc;

use gpukit_config::plugin::ResourceName;
use gpukit_linux::Context;
use gpukit_model::{ErrorKind, Problem, Remedy, Result};
use gpukit_node::lookup;
use tonic::service::Routes;

use super::server::{OPTIONS, Server};
use crate::listener::{self, Listener};
use crate::proto;
use crate::proto::device_plugin::device_plugin_server::DevicePluginServer;
use crate::proto::device_plugin::registration_client::RegistrationClient;
use crate::proto::device_plugin::{DIRECTORY, RegisterRequest, VERSION};

pub(super) const NEEDS_DIRECTORY: &str =
    "run as root on a node with a kubelet; in a pod, mount that directory from the host";

pub(super) async fn listen(
    file_name: &str,
    name: &ResourceName,
    server: Arc<Server>,
) -> Result<Listener> {
    let path = Path::new(DIRECTORY).join(file_name);
    // NVIDIA's plugin has the same socket. Two plugins would take the resource from each other.
    if is_served(&path).await? {
        let path = path.display();
        let cause = format!("another device plugin is serving {name} at {path}");
        let remedy = "stop one of the two; this one takes over when the other has gone";
        return Err(Problem::new(cause, remedy).with_kind(ErrorKind::Busy));
    }
    Listener::bind(path, Routes::new(DevicePluginServer::from_arc(server))).remedy(NEEDS_DIRECTORY)
}

/// The kubelet connects to the socket before it answers.
pub(super) async fn register(kubelet: &Path, name: &ResourceName, file_name: &str) -> Result<()> {
    let request = RegisterRequest {
        version: VERSION.to_owned(),
        endpoint: file_name.to_owned(),
        resource_name: name.to_string(),
        options: Some(OPTIONS),
    };
    let send = |channel| async { RegistrationClient::new(channel).register(request).await };
    (proto::call(kubelet, send).await.map(drop))
        .cannot("register with the kubelet at", kubelet)
        .remedy("start the kubelet; in a pod, mount that directory from the host")
}

/// The file names of the sockets on which a plugin for NVIDIA's GPUs listens, sorted. That of
/// Google's plugin starts with `nvidiaGPU`.
pub(super) async fn served() -> Result<Vec<String>> {
    let mut served = Vec::new();
    for path in lookup::list(DIRECTORY).remedy(NEEDS_DIRECTORY)? {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name.starts_with("nvidia") && name.ends_with(".sock") && is_served(&path).await? {
            served.push(name.into_owned());
        }
    }
    served.sort();
    Ok(served)
}

pub(super) async fn is_served(path: &Path) -> Result<bool> {
    listener::is_served(path).await.remedy(NEEDS_DIRECTORY)
}
