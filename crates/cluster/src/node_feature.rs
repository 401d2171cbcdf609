//! The object through which Node Feature Discovery learns a node's labels.

use gpukit_model::{ErrorKind, Result};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, PostParams};
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::json;

use crate::client::call;
use crate::labels::Labels;
use crate::pod_labels::PodMetadata;

const NODE_LABEL: &str = "nfd.node.kubernetes.io/node-name";

#[derive(Debug, Clone)]
pub struct NodeFeature {
    pub node: String,
    pub namespace: String,
    /// The pod that writes it. The object is deleted once both it and its DaemonSet are.
    pub pod: Option<String>,
}

impl NodeFeature {
    pub fn name(&self) -> String {
        format!("nvidia-features-for-{}", self.node)
    }

    /// It reads, then creates or replaces, since the GPU Operator's role allows no patch.
    pub async fn write(&self, client: &Client, labels: &Labels) -> Result<()> {
        let kind = GroupVersionKind::gvk("nfd.k8s-sigs.io", "v1alpha1", "NodeFeature");
        let kind = ApiResource::from_gvk(&kind);
        let api = Api::<DynamicObject>::namespaced_with(client.clone(), &self.namespace, &kind);
        let (name, params) = (self.name(), PostParams::default());
        let old = call("read the NodeFeature", api.get_opt(&name)).await?;
        let is_current = |old: &DynamicObject| {
            old.data["spec"]["labels"] == json!(labels)
                && old.labels().get(NODE_LABEL) == Some(&self.node)
        };
        if old.as_ref().is_some_and(is_current) {
            return Ok(());
        }
        let mut new = (old.clone()).unwrap_or_else(|| DynamicObject::new(&name, &kind));
        let features = json!({"flags": {}, "attributes": {}, "instances": {}});
        new.data = json!({"spec": {"features": features, "labels": labels}});
        new.labels_mut()
            .insert(NODE_LABEL.to_owned(), self.node.clone());
        *new.owner_references_mut() = self.owners(client).await?;
        let written = match old {
            Some(_) => call("replace the NodeFeature", api.replace(&name, &params, &new)).await,
            None => call("create the NodeFeature", api.create(&params, &new)).await,
        };
        written.map(drop).map_err(|problem| match problem.kind {
            ErrorKind::NotFound => problem.with_remedy(
                "install Node Feature Discovery, or give --use-node-feature-api=false",
            ),
            _ => problem,
        })
    }

    async fn owners(&self, client: &Client) -> Result<Vec<OwnerReference>> {
        let Some(name) = &self.pod else {
            return Ok(Vec::new());
        };
        let api = Api::<PodMetadata>::namespaced(client.clone(), &self.namespace);
        let pod = call("read this pod", api.get(name)).await?;
        let daemon_sets = pod
            .owner_references()
            .iter()
            .filter(|it| it.kind == "DaemonSet");
        // Blocking an owner's deletion takes a right that the role lacks.
        let daemon_sets = daemon_sets.map(|owner| OwnerReference {
            block_owner_deletion: None,
            ..owner.clone()
        });
        Ok(daemon_sets.chain(pod.owner_ref(&())).collect())
    }
}
