//! The sockets in the kubelet's directory: ours, and those of other plugins.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gpukit_config::plugin::ResourceName;
use gpukit_linux::{Context, file};
use gpukit_model::{ErrorKind, Problem, Remedy, Result};
use gpukit_node::lookup;
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinHandle;

use super::server::{OPTIONS, Server};
use super::stamp::Stamp;
use crate::proto;
use crate::proto::device_plugin::registration_client::RegistrationClient;
use crate::proto::device_plugin::{DIRECTORY, RegisterRequest, VERSION};

pub(super) const NEEDS_DIRECTORY: &str =
    "run as root on a node with a kubelet; in a pod, mount that directory from the host";

/// Dropping it closes the connections and removes the file.
pub(super) struct Socket {
    path: PathBuf,
    stamp: Option<Stamp>,
    task: JoinHandle<()>,
}

impl Socket {
    pub(super) async fn listen(
        file_name: &str,
        name: &ResourceName,
        server: Arc<Server>,
    ) -> Result<Self> {
        let path = Path::new(DIRECTORY).join(file_name);
        // NVIDIA's plugin has the same socket. Two plugins would take the resource from each other.
        if is_served(&path).await? {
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

    pub(super) fn is_in_place(&self) -> bool {
        self.stamp.is_some() && self.stamp == Stamp::of(&self.path)
    }

    /// Its connections stay open.
    pub(super) fn remove_file(&self) {
        if self.is_in_place() {
            // If this fails, the next plugin removes the file.
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.task.abort();
        self.remove_file();
    }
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
    let Err(error) = UnixStream::connect(path).await else {
        return Ok(true);
    };
    match error.kind() {
        // The server's backlog is full.
        io::ErrorKind::WouldBlock => Ok(true),
        io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => Ok(false),
        _ => Err(error)
            .cannot("connect to", path)
            .remedy(NEEDS_DIRECTORY),
    }
}
