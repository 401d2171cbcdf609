//! Checks a config with the engine's own parser.
//!
//! A parser may be absent, too old for the flag, or of another release than the engine. So a
//! rejection counts only if the same parser accepts the old config.

use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::time::Duration;

use gpukit_edit::bytes;
use gpukit_linux::{atomic, program};
use gpukit_model::{Problem, Remedy, Result};

use super::{Engine, Kind, Plan};
use crate::NOT_WRITABLE;

const TIMEOUT: Duration = Duration::from_secs(60);

impl Engine {
    /// Tries each new file before it is in place. `scratch` has the same path on the host.
    pub(crate) fn check_plan(&self, plan: &Plan, scratch: &Path) -> Result<()> {
        // CRI-O's drop-ins are not whole configs.
        if self.kind == Kind::Crio || self.parser().is_none() {
            return Ok(());
        }
        let empty = if self.kind == Kind::Docker { "{}" } else { "" };
        let verdict = |text: &Option<String>| {
            let text = text.as_deref().unwrap_or(empty);
            atomic::write_volatile(scratch, &bytes::from_text(text), 0o600).remedy(NOT_WRITABLE)?;
            let verdict = self.parse(scratch);
            atomic::remove(scratch).remedy(NOT_WRITABLE)?;
            Ok(verdict)
        };
        for change in &plan.changes {
            if let Err(error) = verdict(&change.new)?
                && verdict(&change.old)?.is_ok()
            {
                return Err(self.rejection(&error).within(change.path.display()));
            }
        }
        Ok(())
    }

    /// Parses the config whose main file is at this path of the host.
    pub(crate) fn parse(&self, config: &Path) -> io::Result<()> {
        let parser = self.parser().ok_or(io::ErrorKind::NotFound)?;
        let mut command = self.host.command(parser);
        match self.kind {
            Kind::Containerd => command.arg("--config").arg(config).args(["config", "dump"]),
            Kind::Crio => command.arg("config"),
            Kind::Docker => command.args(["--validate", "--config-file"]).arg(config),
        };
        program::run(&mut command, TIMEOUT).map(drop)
    }

    pub(crate) fn rejection(&self, error: &io::Error) -> Problem {
        Problem::new(
            format!(
                "{} rejects the new config, so the old one stays: {error}",
                self.kind
            ),
            "correct the option that it names, or edit the config by hand and use --no-runtime-config",
        )
    }

    fn parser(&self) -> Option<&OsStr> {
        let usual = self.kind.program();
        let may_exist = !self.host.is_here() || program::find(usual).is_some();
        let named = self.executable.as_deref().map(Path::as_os_str);
        named.or(may_exist.then_some(OsStr::new(usual)))
    }
}
