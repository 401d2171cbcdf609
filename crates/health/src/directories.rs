//! Where the health state is kept, on the host and in a pod.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gpukit_linux::host::Host;
use gpukit_node::faults::{self, DIRECTORY, POD_DIRECTORY};
use rustix::fs::{Access, AtFlags, CWD, StatxAttributes, StatxFlags, access, statx};

/// A node can have two ledgers, because the GPU Operator's plugin pod cannot write the host's.
#[derive(Debug, Clone)]
pub(crate) struct Directories {
    /// Where this process records faults. Monitors that share it share their faults.
    pub(crate) own: PathBuf,
    /// Where the other ledger would be. Its fatal faults count here too.
    pub(crate) other: PathBuf,
}

impl Directories {
    pub(crate) fn find() -> Self {
        let (host, pod) = (Path::new(DIRECTORY), Path::new(POD_DIRECTORY));
        let in_plugin_pod = pod.parent().is_some_and(|plugins| {
            is_mount_point(plugins)
                || (std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() && plugins.is_dir())
        });
        let host_state_is_mounted = (host.ancestors())
            .take_while(|directory| *directory != Path::new("/"))
            .any(is_mount_point);
        let (own, other) = if in_plugin_pod && !host_state_is_mounted {
            (pod.into(), Host::likeliest().reach(host))
        } else {
            (host.into(), pod.into())
        };
        Self { own, other }
    }

    /// The other directory, if it exists and this process may write it.
    pub(crate) fn other_if_writable(&self) -> Option<&Path> {
        let other = &*self.other;
        (faults::is_within_reach(other) && access(other, Access::WRITE_OK).is_ok()).then_some(other)
    }
}

/// Before Linux 5.8, `statx` does not mark a mount's root, so the parent's device is compared too.
fn is_mount_point(path: &Path) -> bool {
    let device = |path: &Path| Some(path.metadata().ok()?.dev());
    statx(CWD, path, AtFlags::empty(), StatxFlags::empty())
        .is_ok_and(|file| file.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
        || (device(path).zip(path.parent().and_then(device)))
            .is_some_and(|(own, above)| own != above)
}
