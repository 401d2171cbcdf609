//! Docker keeps a container's name and image out of its bundle.

use std::collections::HashMap;
use std::path::Path;

use gpukit_install::running::{ListedContainer, list_containers};
use gpukit_model::beneath;
use gpukit_model::edits::or_empty;
use gpukit_model::engines::DOCKER;
use serde::Deserialize;

use super::{Identity, bundle, read_json};

const USUAL_DIRECTORY: &str = "/var/lib/docker/containers";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Stored {
    name: String,
    config: StoredConfig,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct StoredConfig {
    image: String,
    #[serde(default, deserialize_with = "or_empty")]
    labels: HashMap<String, String>,
}

/// Docker's own answer, which is asked for at most once.
#[derive(Default)]
pub(super) struct Listing(Option<Vec<ListedContainer>>);

impl Listing {
    /// `root` is the root of the container's monitor.
    pub(super) fn describe(
        &mut self,
        identity: &mut Identity,
        config: &bundle::Config,
        root: &Path,
    ) {
        let Some(id) = identity.container_id.clone() else {
            return;
        };
        // The container's /etc/hostname comes from its directory, or from that of the container
        // whose network it shares.
        let mut directories = config
            .mount_sources()
            .filter_map(|source| source.parent()?.parent());
        let directory = directories.find(|directory| directory.ends_with("containers"));
        let stored =
            (directory.into_iter().chain([Path::new(USUAL_DIRECTORY)])).find_map(|directory| {
                read_json::<Stored>(&beneath(root, directory).join(&id).join("config.v2.json"))
            });
        if let Some(Stored { name, config }) = stored {
            identity.name = Some(name.trim_start_matches('/').to_owned());
            identity.image = Some(config.image);
            return bundle::CRIO.describe(identity, &config.labels);
        }
        // A member of the group docker may ask, but not read.
        let listed = (self.0)
            .get_or_insert_with(|| list_containers(DOCKER.socket.as_ref()).unwrap_or_default());
        if let Some(listed) = listed.iter().find(|listed| listed.id == id) {
            (identity.name, identity.image) =
                (Some(listed.name.clone()), Some(listed.image.clone()));
        }
    }
}
