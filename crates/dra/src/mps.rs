//! A claim's MPS daemon. The caller holds the lock of the records.

use gpukit_kube::claims::ClaimOffer;
use gpukit_kube::claims::records::{Record, Uid};
use gpukit_model::edits::Edits;
use gpukit_model::inventory::Driver;
use gpukit_model::{Problem, Result};
use gpukit_mps::{Daemon, Limited, Root, Spec};
use gpukit_node::faults::boot_id;

/// Where CUDA looks by default.
const PIPES: &str = "/tmp/nvidia-mps";

fn daemon(uid: &Uid) -> Daemon {
    Root::of_host().daemon(uid.as_str())
}

fn driver(offer: &ClaimOffer) -> Result<&Driver> {
    Ok(&offer
        .snapshot
        .inventory
        .as_ref()
        .map_err(Problem::clone)?
        .driver)
}

fn spec(record: &Record) -> Result<Option<Spec>> {
    let Some(mps) = &record.mps else {
        return Ok(None);
    };
    let served = record
        .devices
        .iter()
        .filter(|it| mps.devices.contains(&it.name) && !it.admin_access);
    let mut devices = Vec::from_iter(served.map(|it| Limited {
        uuid: it.uuid.clone(),
        memory_mib: mps.memory_mib,
    }));
    for (id, mib) in &mps.memory_mib_of {
        let mut places = devices.iter_mut().enumerate();
        let (_, device) = places.find(|(place, it)| id.parse() == Ok(*place) || it.uuid == *id).ok_or_else(|| {
            let cause = format!("defaultPerDevicePinnedMemoryLimit names {id:?}, which is no device of the claim");
            Problem::invalid(cause, "name a device by its UUID, or by its place in the claim from 0")
        })?;
        device.memory_mib = Some(*mib);
    }
    Ok(Some(Spec {
        devices,
        thread_percent: mps.thread_percent,
        is_multi_user: mps.is_multi_user,
    }))
}

/// Fails while a container of the claim would run without its limits.
pub(crate) fn keep(uid: &Uid, record: &Record, offer: &ClaimOffer) -> Result<()> {
    let Some(spec) = spec(record)? else {
        return Ok(());
    };
    if record.boot_id != boot_id()? {
        return Err(Problem::new(
            "it has not been prepared since the boot",
            "wait for the kubelet",
        ));
    }
    daemon(uid).keep(&spec, driver(offer)?)
}

pub(crate) fn stop(uid: &Uid, offer: &ClaimOffer) -> Result<()> {
    let own = Root::of_host()
        .daemons()?
        .into_iter()
        .find(|it| it.name == uid.as_str());
    own.map_or(Ok(()), |daemon| daemon.stop(driver(offer)))
}

/// What the claim's device `name` needs besides its own nodes.
pub(crate) fn edits(uid: &Uid, record: &Record, name: &String) -> Edits {
    match record
        .mps
        .as_ref()
        .is_some_and(|mps| mps.devices.contains(name))
    {
        true => daemon(uid).edits(PIPES.as_ref()),
        false => Edits::default(),
    }
}
