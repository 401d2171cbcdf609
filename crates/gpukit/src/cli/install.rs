//! `gpukit install`, `rollback` and `uninstall`.

use std::path::PathBuf;

use clap::Arg;
use clap::builder::PossibleValuesParser;
use gpukit_config::OnGpuFailure;
use gpukit_install::choices::Flags;
use gpukit_install::toolkit::Toolkit;
use gpukit_install::uninstall::{Restarts, Uninstalled};
use gpukit_install::{Pass, Run, host_install, package, reconcile};
use gpukit_model::engines::ENGINES;
use gpukit_model::{Problem, Result};
use tracing::info;

use crate::log;
use crate::nvidia::switch;

#[derive(clap::Args)]
#[command(mut_args = |flag| remembered(switch::with_value(flag)))]
pub(super) struct InstallArgs {
    #[command(flatten)]
    common: CommonArgs,
    /// Configure only these engines [default: all that are found]
    #[arg(long, value_delimiter = ',', value_parser = engine_names())]
    engine: Vec<String>,
    /// Do not read, edit or restart any engine
    #[arg(long)]
    no_runtime_config: Option<bool>,
    /// Edit the engines' configs, but leave the restart for later
    #[arg(long)]
    no_restart: bool,
    /// Restart an engine even if that stops containers
    #[arg(long)]
    restart: bool,
    /// Make the GPU runtime each engine's default
    #[arg(long)]
    set_as_default: Option<bool>,
    /// Turn on CDI in containerd 1.7 too; with false, leave it off in Docker before 28.2
    #[arg(long)]
    enable_cdi: Option<bool>,
    /// Start the agent now and at each boot; with false, stop it
    #[arg(long)]
    enable_agent: Option<bool>,
    /// What to do when a container requests a GPU and the driver or config is broken [default: refuse]
    #[arg(long, value_name = "POLICY", value_parser = PossibleValuesParser::new(OnGpuFailure::WORDS))]
    on_gpu_failure: Option<String>,
    /// Forget the flags of earlier installs, which otherwise still hold
    #[arg(long)]
    reset: bool,
}

#[derive(clap::Args)]
#[command(mut_args = switch::with_value)]
pub(super) struct UninstallArgs {
    #[command(flatten)]
    common: CommonArgs,
    /// Put the engines' configs back, but leave the restart for later; the programs then stay
    #[arg(long)]
    no_restart: bool,
    /// Restart an engine even if that stops containers
    #[arg(long)]
    restart: bool,
}

#[derive(clap::Args)]
pub(super) struct CommonArgs {
    #[command(flatten)]
    directory: DirectoryArg,
    /// Show what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(clap::Args)]
pub(super) struct DirectoryArg {
    /// The directory that holds `toolkit` [default: that of the last install; else none with the package, or /usr/local/nvidia if that will do]
    #[arg(long, visible_alias = "root", value_name = "DIR")]
    pub toolkit_install_dir: Option<PathBuf>,
}

/// A switch that is remembered has three states, since leaving it out keeps the earlier choice.
fn remembered(flag: Arg) -> Arg {
    let switches = [
        "no_runtime_config",
        "set_as_default",
        "enable_cdi",
        "enable_agent",
    ];
    match switches.contains(&flag.get_id().as_str()) {
        true => switch::valued(flag).default_missing_value("true"),
        false => flag,
    }
}

impl CommonArgs {
    /// The steps that these commands log are their result, so they go to standard output.
    fn start(&self) -> Result<(Toolkit, Run)> {
        log::to_stdout();
        let toolkit = Toolkit::select_one(self.directory.toolkit_install_dir.as_deref())?;
        Ok((toolkit, Run { dry: self.dry_run }))
    }
}

pub(super) fn install(args: &InstallArgs) -> Result<()> {
    let (toolkit, run) = args.common.start()?;
    let for_engines = [args.set_as_default, args.enable_cdi, Some(args.restart)];
    if args.no_runtime_config == Some(true)
        && (for_engines.contains(&Some(true)) || !args.engine.is_empty())
    {
        let cause = "--no-runtime-config cannot be used with a flag that is about engines";
        return Err(Problem::invalid(cause, "leave out one of them"));
    }
    let given = Flags {
        engines: args.engine.clone(),
        no_runtime_config: args.no_runtime_config,
        set_as_default: args.set_as_default,
        enable_cdi: args.enable_cdi,
        enable_agent: args.enable_agent,
        on_gpu_failure: args.on_gpu_failure.clone(),
    };
    let restarts = restarts(args.restart, args.no_restart)?;
    let desired = host_install::desired(toolkit, &given, args.reset, restarts)?;
    let outcome = reconcile(&desired, if run.dry { Pass::DryRun } else { Pass::Install })?;
    if !run.dry
        && let Err(error) = gpukit_holders::record_running()
    {
        tracing::warn!(
            "cannot record the GPU containers that run: {error}. To fix: run `gpukit ps` as root"
        );
    }
    match (outcome.changed, outcome.awaits_restart) {
        (false, false) => info!("Already installed; nothing to change."),
        _ if run.dry => info!("Nothing was changed: this was a dry run."),
        (_, true) => info!("Installed, except for the restart named above."),
        _ => info!("Installed. `gpukit status` checks it, and `gpukit uninstall` undoes it."),
    }
    Ok(())
}

pub(super) fn rollback(args: &CommonArgs) -> Result<()> {
    let (toolkit, run) = args.start()?;
    gpukit_install::roll_back(&toolkit, run)
}

pub(super) fn uninstall(args: &UninstallArgs) -> Result<()> {
    let (toolkit, run) = args.common.start()?;
    let restarts = restarts(args.restart, args.no_restart)?;
    match gpukit_install::uninstall::uninstall(&toolkit, restarts, run)? {
        Uninstalled::Fully if !run.dry => info!("Uninstalled."),
        Uninstalled::Fully | Uninstalled::Partly => {}
        Uninstalled::FromEngines => {
            info!("The programs belong to the gpukit package, and go when that is removed.")
        }
        Uninstalled::NothingFound => info!(
            "gpukit has installed nothing in {}.",
            toolkit.directory.display()
        ),
    }
    Ok(())
}

/// For the package's scripts.
pub(super) fn before_package_removal() -> Result<()> {
    log::to_stdout();
    package::before_removal()
}

fn restarts(restart: bool, no_restart: bool) -> Result<Restarts> {
    match (restart, no_restart) {
        (true, true) => Err(Problem::invalid(
            "--restart cannot be used with --no-restart",
            "leave out one of them",
        )),
        (true, false) => Ok(Restarts::Any),
        (false, true) => Ok(Restarts::None),
        (false, false) => Ok(Restarts::Harmless),
    }
}

fn engine_names() -> PossibleValuesParser {
    let editable = ENGINES.iter().filter(|engine| !engine.configs.is_empty());
    PossibleValuesParser::new(editable.map(|engine| engine.name))
}
