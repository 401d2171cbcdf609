//! gpukit's own command line.

mod apiclient;
mod clean_nodes;
mod cordon;
mod doctor;
mod health;
mod info;
mod install;
mod manual;
mod mps;
mod ps;
mod refresh;
mod settings;
mod status;
mod test;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use gpukit_config::location::Location;
use gpukit_grant::cache::DISCOVER_COMMAND;
use gpukit_grant::claim::CLAIM_COMMAND;
use gpukit_grant::memory::LIMIT_COMMAND;
use gpukit_model::Result;

/// Gives NVIDIA GPUs to containers.
#[derive(Parser)]
#[command(name = "gpukit", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Install the toolkit, and make this node's engines use it
    Install(install::InstallArgs),
    /// Show what is installed, and whether it is intact
    Status(status::Args),
    /// Go back to the toolkit that was in use before the last install
    Rollback(install::CommonArgs),
    /// Put the engines' configs back, and remove the toolkit
    Uninstall(install::UninstallArgs),
    /// Find out why a container would get no GPU, and how to fix it
    Doctor(doctor::Args),
    /// Pack the state of this node's GPUs, engines and config into one archive, without secrets
    BugReport(doctor::BugReportArgs),
    /// Show the driver, where it was looked for, and the GPUs
    Info(info::Args),
    /// Ask the driver again, and renew the inventory that containers are started from
    Refresh(refresh::Args),
    /// Show the health of each GPU and MIG device, and recent events
    Health(health::Args),
    /// Test the GPUs that nobody holds, with CUDA kernels whose answers are known
    Test(test::Args),
    /// Show who holds each GPU and MIG device, and how much of it they use
    Ps(ps::Args),
    /// Keep new containers and pods from a GPU or MIG device, and leave running ones alone
    Cordon(cordon::CordonArgs),
    /// Give a cordoned GPU or MIG device to containers again
    Uncordon(cordon::UncordonArgs),
    /// Show the MIG layout, the profiles and what still fits, or apply a layout
    Mig(crate::mig::Args),
    /// Show the MPS daemons and their limits
    Mps(mps::Args),
    /// Serve the metrics alone, with the flags and variables of NVIDIA's dcgm-exporter
    #[command(disable_help_flag = true)]
    DcgmExporter {
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        flags: Vec<std::ffi::OsString>,
    },
    /// Run the daemon that keeps the GPUs' health and serves the API
    Agent(Box<crate::agent::Args>),
    /// Remove the labels, conditions and taints that a removed release's agents wrote
    CleanNodes(clean_nodes::Args),
    /// Send one request to the agent
    Raw(apiclient::Raw),
    /// Change settings, and every file and service that depends on them
    Set(settings::Set),
    /// Take settings back, and restore what was there before
    Unset(settings::Unset),
    /// Change settings from files
    Apply(settings::Apply),
    /// Print the settings that are set, as JSON
    Get(settings::Get),
    /// List every setting with its meaning, the value in force, and where that comes from
    Settings(settings::List),
    /// Generate, list and rewrite CDI specs
    #[command(subcommand)]
    Cdi(crate::cdi::Command),
    /// Print the script that completes gpukit's commands in a shell
    Completions { shell: clap_complete::Shell },
    #[command(hide = true)]
    WriteManuals { share: PathBuf },
    #[command(hide = true)]
    BeforePackageRemoval,
    #[command(name = gpukit_nvml::WORKER_COMMAND, hide = true)]
    NvmlWorker { library: PathBuf },
    #[command(name = gpukit_doctor::probe::COMMAND, hide = true)]
    SmokeProbe { question: String },
    #[command(name = DISCOVER_COMMAND, hide = true)]
    DiscoverForCache { settings: String },
    #[command(name = CLAIM_COMMAND, hide = true)]
    ClaimForRuntime { claim: String },
    #[command(name = LIMIT_COMMAND, hide = true)]
    LimitForRuntime { limiting: String },
    #[command(name = gpukit_mps::LAUNCH_COMMAND, hide = true)]
    BecomeMpsDaemon,
    #[command(name = gpukit_selftest::CHILD_COMMAND, hide = true)]
    CudaWorker,
}

pub(crate) fn main() -> Result<ExitCode> {
    let arguments = apiclient::command_first(std::env::args_os().collect());
    match Cli::parse_from(arguments).command {
        Command::Install(args) => install::install(&args)?,
        Command::Status(args) => return status::run(&args),
        Command::Rollback(args) => install::rollback(&args)?,
        Command::Uninstall(args) => install::uninstall(&args)?,
        Command::Doctor(args) => return doctor::run(&args),
        Command::BugReport(args) => doctor::bug_report(&args)?,
        Command::SmokeProbe { question } => doctor::probe(&question)?,
        Command::Info(args) => info::run(&args)?,
        Command::Refresh(args) => refresh::run(&args)?,
        Command::Health(args) => return args.run(),
        Command::Test(args) => return args.run(),
        Command::CudaWorker => gpukit_selftest::serve()?,
        Command::Ps(args) => ps::run(&args)?,
        Command::Cordon(args) => cordon::cordon(&args)?,
        Command::Uncordon(args) => cordon::uncordon(&args)?,
        Command::DcgmExporter { .. } => return crate::nvidia::dcgm_exporter::main(1),
        Command::ClaimForRuntime { claim } => ps::claim_for_runtime(&claim)?,
        Command::LimitForRuntime { limiting } => ps::limit_for_runtime(&limiting)?,
        Command::Mig(args) => args.run()?,
        Command::Mps(args) => args.run()?,
        Command::BecomeMpsDaemon => gpukit_mps::launch()?,
        Command::NvmlWorker { library } => gpukit_nvml::serve(&library)?,
        Command::Agent(args) => crate::agent::run(&args)?,
        Command::CleanNodes(args) => clean_nodes::run(&args)?,
        Command::Raw(args) => args.run()?,
        Command::Set(args) => args.run()?,
        Command::Unset(args) => args.run()?,
        Command::Apply(args) => args.run()?,
        Command::Get(args) => args.run()?,
        Command::Settings(args) => args.run()?,
        Command::Cdi(command) => command.run(Location::find(None))?,
        Command::Completions { shell } => manual::print_completions(shell)?,
        Command::WriteManuals { share } => manual::write_all(&share)?,
        Command::BeforePackageRemoval => install::before_package_removal()?,
        Command::DiscoverForCache { settings } => refresh::discover_for_cache(&settings)?,
    }
    Ok(ExitCode::SUCCESS)
}
