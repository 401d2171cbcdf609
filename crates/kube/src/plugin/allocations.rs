//! Which devices the kubelet has given to pods.
//!
//! There are two sources, and neither is enough. The pod-resources API is current, but leaves
//! out init containers, lists no pod just after the kubelet's start, and moves with `--root-dir`.
//! The checkpoint has none of those flaws, but keeps finished pods: the kubelet forgets them only
//! at an allocation or a call of that API, and writes the file only at an allocation or when a
//! plugin sends its device list.

use std::path::Path;

use gpukit_grant::kubelet::Checkpoint;
use gpukit_linux::host::Host;
use gpukit_model::problem::REPORT_BUG;
use gpukit_model::{Problem, Remedy, Result};

use crate::claims::{DRIVER, records};
use crate::cri::Cri;
use crate::proto::device_plugin::DIRECTORY;
use crate::resources::replicated;
use crate::stamp::Stamp;
use crate::{pod_resources, sockets};

pub(super) const REACH_THE_API: &str = "start the kubelet; in a pod, mount the host at /host, or the \
                                 kubelet's pod-resources directory at /var/lib/kubelet/pod-resources";

/// One device that a pod holds.
pub(super) struct Allocation {
    /// Its namespace and name, or else its UID.
    pub(super) pod: String,
    pub(super) resource: String,
    pub(super) id: String,
    /// The name by which a claim holds it. Then `id` is the UUID in the claim's record, if any.
    pub(super) claimed: Option<String>,
    /// How many replicas of the device its container has, and its mounts. Only the checkpoint tells.
    pub(super) given: Option<(u32, Vec<String>)>,
}

pub(super) struct Allocations {
    /// The socket of the pod-resources API and its answer, if it gave one.
    pub(super) listed: Option<(Option<Stamp>, Vec<Allocation>)>,
    /// `None` if there is no checkpoint.
    pub(super) recorded: Result<Option<Vec<Allocation>>>,
    /// From the DRA driver's records, and why those may be incomplete.
    pub(super) claims: (Vec<Allocation>, Result<()>),
}

impl Allocations {
    pub(super) async fn read(host: Option<&Host>) -> Self {
        let mut listed = list(host).await;
        let read = tokio::task::spawn_blocking(|| (read_checkpoint(), read_claims())).await;
        let (recorded, claims) = (read.remedy(REPORT_BUG))
            .unwrap_or_else(|problem| (Err(problem.clone()), (Vec::new(), Err(problem))));
        for held in listed.iter_mut().flat_map(|(_, listed)| listed) {
            if let Some(known) = claims.0.iter().find(|it| it.claimed == held.claimed) {
                held.id.clone_from(&known.id);
            }
        }
        Self {
            listed,
            recorded,
            claims,
        }
    }

    /// Fails if neither source can be used. A kubelet writes its checkpoint as soon as a plugin has
    /// offered devices. Before that, a missing checkpoint means that no device is held.
    pub(super) fn check(&self, has_offered: bool) -> Result<()> {
        let checkpoint = match (&self.recorded, &self.claims.1) {
            _ if self.listed.is_some() => return Ok(()),
            (Err(problem), _) | (_, Err(problem)) => problem.cause.as_str(),
            (Ok(None), _) if has_offered => "it has no checkpoint",
            _ => return Ok(()),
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

/// A pod that has not ended, and the UUIDs of its GPUs and MIG devices.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct GpuPod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub devices: Vec<String>,
}

/// The engine completes what the kubelet tells of each pod, so that the agent needs no right to
/// read pods, whose variables may hold secrets.
pub async fn gpu_pods(cri: &Cri) -> Result<Vec<GpuPod>> {
    let allocations = Allocations::read(cri.host.as_ref()).await;
    allocations.check(false)?;
    let listed = allocations.listed.iter().flat_map(|(_, listed)| listed);
    let all = Vec::from_iter(listed.chain(allocations.recorded.iter().flatten().flatten()));
    let pods = cri.pods().await?.into_iter().map(|pod| {
        let full_name = format!("{}/{}", pod.namespace, pod.name);
        let own = (all.iter()).filter(|held| held.pod == full_name || held.pod == pod.uid);
        GpuPod {
            devices: own.map(|held| replicated(&held.id).to_owned()).collect(),
            namespace: pod.namespace,
            name: pod.name,
            uid: pod.uid,
        }
    });
    Ok(pods.filter(|pod| !pod.devices.is_empty()).collect())
}

async fn list(host: Option<&Host>) -> Option<(Option<Stamp>, Vec<Allocation>)> {
    for socket in sockets::pod_resources(host) {
        let Ok(devices) = pod_resources::list_at(&socket).await else {
            continue;
        };
        let allocations = devices.into_iter().map(|device| Allocation {
            pod: format!("{}/{}", device.namespace, device.pod),
            given: None,
            claimed: (device.resource == DRIVER).then(|| device.id.clone()),
            resource: device.resource,
            id: device.id,
        });
        let allocations = allocations.collect();
        return Some((Stamp::of(&socket), allocations));
    }
    None
}

fn read_checkpoint() -> Result<Option<Vec<Allocation>>> {
    let Some(checkpoint) = Checkpoint::read(Path::new(DIRECTORY))? else {
        return Ok(None);
    };
    let allocations = checkpoint.entries.iter().flat_map(|entry| {
        let mounts = entry.response().into_iter().flat_map(|it| it.mounts);
        let mounts = Vec::from_iter(mounts.map(|it| it.container_path));
        let replicas = |id| {
            entry
                .device_ids()
                .into_iter()
                .filter(|it| replicated(it) == replicated(id))
                .map(|_| 1)
                .sum()
        };
        entry.device_ids().into_iter().map(move |id| Allocation {
            given: Some((replicas(id), mounts.clone())),
            pod: entry.pod_uid.clone(),
            resource: entry.resource_name.clone(),
            id: id.to_owned(),
            claimed: None,
        })
    });
    Ok(Some(allocations.collect()))
}

fn read_claims() -> (Vec<Allocation>, Result<()>) {
    let (mut allocations, mut result) = (Vec::new(), Ok(()));
    for record in records::all().map_or_else(
        |problem| vec![Err(problem)],
        |all| all.into_iter().map(|(_, it)| it).collect(),
    ) {
        match record {
            Err(problem) => result = Err(problem),
            Ok(record) => {
                let held = record.devices.into_iter().filter(|it| !it.admin_access);
                allocations.extend(held.map(|device| Allocation {
                    pod: format!("(of claim {}/{})", record.namespace, record.name),
                    resource: DRIVER.to_owned(),
                    id: device.uuid,
                    claimed: Some(device.name),
                    given: None,
                }));
            }
        }
    }
    (allocations, result)
}
