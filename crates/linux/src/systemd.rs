//! Reaching the systemd of the system whose `/` we see at `root`.

use std::path::Path;
use std::process::Command;

use crate::program;

/// The test that `sd_booted` makes.
pub fn is_running(root: impl AsRef<Path>) -> bool {
    // An empty root means `/`, as it does to `command_in`.
    let mut path = root.as_ref().as_os_str().to_owned();
    path.push("/run/systemd/system");
    Path::new(&path).is_dir()
}

pub fn systemctl(root: impl AsRef<Path>) -> Command {
    let mut command = program::command_in(root.as_ref(), "systemctl");
    // A pod's view of the host is a chroot, in which systemctl would do nothing and succeed.
    command.env("SYSTEMD_IGNORE_CHROOT", "1");
    // With a service's socket, systemctl would report its own exit as that service's.
    command.env_remove("NOTIFY_SOCKET");
    command
}
