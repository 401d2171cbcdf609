//! The limits that come with a share of a GPU, and whether they would hold.

use std::collections::BTreeMap;

use gpukit_config::plugin::Config;
use gpukit_grant::memory::check_cgroups;
use gpukit_health::Snapshot;
use gpukit_health::cordons::Cordons;
use gpukit_linux::host::Host;
use gpukit_model::cdi::{Spec, SpecDevice};
use gpukit_model::memory::{MEMORY_HOOK, check_driver, share_mount};
use gpukit_model::{ErrorKind, Problem, Result};

use super::lost::resources_with_lost;
use super::offer::{CDI_VENDOR, Common, Offer, Offers};
use crate::proto::device_plugin::{ContainerAllocateResponse, Mount};
use crate::resources::Device;

pub(super) const MPS_CLASS: &str = "mps";
const PIPES: &str = "/mps/pipe";

/// By UUID, the daemon of each device that `config` shares by MPS and that is in use.
pub fn mps_daemons(
    config: &Config,
    snapshot: &Snapshot,
) -> Result<BTreeMap<String, gpukit_mps::Spec>> {
    if config.mps.shares.is_empty() {
        return Ok(BTreeMap::new());
    }
    let (inventory, cordons) = (
        snapshot.inventory.as_ref().map_err(Problem::clone)?,
        Cordons::read()?,
    );
    let is_in_use = |uuid: &str| {
        let device = snapshot
            .device(uuid)
            .filter(|device| !device.has_fatal_fault());
        device.is_some_and(|device| cordons.of(device, snapshot).is_none())
            && inventory.find(uuid).is_ok()
    };
    let devices = resources_with_lost(inventory, snapshot, config, &mut Vec::new())?
        .into_values()
        .flatten();
    let in_use = devices.filter(|device| is_in_use(&device.uuid));
    Ok(in_use
        .filter_map(|device| Some((device.uuid, device.mps?)))
        .collect())
}

/// Refuses a container's `count` ids if they are more shares than it may have.
pub(super) fn check_count(config: &Config, devices: &[&Device], count: usize) -> Result<()> {
    let has_mps = devices.iter().any(|device| device.mps.is_some());
    let (sharing, remedy) = match has_mps {
        true => (&config.mps, "ask for 1"),
        false => (
            &config.time_slicing,
            "ask for 1: more shares give no more GPU time",
        ),
    };
    if sharing.fail_requests_greater_than_one
        && count > 1
        && devices.iter().any(|device| device.replicas.is_some())
    {
        let cause = format!(
            "a container asks for {count} shares of a GPU, and failRequestsGreaterThanOne is set"
        );
        Err(Problem::refused(cause, remedy))
    } else if has_mps && devices.len() > 1 {
        let cause = format!(
            "no GPU has {count} free MPS shares, and a container's shares must be of one GPU"
        );
        Err(Problem::refused(
            cause,
            "ask for fewer, or create the pod again when others have ended",
        ))
    } else {
        Ok(())
    }
}

pub(super) fn add_limits(
    common: &Common,
    device: &Device,
    shares: u32,
    response: &mut ContainerAllocateResponse,
) -> Result<()> {
    let config = &common.config;
    let mut mount = |host_path: &std::path::Path, container_path: &std::path::Path| {
        let [host_path, container_path] =
            [host_path, container_path].map(|it| it.display().to_string());
        response.mounts.push(Mount {
            container_path,
            host_path,
        });
    };
    if let Some(mib) = device.memory_of(shares).filter(|_| device.limits_memory) {
        mount("/dev/null".as_ref(), &share_mount(&device.uuid, mib));
    }
    let Some(spec) = &device.mps else {
        return Ok(());
    };
    let daemon = common.mps_root.daemon(&device.uuid);
    // The kubelet's list of healthy devices is up to a second old.
    daemon
        .serves(spec)
        .map_err(|problem| problem.within(format!("device {}", device.index)))?;
    let edits = daemon.edits(PIPES.as_ref());
    for own in edits.mounts.iter().filter(|_| !config.uses_only_cdi()) {
        mount(&own.host_path, &own.container_path);
    }
    let pipes = edits.env.iter().filter_map(|entry| entry.split_once('='));
    response
        .envs
        .extend(pipes.map(|(name, value)| (name.to_owned(), value.to_owned())));
    if spec.thread_percent.is_none() {
        let limits = device
            .mps_spec(Some(shares), config)
            .variables()
            .into_iter();
        response
            .envs
            .extend(limits.map(|(name, value)| (name.to_owned(), value)));
    }
    Ok(())
}

