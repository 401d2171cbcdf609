//! Which resources a node offers, and the devices of each.

use std::collections::{BTreeMap, HashMap};

use gpukit_model::inventory::{Gpu, Inventory, MigDevice, Node, Peer};
use gpukit_model::{MAX_DEVICE_IDS, Problem, Result};
use gpukit_mps::{Limited, Spec};

use gpukit_config::plugin::{Config, IdStrategy, MigStrategy, ResourceName, Selection, Share};

/// A GPU or a MIG device.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Device {
    pub uuid: String,
    /// `0`, or `0:1` for a MIG device.
    pub index: String,
    /// The index of the GPU, or of a MIG device's parent.
    pub gpu_index: u32,
    pub is_mig: bool,
    pub numa_node: Option<u32>,
    pub nodes: Vec<Node>,
    pub peers: Vec<Peer>,
    /// `None` if it is not shared.
    pub replicas: Option<u32>,
    /// Its daemon's, if it is shared by MPS.
    pub mps: Option<Spec>,
    pub memory_mib: Option<u64>,
    /// Its replicas are time slices, each held to its part of the memory.
    pub limits_memory: bool,
}

pub type Resources = BTreeMap<ResourceName, Vec<Device>>;

impl Device {
    pub(crate) fn whole(gpu: &Gpu) -> Self {
        Self {
            uuid: gpu.uuid.clone(),
            index: gpu.index.to_string(),
            gpu_index: gpu.index,
            is_mig: false,
            numa_node: gpu.numa_node,
            nodes: gpu.nodes().cloned().collect(),
            peers: gpu.peers.clone(),
            replicas: None,
            mps: None,
            limits_memory: false,
            memory_mib: gpu.memory_mib,
        }
    }

    pub(crate) fn mig(gpu: &Gpu, mig: &MigDevice) -> Self {
        Self {
            uuid: mig.uuid.clone(),
            index: format!("{}:{}", gpu.index, mig.index),
            is_mig: true,
            memory_mib: mig.attributes.map(|it| it.memory_mib),
            nodes: [&gpu.node].into_iter().chain(&mig.nodes).cloned().collect(),
            ..Self::whole(gpu)
        }
    }

    /// The part of its memory that so many replicas come to.
    pub(crate) fn memory_of(&self, shares: u32) -> Option<u64> {
        Some(self.memory_mib? * u64::from(shares) / u64::from(self.replicas?))
    }

    /// The limits of an MPS client that has so many replicas. Without a number, it has none.
    pub(crate) fn mps_spec(&self, shares: Option<u32>, config: &Config) -> Spec {
        let memory_mib = shares.and_then(|shares| self.memory_of(shares));
        Spec {
            devices: vec![Limited {
                uuid: self.uuid.clone(),
                memory_mib,
            }],
            thread_percent: shares
                .zip(self.replicas)
                .map(|(shares, all)| 100 * shares / all),
            is_multi_user: config.mps_multi_user,
        }
    }

    /// The ids that the kubelet gets: one for each replica.
    pub fn ids(&self) -> Vec<String> {
        match self.replicas {
            None => vec![self.uuid.clone()],
            Some(count) => (0..count).map(|n| format!("{}::{n}", self.uuid)).collect(),
        }
    }

    /// The name that the container's runtime gets.
    pub fn name(&self, strategy: IdStrategy) -> &str {
        match strategy {
            IdStrategy::Uuid => &self.uuid,
            IdStrategy::Index => &self.index,
        }
    }
}

/// The kubelet's id without a replica's number.
pub fn replicated(id: &str) -> &str {
    id.split("::").next().unwrap_or(id)
}

/// The position of the device that the kubelet's `id` stands for.
pub(crate) fn find(devices: &[Device], id: &str) -> Result<usize> {
    let (uuid, replica) = id
        .split_once("::")
        .map_or((id, None), |(uuid, n)| (uuid, Some(n)));
    let is_advertised = |device: &Device| match (device.replicas, replica) {
        (None, None) => true,
        (Some(count), Some(n)) => n.parse::<u32>().is_ok_and(|n| n < count),
        _ => false,
    };
    let found = devices
        .iter()
        .position(|device| device.uuid == uuid && is_advertised(device));
    found.ok_or_else(|| {
        Problem::new(
            format!("the device {id} is not offered any more"),
            "create the pod again; the node's GPUs or their sharing have just changed",
        )
    })
}

