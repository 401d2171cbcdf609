//! Which devices the kubelet has given to pods.
//!
//! It tells that in two ways, and neither is enough. Its pod-resources API is current, but leaves
//! out init containers, lists no pod just after the kubelet's start, and moves with `--root-dir`.
//! Its checkpoint has none of those flaws, but keeps finished pods: the kubelet forgets them only
//! at an allocation or a call of that API, and writes the file only at an allocation or when a
//! plugin sends its device list.

use std::path::{Path, PathBuf};

use gpukit_grant::kubelet::Checkpoint;
use gpukit_linux::host::Host;
use gpukit_model::{Problem, Remedy, Result};
use prost::Message;

use super::stamp::Stamp;
use crate::{api, grpc, host};

const SOCKET: &str = "pod-resources/kubelet.sock";
/// The kubelet's usual root directory, and those of k0s and MicroK8s.
const ROOTS: [&str; 3] = [
    "/var/lib/kubelet",
    "/var/lib/k0s/kubelet",
    "/var/snap/microk8s/common/var/lib/kubelet",
];
pub(super) const REACH_THE_API: &str = "start the kubelet; in a pod, mount the host at /host, or the \
                                 kubelet's pod-resources directory at /var/lib/kubelet/pod-resources";

#[derive(Message)]
struct ListPodResourcesResponse {
    #[prost(message, repeated, tag = "1")]
    pods: Vec<PodResources>,
}

#[derive(Message)]
struct PodResources {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    namespace: String,
    #[prost(message, repeated, tag = "3")]
    containers: Vec<ContainerResources>,
}

#[derive(Message)]
struct ContainerResources {
    #[prost(message, repeated, tag = "2")]
    devices: Vec<ContainerDevices>,
}

#[derive(Message)]
struct ContainerDevices {
    #[prost(string, tag = "1")]
    resource: String,
    #[prost(string, repeated, tag = "2")]
    ids: Vec<String>,
}

/// One device that a pod holds.
pub(super) struct Allocation {
    /// Its namespace and name, or else its UID.
    pub(super) pod: String,
    pub(super) resource: String,
    pub(super) id: String,
}

pub(super) struct Allocations {
    /// The socket of the pod-resources API and its answer, if it gave one.
    pub(super) listed: Option<(Option<Stamp>, Vec<Allocation>)>,
    /// `None` if there is no checkpoint.
    pub(super) recorded: Result<Option<Vec<Allocation>>>,
}

impl Allocations {
    pub(super) async fn read(host: Option<&Host>) -> Self {
        let listed = list(host).await;
        let recorded = tokio::task::spawn_blocking(read_checkpoint).await;
        Self {
            listed,
            recorded: recorded.remedy("report this as a bug").flatten(),
        }
    }

    /// Why neither source tells anything. A kubelet writes its checkpoint as soon as a plugin
    /// has offered devices, so only before that does a missing one mean that none is held.
    pub(super) fn check(&self, has_offered: bool) -> Result<()> {
        let checkpoint = match &self.recorded {
            _ if self.listed.is_some() => return Ok(()),
            Err(problem) => problem.cause.as_str(),
            Ok(None) if has_offered => "it has no checkpoint",
            Ok(_) => return Ok(()),
        };
        Err(Problem::new(
            format!(
                "it is not known which GPUs pods hold, since the kubelet's pod-resources API does \
                 not answer and {checkpoint}"
            ),
            REACH_THE_API,
        ))
    }
}

async fn list(host: Option<&Host>) -> Option<(Option<Stamp>, Vec<Allocation>)> {
    let usual = ROOTS.map(|root| host::socket(host, &Path::new(root).join(SOCKET)));
    // The kubelet binds the socket under a temporary name in the same directory.
    let locate = |bound: &Path| -> Option<PathBuf> {
        let socket = bound.with_file_name("kubelet.sock");
        socket.ends_with(SOCKET).then_some(socket)
    };
    let found = std::iter::once_with(|| host::find_sockets(host, locate));
    for socket in usual.into_iter().chain(found.flatten()) {
        let answer = grpc::call(&socket, "/v1.PodResourcesLister/List", &()).await;
        let Ok(ListPodResourcesResponse { pods }) = answer else {
            continue;
        };
        let mut allocations = Vec::new();
        for pod in &pods {
            for held in pod
                .containers
                .iter()
                .flat_map(|container| &container.devices)
            {
                allocations.extend(held.ids.iter().map(|id| Allocation {
                    pod: format!("{}/{}", pod.namespace, pod.name),
                    resource: held.resource.clone(),
                    id: id.clone(),
                }));
            }
        }
        return Some((Stamp::of(&socket), allocations));
    }
    None
}

fn read_checkpoint() -> Result<Option<Vec<Allocation>>> {
    let Some(checkpoint) = Checkpoint::read(Path::new(api::DIRECTORY))? else {
        return Ok(None);
    };
    let allocations = checkpoint.entries.iter().flat_map(|entry| {
        entry.device_ids().into_iter().map(|id| Allocation {
            pod: entry.pod_uid.clone(),
            resource: entry.resource_name.clone(),
            id: id.to_owned(),
        })
    });
    Ok(Some(allocations.collect()))
}
