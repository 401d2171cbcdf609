//! The requests that change a Node.
//!
//! Labels and conditions are written by server-side apply, which removes whatever gpukit wrote
//! before and no longer names, and nothing else.

use gpukit_model::Result;
use k8s_openapi::api::core::v1::{NodeCondition, Taint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use crate::client::call;
use crate::conditions::Condition;
use crate::node::Node;
use crate::ownership::{MANAGER, Owners};

pub(crate) const TAINT: &str = "nvidia.com/gpu.unhealthy";
/// The annotation that names the installation whose agent writes to the Node.
pub(crate) const RELEASE: &str = "gpukit/release";

/// The Node, as last seen in the watch or in the answer to a write.
pub(crate) struct NodeObject {
    api: Api<Node>,
    pub(crate) latest: Node,
}

impl NodeObject {
    pub(crate) fn new(client: Client, latest: Node) -> Self {
        let api = Api::all(client);
        Self { api, latest }
    }

    /// gpukit's, and the others.
    pub(crate) fn taints(&self) -> (Vec<Taint>, Vec<Taint>) {
        let all = self
            .latest
            .spec
            .as_ref()
            .and_then(|spec| spec.taints.as_ref());
        (all.into_iter().flatten().cloned()).partition(|taint| taint.key == TAINT)
    }

    fn conditions(&self) -> impl Iterator<Item = &NodeCondition> {
        let status = self.latest.status.as_ref();
        status
            .and_then(|status| status.conditions.as_ref())
            .into_iter()
            .flatten()
    }

    pub(crate) fn condition(&self, name: &str) -> Option<&NodeCondition> {
        self.conditions().find(|found| found.type_ == name)
    }

    pub(crate) fn own_conditions(&self) -> impl Iterator<Item = &NodeCondition> {
        let ours = Owners::of_conditions(&self.latest).ours;
        self.conditions()
            .filter(move |found| ours.contains(&found.type_))
    }

    /// Controllers time their repairs from the last transition, so that moves only with the status.
    pub(crate) fn entry(&self, name: &str, condition: &Condition) -> NodeCondition {
        let (old, status) = (self.condition(name), condition.status.as_str());
        let since = old.filter(|old| old.status == status);
        let since = since.and_then(|old| old.last_transition_time.clone());
        NodeCondition {
            type_: name.to_owned(),
            status: status.to_owned(),
            reason: Some(condition.reason.clone()),
            message: Some(condition.message.clone()),
            last_transition_time: since.or_else(|| Some(Time(Timestamp::now()))),
            last_heartbeat_time: old.and_then(|old| old.last_heartbeat_time.clone()),
        }
    }

    pub(crate) async fn apply_metadata(&mut self, metadata: Value) -> Result<()> {
        let patch = Patch::Apply(json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata}));
        let (name, params) = (self.latest.name_any(), PatchParams::apply(MANAGER));
        self.latest = call(
            "write the Node's labels",
            self.api.patch(&name, &params, &patch),
        )
        .await?;
        Ok(())
    }

    /// With force, since a condition that was edited by hand would otherwise never change again.
    pub(crate) async fn apply_conditions(&mut self, conditions: Vec<NodeCondition>) -> Result<()> {
        let status = json!({"conditions": conditions});
        let patch = Patch::Apply(json!({"apiVersion": "v1", "kind": "Node", "status": status}));
        let (name, params) = (self.latest.name_any(), PatchParams::apply(MANAGER).force());
        let request = self.api.patch_status(&name, &params, &patch);
        self.latest = call("write the Node's conditions", request).await?;
        Ok(())
    }

    /// The list can only be replaced whole, so this fails if the Node has changed meanwhile.
    pub(crate) async fn replace_taints(&mut self, taints: Vec<Taint>) -> Result<()> {
        let metadata = json!({"resourceVersion": self.latest.resource_version()});
        let patch = Patch::Merge(json!({"metadata": metadata, "spec": {"taints": taints}}));
        let (name, params) = (self.latest.name_any(), PatchParams::default());
        self.latest = call(
            "write the Node's taint",
            self.api.patch(&name, &params, &patch),
        )
        .await?;
        Ok(())
    }
}
