//! Decides what a container gets, and what happens to it when the node cannot serve it.

mod allocation;
pub mod cache;
pub mod faulty;
mod from_specs;
pub mod kubelet;
mod live;

pub use from_specs::{OUR_KINDS, why_moved};
use gpukit_config::{Config, Mode, OnGpuFailure, keys};
use gpukit_model::cdi::{GPU_KIND, LIVE_KIND, split_name};
use gpukit_model::edits::Edits;
use gpukit_model::plan::Plan;
use gpukit_model::request::{Asked, Container, VISIBLE_DEVICES};
use gpukit_model::{Problem, Result};
pub use live::{Wants, serve};

use crate::cache::Unavailable;
use gpukit_config::location::Loaded;

#[derive(Debug, Default)]
pub struct Grant {
    /// From the live inventory.
    pub plan: Option<Plan>,
    /// From CDI specs on disk, in the order in which they apply.
    pub from_specs: Edits,
    /// It has asked for a device that brings faulty GPUs too.
    pub is_for_monitoring: bool,
}

#[derive(Debug, Default)]
pub struct Warnings {
    pub for_log: Vec<String>,
    /// The container gets less than it asked for, which whoever started it must see.
    pub for_user: Vec<String>,
}

/// Who has put gpukit in the way of a container's start.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    /// The engine may send any container this way, so a variable may be just the image's.
    Shared,
    /// The user has asked the engine for GPUs, as with `docker run --gpus`.
    Requested,
}

#[derive(Debug)]
pub enum Failure {
    /// The request is wrong. No policy lets that pass.
    Request(Problem),
    /// The config or the driver is at fault, so `on-gpu-failure` decides.
    Node(Unavailable),
}

impl Failure {
    fn node(problem: Problem) -> Self {
        Self::Node(problem.into())
    }

    pub fn into_problem(self) -> Problem {
        match self {
            Self::Request(problem) | Self::Node(Unavailable { problem, .. }) => problem,
        }
    }
}

/// `None` leaves the container as it is. An error refuses it.
pub fn decide(
    container: &Container,
    loaded: &Loaded,
    mode: Mode,
    route: Route,
    warnings: &mut Warnings,
) -> Result<Option<Grant>> {
    match try_to_grant(container, loaded, mode, route, warnings) {
        Err(Failure::Node(Unavailable {
            problem,
            driver_container_down,
        })) if driver_container_down
            || loaded.config.on_gpu_failure == OnGpuFailure::StartWithoutGpu =>
        {
            let warning = format!("starting the container without a GPU: {problem}");
            warnings.for_log.push(warning);
            Ok(None)
        }
        decided => decided.map_err(Failure::into_problem),
    }
}

fn try_to_grant(
    container: &Container,
    loaded: &Loaded,
    mode: Mode,
    route: Route,
    warnings: &mut Warnings,
) -> Result<Option<Grant>, Failure> {
    let container = &*allocation::confine(container, &loaded.config.requests, warnings)?;
    let names = match asked(container, &loaded.config, mode) {
        Asked::Nothing => return Ok(None),
        Asked::Ignored => return ignore(container, loaded, route, warnings).map(|()| None),
        Asked::Devices(names) => names,
    };
    // Which annotations count is lost with the config, and the engine may serve these by itself.
    if loaded.intact().is_err() && names.iter().all(|name| is_another_vendors(name)) {
        warnings.for_log.push(format!(
            "leaving {} to the engine, because {} is damaged",
            names.join(","),
            loaded.path.display()
        ));
        return Ok(None);
    }
    // The defaults may be wider than the site's rules, so a damaged config grants nothing.
    let config = loaded.intact().map_err(Failure::node)?;
    grant(names, container, config, mode, warnings).map(Some)
}

/// For a variable that the config does not let an unprivileged container use.
fn ignore(
    container: &Container,
    loaded: &Loaded,
    route: Route,
    warnings: &mut Warnings,
) -> Result<(), Failure> {
    let (key, file) = (keys::ACCEPT_UNPRIVILEGED_ENV.name, loaded.path.display());
    let why = format!("{VISIBLE_DEVICES} in an unprivileged container, because {key} is false");
    if route == Route::Requested {
        loaded.intact().map_err(Failure::Request)?;
        return Err(Failure::Request(Problem::new(
            format!("cannot give the GPUs of --gpus: {file} does not allow {why}"),
            format!(
                "ask for a CDI device, as in --device {GPU_KIND}=0, or have the administrator unset that key"
            ),
        )));
    }
    // CUDA's images bring `all`. Any other value is likely to be the user's own.
    let list = match container.variable(VISIBLE_DEVICES) {
        None | Some("all") => &mut warnings.for_log,
        Some(_) => &mut warnings.for_user,
    };
    list.push(format!("ignoring {why}"));
    Ok(())
}

/// Annotations count only where the request ends up with CDI.
pub fn asked(container: &Container, config: &Config, mode: Mode) -> Asked {
    let with_annotations = container.asked(&config.requests, true);
    match (mode, &with_annotations) {
        (Mode::Cdi, _) => with_annotations,
        (Mode::Auto, Asked::Devices(names)) if all_qualified(names) => with_annotations,
        _ => container.asked(&config.requests, false),
    }
}

fn all_qualified(names: &[String]) -> bool {
    names.iter().all(|name| split_name(name).is_some())
}

fn is_another_vendors(name: &str) -> bool {
    split_name(name).is_some_and(|(kind, _)| !kind.contains("nvidia.com/"))
}

fn grant(
    names: Vec<String>,
    container: &Container,
    config: &Config,
    mode: Mode,
    warnings: &mut Warnings,
) -> Result<Grant, Failure> {
    let default_kind = match mode {
        Mode::Csv => {
            let cause = "mode \"csv\" is for Tegra, which gpukit does not support yet";
            let remedy = "on Tegra keep NVIDIA's toolkit; elsewhere set the mode to \"auto\"";
            return Err(Failure::node(Problem::new(cause, remedy)));
        }
        Mode::Cdi => &config.default_kind,
        Mode::Auto | Mode::JitCdi | Mode::Legacy => LIVE_KIND,
    };
    let devices: Vec<_> = names
        .iter()
        .map(|name| split_name(name).unwrap_or((default_kind, name)))
        .collect();
    let is_live = |(kind, _): &(&str, &str)| *kind == LIVE_KIND;
    if devices.iter().all(is_live) {
        let names = devices.iter().map(|(_, name)| (*name).to_owned()).collect();
        let wants = Wants::new(names, container, config, mode == Mode::Legacy)?;
        let plan = serve(&wants, &config.driver, warnings)?;
        return Ok(Grant {
            plan: Some(plan),
            ..Grant::default()
        });
    }
    if mode == Mode::Legacy {
        let cause = format!(
            "the legacy mode cannot serve the CDI devices {}",
            names.join(",")
        );
        let remedy = "ask by index or UUID, or use nvidia-container-runtime in the mode \"auto\"";
        return Err(Failure::Request(Problem::new(cause, remedy)));
    }
    if devices.iter().any(is_live) {
        let cause = format!("{} mixes plain GPU ids with CDI devices", names.join(","));
        let remedy = format!("name the GPUs as CDI devices too, as in {GPU_KIND}=0");
        return Err(Failure::Request(Problem::new(cause, remedy)));
    }
    from_specs::grant(&devices, container, config, mode, warnings)
}
