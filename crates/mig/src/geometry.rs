//! Which instances fit on a GPU, and where.

use std::cmp::Reverse;

use gpukit_model::inventory::MigPlacement;
use gpukit_model::mig_name::ProfileName;
use gpukit_nvml::{GpuInstance, MigGpu, MigProfile};
use serde::{Deserialize, Serialize};

/// A GPU instance in its place.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Instance {
    pub placement: MigPlacement,
    /// The slices of each of its compute instances, largest first.
    pub compute: Vec<u32>,
}

/// A GPU instance that has no place yet, with the slices of its compute instances.
pub(crate) type Unplaced<'a> = (&'a MigProfile, Vec<u32>);

impl From<&GpuInstance> for Instance {
    fn from(instance: &GpuInstance) -> Self {
        let mut compute = Vec::from_iter(instance.compute.iter().map(|it| it.slices));
        compute.sort_by_key(|slices| Reverse(*slices));
        Self {
            placement: instance.placement,
            compute,
        }
    }
}

/// A driver may number MIG devices as they are made, so this is the order to make them in again.
pub(crate) fn by_index(gpu: &MigGpu) -> impl Iterator<Item = &GpuInstance> {
    let mut instances = Vec::from_iter(&gpu.instances);
    instances.sort_by_key(|instance| instance.compute.iter().map(|it| it.index).min());
    instances.into_iter()
}

pub(crate) fn profile(gpu: &MigGpu, id: u32) -> Option<&MigProfile> {
    gpu.profiles.iter().find(|profile| profile.id == id)
}

/// Such as `3g.40gb`, or `1c.3g.40gb` for a part of one. With `None`, the GPU instance's name.
pub fn device_name(gpu: &MigGpu, profile_id: u32, compute: Option<u32>) -> String {
    match (profile(gpu, profile_id), compute) {
        (None, _) => format!("profile {profile_id}"),
        (Some(profile), Some(slices)) if slices != profile.slices => {
            format!("{slices}c.{}", profile.name)
        }
        (Some(profile), _) => profile.name.clone(),
    }
}

/// mig-parted works a profile's gigabytes out by itself, and for some GPUs gets another number than
/// the driver. Either is taken.
pub(crate) fn by_name<'a>(gpu: &'a MigGpu, wanted: &ProfileName) -> Option<&'a MigProfile> {
    let is_named = |profile: &&MigProfile| {
        let eighths = (profile.memory_mib * 8).div_ceil(gpu.memory_mib.max(1));
        let rounded = (eighths * gpu.memory_mib.div_ceil(1024) + 4) / 8;
        profile.name.parse().is_ok_and(|own: ProfileName| {
            (own.slices, &own.suffix) == (wanted.slices, &wanted.suffix)
                && [own.gigabytes.into(), rounded].contains(&wanted.gigabytes.into())
        })
    };
    // The driver tells the profiles of compute instances only for a GPU instance that exists, so
    // these are the sizes that NVIDIA's guide lists.
    let divides = match (wanted.compute, wanted.slices) {
        (3, 4) => false,
        (compute, slices) => compute == slices || (1..slices.min(5)).contains(&compute),
    };
    gpu.profiles.iter().find(is_named).filter(|_| divides)
}

fn size(profile: &MigProfile) -> u32 {
    profile.placements.first().map_or(0, |place| place.size)
}

/// Why instances of these profiles cannot be together on the GPU in any places.
pub(crate) fn shortage(gpu: &MigGpu, profiles: &[&MigProfile]) -> Option<String> {
    let lacks = |what: &str, amount: &dyn Fn(&MigProfile) -> u32| {
        let needed: u32 = profiles.iter().map(|profile| amount(profile)).sum();
        let whole = gpu.profiles.iter().map(amount).max().unwrap_or(0);
        (needed > whole).then(|| format!("it needs {needed} {what}, and the GPU has {whole}"))
    };
    let too_many = profiles.iter().find_map(|profile| {
        let count = profiles
            .iter()
            .filter(|other| other.id == profile.id)
            .count();
        let (name, most) = (&profile.name, profile.most);
        (count > most as usize)
            .then(|| format!("it has {count} of {name}, and the GPU takes {most}"))
    });
    let mut engines = [
        "decoders",
        "encoders",
        "JPEG engines",
        "optical flow engines",
    ]
    .into_iter()
    .enumerate();
    too_many
        .or_else(|| lacks("compute slices", &|profile| profile.slices))
        .or_else(|| lacks("memory slices", &size))
        .or_else(|| engines.find_map(|(kind, what)| lacks(what, &|profile| profile.media[kind])))
}

/// Finds places for `new` beside `kept`. Places in `preferred` are tried first.
pub(crate) fn place(
    gpu: &MigGpu,
    kept: &[Instance],
    mut new: Vec<Unplaced<'_>>,
    preferred: &[Instance],
) -> Option<Vec<Instance>> {
    let old = kept.iter().map(|it| profile(gpu, it.placement.profile_id));
    let profiles = old.chain(new.iter().map(|(profile, _)| Some(*profile)));
    if shortage(gpu, &profiles.collect::<Option<Vec<_>>>()?).is_some() {
        return None;
    }
    new.sort_by_key(|(profile, _)| Reverse((size(profile), profile.slices)));
    let mut all = kept.to_vec();
    search(&mut all, &new, preferred).then(|| all.split_off(kept.len()))
}

fn search(placed: &mut Vec<Instance>, rest: &[Unplaced<'_>], preferred: &[Instance]) -> bool {
    let Some(((profile, compute), rest)) = rest.split_first() else {
        return true;
    };
    let at = |placement: &MigPlacement| Instance {
        placement: *placement,
        compute: compute.clone(),
    };
    let mut candidates = Vec::from_iter(profile.placements.iter().map(at));
    // The large profiles can start only at 0, so filling from the far end leaves the most room.
    candidates.sort_by_key(|it| (!preferred.contains(it), Reverse(it.placement.start)));
    for candidate in candidates {
        let new = candidate.placement;
        let is_apart = |old: MigPlacement| {
            old.start + old.size <= new.start || new.start + new.size <= old.start
        };
        if placed.iter().all(|other| is_apart(other.placement)) {
            placed.push(candidate);
            if search(placed, rest, preferred) {
                return true;
            }
            placed.pop();
        }
    }
    false
}

/// How many more instances of `profile` fit beside `instances`.
pub fn room_for(gpu: &MigGpu, instances: &[Instance], profile: &MigProfile) -> u32 {
    let fit = |count: &u32| {
        place(
            gpu,
            instances,
            vec![(profile, Vec::new()); *count as usize],
            &[],
        )
        .is_some()
    };
    (1..=profile.most).take_while(fit).last().unwrap_or(0)
}
