//! What an OCI config says of its container.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use gpukit_model::edits::or_empty;
use serde::Deserialize;

use super::{Identity, read_json};

/// An engine's annotations or labels. Of several keys for a value, the first that is set counts.
pub(super) struct Keys {
    name: &'static [&'static str],
    pod: &'static str,
    namespace: &'static str,
    image: &'static str,
}

pub(super) const CONTAINERD: Keys = Keys {
    name: &["io.kubernetes.cri.container-name", "nerdctl/name"],
    pod: "io.kubernetes.cri.sandbox-name",
    namespace: "io.kubernetes.cri.sandbox-namespace",
    image: "io.kubernetes.cri.image-name",
};

/// cri-dockerd uses the first three as labels.
pub(super) const CRIO: Keys = Keys {
    name: &["io.kubernetes.container.name"],
    pod: "io.kubernetes.pod.name",
    namespace: "io.kubernetes.pod.namespace",
    image: "io.kubernetes.cri-o.ImageName",
};

impl Keys {
    pub(super) fn describe(&self, identity: &mut Identity, values: &HashMap<String, String>) {
        let name = self.name.iter().find_map(|key| values.get(*key));
        for (field, value) in [
            (&mut identity.name, name),
            (&mut identity.pod, values.get(self.pod)),
            (&mut identity.namespace, values.get(self.namespace)),
            (&mut identity.image, values.get(self.image)),
        ] {
            *field = value.cloned().or(field.take());
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Config {
    #[serde(deserialize_with = "or_empty")]
    annotations: HashMap<String, String>,
    #[serde(deserialize_with = "or_empty")]
    mounts: Vec<Mount>,
}

#[derive(Deserialize)]
struct Mount {
    source: Option<PathBuf>,
}

impl Config {
    pub(super) fn read(bundle: &Path) -> Self {
        read_json(&bundle.join("config.json")).unwrap_or_default()
    }

    pub(super) fn describe(&self, identity: &mut Identity, keys: &Keys) {
        keys.describe(identity, &self.annotations);
    }

    pub(super) fn mount_sources(&self) -> impl Iterator<Item = &Path> {
        self.mounts
            .iter()
            .filter_map(|mount| mount.source.as_deref())
    }
}
