//! Private namespaces, in which the machine has its driver but no engine, toolkit or config.

use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use gpukit_linux::{Context, file, program};
use rustix::mount::{MountFlags, mount, mount_bind_recursive, mount_move};

use crate::Result;

/// The first directory in which gpukit and the engines look for programs.
pub(crate) const PROGRAMS: &str = program::SYSTEM_DIRECTORIES[0];
/// An empty directory covers each of these that exists.
const HIDDEN: [&str; 11] = [
    "/etc/cdi",
    "/etc/containerd",
    "/etc/crio",
    "/etc/docker",
    "/etc/nvidia-container-runtime",
    "/etc/nvidia-container-toolkit",
    "/etc/nvidia-k8s-device-plugin",
    "/opt/gpukit",
    "/usr/local/nvidia/.gpukit",
    "/var/lib",
    "/var/log",
];
/// The driver's own parts of /run have names that start with one of these.
const KEPT_IN_RUN: [&str; 3] = ["nvidia", "opengl-driver", "current-system"];

/// Starts this program again in new namespaces.
pub(crate) fn enter(directory: &Path) -> Result {
    if !rustix::process::geteuid().is_root() {
        return Err("run this as root".into());
    }
    let error = Command::new("unshare")
        .args([
            "--mount",
            "--net",
            "--ipc",
            "--uts",
            "--propagation=private",
        ])
        .arg(std::env::current_exe()?)
        .arg("--inside")
        .arg(std::path::absolute(directory)?)
        .env_clear()
        .env("PATH", program::SYSTEM_DIRECTORIES.join(":"))
        .exec();
    Err(format!("cannot run unshare, of util-linux: {error}").into())
}

pub(crate) fn hide_the_machines_set_up(programs: &Path) -> Result {
    let namespace = |pid: &str| fs::read_link(format!("/proc/{pid}/ns/mnt"));
    if namespace("self")? == namespace("1")? {
        return Err("this is the machine's own mount namespace".into());
    }
    let covered = HIDDEN.into_iter().chain(["/run", PROGRAMS]);
    if let Some(path) = covered.into_iter().find(|path| programs.starts_with(path)) {
        return Err(format!("unpack the archive outside {path}").into());
    }
    for directory in HIDDEN
        .map(Path::new)
        .into_iter()
        .filter(|path| path.is_dir())
    {
        cover(directory)?;
    }
    // The new /run is put together elsewhere, while the old one can still be seen.
    let new_run = Path::new("/var/lib/run");
    fs::create_dir(new_run)?;
    cover(new_run)?;
    for path in file::list("/run")? {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if path.is_dir() && KEPT_IN_RUN.iter().any(|start| name.starts_with(start)) {
            let place = new_run.join(&*name);
            fs::create_dir(&place)?;
            mount_bind_recursive(&path, place).cannot("bind", &path)?;
        }
    }
    mount_move(new_run, "/run").cannot("cover", "/run")?;
    cover(Path::new(PROGRAMS))?;
    for path in file::list(programs)? {
        symlink(
            &path,
            Path::new(PROGRAMS).join(path.file_name().unwrap_or_default()),
        )?;
    }
    Ok(())
}

fn cover(directory: &Path) -> Result {
    let covered = mount(
        "tmpfs",
        directory,
        "tmpfs",
        MountFlags::empty(),
        c"mode=755",
    );
    Ok(covered.cannot("cover", directory)?)
}
