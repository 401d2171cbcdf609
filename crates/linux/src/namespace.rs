//! Joining the namespaces of a container that is being made.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::process::{Gid, Uid};
use rustix::thread::{
    LinkNameSpaceType, move_into_link_name_space, set_thread_groups, set_thread_res_gid,
    set_thread_res_uid,
};

use crate::Context;
use crate::file::{self, KIB, optional};

/// The directory in /proc of a process, or else of this one.
pub(crate) fn proc_directory(pid: Option<u32>) -> PathBuf {
    pid.map_or_else(|| "/proc/self".into(), |pid| format!("/proc/{pid}").into())
}

/// True under a rootless engine, for example. Only the initial user namespace maps every id to
/// itself.
pub fn we_are_in_a_user_namespace() -> bool {
    file::read_text("/proc/self/uid_map", 64 * KIB)
        .is_ok_and(|map| !map.split_whitespace().eq(["0", "0", "4294967295"]))
}

/// Those namespaces of a process that we are not in yet. The kernel lets only a process with one
/// thread join them.
#[derive(Debug)]
pub struct Namespaces {
    directory: PathBuf,
    mount: Option<File>,
    user: Option<File>,
    user_differs: bool,
}

impl Namespaces {
    pub fn of(pid: Option<u32>) -> io::Result<Self> {
        let directory = proc_directory(pid).join("ns");
        let mount = other_than_ours(&directory, "mnt")?;
        // A kernel may be built without user namespaces.
        let user = optional(other_than_ours(&directory, "user"))?.flatten();
        Ok(Self {
            user_differs: user.is_some(),
            directory,
            mount,
            user,
        })
    }

    /// Joins the mount namespace, keeping our own rights if they suffice for that.
    pub fn enter_mounts(&mut self) -> io::Result<()> {
        let Some(mount) = self.mount.take() else {
            return Ok(());
        };
        let enter = || move_into_link_name_space(mount.as_fd(), Some(LinkNameSpaceType::Mount));
        let entered = match enter() {
            Err(Errno::PERM) if self.user.is_some() => {
                self.enter_user()?;
                enter()
            }
            entered => entered,
        };
        entered.cannot("enter", self.directory.join("mnt"))
    }

    /// Gives up all rights but those of the container's root user. Its file systems refuse files
    /// from any user that it does not map.
    pub fn become_root_inside(&mut self) -> io::Result<()> {
        if !self.user_differs {
            return Ok(());
        }
        // Rootless engines forbid this, and there the groups are the user's own anyway.
        let _ = set_thread_groups(&[]);
        self.enter_user()?;
        let switched = set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT)
            .and_then(|()| set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT));
        match switched {
            // A container may map only the user who started it, under another id than 0.
            Err(Errno::INVAL) => Ok(()),
            switched => switched.cannot("become root in", self.directory.join("user")),
        }
    }

    fn enter_user(&mut self) -> io::Result<()> {
        self.user.take().map_or(Ok(()), |user| {
            move_into_link_name_space(user.as_fd(), Some(LinkNameSpaceType::User))
                .cannot("enter", self.directory.join("user"))
        })
    }
}

fn other_than_ours(directory: &Path, kind: &str) -> io::Result<Option<File>> {
    let (path, ours) = (directory.join(kind), Path::new("/proc/self/ns").join(kind));
    let namespace = File::open(&path).cannot("open", &path)?;
    let ours = ours.metadata().cannot("open", &ours)?;
    let is_other = namespace.metadata()?.ino() != ours.ino();
    Ok(is_other.then_some(namespace))
}
