//! Changes which generation is in use. Each change is one rename, after all that it needs is synced.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use gpukit_config::KeyValues;
use gpukit_config::location::{INSTALLED_PATH, MANIFEST};
use gpukit_linux::host::Host;
use gpukit_linux::installed::GENERATIONS;
use gpukit_linux::{Context, atomic, program};
use gpukit_model::rootfs::HOOK_NAME;
use gpukit_model::{Problem, Remedy, Result};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use tracing::warn;

use super::generation::{self, Generation, Manifest, Wanted, remove_tree};
use super::{RUNTIME, Toolkit, link_target};
use crate::{NOT_WRITABLE, Run};

const START_TIMEOUT: Duration = Duration::from_secs(60);

impl Toolkit {
    /// Makes the toolkit what is wanted, and tells whether that changed anything.
    pub fn install(&self, wanted: &Wanted, run: Run) -> Result<bool> {
        self.check_format()?;
        self.check_that_it_is_a_toolkit()?;
        let manifest = Manifest::new(wanted)?;
        let (overrides, adoption) = self.adopt_overrides(&wanted.host)?;
        manifest.texts(&overrides)?;
        if let Some(adoption) = adoption.filter(|_| !run.dry) {
            adoption.apply()?;
        }
        // If only the link is missing, the newest generation can be used again.
        let candidate = self.linked().or_else(|| self.numbers().first().copied());
        let same = candidate.and_then(|number| self.generation(number));
        let changed = match same.filter(|generation| generation.manifest == manifest) {
            Some(generation) => self.restore(&generation, &wanted.source, &overrides, run)?,
            None => {
                self.replace(manifest, wanted, &overrides, run)?;
                true
            }
        };
        if !run.dry
            && let Err(error) = self.tidy()
        {
            warn!("{error}");
        }
        Ok(changed)
    }

    /// Like [`Self::install`], but keeps another release that is in use, as after a rollback, for as
    /// long as its executables are whole.
    pub fn repair(&self, wanted: &Wanted, run: Run) -> Result<bool> {
        match self.current().filter(Generation::has_its_programs) {
            Some(current) => {
                let (overrides, adoption) = self.adopt_overrides(&wanted.host)?;
                adoption.map_or(Ok(()), |change| change.apply())?;
                self.restore(&current, &current.directory, &overrides, run)
            }
            None if self.is_rolled_back_to_foreign() => Ok(false),
            None => self.install(wanted, run),
        }
    }

    /// Goes back to what was in use before the last install, and keeps the rules in force.
    pub fn roll_back(
        &self,
        system_without_settings: &dyn Fn() -> Result<String>,
        run: Run,
    ) -> Result<()> {
        self.check_format()?;
        let path = self.path();
        if let Some(mut previous) = self.previous() {
            self.hand_rules_to(&mut previous, system_without_settings, run)?;
            let (number, version) = (previous.number, &previous.manifest.version);
            let path = path.display();
            if run.step(format_args!(
                "switch {path} back to generation {number} (gpukit {version})"
            )) {
                previous.repair(&previous.directory, &self.overrides()?)?;
                self.switch_to(number)?;
            }
            return Ok(());
        }
        let replaced = self.replaced();
        if self.linked().is_none() || !seems_complete(&replaced) {
            return Err(Problem::new(
                format!("{} has no earlier generation to go back to", path.display()),
                "install the release that you want, or run `gpukit uninstall`",
            ));
        }
        self.hand_rules_to_foreign(&replaced, run)?;
        if run.step(format_args!(
            "switch {} back to the toolkit that gpukit took over",
            path.display()
        )) {
            // NVIDIA's installer does not sync what it writes.
            File::open(&replaced)
                .and_then(|directory| Ok(rustix::fs::syncfs(directory)?))
                .cannot("sync", &replaced)
                .remedy(NOT_WRITABLE)?;
            self.exchange()?;
        }
        Ok(())
    }

    /// Makes the last switch durable, in case the installer that made it was killed first.
    pub(crate) fn sync(&self) -> Result<()> {
        atomic::sync_directory(&self.directory).remedy(NOT_WRITABLE)
    }

