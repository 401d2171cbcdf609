//! What every step inside a container's root works with.

use std::io;
use std::path::Path;

use gpukit_linux::Root;
use gpukit_linux::confined::Writer;
use gpukit_linux::cover::cover;
use gpukit_model::{ErrorKind, Problem, Remedy, Result};

use crate::log::Log;

/// Everyone may read what we write, since the container's user need not be root.
pub(super) const FILE_MODE: u32 = 0o644;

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
            return Err(Problem::new(cause, remedy).with_kind(ErrorKind::Refused));
        }
        let writer = Writer::new(root).remedy("mount /proc where the runtime runs")?;
        Ok(Self { root, writer, log })
    }

    /// Call it last. After a read that failed through the host's fault, the linker cache may lack
    /// libraries, perhaps the driver's, so the container must not start.
    pub(crate) fn check_reads(&self) -> Result<()> {
        self.root.check_reads().remedy(
            "check the node's disks, memory and limit on open files, and start the container again",
        )
    }

    /// Writes a file that the container needs. If that fails, it mounts a copy at the path.
    pub(super) fn write_or_cover(&self, path: &Path, content: &[u8]) -> io::Result<()> {
        let Err(first) = self.writer.write(path, content, FILE_MODE) else {
            return Ok(());
        };
        self.log.debug(&first);
        cover(&self.writer, path, content)
            .map_err(|second| io::Error::other(format!("{first}; {second}")))
    }

    /// Warns of a failed step. `effect` says what the container will miss.
    pub(super) fn warn_if_failed(&self, step: io::Result<()>, effect: &str, remedy: &str) {
        if let Err(error) = step {
            self.log.warn(Problem::io(&error, remedy).within(effect));
        }
    }
}
