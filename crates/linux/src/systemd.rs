//! The host's systemd, through `systemctl`.

use std::io;
use std::time::Duration;

use crate::host::Host;
use crate::{file, program};

/// What `systemctl show` prints about a unit.
#[derive(Debug)]
pub struct Properties(pub String);

impl Host {
    /// The test that `sd_booted` makes.
    pub fn has_systemd(&self) -> bool {
        self.seen("/run/systemd/system").is_dir()
    }

    /// Returns its standard output.
    pub fn systemctl(&self, arguments: &[&str], timeout: Duration) -> io::Result<String> {
        let mut command = self.command("systemctl");
        // A pod's view of the host is a chroot, in which systemctl would do nothing and succeed.
        command.env("SYSTEMD_IGNORE_CHROOT", "1");
        // With a service's socket, systemctl would report its own exit as that service's.
        command.env_remove("NOTIFY_SOCKET");
        let output = program::run(command.args(arguments), timeout)?;
        Ok(file::decode(&output).into_owned())
    }

    pub fn show_unit(
        &self,
        unit: &str,
        names: &[&str],
        timeout: Duration,
    ) -> io::Result<Properties> {
        let names = format!("--property={}", names.join(","));
        let shown = self.systemctl(&["show", &names, "--", unit], timeout);
        shown.map(Properties)
    }
}

impl Properties {
    /// Empty if this systemd does not know the property.
    pub fn get<'a>(&'a self, name: &'a str) -> &'a str {
        self.all(name).next().unwrap_or_default()
    }

    /// Each value of a property that can have several.
    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        (self.0.lines()).filter_map(move |line| line.strip_prefix(name)?.strip_prefix('='))
    }
}
