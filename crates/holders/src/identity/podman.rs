//! podman keeps a container's image in the index of its storage.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::{Identity, read_json};

/// A container that is removed when it ends is in the second.
const INDEXES: [&str; 2] = ["containers.json", "volatile-containers.json"];

#[derive(Deserialize)]
struct Entry {
    id: String,
    /// [`Metadata`] as JSON.
    #[serde(default)]
    metadata: String,
}

#[derive(Deserialize)]
struct Metadata {
    #[serde(rename = "image-name")]
    image_name: String,
}

/// For each storage that has been read, the metadata by container id.
#[derive(Default)]
pub(super) struct Stores(HashMap<PathBuf, HashMap<String, String>>);

impl Stores {
    /// `bundle` is like `/proc/MONITOR/root/STORAGE/ID/userdata`.
    pub(super) fn describe(&mut self, identity: &mut Identity, bundle: &Path) {
        let (Some(storage), Some(id)) = (bundle.ancestors().nth(2), &identity.container_id) else {
            return;
        };
        // Each container has a monitor of its own, and they all lead to the same storage.
        let key = storage.iter().skip_while(|name| *name != "root").collect();
        let store = self.0.entry(key).or_insert_with(|| {
            let indexes = INDEXES
                .iter()
                .filter_map(|name| read_json::<Vec<Entry>>(&storage.join(name)));
            indexes
                .flatten()
                .map(|entry| (entry.id, entry.metadata))
                .collect()
        });
        let metadata = store
            .get(id)
            .and_then(|text| serde_json::from_str::<Metadata>(text).ok());
        identity.image = metadata
            .map(|metadata| metadata.image_name)
            .filter(|name| !name.is_empty());
    }
}
