//! The host's processes, which include the shims and monitors of containers.

use std::io;
use std::path::{Path, PathBuf};

use gpukit_linux::Context;
use gpukit_linux::host::Host;
use gpukit_node::kernel;

pub(crate) struct Process {
    directory: PathBuf,
    arguments: Vec<String>,
}

impl Process {
    /// Without its directory.
    pub(crate) fn program(&self) -> &str {
        let path = self.arguments.first().map_or("", String::as_str);
        path.rsplit('/').next().unwrap_or(path)
    }

    /// The argument after the first of `flags`.
    pub(crate) fn option(&self, flags: &[&str]) -> Option<&str> {
        let mut arguments = self.arguments.iter().map(String::as_str);
        arguments.find(|argument| flags.contains(argument))?;
        arguments.next()
    }

    /// The systemd service whose cgroup holds it.
    pub(crate) fn service(&self) -> io::Result<Option<String>> {
        Ok(read(&self.directory, "cgroup")?.and_then(|cgroups| service_in(&cgroups)))
    }
}

pub(crate) fn list(host: &Host) -> io::Result<Vec<Process>> {
    let proc = host.seen("/proc");
    let mut processes = Vec::new();
    for directory in kernel::list(&proc)? {
        let name = directory.file_name().and_then(|name| name.to_str());
        if name.is_some_and(|name| name.parse::<u32>().is_ok())
            && let Some(line) = read(&directory, "cmdline")?
        {
            processes.push(Process {
                directory,
                arguments: line.split('\0').map(str::to_owned).collect(),
            });
        }
    }
    if processes.is_empty() {
        return Err(io::Error::other("it is not mounted")).cannot("list", &proc);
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

/// `None` once the process has ended, which the kernel reports in more than one way.
fn read(process: &Path, name: &str) -> io::Result<Option<String>> {
    match kernel::read(process.join(name)) {
        Err(_) if !process.try_exists()? => Ok(None),
        result => result,
    }
}
