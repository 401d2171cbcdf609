//! Watches one Node, and reads what its labels ask of the programs on it.

use gpukit_model::{ErrorKind, Problem, Result};
pub use k8s_openapi::api::core::v1::Node;
use kube::{Client, ResourceExt};

use crate::watch::Watch;

/// The GPU Operator adds `paused-for-<reason>` to these while it changes the driver or MIG.
const DEPLOY_LABELS: [&str; 2] = [
    "nvidia.com/gpu.deploy.device-plugin",
    "nvidia.com/gpu.deploy.client",
];

pub fn label<'a>(node: &'a Node, name: &str) -> Option<&'a str> {
    let value = node.labels().get(name)?;
    Some(value.as_str()).filter(|value| !value.is_empty())
}

/// Why the GPU Operator wants the driver left alone.
pub fn pause(node: &Node) -> Option<Problem> {
    DEPLOY_LABELS.iter().find_map(|name| {
        let value = label(node, name).filter(|value| value.contains("paused-for-"))?;
        let cause = format!("the GPU Operator has paused this node with {name}={value}");
        let remedy = "wait until it has finished; if the Operator is gone, remove that label";
        Some(Problem::new(cause, remedy).with_kind(ErrorKind::Busy))
    })
}

pub struct NodeWatch {
    watch: Watch<Node>,
    name: String,
}

impl NodeWatch {
    pub fn new(client: Client, name: String) -> Self {
        let watch = Watch::new(client, format!("metadata.name={name}"));
        Self { watch, name }
    }

    /// The Node as it is now, and from then on each change.
    pub async fn next(&mut self) -> Result<Node> {
        let missing = || Problem::new("it does not exist", "set NODE_NAME to this node's name");
        let node = self
            .watch
            .next()
            .await
            .and_then(|mut all| all.pop().ok_or_else(missing));
        node.map_err(|problem| problem.within(format!("cannot watch the Node {}", self.name)))
    }
}
