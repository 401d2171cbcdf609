//! Events on the Node, and on the pods that hold a device, when the device's health changes.

use std::collections::{BTreeMap, VecDeque};

use gpukit_health::{Device, Snapshot, State};
use gpukit_kube::plugin::GpuPod;
use gpukit_model::{ErrorKind, Result};
use gpukit_node::storage::hash;
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client, ResourceExt};

use crate::client::call;
use crate::conditions::{describe, is_unknown, reason, repeats_its_gpu};
use crate::node::Node;
use crate::pace::Pace;

const COMPONENT: &str = "gpukit";
/// While the API server is away, the oldest events give way beyond this.
const MAX_WAITING: usize = 512;
/// The API server would have forgotten the event by then.
const MAX_AGE: SignedDuration = SignedDuration::from_hours(1);

/// A change of one device's health, or other news of the node.
pub struct Change {
    uuid: String,
    /// The same for the same fault, also after a restart of the agent.
    identity: String,
    is_fault: bool,
    reason: String,
    message: String,
    time: Timestamp,
    /// A fault of a whole GPU makes one event on the Node, however many MIG devices it has.
    concerns_node: bool,
}

impl Change {
    /// A warning that concerns the Node alone.
    pub fn of_node(reason: &str, message: String) -> Self {
        let time = Timestamp::now();
        Self {
            uuid: String::new(),
            identity: format!("{message} {time}"),
            is_fault: true,
            reason: reason.to_owned(),
            message,
            time,
            concerns_node: true,
        }
    }

    pub fn is_fault(&self) -> bool {
        self.is_fault
    }
}

#[derive(Default)]
pub struct Events {
    /// By UUID, the devices that were last seen with a fault, and whether the Node was told.
    faults: BTreeMap<String, (String, bool)>,
    for_node: VecDeque<Event>,
    for_pods: VecDeque<Event>,
    pace: Pace,
}

impl Events {
    /// What has changed since the last call. The first gives every fault.
    pub fn changes(&mut self, snapshot: &Snapshot) -> Vec<Change> {
        let known = snapshot.devices.iter().filter(|device| !is_unknown(device));
        known
            .filter_map(|device| self.change(device, snapshot))
            .collect()
    }

    fn change(&mut self, device: &Device, snapshot: &Snapshot) -> Option<Change> {
        let (uuid, time) = (device.uuid.clone(), Timestamp::now());
        let is_fault = device.state != State::Healthy;
        let (identity, reason, concerns_node) = if is_fault {
            let since = device.since.map_or(0, |since| since.unix_seconds());
            let identity = format!("{uuid} {} {} {since}", device.state, reason(device));
            let concerns_node = !repeats_its_gpu(device, snapshot);
            let old = (self.faults).insert(uuid.clone(), (identity.clone(), concerns_node));
            if old.is_some_and(|(old, _)| old == identity) {
                return None;
            }
            (identity, reason(device), concerns_node)
        } else {
            let (fault, concerns_node) = self.faults.remove(&uuid)?;
            (
                fault + " ended",
                "NvidiaGPURecovered".to_owned(),
                concerns_node,
            )
        };
        Some(Change {
            message: describe(device, snapshot),
            uuid,
            identity,
            is_fault,
            reason,
            time,
            concerns_node,
        })
    }

    pub fn add(&mut self, changes: &[Change], node: &str, pods: &[GpuPod]) {
        for change in changes {
            if change.concerns_node {
                let node_itself = reference("Node", node, None, None);
                self.for_node.push_back(event(change, node, node_itself));
            }
            let holders = pods.iter().filter(|pod| pod.devices.contains(&change.uuid));
            for pod in holders.filter(|_| change.is_fault) {
                let pod = reference("Pod", &pod.name, Some(&pod.namespace), Some(&pod.uid));
                self.for_pods.push_back(event(change, node, pod));
            }
        }
        for queue in [&mut self.for_node, &mut self.for_pods] {
            queue.drain(..queue.len().saturating_sub(MAX_WAITING));
        }
    }

    /// Sends what waits. An event that fails goes to the back, so that it holds up no other.
    pub async fn send(&mut self, client: &Client, node: &Node) -> Result<()> {
        let oldest = Timestamp::now().checked_sub(MAX_AGE).ok().map(Time);
        for event in &mut self.for_node {
            event.involved_object.uid = node.uid();
        }
        let queues = [&mut self.for_node, &mut self.for_pods];
        if queues.iter().all(|queue| queue.is_empty()) {
            return Ok(());
        }
        let send = async {
            let mut result = Ok(());
            for queue in queues {
                queue.retain(|event| event.first_timestamp >= oldest);
                result = result.and(drain(queue, client).await);
            }
            result
        };
        self.pace.write(send).await
    }
}

async fn drain(queue: &mut VecDeque<Event>, client: &Client) -> Result<()> {
    while let Some(event) = queue.pop_front() {
        let api = Api::namespaced(client.clone(), &event.namespace().unwrap_or_default());
        match call(
            "create an event",
            api.create(&PostParams::default(), &event),
        )
        .await
        {
            // It was sent before the agent's restart, or its namespace is gone.
            Err(problem) if matches!(problem.kind, ErrorKind::Busy | ErrorKind::NotFound) => {}
            Err(problem) => {
                queue.push_back(event);
                return Err(problem);
            }
            Ok(_) => {}
        }
    }
    Ok(())
}

fn reference(
    kind: &str,
    name: &str,
    namespace: Option<&str>,
    uid: Option<&str>,
) -> ObjectReference {
    ObjectReference {
        api_version: Some("v1".into()),
        kind: Some(kind.into()),
        name: Some(name.into()),
        namespace: namespace.map(Into::into),
        uid: uid.map(Into::into),
        ..ObjectReference::default()
    }
}

/// Its name follows from its content, so the API server refuses a repetition.
fn event(change: &Change, node: &str, object: ObjectReference) -> Event {
    let identity = format!("{node} {:?} {}", object.uid, change.identity);
    Event {
        metadata: ObjectMeta {
            name: Some(format!("{COMPONENT}.{}", hash(identity.as_bytes()))),
            namespace: object.namespace.clone().or(Some("default".into())),
            ..ObjectMeta::default()
        },
        involved_object: object,
        type_: Some(if change.is_fault { "Warning" } else { "Normal" }.into()),
        reason: Some(change.reason.clone()),
        message: Some(change.message.clone()),
        count: Some(1),
        first_timestamp: Some(Time(change.time)),
        last_timestamp: Some(Time(change.time)),
        source: Some(EventSource {
            component: Some(COMPONENT.into()),
            host: Some(node.into()),
        }),
        reporting_component: Some(COMPONENT.into()),
        reporting_instance: Some(node.into()),
        ..Event::default()
    }
}
