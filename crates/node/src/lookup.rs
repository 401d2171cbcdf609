//! Looks for files that a node may or may not have, and tells their absence from a failure.
//!
//! A file that an unprivileged user may not read counts as absent too, since a rootless engine
//! could not give it to a container either. For root, that is a failure.

use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gpukit_linux::Context;
use gpukit_linux::file::{self, MIB, optional};
use gpukit_model::Problem;
use rustix::io::Errno;
use rustix::thread::{CapabilitySet, capabilities};

/// The largest file of the driver in /proc, mig-minors, has 110 KB.
pub(crate) const MAX_TEXT_SIZE: u64 = 4 * MIB;
/// The kernel gives the initial user namespace this inode number.
const INITIAL_USER_NAMESPACE: u64 = 0xEFFF_FFFD;

/// `None` if nothing is there for this process.
pub fn found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if means_absent(&error) => Ok(None),
        Err(error) => Err(error),
    }
}

pub fn metadata(path: impl AsRef<Path>) -> io::Result<Option<Metadata>> {
    found(fs::metadata(&path).cannot("look at", &path))
}

pub fn exists(path: impl AsRef<Path>) -> io::Result<bool> {
    Ok(metadata(path)?.is_some())
}

/// Whether its directory has that name. Unlike [`exists`], it counts a dangling link, and fails if
/// the directory cannot be searched.
pub fn has_name(path: impl AsRef<Path>) -> io::Result<bool> {
    Ok(optional(fs::symlink_metadata(&path).cannot("look at", &path))?.is_some())
}

/// A file of /proc or /sys. It is empty if it is absent.
pub fn text(path: impl AsRef<Path>) -> io::Result<String> {
    Ok(found(file::read_text(path, MAX_TEXT_SIZE))?.unwrap_or_default())
}

/// The paths in a directory, sorted. There are none if it is absent.
pub fn list(directory: impl AsRef<Path>) -> io::Result<Vec<PathBuf>> {
    Ok(found(file::list(directory))?.unwrap_or_default())
}

/// Adds the remedy to a failure of one of the functions above.
pub fn problem(error: io::Error) -> Problem {
    let remedy = match error.kind() {
        ErrorKind::PermissionDenied => {
            "let this process read it; see its permissions and the security module's log"
        }
        _ => "see `ulimit -n` and `dmesg`, and try again once it can be read",
    };
    Problem::io(&error, remedy)
}

fn means_absent(error: &io::Error) -> bool {
    match error.kind() {
        ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::InvalidFilename => true,
        ErrorKind::PermissionDenied => !may_read_everything(),
        // A loop of links leads nowhere. Its kind has no stable name yet.
        kind => kind == io::Error::from(Errno::LOOP).kind(),
    }
}

/// The user id is no guide: a rootless engine runs us as 0 in its own user namespace.
fn may_read_everything() -> bool {
    let overriding = CapabilitySet::DAC_OVERRIDE | CapabilitySet::DAC_READ_SEARCH;
    let lacks_capability =
        capabilities(None).is_ok_and(|sets| !sets.effective.intersects(overriding));
    let is_nested = fs::metadata("/proc/self/ns/user")
        .is_ok_and(|namespace| namespace.ino() != INITIAL_USER_NAMESPACE);
    !lacks_capability && !is_nested
}
