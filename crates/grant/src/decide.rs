//! The failure table: whether a container gets its GPUs, starts without them, or is refused.

use std::collections::BTreeSet;

use gpukit_config::Effective;
use gpukit_config::{Config, Mode, OnGpuFailure, keys};
use gpukit_model::cdi::{GPU_KIND, LIVE_KIND, is_another_vendors, split_name};
use gpukit_model::request::{Asked, Container, VISIBLE_DEVICES};
use gpukit_model::text::abridged;
use gpukit_model::{Problem, Result};

use crate::claim::{self, Start};
use crate::kubelet::PodContainer;
use crate::live::{Request, serve};
use crate::outcome::{Failure, Grant, Warnings};
use crate::{allocation, from_specs};

const MAX_DEVICES: usize = 1024;
const MAX_KINDS: usize = 32;
const MAX_NAME: usize = 512;
/// How many names of a request a message shows.
const SHOWN: usize = 4;

/// How a container's start has reached gpukit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    /// The engine may send any container this way, so a request may come from the image alone.
    Shared,
    /// The user has asked the engine for GPUs, as with `docker run --gpus`.
    Requested,
}

/// `None` leaves the container as it is. An error refuses it.
pub fn decide(
    container: &Container,
    effective: &Effective,
    mode: Mode,
    route: Route,
    start: &mut Start,
    warnings: &mut Warnings,
) -> Result<Option<Grant>> {
    match try_to_grant(container, effective, mode, route, start, warnings) {
        Err(Failure::Node(node))
            if node.driver_container_down
                || effective.config.on_gpu_failure == OnGpuFailure::StartWithoutGpu =>
        {
            let warning = format!("starting the container without a GPU: {}", node.problem);
            warnings.for_log.push(warning);
            Ok(None)
        }
        decided => decided.map_err(Failure::into_problem),
    }
}

fn try_to_grant(
    container: &Container,
    effective: &Effective,
    mode: Mode,
    route: Route,
    start: &mut Start,
    warnings: &mut Warnings,
) -> Result<Option<Grant>, Failure> {
    // A pod that asks for `free` is told why not, before its allocation replaces its request.
    if PodContainer::of(container).is_some()
        && let Asked::Devices(names) = asked(container, &effective.config, mode)
    {
        claim::free_request(&names)?;
    }
    let (as_given, rules) = (container, &effective.config.requests);
    let container = &*allocation::confine(container, rules, warnings)?;
    let names = match asked(container, &effective.config, mode) {
        Asked::Nothing => return Ok(None),
        Asked::Ignored => return ignore(container, effective, route, warnings).map(|()| None),
        Asked::Devices(names) => names,
    };
    check_size(&names).map_err(Failure::Request)?;
    // A damaged config does not tell which annotations count. The engine may serve other vendors'
    // devices by itself.
    if effective.intact().is_err() && names.iter().all(|name| is_another_vendors(name)) {
        warnings.for_log.push(format!(
            "leaving {} to the engine, because {} is damaged",
            abridged(&names, SHOWN),
            effective.path.display()
        ));
        return Ok(None);
    }
    // The defaults may allow more than the administrator's rules, so a damaged config grants
    // nothing.
    let config = effective.intact().map_err(Failure::node)?;
    let names = start.resolve_free(names, config, mode, warnings)?;
    let scope = claim::scope_of(&names);
    let mut grant = grant(names, container, config, mode, warnings)?;
    let is_exclusive =
        config.exclusive_gpus && !grant.is_for_monitoring && !claim::may_share(as_given, scope);
    grant.holding = Some(start.hold(scope, grant.nodes(), is_exclusive, config, warnings)?);
    Ok(Some(grant))
}

