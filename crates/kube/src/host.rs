//! The host, as a plugin in a pod sees it.

use std::path::{Path, PathBuf};

use gpukit_discover::host::Host;

/// `None` in a pod that does not have the host at /host.
pub(crate) fn visible() -> Option<Host> {
    let in_pod = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
    Some(Host::likeliest()).filter(|host| !(in_pod && host.is_here()))
}

/// A socket of the host: beneath the host's root, or else mounted at its own path.
pub(crate) fn socket(host: Option<&Host>, path: &Path) -> PathBuf {
    host.and_then(|host| host.find(path))
        .unwrap_or_else(|| path.to_owned())
}
