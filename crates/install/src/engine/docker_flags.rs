//! dockerd's command line. It may name another config file, and Docker does not start if it has a
//! key in both places.

use std::path::PathBuf;
use std::time::Duration;

use gpukit_linux::file::{self, KIB, MIB};
use gpukit_linux::host::Host;
use gpukit_model::engines::DOCKER;

/// A call on Docker's socket would have systemd start a Docker that is stopped.
pub(crate) const PID_FILE: &str = "/run/docker.pid";
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub(crate) struct DockerFlags(Vec<String>);

impl DockerFlags {
    /// Those of the unit, which the next start has, and of the process, in which the unit's variables
    /// are expanded. What cannot be learnt is left out, as Docker's own check then still applies.
    pub(crate) fn of(host: &Host) -> Self {
        let of_unit = || {
            let shown = host.show_unit("docker", &["ExecStart"], TIMEOUT).ok()?;
            Some(shown.get("ExecStart").replace(' ', "\0"))
        };
        let of_process = || {
            let pid: u32 = (file::read_text(host.seen(PID_FILE), KIB)
                .ok()?
                .trim()
                .parse())
            .ok()?;
            let line = file::read_text(host.seen(format!("/proc/{pid}/cmdline")), MIB).ok()?;
            line.split('\0')
                .next()?
                .ends_with("dockerd")
                .then_some(line)
        };
        let lines = [host.has_systemd().then(of_unit).flatten(), of_process()];
        let words = lines.iter().flatten().flat_map(|line| line.split('\0'));
        Self(words.map(str::to_owned).collect())
    }

    pub(crate) fn value(&self, flag: &str) -> Option<&str> {
        let mut words = self.0.iter().enumerate();
        words.find_map(|(at, word)| match word.strip_prefix(flag)? {
            "" => self.0.get(at + 1).map(String::as_str),
            rest => rest.strip_prefix('='),
        })
    }

    /// The file that dockerd reads.
    pub(crate) fn config(&self) -> PathBuf {
        let named = self
            .value("--config-file")
            .filter(|path| path.starts_with('/'));
        named.unwrap_or(DOCKER.configs[0]).into()
    }
}
