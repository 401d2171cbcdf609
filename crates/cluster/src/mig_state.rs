//! The labels that NVIDIA's MIG manager writes.

use gpukit_model::Result;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::client::call;
use crate::labels::Labels;
use crate::node::{Node, label};

const LABEL: &str = "nvidia.com/mig.config.state";
/// Each apply removes whatever else its manager has written, so this label has one of its own.
const MANAGER: &str = "gpukit-mig";

/// The GPU Operator runs a pod that keeps the driver open while each of these is `true`.
const MONITORS: [&str; 3] = [
    "nvidia.com/gpu.deploy.dcgm",
    "nvidia.com/gpu.deploy.dcgm-exporter",
    "nvidia.com/gpu.deploy.nvsm",
];
const PAUSED: &str = "paused-for-mig-change";

/// The write that pauses the Operator's monitors, or lets them run again. `None` if none is needed.
pub fn pause_monitors(
    client: &Client,
    node: &Node,
    is_paused: bool,
) -> Option<impl Future<Output = Result<()>>> {
    let (old, new) = if is_paused {
        ("true", PAUSED)
    } else {
        (PAUSED, "true")
    };
    let names = MONITORS
        .into_iter()
        .filter(|name| label(node, name) == Some(old));
    let labels = Labels::from_iter(names.map(|name| (name.to_owned(), new.to_owned())));
    // The labels stay the Operator's, so this is no apply.
    (!labels.is_empty()).then_some(async move {
        let patch = Patch::Merge(json!({"metadata": {"labels": labels}}));
        let (api, name, params) = (
            Api::<Node>::all(client.clone()),
            node.name_any(),
            PatchParams::default(),
        );
        call(
            "pause or resume the GPU Operator's monitors",
            api.patch(&name, &params, &patch),
        )
        .await
        .map(drop)
    })
}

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
