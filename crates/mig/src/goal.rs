//! What a layout means for one GPU.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use gpukit_model::mig_name::ProfileName;
use gpukit_model::{Problem, Result};
use gpukit_nvml::{MigGpu, MigProfile};

use crate::geometry::{self, Instance, room_for};
use crate::layout::{Form, Rule};

/// Far more than a GPU has slices.
const MAX_DEVICES: u64 = 64;

/// A MIG device, by the id of its GPU instance's profile and its own slices.
pub(crate) type Device = (u32, u32);

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Goal {
    Off,
    /// With whatever instances there are.
    On,
    Devices(Vec<Device>),
    Placed(Vec<Instance>),
}

impl Goal {
    /// `None` if the GPU has no MIG and need not have it.
    pub(crate) fn of(gpu: &MigGpu, rule: &Rule) -> Result<Option<Self>> {
        let Some(mode) = gpu.mode else {
            return match rule.form == Form::Off || rule.indices.is_none() {
                true => Ok(None),
                false => Err(Problem::invalid(
                    "it has no MIG",
                    "leave it out of the layout",
                )),
            };
        };
        let devices = match &rule.form {
            Form::Off => return Ok(Some(Self::Off)),
            Form::On => return Ok(Some(Self::On)),
            // The rest is planned once the driver lists the profiles.
            _ if gpu.profiles.is_empty() && !mode.is_on => return Ok(Some(Self::On)),
            Form::Placed(instances) => return Ok(Some(Self::Placed(instances.clone()))),
            Form::Devices(counts) => counted(gpu, counts)?,
            Form::Named(name) => named(gpu, name)?,
            Form::ByModel(choices) => by_model(gpu, choices)?,
        };
        Ok(Some(Self::Devices(devices)))
    }
}

fn lacks(gpu: &MigGpu, what: impl std::fmt::Display) -> Problem {
    let names = Vec::from_iter(gpu.profiles.iter().map(|profile| &*profile.name));
    Problem::invalid(
        format!("it has no {what}"),
        format!("use its profiles: {}", names.join(", ")),
    )
}

fn counted(gpu: &MigGpu, counts: &BTreeMap<ProfileName, u32>) -> Result<Vec<Device>> {
    let total: u64 = counts.values().copied().map(u64::from).sum();
    if total > MAX_DEVICES {
        return Err(Problem::invalid(
            format!("{total} MIG devices do not fit"),
            "ask for fewer",
        ));
    }
    let mut devices = Vec::new();
    for (name, count) in counts.iter().filter(|(_, count)| **count > 0) {
        let profile = geometry::by_name(gpu, name)
            .ok_or_else(|| lacks(gpu, format_args!("profile {name}")))?;
        devices.extend(vec![(profile.id, name.compute); *count as usize]);
    }
    Ok(devices)
}

/// As many as fit.
fn filled(gpu: &MigGpu, profile: &MigProfile) -> Vec<Device> {
    vec![(profile.id, profile.slices); room_for(gpu, &[], profile) as usize]
}

/// Those without a suffix.
fn plain(gpu: &MigGpu) -> impl Iterator<Item = &MigProfile> {
    gpu.profiles.iter().filter(|it| it.name.ends_with("gb"))
}

pub(crate) fn named(gpu: &MigGpu, name: &str) -> Result<Vec<Device>> {
    let wanted = name.trim_start_matches("all-");
    if wanted == "balanced" {
        let whole = gpu.profiles.iter().map(|profile| profile.slices).max();
        let sizes = if whole == Some(7) {
            &[1, 1, 2, 3][..]
        } else {
            &[1, 1, 2]
        };
        let smallest = |slices: &u32| {
            let alike = plain(gpu).filter(|profile| profile.slices == *slices);
            let profile = alike.min_by_key(|profile| profile.memory_mib);
            Ok((
                profile
                    .ok_or_else(|| lacks(gpu, format_args!("layout {name}")))?
                    .id,
                *slices,
            ))
        };
        return sizes.iter().map(smallest).collect();
    }
    // A label cannot hold a plus sign.
    let parsed = wanted.replacen("gb.", "gb+", 1).parse::<ProfileName>().ok();
    let whole = parsed.filter(|name| name.compute == name.slices);
    let profile = whole.and_then(|name| geometry::by_name(gpu, &name));
    Ok(filled(
        gpu,
        profile.ok_or_else(|| lacks(gpu, format_args!("profile {wanted:?}")))?,
    ))
}

fn by_model(gpu: &MigGpu, choices: &BTreeMap<String, String>) -> Result<Vec<Device>> {
    let choice = choices.iter().find(|(model, _)| is_model(gpu, model));
    let choice = choice.map_or("1", |(_, choice)| choice);
    let Ok(count) = choice.parse::<u32>() else {
        return named(gpu, choice);
    };
    let fitting = plain(gpu).filter(|profile| room_for(gpu, &[], profile) == count);
    let largest = fitting.min_by_key(|profile| Reverse((profile.memory_mib, profile.slices)));
    Ok(filled(
        gpu,
        largest.ok_or_else(|| lacks(gpu, format_args!("profile that makes {count} instances")))?,
    ))
}

/// Whether `h100.80gb` or `rtxpro6000.96gb` has some words of the GPU's name, and its whole memory.
fn is_model(gpu: &MigGpu, model: &str) -> bool {
    let name = gpu.name.to_lowercase();
    let words = Vec::from_iter(name.split([' ', '-']));
    let slices = gpu.profiles.iter().map(|profile| profile.slices).max();
    model.split_once('.').is_some_and(|(chip, memory)| {
        let whole = format!("{}g.{memory}", slices.unwrap_or(0)).parse();
        (1..=words.len())
            .flat_map(|length| words.windows(length))
            .any(|run| run.concat() == chip)
            && whole.is_ok_and(|whole| geometry::by_name(gpu, &whole).is_some())
    })
}
