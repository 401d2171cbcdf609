//! `gpukit uninstall`.

use gpukit_install::package;
use gpukit_install::uninstall::{Restarts, uninstall};
use gpukit_model::Result;

use super::install::{Job, narrated};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    job: Job,
    /// Put the engines' configs back, but leave the restart for later; the programs then stay
    #[arg(long)]
    no_restart: bool,
    /// Restart an engine even if that stops containers
    #[arg(long, conflicts_with = "no_restart")]
    restart: bool,
}

pub(super) fn run(args: &Args) -> Result<()> {
    let (toolkit, run) = (args.job.place.toolkit()?, args.job.narrated());
    let restarts = match (args.restart, args.no_restart) {
        (true, _) => Restarts::Any,
        (_, true) => Restarts::None,
        _ => Restarts::Harmless,
    };
    if toolkit.is_packaged() {
        let _locks = args.job.exclude_others(&toolkit)?;
        package::unregister(restarts, run)?;
        run.say("The programs belong to the gpukit package, and go when that is removed.");
        return Ok(());
    }
    if !toolkit.has_traces() {
        run.say(format_args!(
            "gpukit has installed nothing in {}.",
            toolkit.directory.display()
        ));
        return Ok(());
    }
    let _locks = args.job.exclude_others(&toolkit)?;
    if uninstall(&toolkit, restarts, run)? && !run.dry {
        run.say("Uninstalled.");
    }
    Ok(())
}

/// For the package's scripts.
pub(super) fn before_package_removal() -> Result<()> {
    package::before_removal(narrated(false))
}
