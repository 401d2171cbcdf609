//! Where a first install goes when no directory is named.

use std::path::Path;

use gpukit_config::location::DEFAULT_INSTALL_DIRECTORY;
use rustix::fs::{StatVfsMountFlags as Flags, statvfs};

/// Best first. On GKE's own system only the third is both writable and executable.
pub(super) const DIRECTORIES: [&str; 4] = [
    DEFAULT_INSTALL_DIRECTORY,
    "/opt/gpukit",
    "/home/kubernetes/bin/gpukit",
    "/var/lib/gpukit/install",
];

/// A driver there is replaced whole at an upgrade, and is mounted into containers.
const DRIVER_FILES: [&str; 3] = ["bin/nvidia-smi", "lib/libcuda.so.1", "lib64/libcuda.so.1"];

/// The first directory that will do. If none does, the usual one gives the clearest error.
pub(super) fn choose() -> &'static str {
    let has_parent = |directory: &&str| !directory.starts_with("/home") || exists_above(directory);
    let mut candidates = DIRECTORIES.into_iter().filter(has_parent);
    (candidates.find(|directory| objection(directory).is_none())).unwrap_or(DIRECTORIES[0])
}

fn exists_above(directory: &str) -> bool {
    Path::new(directory).parent().is_some_and(Path::is_dir)
}

/// Why no toolkit should go into `directory`, as the rest of a sentence about it.
pub(crate) fn objection(directory: &str) -> Option<&'static str> {
    let holds = |name: &&str| Path::new(directory).join(name).symlink_metadata().is_ok();
    let flags = mount_flags(Path::new(directory));
    if DRIVER_FILES.iter().any(holds) {
        Some("holds the driver")
    } else if flags.contains(Flags::RDONLY) {
        Some("is read-only")
    } else {
        flags.contains(Flags::NOEXEC).then_some("is mounted noexec")
    }
}

pub(crate) fn is_read_only(path: impl AsRef<Path>) -> bool {
    mount_flags(path.as_ref()).contains(Flags::RDONLY)
}

/// Those of the file system on which `path` is, or would be made.
fn mount_flags(path: &Path) -> Flags {
    let mount = path.ancestors().find_map(|path| statvfs(path).ok());
    mount.map_or(Flags::empty(), |mount| mount.f_flag)
}
