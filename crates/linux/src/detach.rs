//! Lets a process outlive the service or the pod that started it. Each function is for a process
//! with one thread that is about to become another program.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_bind, mount_change};
use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};

use crate::{Context, mount_table};

/// Joins the namespaces of the first process, which is the host's in a pod with `hostPID`.
pub fn join_first_process() -> io::Result<()> {
    for kind in ["cgroup", "ipc", "net", "uts", "mnt"] {
        let path = Path::new("/proc/1/ns").join(kind);
        let namespace = File::open(&path).cannot("open", &path)?;
        move_into_link_name_space(namespace.as_fd(), None).cannot("enter", &path)?;
    }
    Ok(())
}

/// systemd and the engines kill whatever is left in a cgroup of theirs. The process goes to the top of
/// each hierarchy of cgroup v1, and in v2, whose inner cgroups take no process, to one named `name`.
pub fn leave_cgroups(name: &str) -> io::Result<()> {
    let mounts = mount_table::read()?;
    let of_host = mounts
        .iter()
        .filter(|it| it.root == "/" && it.point.starts_with("/sys/fs/cgroup"));
    for mount in of_host {
        let directory = match &*mount.kind {
            "cgroup" => Path::new(&mount.point).to_owned(),
            "cgroup2" => Path::new(&mount.point).join(name),
            _ => continue,
        };
        fs::create_dir_all(&directory)
            .and_then(|()| fs::write(directory.join("cgroup.procs"), "0"))
            .cannot("join the cgroup", &directory)?;
    }
    Ok(())
}

/// Mounts a tmpfs of half the memory, unless `directory` has a file system of its own.
pub fn mount_shared_memory(directory: &Path) -> io::Result<()> {
    let mount_once = || {
        fs::create_dir_all(directory)?;
        if directory.metadata()?.dev() != directory.join("..").metadata()?.dev() {
            return Ok(());
        }
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        io::Result::Ok(mount(
            "shm",
            directory,
            "tmpfs",
            flags,
            c"size=50%,mode=755",
        )?)
    };
    mount_once().cannot("mount a tmpfs at", directory)
}

/// Shows `source` at `target` to this process and its children alone. They still see what others
/// mount and unmount.
#[expect(unsafe_code, reason = "rustix has no safe call that makes a namespace")]
pub fn bind_for_ourselves(source: &Path, target: &Path) -> io::Result<()> {
    // SAFETY: only a table of descriptors that is unshared can mislead Rust's code.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }
        .and_then(|()| {
            mount_change(
                "/",
                MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC,
            )
        })
        .and_then(|()| mount_bind(source, target))
        .cannot("mount", source)
}
