//! Edits the bundle of a container that asks for a GPU, then becomes the low-level runtime.

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use gpukit_config::Mode;
use gpukit_config::location::Location;
use gpukit_config::low_level::LowLevel;
use gpukit_config::{Effective, State};
use gpukit_grant::claim::{Owner, Start};
use gpukit_grant::{self as grant, Grant, Route, Warnings};
use gpukit_inject::hook;
use gpukit_inject::log::{Level, Log};
use gpukit_inject::oci::{self, Bundle};
use gpukit_linux::{Context, program};
use gpukit_model::memory::MEMORY_HOOK;
use gpukit_model::plan::Plan;
use gpukit_model::rootfs::{FaultyGpus, host_hook};
use gpukit_model::version::TOOLKIT_VERSION;
use gpukit_model::{Remedy, Result};
use gpukit_node::devices::{self, CHAR_LINKS};

use crate::args::Call;

/// Returns only on failure.
pub(crate) fn main(args: &[OsString], forced_mode: Option<Mode>) -> ExitCode {
    let call = Call::parse(args);
    let effective = Location::find(None).load();
    let log = Log {
        engine_file: call.log.clone(),
        debug_file: effective.config.debug_file.clone(),
        json: call.json_log,
        level: if call.debug {
            Level::Debug
        } else {
            Level::from_name(&effective.config.log_level)
        },
        bundle: call.bundle.clone(),
        ..Log::default()
    };
    if call.version {
        let text = format!("NVIDIA Container Runtime version {TOOLKIT_VERSION}\nspec: 1.3.0\n\n");
        let _ = std::io::stdout().write_all(text.as_bytes());
    }
    let handed_over = LowLevel::find(&effective).and_then(|runtime| {
        if let Some(bundle) = &call.bundle {
            remember(&effective, &runtime.name, &log);
            prepare(
                bundle,
                Start::new(Owner::Runtime, call.id.clone()),
                &effective,
                forced_mode.unwrap_or(effective.config.mode),
                &log,
            )?;
        }
        log.debug(format_args!("handing over to {}", runtime.path.display()));
        // Rust ignores SIGPIPE in this process. `exec` restores the default for the runtime.
        let error = Command::new(&runtime.path).args(args).exec();
        Err::<(), _>(error)
            .cannot("run", &runtime.path)
            .remedy("reinstall it")
    });
    if let Err(problem) = handed_over {
        log.error(problem);
    }
    ExitCode::FAILURE
}

fn remember(effective: &Effective, runtime: &str, log: &Log) {
    if let Err(error) = effective.keep_record(Some(runtime)) {
        log.debug(format_args!(
            "cannot keep a record of {}: {error}",
            effective.path.display()
        ));
    }
}

fn prepare(
    directory: &Path,
    mut start: Start,
    effective: &Effective,
    mode: Mode,
    log: &Log,
) -> Result<()> {
    // One retry: after a transient read error, the low-level runtime would start the container
    // without its GPUs.
    let bundle = match Bundle::read(directory).or_else(|_| Bundle::read(directory)) {
        Ok(bundle) => bundle,
        // Whether a bundle is valid is for the low-level runtime to say.
        Err(problem) => {
            log.warn(format_args!(
                "not looking for a GPU request: {}",
                problem.cause
            ));
            return Ok(());
        }
    };
    let mut warnings = Warnings::default();
    let decided = grant::decide(
        &bundle.container(),
        effective,
        mode,
        Route::Shared,
        &mut start,
        &mut warnings,
    );
    let for_log = &mut warnings.for_log;
    if let (State::Damaged(problem), Ok(None), true) =
        (&effective.state, &decided, for_log.is_empty())
    {
        for_log.push(format!("GPU containers cannot be served: {problem}"));
    }
    let result = decided.and_then(|grant| match grant {
        Some(grant) => edit(&bundle, grant, log, for_log),
        None => Ok(()),
    });
    log.warn_of(&warnings, None);
    result
}

fn edit(bundle: &Bundle, grant: Grant, log: &Log, warnings: &mut Vec<String>) -> Result<()> {
    let mut edits = grant.from_specs;
    let hook = || program::this_one().remedy("mount /proc");
    if let Some(mut plan) = grant.plan {
        oci::fit(&mut plan, bundle, warnings)?;
        edits.append(Plan::into_edits(plan, hook()?, &hook_log_args(log)));
    }
    // A spec that another tool wrote, or one that is out of date, does not bring this hook.
    if grant.is_for_monitoring {
        edits.hooks.push(FaultyGpus::Keep.hook(hook()?));
    }
    if let Some(limits) = bundle
        .memory_limits()?
        .filter(|_| edits.node_paths().any(devices::is_gpu_node))
    {
        grant::memory::check_node(&limits)?;
        // A spec's hook may be NVIDIA's, which knows neither shares nor one variable alone.
        (edits.hooks).retain(|hook| !hook.args.iter().any(|arg| arg == MEMORY_HOOK));
        edits.hooks.push(host_hook(hook()?, MEMORY_HOOK));
    }
    if let Some(holding) = &grant.holding {
        hook::record_by_hook(holding, &mut edits.hooks, hook)?;
    }
    edits.tidy();
    for node in edits
        .device_nodes
        .iter()
        .filter(|node| node.kind.as_deref() == Some("c"))
    {
        let (major, minor) = (node.major.unwrap_or(0), node.minor.unwrap_or(0));
        // Only root can make this link, and only root's containers are under systemd's device
        // rules.
        if let Err(error) =
            devices::link_by_number(Path::new(CHAR_LINKS), major, minor, node.source())
        {
            log.debug(error);
        }
    }
    let (nodes, mounts) = (edits.device_nodes.len(), edits.mounts.len());
    log.debug(format_args!(
        "adding {nodes} device nodes and {mounts} mounts"
    ));
    bundle.apply(&edits)
}

/// Runtimes throw away what a hook prints unless it fails, so it writes to the engine's log itself.
fn hook_log_args(log: &Log) -> Vec<String> {
    let file = log.engine_file.as_deref().or(log.debug_file.as_deref());
    let Some(file) = file.and_then(|file| std::path::absolute(file).ok()) else {
        return Vec::new();
    };
    let format = if log.json { "json" } else { "text" };
    vec![
        format!("--log={}", file.display()),
        format!("--log-format={format}"),
    ]
}