pub fn resources(
    inventory: &Inventory,
    config: &Config,
    warnings: &mut Vec<String>,
) -> Result<Resources> {
    let platform = inventory.driver.platform;
    for (is_on, feature) in [
        (!config.mps.shares.is_empty(), "sharing by MPS"),
        (config.limit_memory, "limitMemory"),
        (config.dra, "DRA"),
    ] {
        if is_on {
            platform.require_ordinary(feature)?;
        }
    }
    let unshared = match platform.joint_id() {
        Some(id) => joint(inventory, id),
        None => by_mig_strategy(inventory, config.mig_strategy, warnings)?,
    };
    let mut resources = Resources::new();
    // By UUID, whether a shared device has MPS.
    let mut shared = HashMap::new();
    for (table, sharing, has_mps) in [
        ("mps", &config.mps, true),
        ("timeSlicing", &config.time_slicing, false),
    ] {
        for share in &sharing.shares {
            let name = match &share.rename {
                Some(name) => name.clone(),
                None if sharing.rename_by_default => format!("{}.shared", share.name).parse()?,
                None => share.name.clone(),
            };
            let candidates = unshared.get(&share.name).map_or(&[][..], Vec::as_slice);
            for device in select(share, candidates, inventory, warnings) {
                match shared.get(&device.uuid) {
                    None => _ = shared.insert(&device.uuid, has_mps),
                    Some(earlier) if *earlier != has_mps => {
                        let is_named = share.devices != Selection::All;
                        warnings.extend(is_named.then(|| {
                            format!(
                                "device {} is shared by MPS, which outranks time-slicing",
                                device.index
                            )
                        }));
                        continue;
                    }
                    Some(_) => {
                        let cause = format!(
                            "two items of sharing.{table}.resources cover device {}",
                            device.index
                        );
                        return Err(Problem::new(
                            cause,
                            "give each item its own list of devices",
                        ));
                    }
                }
                let mut replicated = Device {
                    replicas: Some(share.replicas),
                    limits_memory: config.limit_memory && !has_mps,
                    ..device.clone()
                };
                // A daemon has one limit for all its clients, which each can only lower.
                let most = sharing.fail_requests_greater_than_one.then_some(1);
                replicated.mps = has_mps.then(|| replicated.mps_spec(most, config));
                resources.entry(name.clone()).or_default().push(replicated);
            }
        }
    }
    for (name, devices) in &unshared {
        for device in devices
            .iter()
            .filter(|device| !shared.contains_key(&device.uuid))
        {
            resources
                .entry(name.clone())
                .or_default()
                .push(device.clone());
        }
    }
    for (name, devices) in &resources {
        let ids: u64 = devices
            .iter()
            .map(|device| u64::from(device.replicas.unwrap_or(1)))
            .sum();
        if ids > MAX_DEVICE_IDS {
            return Err(Problem::new(
                format!(
                    "{name} would have {ids} replicas, and the kubelet can take {MAX_DEVICE_IDS}"
                ),
                "lower replicas",
            ));
        }
        if devices
            .iter()
            .any(|device| device.replicas.is_some() != devices[0].replicas.is_some())
        {
            warnings.push(format!(
                "{name} has both whole and shared devices, and a pod may get either; set rename to tell them apart"
            ));
        } else if devices
            .iter()
            .any(|device| device.mps.is_some() != devices[0].mps.is_some())
        {
            warnings.push(format!(
                "{name} has both MPS shares and time slices, and a pod may get either; set rename to tell them apart"
            ));
        }
    }
    Ok(resources)
}