/// The engine puts a CDI device's /dev/shm in place of a pod's own, with which CUDA could not reach
/// its server. The kubelet's mounts would give way. Only a daemon that works has a device, so that no
/// container restarts without its limits.
pub(super) fn mps_spec(common: &Common) -> Result<Spec> {
    let mut spec = Spec {
        kind: format!("{CDI_VENDOR}/{MPS_CLASS}"),
        ..Spec::default()
    };
    for daemon in common.mps_root.daemons()? {
        if daemon.is_for_shares() && daemon.works() == Ok(true) {
            spec.devices.push(SpecDevice {
                container_edits: daemon.edits(PIPES.as_ref()),
                name: daemon.name,
                ..SpecDevice::default()
            });
        }
    }
    spec.cdi_version = spec.lowest_version().to_owned();
    Ok(spec)
}

/// Marks as unusable each device whose daemon is not the one that its offer counts on, be that none.
pub(super) fn withhold_for_daemons(offers: &mut Offers, warnings: &mut Vec<String>) {
    let Some(daemons) = offers
        .values()
        .next()
        .map(|it| it.common.mps_root.daemons())
    else {
        return;
    };
    for Offer {
        common,
        devices,
        unusable,
        ..
    } in offers.values_mut()
    {
        for device in devices.iter() {
            let has_one = daemons
                .as_ref()
                .map(|all| all.iter().any(|it| it.name == device.uuid));
            let why = match (&device.mps, has_one) {
                (Some(spec), _) => common
                    .mps_root
                    .daemon(&device.uuid)
                    .serves(spec)
                    .err()
                    .map(|it| it.cause),
                (None, Ok(has_one)) => {
                    has_one.then(|| "its MPS daemon runs until its pods have ended".to_owned())
                }
                (None, Err(problem)) => Some(problem.cause.clone()),
            };
            if let Some(why) = why.filter(|_| unusable.insert(device.uuid.clone())) {
                warnings.push(format!("device {} is withheld: {why}", device.index));
            }
        }
    }
}

/// Why `limitMemory` would not hold for these devices. `has_hook` says that the CDI spec brings
/// gpukit's hook for it.
pub(super) fn check_memory_limits(
    common: &Common,
    devices: &[Device],
    has_hook: bool,
    host: Option<&Host>,
) -> Result<()> {
    let check = |device: &Device| {
        let unsupported = |cause: String, remedy| {
            Err(Problem::new(cause, remedy).with_kind(ErrorKind::Unsupported))
        };
        check_driver(&common.inventory.driver.version)?;
        host.map_or(Ok(()), check_cgroups)?;
        if device.is_mig || device.memory_mib.is_none() {
            unsupported(
                format!("the driver has no such limit for device {}", device.index),
                "share that device without it",
            )
        } else if !has_hook {
            unsupported(
                format!("it needs a CDI list strategy, and gpukit's hook {MEMORY_HOOK}"),
                "use the list strategy cdi-cri on a node that has that hook",
            )
        } else {
            Ok(())
        }
    };
    let mut limited = devices.iter().filter(|device| device.limits_memory);
    limited
        .try_for_each(check)
        .map_err(|problem| problem.within("cannot enforce limitMemory"))
}
