//! Makes a node what is desired, and changes nothing that is right already.

use gpukit_config::{Config, keys};
use gpukit_linux::program;
use gpukit_model::{Remedy, Result};
use tracing::{error, info, warn};

use crate::desired::{ConfigSource, Desired, Part, Route};
use crate::journal::Journal;
pub use crate::register::Outcome;
use crate::toolkit::Wanted;
use crate::toolkit::config::{self, PolicyChange};
use crate::units::{self, Agent};
use crate::{Run, hook_file, links, low_level, node_spec, package, register, settings, unregister};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pass {
    /// Installs or upgrades every part.
    Install,
    /// Logs the steps of [`Pass::Install`] with their diffs, and takes none.
    DryRun,
    /// Like [`Pass::Install`] for one part, except that a rollback stays in place.
    Repair(Part),
}

/// Takes the toolkit's change lock. A daemon holds [`crate::toolkit::Toolkit::own`] besides.
pub fn reconcile(desired: &Desired, pass: Pass) -> Result<Outcome> {
    let (toolkit, run) = (
        &desired.toolkit,
        Run {
            dry: pass == Pass::DryRun,
        },
    );
    let mut outcome = Outcome::default();
    let is_due = |part| !matches!(pass, Pass::Repair(only) if only != part);

    let mut _owner = None;
    if let ConfigSource::System { policy, .. } = &desired.config {
        // A change of settings takes the toolkit's lock itself, so it comes first.
        settings::before_install(policy.as_deref(), run)?;
        config::system_text()?;
        _owner = (!run.dry).then(|| toolkit.own()).transpose()?;
    }
    let _lock = (!run.dry).then(|| toolkit.lock()).transpose()?;
    if let ConfigSource::System { reset: true, .. } = desired.config
        && Journal::set_aside_if_damaged(toolkit, run)?
        && run.dry
    {
        info!("The further steps can be shown once the journal is moved.");
        return Ok(Outcome {
            changed: true,
            ..outcome
        });
    }

    if is_due(Part::Toolkit) {
        outcome.changed = match pass {
            Pass::Repair(_) => toolkit.repair(programs(desired)?, run)?,
            _ => install_toolkit(desired, run)?,
        };
    }
    if let Some(spec) = desired.spec.as_ref().filter(|_| is_due(Part::Spec)) {
        match spec.write(toolkit, &desired.host, run) {
            Err(problem) if spec.is_optional && pass == Pass::Install => warn!("{problem}"),
            changed => outcome.changed |= changed?,
        }
    }
    // Before the engines, so that one that is restarted finds the spec. They are configured anyway.
    let mut failure = None;
    match install_services(desired, outcome.changed, run) {
        Ok(changed) => outcome.changed |= changed,
        Err(problem) => failure = Some(problem),
    }
    for route in desired.routes.iter().filter(|_| is_due(Part::Engines)) {
        match add_route(desired, route, run) {
            Ok(one) => {
                outcome.changed |= one.changed;
                outcome.awaits_restart |= one.awaits_restart;
            }
            // The other engines are still configured. The last failure is returned.
            Err(problem) => failure
                .replace(problem)
                .iter()
                .for_each(|earlier| error!("{earlier}")),
        }
    }
    failure.map_or(Ok(outcome), Err)
}

/// Takes the toolkit out of the engines' configs. Its programs stay, because the engines need them
/// to stop running containers.
pub fn withdraw(desired: &Desired) -> Result<()> {
    let (toolkit, run) = (&desired.toolkit, Run::APPLY);
    let _lock = toolkit.lock()?;
    desired.routes.iter().try_for_each(|route| match route {
        Route::Handlers { target, .. } => unregister::remove(toolkit, target, run).map(drop),
        Route::HookFile(file) => hook_file::remove(toolkit, &desired.host, file, run),
    })
}

