//! The host's processes, which include the shims and monitors of containers.

use std::io;

use gpukit_linux::host::Host;
use gpukit_linux::process::{CommandLine, Proc};

pub(crate) struct Process {
    proc: Proc,
    pid: u32,
    pub(crate) command: CommandLine,
}

impl Process {
    /// The systemd service whose cgroup holds it.
    pub(crate) fn service(&self) -> io::Result<Option<String>> {
        let cgroups = self.proc.read(self.pid, "cgroup")?;
        Ok(cgroups.and_then(|cgroups| service_in(&cgroups)))
    }
}

pub(crate) fn list(host: &Host) -> io::Result<Vec<Process>> {
    let proc = Proc::at(host.seen("/proc"));
    let mut processes = Vec::new();
    for pid in proc.pids()? {
        if let Some(command) = proc.command_line(pid)? {
            let proc = proc.clone();
            processes.push(Process { proc, pid, command });
        }
    }
    Ok(processes)
}

/// The innermost service in the text of `/proc/PID/cgroup`.
pub(crate) fn service_in(cgroups: &str) -> Option<String> {
    let is_systemds = |line: &&str| line.starts_with("0::") || line.contains(":name=systemd:");
    let lines = cgroups.lines().filter(is_systemds);
    let mut parts = lines.flat_map(|line| line.rsplit('/'));
    parts
        .find(|part| part.ends_with(".service"))
        .map(str::to_owned)
}
