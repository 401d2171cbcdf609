//! `nvidia-ctk`.

mod config;
mod runtime;
mod system;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use gpukit_config::location::Location;
use gpukit_model::Result;
use gpukit_model::version::TOOLKIT_VERSION;
use tracing::{Level, info};

use super::switch;
use crate::driver::any_path;
use crate::{cdi, log};

/// Configures container engines and generates CDI specs (gpukit).
#[derive(Parser)]
#[command(name = "nvidia-ctk", display_name = "NVIDIA Container Toolkit CLI version", version = TOOLKIT_VERSION)]
#[command(disable_version_flag = true, mut_args = switch::with_value)]
struct Ctk {
    /// Say more about what is done
    #[arg(short, long, env = "NVIDIA_CTK_DEBUG")]
    debug: bool,
    /// Print only results and errors
    #[arg(long, env = "NVIDIA_CTK_QUIET")]
    quiet: bool,
    /// The config.toml to read
    #[arg(long, value_name = "FILE", env = "NVIDIA_CTK_CONFIG", value_parser = any_path)]
    config: Option<PathBuf>,
    /// Print the version
    #[arg(short, long, action = clap::ArgAction::Version)]
    version: (),
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Generate, list and rewrite CDI specs
    #[command(subcommand)]
    Cdi(cdi::Command),
    /// Print or edit the runtime's config.toml
    Config(config::Command),
    /// Run a hook inside a container's root, as nvidia-cdi-hook does
    #[command(disable_help_flag = true)]
    Hook {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// Configure container engines
    #[command(subcommand)]
    Runtime(runtime::Command),
    /// Prepare the node's device nodes
    #[command(subcommand)]
    System(system::Command),
    /// Does nothing; `gpukit info` shows the driver and the GPUs
    Info,
}

pub(crate) fn command() -> clap::Command {
    <Ctk as clap::CommandFactory>::command()
}

pub(crate) fn main() -> Result<ExitCode> {
    let ctk = Ctk::parse_from(switch::go_arguments());
    if ctk.quiet {
        log::set_level(Level::ERROR);
    }
    let config = Location::find(
        ctk.config
            .as_deref()
            .filter(|path| !path.as_os_str().is_empty()),
    );
    if ctk.debug {
        info!("The config is {}", config.path.display());
    }
    match ctk.command {
        Command::Cdi(command) => command.run(config)?,
        Command::System(command) => command.run()?,
        Command::Info => info!("`gpukit info` shows the driver and the GPUs"),
        Command::Config(command) => command.run(config)?,
        Command::Hook { args } => return Ok(gpukit_inject::hook::main(args)),
        Command::Runtime(command) => command.run()?,
    }
    Ok(ExitCode::SUCCESS)
}
