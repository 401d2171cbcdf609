//! The driver's connection to the API server.

use std::path::Path;

use gpukit_cluster::{Client, call, connect};
use gpukit_model::{Problem, Result};
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use kube::api::PostParams;

/// Those of Bottlerocket, kubeadm and EKS, k0s, k3s and RKE2.
const KUBELET_CONFIGS: [&str; 6] = [
    "/etc/kubernetes/kubelet/kubeconfig",
    "/etc/kubernetes/kubelet.conf",
    "/var/lib/kubelet/kubeconfig",
    "/var/lib/k0s/kubelet.conf",
    "/var/lib/rancher/k3s/agent/kubelet.kubeconfig",
    "/var/lib/rancher/rke2/agent/kubelet.kubeconfig",
];

#[derive(Clone)]
pub struct Api {
    pub client: Client,
    /// Also the name of the pool.
    pub node: String,
    /// A kubelet is refused a claim that none of its pods has, whether or not it exists.
    pub is_kubelet: bool,
}

impl Api {
    /// The kubelet may do all that the driver needs, for its own node only.
    pub async fn as_kubelet() -> Result<Self> {
        let remedy = "give `gpukit agent` --node-name and --kubeconfig";
        let found = KUBELET_CONFIGS
            .iter()
            .map(Path::new)
            .find(|path| path.is_file());
        let path = found.ok_or_else(|| {
            Problem::new(
                "the kubelet's kubeconfig is in none of the usual places",
                remedy,
            )
        })?;
        let client = connect(Some(path)).await?;
        let (reviews, params) = (kube::Api::all(client.clone()), PostParams::default());
        let review = SelfSubjectReview::default();
        let review = call("learn this node's name", reviews.create(&params, &review)).await?;
        let user = review
            .status
            .and_then(|status| status.user_info?.username)
            .unwrap_or_default();
        let Some(node) = user.strip_prefix("system:node:") else {
            let cause = format!(
                "{} is for the user {user:?}, who is no node",
                path.display()
            );
            return Err(Problem::new(cause, remedy));
        };
        let node = node.to_owned();
        Ok(Self {
            client,
            node,
            is_kubelet: true,
        })
    }
}
