//! Takes back what an installation's agents wrote. They cannot do that themselves, since they lose
//! their rights as they are removed, and cannot tell a removal from a restart.

use gpukit_model::Result;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::client::call;
use crate::mig_state::{has_mig_state, pause_monitors, write_mig_state};
use crate::node::Node;
use crate::node_object::{NodeObject, RELEASE};

const PAGE: u32 = 200;

/// Removes what the agents of `release` have written from all Nodes, and returns how many there were.
pub async fn clean_nodes(client: Client, release: &str) -> Result<usize> {
    let (api, mut page) = (
        Api::<Node>::all(client.clone()),
        ListParams::default().limit(PAGE),
    );
    let (mut cleaned, mut result) = (0, Ok(()));
    loop {
        let nodes = call("list the Nodes", api.list(&page)).await?;
        for node in nodes.items {
            if node
                .annotations()
                .get(RELEASE)
                .is_some_and(|name| name == release)
            {
                if !has_mig_state(&node, None) {
                    if let Some(resume) = pause_monitors(&client, &node, false) {
                        result = result.and(resume.await);
                    }
                    result = result.and(write_mig_state(&client, &node, None).await);
                }
                result = result.and(clean_node(NodeObject::new(client.clone(), node)).await);
                cleaned += 1;
            }
        }
        page.continue_token = nodes.metadata.continue_.filter(|token| !token.is_empty());
        if page.continue_token.is_none() {
            return result.map(|()| cleaned);
        }
    }
}

/// The annotation goes last, so that another run finds a Node that this one did not finish.
async fn clean_node(mut node: NodeObject) -> Result<()> {
    node.apply_conditions(Vec::new()).await?;
    let (ours, others) = node.taints();
    if !ours.is_empty() {
        node.replace_taints(others).await?;
    }
    node.apply_metadata(json!({"name": node.latest.name_any()}))
        .await
}
