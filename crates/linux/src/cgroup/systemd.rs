//! Tells systemd of a container's devices. At every reload, and every change of a limit, it
//! applies its own list again and so takes away the devices that it does not know.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use super::CharDevice;
use crate::host::Host;
use crate::{file, program};

/// A reload keeps systemd from answering, and takes seconds on a large node.
const TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Scope<'a>(pub(super) &'a str);

impl Scope<'_> {
    /// Returns the pinned device programs that systemd also attaches, as newer crun asks it to.
    pub(super) fn allow(&self, devices: &[CharDevice]) -> io::Result<Vec<PathBuf>> {
        if !Host::here().has_systemd() || devices.is_empty() {
            return Ok(Vec::new());
        }
        let shown = self.systemctl(
            &["show", "--property=DevicePolicy,DeviceAllow,BPFProgram"],
            &[],
        )?;
        let shown = file::decode(&shown);
        let pins = shown
            .lines()
            .filter_map(|line| line.strip_prefix("BPFProgram=device:"));
        let pins = pins.map(PathBuf::from).collect();
        if !has_a_list(&shown) {
            return Ok(pins);
        }
        let rule = |device: &CharDevice| {
            format!(
                "DeviceAllow=/dev/char/{}:{} rwm",
                device.major, device.minor
            )
        };
        let rules: Vec<_> = devices.iter().map(rule).collect();
        self.systemctl(&["set-property", "--runtime"], &rules)
            .map(|_| pins)
    }

    fn systemctl(&self, verb: &[&str], values: &[String]) -> io::Result<Vec<u8>> {
        // Not `Host::systemctl`: a hook may have been given the container's environment, and
        // LD_PRELOAD must not reach a program that we run.
        let mut command = Host::here().command("systemctl");
        command.env_clear().arg("--no-ask-password").args(verb);
        program::run(command.args(["--", self.0]).args(values), TIMEOUT)
    }
}

/// Whether systemd restricts the scope's devices. If it does not, as for a privileged container, a
/// first `DeviceAllow` would deny every other device.
fn has_a_list(properties: &str) -> bool {
    properties.lines().any(|line| match line.split_once('=') {
        Some(("DevicePolicy", policy)) => policy != "auto",
        Some(("DeviceAllow", device)) => !device.is_empty(),
        _ => false,
    })
}
