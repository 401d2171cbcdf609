//! Where the engine and the kubelet may be listening, likeliest first.

use std::path::{Path, PathBuf};

use gpukit_linux::host::Host;
use gpukit_model::engines::cri_sockets;

const POD_RESOURCES: &str = "pod-resources/kubelet.sock";
/// Names the kubelet's root directory on the host. As a variable it also reaches `gpukit ps`.
const ROOT_VARIABLE: &str = "GPUKIT_KUBELET_DIR";
/// The kubelet's usual root directory, and those of k0s and MicroK8s.
const KUBELET_ROOTS: [&str; 3] = [
    "/var/lib/kubelet",
    "/var/lib/k0s/kubelet",
    "/var/snap/microk8s/common/var/lib/kubelet",
];

/// Only `named`, if it is given.
pub(crate) fn cri(host: Option<&Host>, named: Option<&Path>) -> impl Iterator<Item = PathBuf> {
    let usual = match named {
        Some(socket) => vec![socket.to_owned()],
        None => cri_sockets().map(PathBuf::from).into(),
    };
    let unusual = bound(host.filter(|_| named.is_none()), |path| {
        let has_its_name = |usual: &&str| Path::new(usual).file_name() == path.file_name();
        cri_sockets()
            .iter()
            .any(has_its_name)
            .then(|| path.to_owned())
    });
    seen(host, usual).chain(unusual)
}

pub(crate) fn pod_resources(host: Option<&Host>) -> impl Iterator<Item = PathBuf> {
    let named = std::env::var_os(ROOT_VARIABLE).filter(|root| !root.is_empty());
    let roots = match &named {
        Some(root) => vec![Path::new(root)],
        None => KUBELET_ROOTS.map(Path::new).into(),
    };
    let usual = roots.iter().map(|root| root.join(POD_RESOURCES)).collect();
    // The kubelet binds the socket under a temporary name in the same directory.
    let unusual = bound(host.filter(|_| named.is_none()), |path| {
        Some(path.with_file_name("kubelet.sock")).filter(|path| path.ends_with(POD_RESOURCES))
    });
    seen(host, usual).chain(unusual)
}

fn seen(host: Option<&Host>, paths: Vec<PathBuf>) -> std::vec::IntoIter<PathBuf> {
    let seen = |path: PathBuf| host.map(|host| host.socket(&path)).unwrap_or(path);
    Vec::from_iter(paths.into_iter().map(seen)).into_iter()
}

/// The host's table of sockets is read only if the iterator gets this far.
fn bound(
    host: Option<&Host>,
    locate: fn(&Path) -> Option<PathBuf>,
) -> impl Iterator<Item = PathBuf> {
    let host = host.cloned().into_iter();
    host.flat_map(move |host| host.find_sockets(locate))
}

/// The directory in which the kubelet looks for the sockets of DRA drivers. A pod must have it at
/// the usual path, since it sees the host read-only.
pub fn plugin_registry() -> PathBuf {
    let host = Host::visible().filter(Host::is_here);
    let found = host.and_then(|host| pod_resources(Some(&host)).find(|socket| socket.exists()));
    let root = found
        .as_deref()
        .and_then(|socket| socket.ancestors().nth(2));
    root.unwrap_or(Path::new(KUBELET_ROOTS[0]))
        .join("plugins_registry")
}
