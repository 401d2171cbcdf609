//! The work inside a container's root. docs/hook.md has the rules that it keeps.
//!
//! A step that fails warns and the container starts: most programs need few of these steps, and
//! none of them grants or withholds a device. Only a read that fails by the host's fault stops it.

pub(crate) mod compat;
pub(crate) mod devices;
mod driver;
mod libraries;
pub(crate) mod links;
mod listing;
pub(crate) mod loader;
mod loader_config;
mod names;
mod read_ahead;
mod scan;

use std::io;
use std::path::Path;

use gpukit_linux::Root;
use gpukit_linux::confined::Writer;
use gpukit_linux::cover::cover;
use gpukit_model::rootfs::{Link, RootfsEdits};
use gpukit_model::{Problem, Remedy, Result};

use crate::log::Log;

/// Everyone may read what we write, since the container's user need not be root.
const FILE_MODE: u32 = 0o644;

/// Call it in the container's mount namespace, after the driver's files are mounted and before
/// the root is switched.
pub fn apply(root: &Root, edits: &RootfsEdits, log: &Log) -> Result<()> {
    let container = Container::new(root, log)?;
    let version = edits.driver_version.as_ref();
    let mut buffer = None;
    let old_cache = (!edits.library_directories.is_empty())
        .then(|| loader::OldCache::read(&container, &mut buffer));
    let wanted = |link: &&Link| !links::is_for_another_gpu(&container, link);
    let links = links::make(&container, edits.links.iter().filter(wanted));
    if edits.freeze_device_nodes {
        devices::freeze_nodes(&container);
    }
    if edits.application_profile {
        devices::write_profile(&container);
    }
    // Last, so that reading ahead has the most time.
    if let Some(old_cache) = old_cache {
        let compat = edits.cuda_compat.as_ref().filter(|compat| {
            // Naming both versions would rule out every older package, since those have no note.
            let cuda = compat
                .host_cuda_version
                .as_ref()
                .filter(|_| version.is_none());
            compat::is_better(&container, &compat.directory, version, cuda)
        });
        let wanted = loader::Wanted {
            directories: &edits.library_directories,
            driver_version: version,
            compat_directory: compat.map(|compat| compat.directory.as_path()),
            links: &links,
        };
        loader::update(&container, &wanted, old_cache);
    }
    check_reads(root)
}

/// The container would start with a linker cache that lacks libraries, perhaps the driver's.
pub(crate) fn check_reads(root: &Root) -> Result<()> {
    root.check_reads().remedy(
        "check the node's disks, memory and limit on open files, and start the container again",
    )
}

/// What every step works with.
pub(crate) struct Container<'a> {
    pub(crate) root: &'a Root,
    pub(crate) writer: Writer<'a>,
    pub(crate) log: &'a Log,
}

impl<'a> Container<'a> {
    pub(crate) fn new(root: &'a Root, log: &'a Log) -> Result<Self> {
        let remedy = "give the container a root file system of its own";
        let ours = root.find("/").remedy(remedy)?.stat;
        let hosts = rustix::fs::stat("/").remedy(remedy)?;
        if (ours.st_dev, ours.st_ino) == (hosts.st_dev, hosts.st_ino) {
            let cause = format!("the root {} is the host's", root.path().display());
            return Err(Problem::new(cause, remedy));
        }
        let writer = Writer::new(root).remedy("mount /proc where the runtime runs")?;
        Ok(Self { root, writer, log })
    }

    /// Writes a file that the container cannot do without, or else mounts it there.
    fn write_or_cover(&self, path: &Path, content: &[u8]) -> io::Result<()> {
        self.writer
            .write(path, content, FILE_MODE)
            .or_else(|first| {
                self.log.debug(&first);
                cover(&self.writer, path, content)
                    .map_err(|second| io::Error::other(format!("{first}; {second}")))
            })
    }

    /// Warns of a failed step, saying what the container will miss.
    fn warn_if_failed(&self, step: io::Result<()>, effect: &str, remedy: &str) {
        if let Err(error) = step {
            self.log.warn(Problem::new(error, remedy).within(effect));
        }
    }
}
