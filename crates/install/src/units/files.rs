//! The package's unit files and udev rule, rewritten for a toolkit in an install directory.

use std::path::{Path, PathBuf};

use gpukit_edit::change::{self, FileChange};
use gpukit_linux::atomic;
use gpukit_linux::host::Host;
use gpukit_model::rootfs::HOOK_NAME;
use gpukit_model::{Problem, Remedy, Result};

use crate::journal::Journal;
use crate::toolkit::Toolkit;
use crate::{NOT_WRITABLE, Run};

pub(super) const DIRECTORY: &str = "/etc/systemd/system";
const PACKAGE_DIRECTORY: &str = "/usr/lib/systemd/system";
const MARK: &str = "# Written by `gpukit install` for ";

#[derive(Clone, Copy)]
pub(super) struct UnitFile {
    directory: &'static str,
    pub name: &'static str,
    /// As the package has it.
    text: &'static str,
}

macro_rules! packaged {
    ($directory:expr, $source:literal, $name:literal) => {
        UnitFile {
            directory: $directory,
            name: $name,
            text: include_str!(concat!("../../../../packaging/", $source, "/", $name)),
        }
    };
}

pub(super) const REFRESH: UnitFile = packaged!(DIRECTORY, "systemd", "nvidia-cdi-refresh.service");
pub(super) const WATCH: UnitFile = packaged!(DIRECTORY, "systemd", "nvidia-cdi-refresh.path");
pub(super) const AGENT: UnitFile = packaged!(DIRECTORY, "systemd", "gpukit-agent.service");
pub(super) const UDEV_RULE: UnitFile =
    packaged!("/etc/udev/rules.d", "udev", "99-nvidia-cdi-refresh.rules");
/// For a refresh service that is not ours to replace. NVIDIA's generator reads this variable too.
pub(super) const HOOK_DROP_IN: UnitFile = UnitFile {
    directory: "/etc/systemd/system/nvidia-cdi-refresh.service.d",
    name: "10-gpukit.conf",
    text: "[Service]\nEnvironment=NVIDIA_CTK_CDI_HOOK_PATH=/usr/bin/nvidia-cdi-hook\n",
};

/// Whose file is at a unit's path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Owner {
    Nobody,
    Gpukit,
    Masked,
    /// The administrator, or a package of NVIDIA's. Its command may name only some GPUs.
    Other,
}

impl UnitFile {
    pub(super) fn path(self) -> PathBuf {
        Path::new(self.directory).join(self.name)
    }

    pub(super) fn wants_link(self) -> PathBuf {
        (Path::new(DIRECTORY).join("multi-user.target.wants")).join(self.name)
    }

    pub(super) fn owner(self) -> Result<Owner> {
        if self
            .path()
            .read_link()
            .is_ok_and(|to| to == Path::new("/dev/null"))
        {
            return Ok(Owner::Masked);
        }
        Ok(match change::read(&self.path())? {
            Some(text) if text.starts_with(MARK) => Owner::Gpukit,
            // systemd takes an empty unit for a masked one.
            Some(text) if text.is_empty() => Owner::Masked,
            None if !self.path().is_symlink() => Owner::Nobody,
            _ => Owner::Other,
        })
    }

    pub(super) fn is_for(self, toolkit: &Toolkit) -> Result<bool> {
        let is_its = |text: String| text.starts_with(&header(toolkit));
        Ok(self.owner()? == Owner::Gpukit && change::read(&self.path())?.is_some_and(is_its))
    }

    /// Writes the file unless it is someone else's. Tells whether that changed anything.
    pub(super) fn write(self, toolkit: &Toolkit, run: Run) -> Result<bool> {
        if !matches!(self.owner()?, Owner::Nobody | Owner::Gpukit) {
            return Ok(false);
        }
        let path = self.path();
        let change = FileChange::to(&path, Some(self.render(toolkit)?))?;
        Journal::claim(toolkit, &Host::here(), &path, run)?;
        match change {
            Some(change) if run.step(format_args!("write {}", path.display())) => {
                change.apply().map(|()| true)
            }
            change => Ok(change.is_some()),
        }
    }

    pub(super) fn remove(self, toolkit: &Toolkit, run: Run) -> Result<bool> {
        if !self.is_for(toolkit)? {
            return Ok(false);
        }
        let path = self.path();
        // A link to another package's unit of this name stays, for when that unit is back in force.
        if self.wants_link().read_link().is_ok_and(|to| to == path) {
            self.disable(run)?;
        }
        if run.step(format_args!("remove {}", path.display())) {
            atomic::remove(&path).remedy(NOT_WRITABLE)?;
            if self.name == HOOK_DROP_IN.name {
                // It stays if the administrator has drop-ins there.
                let _ = std::fs::remove_dir(self.directory);
            }
        }
        Journal::release(toolkit, &Host::here(), &path, run).map(|()| true)
    }

    /// Does what `systemctl enable` would, without its reload of systemd.
    pub(super) fn enable(self, run: Run) -> Result<bool> {
        let unit = match self.owner()? {
            Owner::Masked => return Ok(false),
            Owner::Nobody if !run.dry => Path::new(PACKAGE_DIRECTORY).join(self.name),
            _ => self.path(),
        };
        let is_due = !self.wants_link().is_symlink();
        if is_due && run.step(format_args!("enable {}", self.name)) {
            atomic::symlink(unit, self.wants_link()).remedy(NOT_WRITABLE)?;
        }
        Ok(is_due)
    }

    pub(super) fn disable(self, run: Run) -> Result<bool> {
        let is_due = self.wants_link().is_symlink();
        if is_due && run.step(format_args!("disable {}", self.name)) {
            atomic::remove(self.wants_link()).remedy(NOT_WRITABLE)?;
        }
        Ok(is_due)
    }

    fn render(self, toolkit: &Toolkit) -> Result<String> {
        let directory = toolkit.path().display().to_string();
        if directory.contains(|letter: char| letter.is_control() || "\"'\\$".contains(letter)) {
            let cause = format!("a systemd unit cannot name the directory {directory:?}");
            return Err(Problem::invalid(
                cause,
                "choose another with --toolkit-install-dir",
            ));
        }
        let directory = directory.replace('%', "%%");
        let programs = ["gpukit", "nvidia-ctk", HOOK_NAME].map(|name| format!("/usr/bin/{name}"));
        let mut text = header(toolkit);
        for line in self.text.lines() {
            let names_one = programs.iter().any(|program| line.contains(program));
            let moved = |word: &str| word.replace("/usr/bin", &directory);
            text += &match line.split_once('=').filter(|_| names_one) {
                // These two split their value at spaces, and a path unit does not.
                Some((key @ ("ExecStart" | "Environment"), value)) if directory.contains(' ') => {
                    let (first, rest) = value.split_once(' ').unwrap_or((value, ""));
                    format!("{key}=\"{}\" {rest}", moved(first))
                }
                Some(_) => moved(line),
                None => line.to_owned(),
            };
            text.push('\n');
        }
        Ok(text)
    }
}

fn header(toolkit: &Toolkit) -> String {
    let directory = toolkit.path();
    format!("{MARK}{}, which rewrites it.\n", directory.display())
}
