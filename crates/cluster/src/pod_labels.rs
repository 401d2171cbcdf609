//! Asks the API server for the labels of a node's pods.

use std::collections::HashMap;

use gpukit_model::Result;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ListParams, PartialObjectMeta};
use kube::{Api, Client, ResourceExt};

use crate::client::call;
use crate::labels::Labels;

/// A pod without its spec and status.
pub(crate) type PodMetadata = PartialObjectMeta<Pod>;

/// By namespace and name.
pub type PodLabels = HashMap<(String, String), Labels>;

pub async fn fetch(client: Client, node: &str) -> Result<PodLabels> {
    // With any version allowed, the API server answers from its cache.
    let params = ListParams::default()
        .fields(&format!("spec.nodeName={node}"))
        .match_any();
    let pods = call(
        "list the pods",
        Api::<PodMetadata>::all(client).list(&params),
    )
    .await?;
    let labels = |pod: PodMetadata| {
        let key = (pod.namespace().unwrap_or_default(), pod.name_any());
        (key, pod.metadata.labels.unwrap_or_default())
    };
    Ok(pods.into_iter().map(labels).collect())
}
