//! `nvidia-container-cli`, which enroot, LXC, Apptainer and gVisor call.

mod configure;
mod info;
mod list;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use gpukit_config::Config;
use gpukit_config::location::Location;
use gpukit_config::options;
use gpukit_grant::{self as grant, Failure, Request, Warnings};
use gpukit_inject::log::{Level, Log};
use gpukit_model::inventory::DriverSettings;
use gpukit_model::plan::Plan;
use gpukit_model::request::simplify;
use gpukit_model::version::TOOLKIT_VERSION;
use gpukit_model::{Problem, Result, comma_list};

use crate::driver::{RootArgs, any_path};
use crate::output;

/// Gives NVIDIA GPUs to a container that is being created (gpukit).
#[derive(Parser)]
#[command(
    name = "nvidia-container-cli",
    infer_long_args = true,
    args_override_self = true
)]
struct Cli {
    /// Append a log to this file
    #[arg(short, long, value_name = "FILE", env = "NVC_DEBUG_FILE", value_parser = any_path)]
    debug: Option<PathBuf>,
    /// Load the kernel modules if need be, unless load-kmods is false in config.toml
    #[arg(short = 'k', long)]
    load_kmods: bool,
    /// Use this driver root instead of searching for one
    #[arg(short, long, value_name = "DIR", value_parser = any_path)]
    root: Option<PathBuf>,
    /// Do not make the nodes of IMEX channels that lack one
    #[arg(long)]
    no_create_imex_channels: bool,
    /// Unused: the driver is asked as the calling user
    #[arg(short, long, value_name = "USER[:GROUP]", num_args = 0..=1, require_equals = true)]
    user: Option<Option<String>>,
    /// Unused: the driver is found without the host's linker cache
    #[arg(short, long, value_name = "FILE", value_parser = any_path)]
    ldcache: Option<PathBuf>,
    /// Unused: no ldconfig is run, so no root is switched
    #[arg(short, long)]
    no_pivot: bool,
    /// Print the version
    #[arg(short = 'V', long)]
    version: bool,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Put the driver and GPUs into a container, before its root is switched
    Configure(configure::Command),
    /// Print the paths of the driver's files and device nodes
    List(list::Command),
    /// Print the driver's version and the GPUs
    Info(info::Command),
}

/// The flags that `configure` and `list` share.
#[derive(Default, PartialEq, clap::Args)]
struct Selection {
    /// GPUs or MIG devices by index, UUID or PCI address, or `all`
    #[arg(short, long, value_name = "ID,...")]
    device: Vec<String>,
    /// Include the 32-bit libraries
    #[arg(long)]
    compat32: bool,
    /// Include the right to configure MIG
    #[arg(long, value_name = "all")]
    mig_config: Vec<String>,
    /// Include the right to monitor MIG
    #[arg(long, value_name = "all")]
    mig_monitor: Vec<String>,
    /// Include these IMEX channels
    #[arg(long, value_name = "N,...")]
    imex_channel: Vec<String>,
    /// Leave out the socket of nvidia-persistenced
    #[arg(long)]
    no_persistenced: bool,
    /// Leave out the socket of the fabric manager
    #[arg(long)]
    no_fabricmanager: bool,
}

/// What config.toml and the flags before the command say. A flag allows nothing that a key forbids.
struct Global {
    config: Config,
    settings: DriverSettings,
    create_imex_channels: bool,
    log: Log,
}

pub(crate) fn command() -> clap::Command {
    <Cli as clap::CommandFactory>::command()
}

pub(crate) fn main() -> Result<ExitCode> {
    let cli = match Cli::try_parse_from(with_user_spelled_out(std::env::args_os())) {
        Ok(cli) => cli,
        // Callers know 1 as the status of every failure.
        Err(error) => {
            let _ = error.print();
            return Ok(u8::from(error.use_stderr()).into());
        }
    };
    if cli.version {
        let version = TOOLKIT_VERSION;
        output::print(format_args!(
            "cli-version: {version}\nlib-version: {version}\n"
        ))?;
        return Ok(ExitCode::SUCCESS);
    }
    let Some(command) = cli.command else {
        tracing::info!("{}", Cli::command().render_help());
        return Ok(ExitCode::FAILURE);
    };
    let roots = RootArgs {
        driver_root: cli.root,
        dev_root: None,
    };
    let config = Location::find(None).load().intact()?.clone();
    let debug_file = cli.debug.and_then(|file| std::path::absolute(file).ok());
    let debug_file = debug_file.or(config.cli_debug_file.clone());
    let global = Global {
        settings: DriverSettings {
            load_modules: cli.load_kmods && config.driver.load_modules,
            ..roots.over(&config)
        },
        create_imex_channels: config.create_imex_channels && !cli.no_create_imex_channels,
        log: Log {
            level: debug_file.as_ref().map_or(Level::Info, |_| Level::Debug),
            debug_file,
            ..Log::default()
        },
        config,
    };
    let done = match command {
        Command::Configure(command) => {
            (command.run(&global)).inspect_err(|problem| global.log.keep(Level::Error, problem))
        }
        Command::List(command) => command.run(&global),
        Command::Info(command) => command.run(&global),
    };
    done.inspect_err(|problem| global.log.debug(problem))?;
    Ok(ExitCode::SUCCESS)
}

/// getopt takes an optional value in the form `-uroot`, which clap cannot.
fn with_user_spelled_out(args: impl Iterator<Item = OsString>) -> impl Iterator<Item = OsString> {
    let mut is_global = true;
    args.map(move |arg| {
        is_global &= !["configure", "list", "info"]
            .iter()
            .any(|name| arg == *name);
        match arg.to_str().and_then(|arg| arg.strip_prefix("-u")) {
            Some(user) if is_global && !user.is_empty() => format!("--user={user}").into(),
            _ => arg,
        }
    })
}

impl Selection {
    fn request(&self, global: &Global) -> Result<Request> {
        Ok(Request {
            devices: simplify(words(&self.device)),
            legacy: true,
            options: options::from_config(&global.config, true)?,
            imex_channels: match global.config.requests.ignore_imex {
                true => Vec::new(),
                false => words(&self.imex_channel),
            },
            create_imex_channels: global.create_imex_channels,
            mig_config: is_all("--mig-config", &self.mig_config)?,
            mig_monitor: is_all("--mig-monitor", &self.mig_monitor)?,
            ..Request::default()
        })
    }

    fn plan(&self, request: &Request, global: &Global) -> Result<Plan> {
        let mut warnings = Warnings::default();
        let served = grant::serve(request, &global.settings, &mut warnings);
        global.log.warn_of(&warnings, None);
        let mut plan = served.map_err(Failure::into_problem)?;
        for (is_unwanted, socket) in [
            (self.no_persistenced, "nvidia-persistenced/socket"),
            (self.no_fabricmanager, "nvidia-fabricmanager/socket"),
        ] {
            (plan.edits.mounts).retain(|m| !(is_unwanted && m.container_path.ends_with(socket)));
        }
        Ok(plan)
    }
}

fn words(lists: &[String]) -> Vec<String> {
    let words = lists.iter().flat_map(|list| comma_list(list));
    words
        .map(gpukit_model::request::with_keyword_in_lower_case)
        .collect()
}

fn is_all(flag: &str, lists: &[String]) -> Result<bool> {
    let words = words(lists);
    match words.iter().find(|word| *word != "all") {
        Some(other) => Err(Problem::invalid(
            format!("{flag} cannot be {other:?}"),
            format!("write {flag}=all"),
        )),
        None => Ok(!words.is_empty()),
    }
}
