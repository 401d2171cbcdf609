//! The steps of preparing and unpreparing a claim. All of them block.
//!
//! The record is written first and removed last. So whatever a kill leaves behind has a record,
//! and the kubelet's next call, of either kind, finishes the work.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::{Duration, Instant};

use gpukit_health::Smi;
use gpukit_kube::claims::records::{self, ClaimedDevice, Record, Uid};
use gpukit_kube::claims::{Availability, ClaimOffer};
use gpukit_linux::lock::Lock;
use gpukit_model::{ErrorKind, Problem, Remedy, Result};
use gpukit_node::faults::boot_id;

use crate::{mps, specs};

/// The kubelet waits 45 seconds for an answer.
const LOCK_WAIT: Duration = Duration::from_secs(20);
const SMI_TIMEOUT: Duration = Duration::from_secs(20);
const MPS_WAIT: Duration = Duration::from_secs(20);
const MPS_POLL: Duration = Duration::from_millis(100);
const RESCHEDULE: &str =
    "delete the pod, and its claim unless a template made it, so that both are placed anew";

/// During an upgrade the kubelet may call either of two agents.
pub(crate) fn lock() -> Result<Lock> {
    records::make_directory()?;
    let path = records::directory().with_extension("lock");
    Lock::acquire(path, Instant::now() + LOCK_WAIT).remedy("wait for the kubelet's next try")
}

/// Gives the record its UUIDs, and stores it.
pub(crate) fn reserve(uid: &Uid, mut record: Record, offer: &ClaimOffer) -> Result<Record> {
    offer.spec.as_ref().map_err(Problem::clone)?;
    let inventory = offer.snapshot.inventory.as_ref().map_err(Problem::clone)?;
    let _lock = lock()?;
    record.boot_id = boot_id()?;
    // Two pods that share a claim ask for it at the same time, so its record may be new.
    let mut others = BTreeMap::from_iter(records::all()?);
    let own = others.remove(uid);
    // Only a damaged record may be replaced. One that cannot be read for now may be good.
    if let Some(Err(problem)) = &own
        && problem.kind != ErrorKind::Damaged
    {
        return Err(problem.clone());
    }
    let others = Vec::from_iter(others.into_values());
    for claimed in &mut record.devices {
        let earlier = own.iter().flatten().find_map(|own| {
            let device = own.devices.iter().find(|it| it.name == claimed.name)?;
            Some((&device.uuid, own.boot_id == record.boot_id))
        });
        // The kubelet asks again after each of its own restarts. The pod may be running, so it keeps
        // its device whatever has become of it.
        if let Some((uuid, true)) = earlier
            && inventory.devices().any(|device| device.uuid() == uuid)
        {
            claimed.uuid.clone_from(uuid);
            continue;
        }
        let device = inventory
            .by_claim_name(&claimed.name)
            .ok_or_else(|| missing(&claimed.name))?;
        device.uuid().clone_into(&mut claimed.uuid);
        // Of a claim whose record is damaged, only the spec tells that no reboot has ended its pod.
        let is_damaged = matches!(own, Some(Err(_)));
        if !(is_damaged && specs::path(uid).exists()) {
            check_available(claimed, earlier.is_some() || is_damaged, offer)?;
            check_unclaimed(claimed, &record.boot_id, &others)?;
        }
    }
    records::save(uid, &record)?;
    Ok(record)
}

/// Stores `record` unless the claim has one, and tells whether it did.
pub(crate) fn note_refusal(uid: &Uid, record: &Record) -> Result<bool> {
    let _lock = lock()?;
    match records::load(uid) {
        Ok(None) => records::save(uid, record).map(|()| true),
        _ => Ok(false),
    }
}

fn missing(name: &str) -> Problem {
    let why = match name {
        _ if name.contains("-mig-") => {
            "gpukit does not support dynamic MIG, and that MIG device does not exist"
        }
        _ if name.contains("-vfio-") => "gpukit does not support VFIO passthrough",
        _ => "the GPU does not answer",
    };
    Problem::new(format!("this node has no device {name}: {why}"), RESCHEDULE)
        .with_kind(ErrorKind::NotFound)
}

/// A device that the claim `had` before is kept from all others, on whichever side it is now.
fn check_available(claimed: &ClaimedDevice, had: bool, offer: &ClaimOffer) -> Result<()> {
    let device = offer.snapshot.device(&claimed.uuid);
    let why = match offer.devices.get(&claimed.uuid) {
        None if !had => "is no longer offered by DRA".to_owned(),
        _ if claimed.admin_access => return Ok(()),
        _ if !offer.snapshot.is_usable(&claimed.uuid) => {
            let fault = device.and_then(|device| device.reason.as_deref());
            format!("is unhealthy: {}", fault.unwrap_or_default())
        }
        Some(Availability::Cordoned) => "is cordoned".to_owned(),
        Some(Availability::Withheld) if !had => {
            "may be in use by a pod that got it otherwise".to_owned()
        }
        _ => return Ok(()),
    };
    Err(Problem::refused(
        format!("the device {} {why}", claimed.name),
        RESCHEDULE,
    ))
}