    /// A directory that is taken over is deleted later, so it must really be a toolkit. One of
    /// NVIDIA's files is enough, because an interrupted installer may have written only some.
    fn check_that_it_is_a_toolkit(&self) -> Result<()> {
        let path = self.path();
        if !self.is_foreign() {
            return Ok(());
        }
        let list = || {
            path.read_dir()?
                .map(|entry| Ok(entry?.file_name()))
                .collect()
        };
        let names: io::Result<Vec<_>> = list();
        let names = names
            .cannot("list", &path)
            .remedy("run the command again, as root")?;
        let is_nvidias = |name: &OsString| {
            let name = name.to_string_lossy();
            name == ".config" || name.starts_with("nvidia-c") || name.starts_with("libnvidia-c")
        };
        if names.is_empty() || names.iter().any(is_nvidias) {
            return Ok(());
        }
        Err(Problem::new(
            format!("{} holds files, but no container toolkit", path.display()),
            "move it away, or name another directory with --toolkit-install-dir",
        ))
    }

    /// A rollback to another installer's toolkit exchanges it with our link, which is then at `replaced`.
    fn is_rolled_back_to_foreign(&self) -> bool {
        self.is_foreign() && self.replaced().is_symlink() && seems_complete(&self.path())
    }

    fn restore(
        &self,
        generation: &Generation,
        source: &Path,
        overrides: &KeyValues,
        run: Run,
    ) -> Result<bool> {
        let faults = generation.faults(overrides)?;
        let mut faults: Vec<_> = faults.iter().map(ToString::to_string).collect();
        let is_linked = self.linked() == Some(generation.number);
        if !is_linked {
            faults.push(format!(
                "it does not lead to generation {}",
                generation.number
            ));
        }
        if faults.is_empty() {
            return Ok(false);
        }
        if run.step(format_args!(
            "repair {}: {}",
            self.path().display(),
            faults.join("; ")
        )) {
            generation.repair(source, overrides)?;
            if !is_linked {
                self.switch_to(generation.number)?;
            }
        }
        Ok(true)
    }

    fn replace(
        &self,
        manifest: Manifest,
        wanted: &Wanted,
        overrides: &KeyValues,
        run: Run,
    ) -> Result<()> {
        let verb = if self.is_foreign() {
            "take over"
        } else {
            "install"
        };
        let (path, version) = (self.path(), &manifest.version);
        if !run.step(format_args!(
            "{verb} {} with gpukit {version}",
            path.display()
        )) {
            return Ok(());
        }
        // Generations newer than the one in use were rolled back or never used. No rollback may find them.
        let newest = self.linked().or(self.numbers().first().copied());
        let unused = |number: &u64| Some(*number) > newest || self.is_foreign();
        for number in self.numbers().into_iter().filter(unused) {
            remove_tree(&self.generation_directory(number)).remedy(NOT_WRITABLE)?;
        }
        let number = newest.unwrap_or(0).saturating_add(1);
        let staged = Generation {
            number,
            directory: self.generation_directory(number),
            manifest,
        };
        let stage = || {
            atomic::sync_directory(self.state()).remedy(NOT_WRITABLE)?;
            staged.repair(&wanted.source, overrides)?;
            check_that_it_runs(&staged.directory, &wanted.host)?;
            staged.seal()?;
            self.switch_to(number)
        };
        stage().inspect_err(|_| {
            // The disk may be full, so free the space. If this fails, the next install removes it.
            if self.linked() != Some(number) {
                let _ = remove_tree(&staged.directory);
            }
        })
    }

    fn switch_to(&self, number: u64) -> Result<()> {
        let (path, target) = (self.path(), link_target(number));
        if path.is_symlink() || !path.is_dir() {
            return atomic::symlink(target, path).map(drop).remedy(NOT_WRITABLE);
        }
        // A rename cannot replace a directory, so the link is made where the directory is to go.
        remove_tree(&self.replaced())
            .and_then(|()| atomic::symlink(target, self.replaced()))
            .remedy(NOT_WRITABLE)?;
        self.exchange()
    }

