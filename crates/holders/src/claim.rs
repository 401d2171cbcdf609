//! Gives a starting container GPUs that nobody holds.

use std::time::Instant;

use gpukit_grant::claim::{Claim, Claimed, Free, LOCK_WAIT};
use gpukit_health::State;
use gpukit_linux::host::Host;
use gpukit_linux::lock::{self, Lock};
use gpukit_model::inventory::Inventory;
use gpukit_model::select::Device;
use gpukit_model::{ErrorKind, Problem, Remedy, Result, free};
use gpukit_node::gpu_nodes::GpuNodes;
use gpukit_node::grants::SHARED_DIRECTORY;

use crate::finder::{Finder, blindness, opacity};
use crate::overview::{DeviceOverview, Observation, Overview};

/// How many devices a refusal names.
const DEVICES_SHOWN: usize = 16;

/// Checks and records under one lock, so that no two claims get the same GPU. Rootless engines must
/// be able to take it too. A user who keeps it stops only other claims, as by holding every GPU.
pub fn claim(mut claim: Claim) -> Result<Claimed> {
    let mut finder = Finder::new(Some(Host::here()));
    if finder.is_blind() {
        return Err(blindness().within("cannot tell which GPUs are held"));
    }
    let observation = Observation::new(&claim.settings);
    let inventory = observation
        .snapshot
        .inventory
        .as_ref()
        .map_err(Problem::clone)?;
    let platform = inventory.driver.platform;
    match claim.free {
        Some(_) => {
            (platform.require_ordinary("`free`")).map_err(|it| it.with_remedy("ask for all"))?
        }
        None => (platform.require_ordinary("exclusive-gpus")).map_err(|it| {
            it.with_remedy("run `sudo gpukit set nvidia-container-runtime.exclusive-gpus=false`")
        })?,
    }
    observation.usage.as_ref().map_err(Problem::clone)?;

    let _lock =
        Lock::on_directory(SHARED_DIRECTORY, Instant::now() + LOCK_WAIT).map_err(|error| {
            let remedy = lock::Holder::remedy(SHARED_DIRECTORY, "try again, or end that process");
            Problem::io(&error, remedy).within("cannot claim GPUs")
        })?;
    let mut overview = observation.overview(&mut finder, &[])?;
    if overview.opaque > 0 {
        return Err(opacity(overview.opaque).within("cannot tell which GPUs are held"));
    }
    // A hook's container is there already, and its device nodes may show.
    for held in overview
        .devices
        .iter_mut()
        .filter_map(|device| device.holders.as_mut())
    {
        (held.holders).retain(|holder| holder.leader != Some(claim.process.pid));
    }
    let mut names = Vec::new();
    match &claim.free {
        None => check_unheld(&claim.record.nodes, inventory, &overview)?,
        Some(wanted) => {
            for (device, name) in choose(wanted, inventory, &overview)? {
                claim.record.nodes.add(GpuNodes::of_device(&device));
                names.push(name);
            }
        }
    }
    let written = claim.record.write(claim.process);
    (written.remedy("free some space in that directory"))
        .map_err(|why| why.within("cannot claim GPUs"))?;
    // A hook in the container's PID namespace has no use for the warning about that.
    let warnings = overview.warnings.iter().filter(|_| claim.free.is_some());
    let warnings = warnings.map(Problem::to_string).collect();
    Ok(Claimed { names, warnings })
}

fn row<'a>(overview: &'a Overview, device: &Device<'_>) -> Option<&'a DeviceOverview> {
    overview
        .devices
        .iter()
        .find(|row| row.device.uuid == device.uuid())
}

fn check_unheld(nodes: &GpuNodes, inventory: &Inventory, overview: &Overview) -> Result<()> {
    let wanted = inventory
        .devices()
        .filter(|device| nodes.includes(&GpuNodes::of_device(device)));
    let held = wanted.filter_map(|device| {
        Some(format!(
            "GPU {} {}",
            device.index(),
            row(overview, &device)?.who_holds()?
        ))
    });
    let held = Vec::from_iter(held);
    if held.is_empty() {
        return Ok(());
    }
    Err(Problem::new(
        format!("{}; this container may not share a GPU", joined(&held)),
        "ask for free or free:N, or for a GPU that `gpukit ps` shows as free",
    )
    .with_kind(ErrorKind::Busy))
}

/// The chosen devices, each with the name to ask for it by.
fn choose<'a>(
    wanted: &Free,
    inventory: &'a Inventory,
    overview: &Overview,
) -> Result<Vec<(Device<'a>, String)>> {
    let name = |device: &Device<'_>| {
        let mut names = [
            device.uuid().to_owned(),
            device.index(),
            device.typed_index(),
        ]
        .into_iter();
        names.find(|name| {
            wanted
                .offered
                .as_ref()
                .is_none_or(|offered| offered.contains(name))
        })
    };
    let mut candidates = Vec::from_iter(
        inventory
            .usable_devices()
            .filter(|device| name(device).is_some()),
    );
    // Whoever asks for a GPU does not expect a seventh of one, unless the node has nothing else.
    if candidates.iter().any(|device| device.mig.is_none()) {
        candidates.retain(|device| device.mig.is_none());
    }
    let is_free = |device: &Device<'_>| row(overview, device).is_some_and(DeviceOverview::is_free);
    let (free, taken): (Vec<_>, Vec<_>) = candidates.into_iter().partition(is_free);
    if let Some(chosen) = free::choose(&free, wanted.count) {
        return Ok(chosen
            .into_iter()
            .filter_map(|device| Some((device, name(&device)?)))
            .collect());
    }
    let why = |device: &Device<'_>| {
        format!(
            "GPU {} {}",
            device.index(),
            why_not_free(row(overview, device))
        )
    };
    let (count, total) = (wanted.count, free.len() + taken.len());
    let mut cause = format!(
        "too few GPUs are free: {count} wanted, {} of {total} free",
        free.len()
    );
    if !taken.is_empty() {
        cause += &format!("; {}", joined(&Vec::from_iter(taken.iter().map(why))));
    }
    let remedy = match (count > total, free.len()) {
        (true, _) => format!("ask for at most {total}"),
        (false, 0) => "wait until `gpukit ps` shows enough as free".to_owned(),
        (false, _) => "ask for fewer, or wait until `gpukit ps` shows enough as free".to_owned(),
    };
    Err(Problem::new(cause, remedy).with_kind(ErrorKind::Busy))
}

fn why_not_free(row: Option<&DeviceOverview>) -> String {
    let why = row.and_then(|row| match (&row.cordon, row.device.state) {
        (Some(cordon), _) => Some(cordon.describe()),
        (None, State::Healthy) => row.who_holds(),
        (None, state) => Some(format!("is {state} ({})", row.device.reason.as_deref()?)),
    });
    why.unwrap_or_else(|| "does not answer".to_owned())
}

fn joined(clauses: &[String]) -> String {
    let more = clauses.len().saturating_sub(DEVICES_SHOWN);
    let rest = (more > 0).then(|| format!("and {more} more"));
    Vec::from_iter(clauses.iter().take(DEVICES_SHOWN).cloned().chain(rest)).join("; ")
}