/// The scheduler frees a device early when a pod is deleted by force.
fn check_unclaimed(
    claimed: &ClaimedDevice,
    boot_id: &str,
    others: &[Result<Record>],
) -> Result<()> {
    // A record that will never be understood must not stop every other claim.
    let is_lasting = |kind| matches!(kind, ErrorKind::Damaged | ErrorKind::NewerRelease);
    let mut problems = others.iter().filter_map(|other| other.as_ref().err());
    if let Some(problem) = problems.find(|problem| !is_lasting(problem.kind)) {
        return Err(problem.clone());
    }
    // After a reboot each claim gets whichever device has the name then.
    let holds = |other: &&Record| {
        let mut held = other.devices.iter().filter(|it| !it.admin_access);
        held.any(|it| {
            it.name == claimed.name || it.uuid == claimed.uuid && other.boot_id == boot_id
        })
    };
    match others
        .iter()
        .flatten()
        .find(holds)
        .filter(|_| !claimed.admin_access)
    {
        None => Ok(()),
        Some(Record {
            namespace, name, ..
        }) => {
            let cause = format!(
                "the claim {namespace}/{name} still holds the device {}",
                claimed.name
            );
            Err(Problem::new(cause, "wait until that claim's pod has ended")
                .with_kind(ErrorKind::Busy))
        }
    }
}

/// Makes the reserved devices ready for containers. A reboot undoes all of it.
pub(crate) fn configure(uid: &Uid, record: &Record, offer: &ClaimOffer) -> Result<()> {
    for device in record
        .devices
        .iter()
        .filter(|device| device.time_slice != 0)
    {
        set_time_slice(&device.uuid, device.time_slice, offer)?;
    }
    let deadline = Instant::now() + MPS_WAIT;
    while record.mps.is_some() {
        match lock().and_then(|_lock| mps::keep(uid, record, offer)) {
            Err(problem) if problem.kind == ErrorKind::Busy && Instant::now() < deadline => {
                sleep(MPS_POLL)
            }
            Err(problem) => return Err(problem),
            Ok(()) => break,
        }
    }
    specs::write(uid, record, offer.spec.as_ref().map_err(Problem::clone)?)
}

/// A GPU that cannot be given its default time slice must not keep its pod from ending.
pub(crate) fn unprepare(uid: &Uid, offer: &ClaimOffer) -> Result<()> {
    let changed = match records::load(uid) {
        Ok(record) => {
            let devices = record.into_iter().flat_map(|record| record.devices);
            devices
                .filter(|it| it.time_slice != 0)
                .map(|it| it.uuid)
                .collect()
        }
        Err(_) => possibly_changed(offer)?,
    };
    for uuid in changed {
        if let Err(problem) = set_time_slice(&uuid, 0, offer) {
            tracing::warn!("{problem}");
        }
    }
    let _lock = lock()?;
    specs::remove(uid)?;
    // The GPU's next holder could not use it in the daemon's compute mode, so a failure counts.
    mps::stop(uid, offer)?;
    records::remove(uid)
}

/// For a damaged record: DRA's whole GPUs on which no other claim has set a time slice.
fn possibly_changed(offer: &ClaimOffer) -> Result<Vec<String>> {
    let others = records::readable()?.into_iter();
    let others = Vec::from_iter(others.flat_map(|record| record.devices));
    let is_set = |uuid: &str| {
        others
            .iter()
            .any(|it| it.uuid == uuid && it.time_slice != 0)
    };
    let gpus = offer.devices.keys().filter(|uuid| uuid.starts_with("GPU-"));
    Ok(gpus.filter(|uuid| !is_set(uuid)).cloned().collect())
}

fn set_time_slice(uuid: &str, time_slice: u8, offer: &ClaimOffer) -> Result<()> {
    let remedy = "leave timeSlicingConfig out of the claim, or see `gpukit doctor` on the node";
    let inventory = offer.snapshot.inventory.as_ref().map_err(Problem::clone)?;
    let arguments = [
        "compute-policy",
        "-i",
        uuid,
        "--set-timeslice",
        &time_slice.to_string(),
    ];
    let action = format!("set the time slice of {uuid}");
    Smi::of(&inventory.driver, remedy)?.run(&arguments, SMI_TIMEOUT, &action, remedy)
}
