//! config.toml, the stored settings, and the low-level runtime.

use gpukit_config::location::MAX_SIZE;
use gpukit_config::low_level::LowLevel;
use gpukit_config::{Config, Mode, State, keys};
use gpukit_grant::{Failure, Request};
use gpukit_linux::{file, program};
use gpukit_model::programs::is_gpu_runtime;
use gpukit_settings::transaction;

use super::{Findings, or_ok};
use crate::facts::Facts;
use crate::report::{AS_ROOT, Finding, is_denial};
use crate::setup::{Manager, set};

pub(super) fn file(facts: &Facts) -> Findings {
    let mut findings = config_toml(facts).unwrap_or_else(|finding| vec![finding]);
    let fault = transaction::stored().map_or_else(Some, |settings| settings.unapplied());
    findings.extend(fault.map(|problem| Finding::of(true, &problem)));
    Ok(findings)
}

fn config_toml(facts: &Facts) -> Findings {
    let loaded = &facts.setup().config;
    let (config, path) = (&loaded.config, loaded.path.display());
    match &loaded.state {
        State::Damaged(problem) => return Err(Finding::of(true, problem)),
        State::Absent => {
            let state = match loaded.path.exists() {
                true => format!("{path} is empty"),
                false => format!("there is no {path}"),
            };
            return Ok(vec![Finding::ok(format!("{state}, so the defaults apply"))]);
        }
        State::Good => {}
    }
    let text = file::read_text(&loaded.path, MAX_SIZE)
        .map_err(|error| Finding::fail(error.to_string(), "run `gpukit doctor` again"))?;
    let unknown = Config::unknown_keys(&text).into_iter().map(|key| {
        let detail = format!(
            "{path}: line {}: the unknown key {} has no effect",
            key.line, key.name
        );
        match key.suggestion {
            Some(meant) => Finding::warn(detail, format!("change {} to {meant}", key.name)),
            None => Finding::warn(detail, format!("remove {}", key.name)),
        }
    });
    let mut faults: Vec<_> = unknown.collect();
    if config.exclusive_gpus && !facts.platform().is_ordinary() {
        let (key, platform) = (keys::EXCLUSIVE_GPUS, facts.platform());
        let detail = format!(
            "{path}: {} refuses every GPU container on {platform}",
            key.name
        );
        faults.push(Finding::fail(detail, set(key, "false")));
    }
    // Some values are only judged when a request is served.
    let legacy = config.mode == Mode::Legacy;
    if let Err(Failure::Node(refusal)) =
        Request::new(Vec::new(), &Default::default(), config, legacy)
    {
        faults.push(Finding::of(true, &refusal.problem));
    }
    or_ok(faults, format!("{path} is valid"))
}

pub(super) fn low_level_runtime(facts: &Facts) -> Findings {
    let setup = facts.setup();
    if setup
        .config
        .intact()
        .is_err_and(|problem| is_denial(problem.kind))
    {
        return Err(Finding::skip("the config cannot be read"));
    }
    if setup.manager == Manager::Chart {
        return Err(Finding::skip("the engine runs its own"));
    }
    let runtimes = &setup.config.config.runtimes;
    let found = if setup.host.is_here() {
        LowLevel::first(runtimes).map(|runtime| runtime.path)
    } else {
        runtimes.iter().find_map(|name| setup.host.program(name))
    };
    if let Some(path) = found.filter(|path| !is_gpu_runtime(&path.to_string_lossy())) {
        return Ok(vec![Finding::ok(path.display())]);
    }
    let directories = program::SYSTEM_DIRECTORIES.map(|directory| setup.host.seen(directory));
    let mut paths = runtimes.iter().flat_map(|name| {
        directories
            .iter()
            .map(move |directory| directory.join(name))
    });
    if let Some(hidden) = paths.find(|path| {
        path.try_exists()
            .is_err_and(|error| is_denial(error.kind().into()))
    }) {
        return Err(
            Finding::skip(format!("this user cannot see {}", hidden.display())).remedy(AS_ROOT),
        );
    }
    let detail = format!("none of {} is installed", runtimes.join(", "));
    // k3s and its like bring a runc of their own, in a directory that only their `PATH` has.
    let mut targets = setup.engines.iter().map(|(target, _)| target);
    if let Some(bundled) = targets.find(|target| target.name != target.engine.kind.to_string())
        && runtimes.iter().any(|name| !name.contains('/'))
    {
        return Err(Finding::skip(format!("{} brings its own", bundled.name)));
    }
    let in_use = setup.has_gpu_handler() || *runtimes != Config::default().runtimes;
    let remedy = format!(
        "install runc, or correct {} in {}",
        keys::RUNTIMES.name,
        setup.config.path.display()
    );
    Err(Finding::fault(in_use, detail, remedy))
}
