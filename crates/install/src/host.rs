//! The host, as an installer in a pod sees it: its `/` read-only, and some directories a second time.

use std::path::{Path, PathBuf};

use gpukit_linux::{mount_table, program};
use gpukit_model::{Remedy, Result};

/// The host's name for a file that we see at `path`, or `path` if the host does not see it.
pub(crate) fn path_on_host(host_root: &Path, path: &Path) -> Result<PathBuf> {
    if host_root == Path::new("/") {
        return Ok(path.to_owned());
    }
    let mounts = mount_table::read().remedy("check that /proc is mounted")?;
    let find = || {
        let directory = path.parent()?.canonicalize().ok()?;
        let around = mounts
            .iter()
            .filter(|mount| directory.starts_with(&mount.point));
        let own = around.max_by_key(|mount| mount.point.len())?;
        let in_file_system = Path::new(&own.root).join(directory.strip_prefix(&own.point).ok()?);
        mounts.iter().find_map(|mount| {
            let seen = Path::new(&mount.point).join(in_file_system.strip_prefix(&mount.root).ok()?);
            let on_host = Path::new("/").join(seen.strip_prefix(host_root).ok()?);
            program::is_same(&seen, &directory).then_some(on_host.join(path.file_name()?))
        })
    };
    Ok(find().unwrap_or_else(|| path.to_owned()))
}
