//! The label `nvidia.com/mig.config.state`.

use gpukit_model::Result;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::client::call;
use crate::labels::Labels;
use crate::node::Node;

const LABEL: &str = "nvidia.com/mig.config.state";
/// Each apply removes whatever else its manager has written, so this label has one of its own.
const MANAGER: &str = "gpukit-mig";

/// Whether the Node has this state from gpukit.
pub fn has_mig_state(node: &Node, state: Option<&str>) -> bool {
    let is_ours = (node.managed_fields().iter()).any(|it| it.manager.as_deref() == Some(MANAGER));
    let written = node.labels().get(LABEL).filter(|_| is_ours);
    written.map(String::as_str) == state
}

/// With `None`, it removes the label if gpukit has written it.
pub async fn write_mig_state(client: &Client, node: &Node, state: Option<&str>) -> Result<()> {
    let labels = Labels::from_iter(state.map(|state| (LABEL.to_owned(), state.to_owned())));
    let metadata = json!({"name": node.name_any(), "labels": labels});
    let patch = Patch::Apply(json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata}));
    let (api, params) = (
        Api::<Node>::all(client.clone()),
        PatchParams::apply(MANAGER).force(),
    );
    call(
        "write the Node's MIG state",
        api.patch(&node.name_any(), &params, &patch),
    )
    .await
    .map(drop)
}
