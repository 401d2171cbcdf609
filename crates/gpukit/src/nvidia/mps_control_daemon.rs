//! `mps-control-daemon`, which the GPU Operator runs beside the device plugin.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;
use gpukit_config::location::Location;
use gpukit_config::plugin::MigStrategy;
use gpukit_kube::plugin::ConfigFile;
use gpukit_linux::detach;
use gpukit_model::{Remedy, Result};
use gpukit_mps::POD_ROOT;

use super::given::{Given, given};
use super::switch;
use crate::driver::{RootArgs, any_path};

/// Runs an MPS control daemon for each device that the device plugin's config shares by MPS.
#[derive(Parser)]
#[command(name = "mps-control-daemon", version, args_override_self = true)]
struct Flags {
    /// The device plugin's file, which is read again when it changes
    #[arg(long, value_name = "FILE", env = "CONFIG_FILE", value_parser = any_path)]
    config_file: Option<PathBuf>,
    /// none, single or mixed [default: none]
    #[arg(long, value_name = "STRATEGY", env = "MIG_STRATEGY")]
    mig_strategy: Option<Given<MigStrategy>>,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Mount a tmpfs of half the memory at /mps/shm, unless one is there
    MountShm,
}

pub(crate) fn main() -> Result<ExitCode> {
    let flags = Flags::parse_from(switch::go_arguments());
    if let Some(Command::MountShm) = flags.command {
        detach::mount_shared_memory(&Path::new(POD_ROOT).join("shm"))
            .remedy("run this in a privileged container")?;
        return Ok(ExitCode::SUCCESS);
    }
    crate::log::become_daemon()?;
    let strategy = given(&flags.mig_strategy);
    let file = ConfigFile {
        path: flags
            .config_file
            .filter(|path| !path.as_os_str().is_empty()),
        named: None,
        flags: Box::new(move |config| {
            config.mig_strategy = strategy.unwrap_or(config.mig_strategy)
        }),
    };
    let driver = RootArgs::default().settings(Location::find(None))?;
    gpukit_agent::daemons::mps_control_daemon(file, driver)?;
    Ok(ExitCode::SUCCESS)
}