/// Each name is looked up in every spec and may be quoted in an error, and any container can send one.
fn check_size(names: &[String]) -> Result<()> {
    let kinds = BTreeSet::from_iter(names.iter().filter_map(|name| Some(split_name(name)?.0)));
    let longest = names.iter().map(String::len).max().unwrap_or(0);
    for (found, limit, what) in [
        (names.len(), MAX_DEVICES, "devices"),
        (kinds.len(), MAX_KINDS, "kinds of CDI device"),
        (longest, MAX_NAME, "bytes in one device's name"),
    ] {
        if found > limit {
            let cause = format!("the request has {found} {what}, and the limit is {limit}");
            return Err(Problem::invalid(
                cause,
                "name only the devices that it needs",
            ));
        }
    }
    Ok(())
}

/// Handles a request by variable from an unprivileged container, where the config forbids that.
fn ignore(
    container: &Container,
    effective: &Effective,
    route: Route,
    warnings: &mut Warnings,
) -> Result<(), Failure> {
    let (key, file) = (keys::ACCEPT_UNPRIVILEGED_ENV.name, effective.path.display());
    let why = format!("{VISIBLE_DEVICES} in an unprivileged container, because {key} is false");
    if route == Route::Requested {
        effective.intact().map_err(Failure::Request)?;
        let cause = format!("cannot give the GPUs of --gpus: {file} does not allow {why}");
        let remedy = format!(
            "ask for a CDI device, as in --device {GPU_KIND}=0, or have the administrator unset that key"
        );
        return Err(Failure::Request(Problem::refused(cause, remedy)));
    }
    // CUDA's images set `all`. Any other value is probably the user's own, so the user is told.
    let list = match container.variable(VISIBLE_DEVICES) {
        None | Some("all") => &mut warnings.for_log,
        Some(_) => &mut warnings.for_user,
    };
    list.push(format!("ignoring {why}"));
    Ok(())
}

/// What the container asks for. Annotations count only if the request will be served from CDI
/// specs.
pub fn asked(container: &Container, config: &Config, mode: Mode) -> Asked {
    let with_annotations = container.asked(&config.requests, true);
    match (mode, &with_annotations) {
        (Mode::Cdi, _) => with_annotations,
        (Mode::Auto | Mode::Csv, Asked::Devices(names)) if all_qualified(names) => with_annotations,
        _ => container.asked(&config.requests, false),
    }
}

fn all_qualified(names: &[String]) -> bool {
    names.iter().all(|name| split_name(name).is_some())
}

fn grant(
    names: Vec<String>,
    container: &Container,
    config: &Config,
    mode: Mode,
    warnings: &mut Warnings,
) -> Result<Grant, Failure> {
    let default_kind = match mode {
        Mode::Cdi => &config.default_kind,
        Mode::Auto | Mode::JitCdi | Mode::Legacy | Mode::Csv => LIVE_KIND,
    };
    let devices: Vec<_> = names
        .iter()
        .map(|name| split_name(name).unwrap_or((default_kind, name)))
        .collect();
    let is_live = |(kind, _): &(&str, &str)| *kind == LIVE_KIND;
    if devices.iter().all(is_live) {
        let names = devices.iter().map(|(_, name)| (*name).to_owned()).collect();
        let request = Request::new(names, container, config, mode == Mode::Legacy)?;
        let plan = serve(&request, &config.driver, warnings)?;
        return Ok(Grant {
            plan: Some(plan),
            ..Grant::default()
        });
    }
    if mode == Mode::Legacy {
        let names = abridged(&names, SHOWN);
        let cause = format!("the legacy mode cannot serve the CDI devices {names}");
        let remedy = "ask by index or UUID, or use nvidia-container-runtime in the mode \"auto\"";
        return Err(Failure::Request(Problem::invalid(cause, remedy)));
    }
    if devices.iter().any(is_live) {
        let cause = format!(
            "{} mixes plain GPU ids with CDI devices",
            abridged(&names, SHOWN)
        );
        let remedy = format!("name the GPUs as CDI devices too, as in {GPU_KIND}=0");
        return Err(Failure::Request(Problem::invalid(cause, remedy)));
    }
    from_specs::grant(&devices, container, config, mode, warnings)
}
