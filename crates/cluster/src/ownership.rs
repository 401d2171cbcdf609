//! Which of a Node's labels and conditions are gpukit's, by the API server's own record of who
//! wrote each field.

use std::collections::BTreeSet;

use kube::ResourceExt;
use serde_json::Value;

use crate::node::Node;

pub(crate) const MANAGER: &str = "gpukit";

/// The names of those that gpukit has written, and of those that others have. Both may hold a name.
#[derive(Default)]
pub(crate) struct Owners {
    pub(crate) ours: BTreeSet<String>,
    pub(crate) theirs: BTreeSet<String>,
}

impl Owners {
    pub(crate) fn of_labels(node: &Node) -> Self {
        Self::of(node, "/f:metadata/f:labels", |key| {
            key.strip_prefix("f:").map(Into::into)
        })
    }

    pub(crate) fn of_conditions(node: &Node) -> Self {
        Self::of(node, "/f:status/f:conditions", |key| {
            let key: Value = serde_json::from_str(key.strip_prefix("k:")?).ok()?;
            key["type"].as_str().map(Into::into)
        })
    }

    fn of(node: &Node, pointer: &str, name: impl Fn(&str) -> Option<String>) -> Self {
        let mut owners = Self::default();
        for entry in node.managed_fields() {
            let fields = entry.fields_v1.as_ref();
            let fields = fields.and_then(|fields| fields.0.pointer(pointer)?.as_object());
            let names = fields
                .into_iter()
                .flatten()
                .filter_map(|(key, _)| name(key));
            match (entry.manager.as_deref(), entry.operation.as_deref()) {
                (Some(MANAGER), Some("Apply")) => owners.ours.extend(names),
                _ => owners.theirs.extend(names),
            }
        }
        owners
    }
}
