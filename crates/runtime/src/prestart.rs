//! `nvidia-container-runtime-hook`, which Docker calls for `--gpus`, with no shim before it.

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use gpukit_config::Effective;
use gpukit_config::Mode;
use gpukit_config::location::Location;
use gpukit_grant::claim::{Owner, Start};
use gpukit_grant::kubelet::PodContainer;
use gpukit_grant::{self as grant, Route, Warnings};
use gpukit_inject::hook::{State, print};
use gpukit_inject::live::{self, Target};
use gpukit_inject::log::{Level, Log};
use gpukit_inject::oci::Bundle;
use gpukit_model::request::{Asked, Container, Extra};
use gpukit_model::version::TOOLKIT_VERSION;
use gpukit_model::{Problem, Remedy, Result, parse_bool};
use gpukit_node::gpu_nodes::GpuNodes;

const USAGE: &str = "\
Usage: nvidia-container-runtime-hook [-config FILE] [-debug] [-version] COMMAND

Commands:
  prestart   Give the container whose OCI state is on standard input the GPUs it asks for
  poststart  Do nothing
  poststop   Do nothing
";
const BAD_USAGE: u8 = 2;

#[derive(Debug, Default)]
struct Call {
    config: Option<PathBuf>,
    debug: bool,
    version: bool,
    help: bool,
    command: String,
}

/// `args` are those after the program's name.
pub(crate) fn main(args: Vec<OsString>) -> ExitCode {
    let bad_usage = |cause: &str| {
        let _ = write!(std::io::stderr(), "gpukit: {cause}\n{USAGE}");
        ExitCode::from(BAD_USAGE)
    };
    let call = match parse(args) {
        Ok(call) => call,
        Err(cause) => return bad_usage(&cause),
    };
    let mut log = Log::default();
    let outcome = match &*call.command {
        _ if call.help => print(USAGE),
        _ if call.version => print(&format!(
            "NVIDIA Container Runtime Hook version {TOOLKIT_VERSION}\n"
        )),
        "prestart" => {
            let effective = Location::find(call.config.as_deref()).load();
            log = log_for(&call, &effective);
            prestart(&effective, &mut log)
        }
        "poststart" | "poststop" => Ok(()),
        "" => return bad_usage("no command was named"),
        other => return bad_usage(&format!("there is no command {other:?}")),
    };
    outcome.map_or_else(
        |problem| {
            log.error(problem);
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// As Go reads flags: with one dash or two, up to the first other word.
fn parse(args: Vec<OsString>) -> Result<Call, String> {
    let mut call = Call::default();
    let mut args = args.into_iter();
    while let Some(arg) = args.next() {
        let arg = arg.to_string_lossy();
        let Some(flag) = arg.strip_prefix("--").or(arg.strip_prefix('-')) else {
            call.command = arg.into_owned();
            break;
        };
        let (name, value) = (flag.split_once('=')).map_or((flag, None), |(n, v)| (n, Some(v)));
        let switch =
            || parse_bool(value.unwrap_or("true")).ok_or(format!("{arg}: give true or false"));
        match name {
            "config" => {
                let file = value.map(OsString::from).or_else(|| args.next());
                let file = file.ok_or("-config needs a file")?;
                call.config = Some(file)
                    .filter(|file| !file.is_empty())
                    .map(PathBuf::from);
            }
            "debug" => call.debug = switch()?,
            "version" => call.version = switch()?,
            "h" | "help" => call.help = true,
            "" => {}
            _ => return Err(format!("there is no flag {arg}")),
        }
    }
    Ok(call)
}

fn log_for(call: &Call, effective: &Effective) -> Log {
    let config = &effective.config;
    let is_verbose = call.debug || config.cli_debug_file.is_some();
    Log {
        engine_file: call.debug.then(|| "/dev/stderr".into()),
        debug_file: config.cli_debug_file.clone().or(config.debug_file.clone()),
        level: if is_verbose {
            Level::Debug
        } else {
            Level::from_name(&config.log_level)
        },
        ..Log::default()
    }
}

fn prestart(effective: &Effective, log: &mut Log) -> Result<()> {
    let as_a_hook = "run this as an OCI prestart hook";
    let state = State::from_stdin().map_err(|problem| problem.with_remedy(as_a_hook))?;
    let pid = state.pid();
    log.bundle = Some(state.bundle.clone());
    let bundle = Bundle::read(&state.bundle)?;
    remember(effective, log);

    let mut container = bundle.container();
    // No key of the config restricts these variables, and NVIDIA's hook grants nothing for them.
    (container.env).retain(|entry| !Extra::is_variable(entry));
    check_mode(&container, effective)?;
    let mut warnings = Warnings::default();
    let mut start = Start::new(pid.map_or(Owner::Parent, Owner::Pid), state.id.clone());
    let decided = grant::decide(
        &container,
        effective,
        Mode::Legacy,
        route(&container),
        &mut start,
        &mut warnings,
    );
    log.warn_of(&warnings, pid);
    let Some((plan, holding)) = decided?.and_then(|grant| Some((grant.plan?, grant.holding)))
    else {
        return Ok(());
    };
    if pid.is_none() {
        return Err(Problem::invalid(
            "the container's state has no pid",
            as_a_hook,
        ));
    }
    if let Err(problem) = start.record(holding.as_ref()) {
        log.warn(problem);
    }
    if let Some(limits) = bundle.memory_limits()? {
        let (nodes, driver) = (
            GpuNodes::among(plan.edits.node_paths()),
            effective.config.driver.clone(),
        );
        grant::memory::enforce(limits, pid, nodes, Vec::new(), driver)?;
    }
    let target = Target {
        pid,
        rootfs: std::path::absolute(bundle.rootfs()).remedy(as_a_hook)?,
        user: bundle.user(),
        device_rules: !effective.config.no_cgroups,
        device_nodes: true,
    };
    live::apply(plan, &target, log)
}

/// Docker adds this hook only for `--gpus`. podman and CRI-O, which set `io.container.manager`, add
/// the hooks of hooks.d to every container, and so does NVIDIA's runtime under a kubelet.
fn route(container: &Container) -> Route {
    if container.annotations.contains_key("io.container.manager")
        || PodContainer::of(container).is_some()
    {
        Route::Shared
    } else {
        Route::Requested
    }
}

fn remember(effective: &Effective, log: &Log) {
    if let Err(error) = effective.keep_record(None) {
        log.debug(format_args!("cannot keep a record of the config: {error}"));
    }
}

fn check_mode(container: &Container, effective: &Effective) -> Result<()> {
    let Ok(config) = effective.intact() else {
        return Ok(());
    };
    if config.skip_mode_detection
        || config.mode.allows_hook()
        || !matches!(
            grant::asked(container, config, Mode::Legacy),
            Asked::Devices(_)
        )
    {
        return Ok(());
    }
    Err(Problem::refused(
        format!(
            "invoking the NVIDIA Container Runtime Hook directly, as `docker run --gpus` does, \
             is not supported in the mode that {} sets",
            effective.path.display()
        ),
        "add --runtime=nvidia, or set nvidia-container-runtime.mode to \"auto\"",
    ))
}