    fn exchange(&self) -> Result<()> {
        let path = self.path();
        renameat_with(CWD, self.replaced(), CWD, &path, RenameFlags::EXCHANGE)
            .cannot("replace the directory", &path)
            .remedy(
                "install into another directory; this one is a mount point, or its file system \
                 cannot exchange two names in one step",
            )?;
        self.sync()?;
        atomic::sync_directory(self.state()).remedy(NOT_WRITABLE)
    }

    fn replaced(&self) -> PathBuf {
        self.state().join("replaced")
    }

    /// Removes what is older than a rollback reaches, and what killed installers left.
    fn tidy(&self) -> io::Result<()> {
        let Some(current) = self.linked() else {
            return Ok(());
        };
        let previous = self.previous().map(|generation| generation.number);
        // A failed read must not lead to deleting the generation that a rollback needs.
        let is_sealed = |number: &u64| {
            let manifest = self.generation_directory(*number).join(MANIFEST);
            !matches!(manifest.try_exists(), Ok(false))
        };
        let mut older = self
            .numbers()
            .into_iter()
            .filter(|number| *number < current);
        let kept = [previous, older.find(is_sealed)];
        let is_obsolete = |number: &u64| match is_sealed(number) {
            true => *number < current && !kept.contains(&Some(*number)),
            false => *number != current,
        };
        let numbers = self.numbers().into_iter().filter(is_obsolete);
        let mut trees: Vec<_> = numbers
            .map(|number| self.generation_directory(number))
            .collect();
        trees.extend(previous.map(|_| self.replaced()));
        // After a power cut, the link must not lead to a generation that was deleted.
        atomic::sync_directory(&self.directory)?;
        trees.iter().try_for_each(|tree| remove_tree(tree))?;
        let config = self.path().join(INSTALLED_PATH).with_file_name("");
        for directory in [self.directory.clone(), self.state(), self.path(), config] {
            atomic::remove_leftovers(directory);
        }
        Ok(())
    }

    /// Takes the link away, durably. The generations stay until [`Self::remove`].
    pub(crate) fn unlink(&self) -> Result<()> {
        if !self.is_foreign() {
            atomic::remove(self.path()).remedy(NOT_WRITABLE)?;
        }
        self.sync()
    }

    pub(crate) fn remove(&self) -> Result<()> {
        self.unlink()?;
        atomic::remove_leftovers(&self.directory);
        [self.directory.join(GENERATIONS), self.state()]
            .iter()
            .try_for_each(|tree| remove_tree(tree))
            .and_then(|()| atomic::sync_directory(&self.directory))
            .remedy(NOT_WRITABLE)?;
        // It stays if the administrator has files there, or has mounted it.
        let _ = std::fs::remove_dir(&self.directory);
        Ok(())
    }
}

/// Another installer's toolkit has no manifest, so only its runtime and config can be checked.
fn seems_complete(toolkit: &Path) -> bool {
    let mut files = [RUNTIME, INSTALLED_PATH].into_iter();
    files.all(|name| {
        toolkit
            .join(name)
            .metadata()
            .is_ok_and(|file| file.len() > 0)
    })
}

/// The programs will run on the host, whose C library may be older than that of the installer's image.
fn check_that_it_runs(directory: &Path, host: &Host) -> Result<()> {
    let runs = |command: &mut Command| program::run(command, START_TIMEOUT).map(drop);
    let on_host = !host.is_here() && program::is_same(directory, &host.seen(directory));
    let can_enter = || runs(&mut host.command("true")).is_ok();
    for name in [generation::GPUKIT, HOOK_NAME] {
        let path = directory.join(name);
        let check = || {
            runs(Command::new(&path).arg("--version"))?;
            match on_host.then(|| runs(host.command(&path).arg("--version"))) {
                Some(Err(error)) if can_enter() => Err(error),
                _ => Ok(()),
            }
        };
        check().map_err(|error: io::Error| {
            Problem::new(
                format!("the new programs do not run, so nothing was switched: {error}"),
                "use a build for this machine, and a directory that is not mounted noexec",
            )
        })?;
    }
    Ok(())
}
