//! `nvidia-ctk-installer`, which the GPU Operator calls `nvidia-toolkit`.

mod daemon;
mod flags;
mod nri;
mod options;
mod pid_file;
mod signals;
mod spec;

use std::cell::Cell;
use std::path::PathBuf;
use std::process::ExitCode;

use gpukit_config::keys;
use gpukit_install::toolkit::{Toolkit, Wanted};
use gpukit_install::{Run, register};
use gpukit_model::Result;
use serde_json::json;

use self::flags::Flags;
pub(crate) use self::flags::command;
use self::options::{Options, Route};
use self::pid_file::PidFile;
use self::signals::Signals;
use crate::nvidia::switch;
use crate::output;

const RUN: Run<'_> = Run {
    dry: false,
    tell: &|line| output::note(line),
};

/// The parts of an install, in the order in which they must be done.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Duty {
    Toolkit,
    Spec,
    Engine,
}

impl Duty {
    const ALL: [Self; 3] = [Self::Toolkit, Self::Spec, Self::Engine];
}

struct Installer {
    options: Options,
    wanted: Wanted,
    /// The engine has not taken up its config, because a restart would have stopped containers.
    awaits_restart: Cell<bool>,
}

pub(crate) fn main() -> Result<ExitCode> {
    let flags = Flags::parse(switch::go_arguments());
    let pid_path = options::pid_file(&flags)?;
    if flags.switch(flags::CHECK_READY)? {
        return pid_file::check_ready(&pid_path).map(|()| ExitCode::SUCCESS);
    }
    let options = Options::new(&flags)?;
    // From here on a signal waits until the job is whole, or has failed.
    let signals = Signals::catch()?;
    let pid_file = PidFile::acquire(pid_path)?;
    let _owner = options.toolkit.own()?;
    let installer = Installer::new(options, &flags)?;
    installer.install()?;
    if installer.options.daemon {
        installer
            .options
            .nri
            .iter()
            .try_for_each(nri::NriPlugin::start)?;
        daemon::run(&installer, &pid_file, &signals);
        if installer.options.cleanup_on_exit {
            installer.clean_up()?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl Installer {
    fn new(mut options: Options, flags: &Flags) -> Result<Self> {
        options.check_strictness()?;
        // With NRI no engine is read, yet one may still name the toolkit from an earlier install.
        let kept = options
            .nri
            .as_ref()
            .and_then(|_| options.toolkit.runtimes());
        let is_given = options.keys.contains_key(keys::RUNTIMES.name);
        let runtimes = match kept {
            None if !is_given => low_level_runtimes(&options, flags)?,
            kept => kept,
        };
        if let Some(runtimes) = runtimes {
            options
                .keys
                .insert(keys::RUNTIMES.name.to_owned(), json!(runtimes));
        }
        let config = options::config_text(&options.keys)?;
        let wanted = Wanted::this_release(config, options.host_root.clone())?;
        Ok(Self {
            options,
            wanted,
            awaits_restart: Cell::new(false),
        })
    }

    fn toolkit(&self) -> &Toolkit {
        &self.options.toolkit
    }

    fn install(&self) -> Result<()> {
        let _lock = self.toolkit().lock()?;
        let mut changed = self.toolkit().install(&self.wanted, RUN)?;
        output::print(&self.wanted.config)?;
        match self.keep(Duty::Spec) {
            Err(problem) if self.options.ignore_errors => output::warn(problem),
            written => changed |= written?,
        }
        changed |= self.keep(Duty::Engine)?;
        let state = if self.awaits_restart.get() {
            "installed, except for the restart named above"
        } else if changed {
            "installed"
        } else {
            "up to date; nothing was changed"
        };
        RUN.say(format_args!(
            "{} is {state}",
            self.toolkit().path().display()
        ));
        Ok(())
    }

    /// Puts one part right, and tells whether it needed that. The caller holds the lock.
    fn keep(&self, duty: Duty) -> Result<bool> {
        let (toolkit, host_root) = (self.toolkit(), &self.options.host_root);
        match (duty, &self.options.spec, &self.options.route) {
            (Duty::Toolkit, ..) => toolkit.repair(&self.wanted, RUN),
            (Duty::Spec, Some(spec), _) => spec.write(toolkit, host_root, RUN),
            (Duty::Engine, _, Route::Hook(file)) => {
                register::add_hook(toolkit, &host_root.into(), file, RUN)
            }
            (
                Duty::Engine,
                _,
                Route::Handlers {
                    target,
                    request,
                    spent_hook,
                },
            ) => {
                let progress = register::add(toolkit, target, request, RUN)?;
                self.awaits_restart.set(progress.awaits_restart);
                if let Some(file) = spent_hook {
                    register::remove_hook(toolkit, &host_root.into(), file, RUN)?;
                }
                Ok(progress.changed)
            }
            (Duty::Spec, None, _) | (Duty::Engine, _, Route::None) => Ok(false),
        }
    }

    /// The paths whose change may mean that a part needs repair.
    fn watched(&self, duty: Duty) -> Vec<PathBuf> {
        match (duty, &self.options.spec, &self.options.route) {
            (Duty::Toolkit, ..) => self.toolkit().watched(),
            (Duty::Spec, Some(spec), _) => vec![spec.path.clone(), "/sys/module/nvidia".into()],
            (Duty::Engine, _, Route::Hook(file)) => vec![file.clone()],
            (Duty::Engine, _, Route::Handlers { target, .. }) => target.watched(),
            (Duty::Spec, None, _) | (Duty::Engine, _, Route::None) => Vec::new(),
        }
    }

    /// The toolkit stays: running containers need it to be stopped.
    fn clean_up(&self) -> Result<()> {
        let _lock = self.toolkit().lock()?;
        match &self.options.route {
            Route::None => Ok(()),
            Route::Handlers { target, .. } => {
                register::remove(self.toolkit(), target, RUN).map(drop)
            }
            Route::Hook(file) => {
                register::remove_hook(self.toolkit(), &(&self.options.host_root).into(), file, RUN)
            }
        }
    }
}

/// `None` leaves the defaults.
fn low_level_runtimes(options: &Options, flags: &Flags) -> Result<Option<Vec<String>>> {
    if let Route::Handlers { target, .. } = &options.route {
        return register::low_level_runtimes(&options.toolkit, target).map(Some);
    }
    let of_crio =
        || (flags.text(flags::RUNTIME) == "crio").then(|| vec!["crun".into(), "runc".into()]);
    Ok(options.toolkit.runtimes().or_else(of_crio))
}
