//! Tells from an OCI config which container of which pod it is.

use std::collections::BTreeSet;
use std::path::Path;

use gpukit_linux::program;
use gpukit_model::request::Container;

use super::checkpoint::PodDevicesEntry;

/// The annotations for a pod's UID and a container's name: containerd's, then CRI-O's.
const ANNOTATIONS: [[&str; 2]; 2] = [
    [
        "io.kubernetes.cri.sandbox-uid",
        "io.kubernetes.cri.container-name",
    ],
    ["io.kubernetes.pod.uid", "io.kubernetes.container.name"],
];
const USUAL_ROOT: &str = "/var/lib/kubelet";
/// Directories in the kubelet's root. A pod that may mount one can already offer or see every
/// device.
const AGENT_DIRECTORIES: [&str; 2] = ["device-plugins", "pod-resources"];

/// An engine sets its own annotations, but a pod's author can forge those of the other engine. So
/// every UID and name that is found is kept, and [`Self::holds`] requires them to agree.
#[derive(Debug, Default)]
pub struct PodContainer<'a> {
    pod_uids: BTreeSet<&'a str>,
    names: BTreeSet<&'a str>,
    kubelet_root: Option<&'a Path>,
    mount_sources: Vec<&'a Path>,
}

impl<'a> PodContainer<'a> {
    /// `None` if the container is not the kubelet's.
    pub fn of(container: &'a Container) -> Option<Self> {
        let mut found = Self {
            mount_sources: container.mount_sources.iter().map(AsRef::as_ref).collect(),
            ..Self::default()
        };
        let annotation = |key| container.annotations.get(key).map(String::as_str);
        for [pod_uid, name] in ANNOTATIONS {
            found.pod_uids.extend(annotation(pod_uid));
            found.names.extend(annotation(name));
        }
        // cri-dockerd sets no annotations, and containerd before 1.7 may omit the UID. The path of
        // the termination log tells both.
        for (root, pod_uid, name) in
            (container.mount_sources.iter()).filter_map(|path| termination_log(path))
        {
            found.kubelet_root = Some(root);
            found.pod_uids.insert(pod_uid);
            found.names.insert(name);
        }
        (!found.pod_uids.is_empty() || !found.names.is_empty()).then_some(found)
    }

    pub fn holds(&self, entry: &PodDevicesEntry) -> bool {
        self.pod_uids.iter().eq([&&*entry.pod_uid])
            && self.names.iter().eq([&&*entry.container_name])
    }

    /// Whether it is a device plugin, an exporter or the like. The directory's name alone would not
    /// do: any pod can call an `emptyDir` volume `pod-resources`.
    pub fn is_node_agent(&self) -> bool {
        let roots = || [Path::new(USUAL_ROOT)].into_iter().chain(self.kubelet_root);
        self.mount_sources.iter().any(|source| {
            let mut names = AGENT_DIRECTORIES
                .iter()
                .filter(|name| source.ends_with(name));
            names.any(|name| roots().any(|root| program::is_same(source, &root.join(name))))
        })
    }
}

/// The kubelet mounts `ROOT/pods/UID/containers/NAME/ID` into each container as its termination
/// log. Returns ROOT, UID and NAME.
fn termination_log(source: &Path) -> Option<(&Path, &str, &str)> {
    let [name, containers, pod, pods, root] =
        std::array::from_fn(|up| source.ancestors().nth(up + 1));
    let found = (
        root?,
        pod?.file_name()?.to_str()?,
        name?.file_name()?.to_str()?,
    );
    (containers?.ends_with("containers") && pods?.ends_with("pods")).then_some(found)
}