fn select<'a>(
    share: &Share,
    candidates: &'a [Device],
    inventory: &Inventory,
    warnings: &mut Vec<String>,
) -> Vec<&'a Device> {
    if candidates.is_empty() {
        warnings.push(format!(
            "{} is to be shared, but this node has none",
            share.name
        ));
        return Vec::new();
    }
    match &share.devices {
        Selection::All => candidates.iter().collect(),
        Selection::First(count) => {
            // A lost GPU keeps its place. Otherwise the next one, which a pod may hold whole,
            // would become shared.
            let lost = |device: &Device| {
                inventory
                    .lost_gpus
                    .iter()
                    .filter(|lost| lost.index < device.gpu_index)
                    .count()
            };
            let places = candidates.iter().enumerate();
            let first = places.filter(|(place, device)| place + lost(device) < *count as usize);
            first.map(|(_, device)| device).collect()
        }
        Selection::Listed(ids) => {
            let is = |device: &Device, id: &str| {
                device.index == id || device.uuid.eq_ignore_ascii_case(id)
            };
            for id in ids
                .iter()
                .filter(|id| !candidates.iter().any(|device| is(device, id)))
            {
                warnings.push(format!(
                    "device {id} is to be shared, but {} has no such device",
                    share.name
                ));
            }
            candidates
                .iter()
                .filter(|device| ids.iter().any(|id| is(device, id)))
                .collect()
        }
    }
}

/// One device for all GPUs, under the id that NVIDIA's plugin gives it.
fn joint(inventory: &Inventory, id: &str) -> Resources {
    let device = inventory.gpus.first().map(|gpu| Device {
        uuid: id.to_owned(),
        index: if inventory.gpus.len() > 1 { id } else { "0" }.to_owned(),
        ..Device::whole(gpu)
    });
    Resources::from_iter(device.map(|device| (ResourceName::gpu(), vec![device])))
}

fn by_mig_strategy(
    inventory: &Inventory,
    strategy: MigStrategy,
    warnings: &mut Vec<String>,
) -> Result<Resources> {
    let gpus: Vec<_> = inventory
        .gpus
        .iter()
        .filter(|gpu| !gpu.is_dgx_display())
        .collect();
    if strategy == MigStrategy::Single {
        check_uniform(&gpus)?;
    }
    let mut resources = Resources::new();
    for gpu in gpus {
        if !gpu.mig_enabled {
            resources
                .entry(ResourceName::gpu())
                .or_default()
                .push(Device::whole(gpu));
            continue;
        }
        if strategy == MigStrategy::None {
            warnings.push(format!(
                "GPU {} is not offered, since CUDA cannot use a whole GPU that is in MIG mode; set migStrategy to single or mixed",
                gpu.index
            ));
            continue;
        }
        if gpu.mig_devices.is_empty() {
            warnings.push(format!(
                "GPU {} is in MIG mode but has no MIG devices",
                gpu.index
            ));
        }
        for mig in &gpu.mig_devices {
            let device = Device::mig(gpu, mig);
            let name = match strategy {
                MigStrategy::Mixed => {
                    format!("mig-{}", mig.profile.replace(['+', ','], ".")).parse()
                }
                _ => Ok(ResourceName::gpu()),
            };
            match name {
                Ok(name) => resources.entry(name).or_default().push(device),
                Err(problem) => warnings.push(format!(
                    "leaving out MIG device {}: {}",
                    device.index, problem.cause
                )),
            }
        }
    }
    Ok(resources)
}

/// With `single`, a pod cannot choose among the devices, so they must be alike.
fn check_uniform(gpus: &[&Gpu]) -> Result<()> {
    let Some(first) = gpus.iter().find(|gpu| gpu.mig_enabled) else {
        return Ok(());
    };
    let mut profiles = gpus
        .iter()
        .flat_map(|gpu| &gpu.mig_devices)
        .map(|mig| &mig.profile);
    let cause = if let Some(plain) = gpus.iter().find(|gpu| !gpu.mig_enabled) {
        format!(
            "GPU {} is in MIG mode and GPU {} is not",
            first.index, plain.index
        )
    } else if let Some(empty) = gpus.iter().find(|gpu| gpu.mig_devices.is_empty()) {
        format!("GPU {} has no MIG devices", empty.index)
    } else if let Some(one) = profiles.next()
        && let Some(other) = profiles.find(|other| *other != one)
    {
        format!("there are MIG devices of both {one} and {other}")
    } else {
        return Ok(());
    };
    Err(Problem::new(
        format!("migStrategy is single, but {cause}"),
        "give all GPUs the same MIG layout, or set migStrategy to mixed",
    ))
}