fn install_toolkit(desired: &Desired, run: Run) -> Result<bool> {
    let toolkit = &desired.toolkit;
    let (choices, policy, reset) = match &desired.config {
        ConfigSource::System {
            choices,
            policy,
            reset,
            ..
        } => (choices, policy, *reset),
        ConfigSource::Own { keys, .. } => {
            toolkit.check_host_rules(&desired.host, keys)?;
            return toolkit.install(programs(desired)?, run);
        }
    };
    let mut changed = false;
    if !toolkit.is_packaged() {
        let earlier = Journal::load(toolkit)?.choices.on_gpu_failure;
        let (flag, earlier) = (policy.as_deref(), earlier.as_deref());
        let policy = PolicyChange {
            flag,
            earlier,
            reset,
        };
        changed |= toolkit.prepare_system_config(policy, run)?;
        changed |= toolkit.install(programs(desired)?, run)?;
        toolkit.record_config(run);
        changed |= links::add(toolkit, run)?;
    }
    Journal::update(toolkit, run, |journal| {
        std::mem::replace(&mut journal.choices, choices.clone()) != *choices
    })?;
    Ok(changed)
}

/// The node's CDI spec and the units. Under the GPU Operator, its pods do these jobs.
fn install_services(desired: &Desired, has_new_programs: bool, run: Run) -> Result<bool> {
    let ConfigSource::System {
        choices,
        disables_agent,
        ..
    } = &desired.config
    else {
        return Ok(false);
    };
    let agent = match (choices.enable_agent, disables_agent) {
        (true, _) => Agent::Enable,
        (false, true) => Agent::Disable,
        (false, false) => Agent::Leave,
    };
    let (toolkit, config) = (&desired.toolkit, Config::salvage(&config::system_text()?));
    let has_new_spec =
        units::is_refresh_ours()? && node_spec::write(toolkit, &config, has_new_programs, run)?;
    Ok(units::install(toolkit, agent, has_new_programs, run)? || has_new_spec)
}

/// The running `gpukit` and the `gpukit-runtime` beside it, with their config.
fn programs(desired: &Desired) -> Result<&Wanted> {
    if let Some(programs) = desired.programs.get() {
        return Ok(programs);
    }
    let config = match &desired.config {
        ConfigSource::System { .. } => {
            let runtimes = low_level_runtimes(desired)?;
            config::with_runtimes(&runtimes.unwrap_or_else(|| Config::default().runtimes))?
        }
        ConfigSource::Own {
            keys,
            keeps_runtimes,
            default_runtimes,
        } => {
            let (mut keys, name) = (keys.clone(), keys::RUNTIMES.name);
            let mut runtimes = desired.toolkit.runtimes().filter(|_| *keeps_runtimes);
            if runtimes.is_none() && !keys.contains_key(name) {
                runtimes = low_level_runtimes(desired)?.or(default_runtimes.clone());
            }
            keys.extend(runtimes.map(|runtimes| (name.to_owned(), runtimes.into())));
            config::own_text(&keys)?
        }
    };
    let programs = Wanted {
        source: program::this_one()
            .remedy(crate::NO_PROC)?
            .with_file_name(""),
        config,
        follows_system: matches!(desired.config, ConfigSource::System { .. }),
        host: desired.host.clone(),
    };
    Ok(desired.programs.get_or_init(|| programs))
}

/// One toolkit serves all engines, so the first engine's choice holds for the others too.
fn low_level_runtimes(desired: &Desired) -> Result<Option<Vec<String>>> {
    match desired.routes.first() {
        Some(Route::Handlers { target, .. }) => {
            low_level::runtimes(&desired.toolkit, target).map(Some)
        }
        _ => Ok(desired.toolkit.runtimes()),
    }
}

fn add_route(desired: &Desired, route: &Route, run: Run) -> Result<Outcome> {
    let Desired { toolkit, host, .. } = desired;
    match route {
        Route::Handlers {
            target, request, ..
        } if toolkit.is_packaged() => package::register(target, request, run),
        Route::Handlers {
            target,
            request,
            obsolete_hook,
        } => {
            let outcome = register::add(toolkit, target, request, run)?;
            if let Some(file) = obsolete_hook {
                hook_file::remove(toolkit, host, file, run)?;
            }
            Ok(outcome)
        }
        Route::HookFile(file) => Ok(Outcome {
            changed: hook_file::add(toolkit, host, file, run)?,
            awaits_restart: false,
        }),
    }
}
