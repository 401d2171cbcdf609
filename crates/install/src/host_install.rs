//! Works out what `gpukit install` should install, from its flags, earlier flags and the node.

use std::path::Path;

use gpukit_config::location::{DEFAULT_INSTALL_DIRECTORY, SYSTEM_CONFIG};
use gpukit_config::{Config, keys};
use gpukit_discover::{Search, locate};
use gpukit_linux::host::Host;
use gpukit_linux::program;
use gpukit_model::{ErrorKind, Problem, Result};
use gpukit_node::fingerprint::Fingerprint;
use tracing::{info, warn};

use crate::choices::{Choices, Flags};
use crate::desired::{ConfigSource, Desired, Route};
use crate::journal::Journal;
use crate::target::{Restart, Target, has_docker_desktop};
use crate::toolkit::{Toolkit, config, place};
use crate::uninstall::Restarts;

/// `given` holds this command's flags. With `reset`, those of earlier installs no longer count.
/// It logs the engines and the driver that it finds, and changes nothing.
pub fn desired(
    toolkit: Toolkit,
    given: &Flags,
    reset: bool,
    restarts: Restarts,
) -> Result<Desired> {
    let policy = given.on_gpu_failure.clone();
    if let Some(policy) = policy.as_ref().filter(|_| toolkit.is_packaged()) {
        let key = keys::ON_GPU_FAILURE.name;
        return Err(Problem::invalid(
            format!("the package's programs take on-gpu-failure from {SYSTEM_CONFIG}"),
            format!("run `sudo gpukit set {key}={policy}`"),
        ));
    }
    let choices = match reset {
        true => given.over(&Choices::default()),
        false => with_remembered(&toolkit, given)?,
    };
    if let Some(why) = place::objection(DEFAULT_INSTALL_DIRECTORY)
        && toolkit.directory != Path::new(DEFAULT_INSTALL_DIRECTORY)
        && !toolkit.is_installed()
    {
        let directory = toolkit.directory.display();
        info!("Directory: {directory}, since {DEFAULT_INSTALL_DIRECTORY} {why}");
    }
    let mut routes = Vec::new();
    for mut target in targets(&choices, given)? {
        if restarts == Restarts::None {
            target.service.restart = Restart::Later;
        }
        target.service.may_stop_containers = restarts == Restarts::Any;
        let mut request = toolkit.request("nvidia", choices.set_as_default);
        request.enable_cdi = choices.enable_cdi || (!choices.no_cdi && target.needs_cdi_feature());
        target.service.enables_cdi = request.enable_cdi;
        routes.push(Route::Handlers {
            target: Box::new(target),
            request,
            obsolete_hook: None,
        });
    }
    // A config that cannot be used is reported by the install itself.
    if let Ok(text) = config::system_text() {
        log_driver(&Config::salvage(&text));
    }
    let config = ConfigSource::System {
        choices,
        policy,
        reset,
        disables_agent: given.enable_agent == Some(false),
    };
    Ok(Desired {
        routes,
        ..Desired::new(toolkit, Host::here(), config)
    })
}

fn with_remembered(toolkit: &Toolkit, given: &Flags) -> Result<Choices> {
    let mut earlier = Journal::load(toolkit)?.choices;
    let mut kept = earlier.flags();
    earlier.on_gpu_failure = toolkit.remembered_policy(earlier.on_gpu_failure);
    let choices = given.over(&earlier);
    kept.retain(|flag| choices.flags().contains(flag));
    if !kept.is_empty() {
        info!("As before: {} (--reset forgets this)", kept.join(" "));
    }
    Ok(choices)
}

fn targets(choices: &Choices, given: &Flags) -> Result<Vec<Target>> {
    if choices.no_runtime_config {
        return Ok(Vec::new());
    }
    let found = Target::detect_all(&Host::here())?;
    let is_absent = |name: &&String| found.iter().all(|target| target.name != **name);
    if let Some(name) = choices.engines.iter().find(is_absent) {
        let remedy = match given.engines.is_empty() {
            true => "an earlier install named it; give --engine again, or --reset",
            false => "install and start it first; for unusual paths use nvidia-ctk-installer",
        };
        let cause = format!("{name} was not found on this node");
        return Err(Problem::new(cause, remedy).with_kind(ErrorKind::NotFound));
    }
    let mut chosen = Vec::new();
    for target in found {
        let is_chosen = match choices.engines.is_empty() {
            true => !target.has_cri_disabled()?,
            false => choices.engines.contains(&target.name),
        };
        if is_chosen {
            info!(
                "Engine: {} ({})",
                target.name,
                target.engine.config.display()
            );
            chosen.push(target);
        }
    }
    if has_docker_desktop(&Host::here()) {
        info!("Docker Desktop is left alone: it gives GPUs by a toolkit of its own");
    }
    if program::find("podman").is_some() {
        info!("Engine: podman (needs only the CDI spec)");
    } else if chosen.is_empty() {
        warn!("no engine was found; run this again once there is one");
    }
    Ok(chosen)
}

/// A node may be prepared before its driver is installed, so a missing one is only a warning.
fn log_driver(config: &Config) {
    let search = Search {
        prepare: false,
        ..Search::new(config.driver.clone())
    };
    match locate(&search, &mut Fingerprint::default()).1 {
        Ok(driver) => info!("Driver: {driver}"),
        Err(unavailable) => warn!("no GPU can be served yet: {}", unavailable.problem),
    }
}
