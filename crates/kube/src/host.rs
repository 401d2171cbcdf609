//! The host, as a plugin in a pod sees it.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gpukit_linux::file::{self, MIB};
use gpukit_linux::host::Host;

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

/// Finds sockets of the host's services that lie in unusual places. `locate` gets the path at
/// which each socket was bound, and returns the path to try, if any.
///
/// This only adds to the usual places, so a table that cannot be read gives nothing.
pub(crate) fn find_sockets(
    host: Option<&Host>,
    locate: impl Fn(&Path) -> Option<PathBuf>,
) -> Vec<PathBuf> {
    // The table is that of a network namespace, and the host's first process is in the host's.
    let table = host.map(|host| file::read(host.seen("/proc/1/net/unix"), 64 * MIB));
    let Some(Ok(table)) = table else {
        return Vec::new();
    };
    let table = String::from_utf8_lossy(&table);
    // The path is the last column, and no other column has a slash.
    let bound = table
        .lines()
        .filter_map(|line| line.get(line.find(" /")? + 1..));
    let paths: BTreeSet<_> = bound.filter_map(|path| locate(Path::new(path))).collect();
    // Any user can bind a socket of such a name, or link the name to some other socket of root's.
    let trusted = |path: &PathBuf| {
        let seen = socket(host, path);
        let is_roots = seen.symlink_metadata().is_ok_and(|file| file.uid() == 0);
        (is_roots && seen.file_name() == path.file_name()).then_some(seen)
    };
    paths.iter().filter_map(trusted).collect()
}
