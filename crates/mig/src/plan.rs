//! The steps that bring one GPU to its goal, and keep what they can.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::{self, Display};

use gpukit_model::{Problem, Result};
use gpukit_nvml::{GpuInstance, MigGpu};

use crate::geometry::{self, Instance, Unplaced, device_name};
use crate::goal::{Device, Goal};

/// The instances are destroyed first, then the mode is set, and then the new ones are made.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Plan {
    pub gpu: MigGpu,
    pub destroy: Vec<GpuInstance>,
    pub mode: Option<bool>,
    pub create: Vec<Instance>,
}

impl Plan {
    /// `is_held` tells by UUID whether a MIG device is held. `preferred` are the places of last time.
    pub(crate) fn new(
        gpu: &MigGpu,
        goal: &Goal,
        is_held: &dyn Fn(&str) -> bool,
        preferred: &[Instance],
    ) -> Result<Self> {
        let is_on = *goal != Goal::Off;
        let is_wrong = gpu
            .mode
            .is_some_and(|mode| [mode.is_on, mode.is_on_next] != [is_on; 2]);
        let present = Vec::from_iter(gpu.instances.iter().map(Instance::from));
        let wanted = match goal {
            Goal::Off => Vec::new(),
            Goal::On => present.clone(),
            Goal::Devices(devices) => arrange(gpu, devices, is_held, preferred)?,
            Goal::Placed(instances) => check_places(gpu, instances)?,
        };
        let mut destroy = gpu.instances.clone();
        destroy.retain(|old| !wanted.contains(&old.into()));
        Ok(Self {
            gpu: gpu.clone(),
            destroy,
            mode: is_wrong.then_some(is_on),
            create: wanted
                .into_iter()
                .filter(|new| !present.contains(new))
                .collect(),
        })
    }

    pub fn is_empty(&self) -> bool {
        self.destroy.is_empty() && self.mode.is_none() && self.create.is_empty()
    }

    /// Whether the GPU gets another mode. A mode that is only pending can be taken back under its users.
    pub(crate) fn switches(&self) -> bool {
        self.mode.is_some() && self.mode != self.gpu.mode.map(|mode| mode.is_on)
    }

    /// Whether the mode has been set already, and has not taken effect.
    pub fn awaits_reset(&self) -> bool {
        self.switches() && self.mode == self.gpu.mode.map(|mode| mode.is_on_next)
    }

    /// The index and the UUID of each device that would end.
    pub(crate) fn doomed(&self) -> Vec<(String, &str)> {
        let index = self.gpu.index;
        if self.switches() && self.mode == Some(true) {
            return vec![(index.to_string(), &self.gpu.uuid)];
        }
        let devices = self.destroy.iter().flat_map(|instance| &instance.compute);
        devices
            .map(|device| (format!("{index}:{}", device.index), &*device.uuid))
            .collect()
    }
}

/// The instances that the GPU is to have. Of those that it has, as many held ones stay as can, and
/// then as many others. A GPU has at most eight, so every choice of them is tried.
fn arrange(
    gpu: &MigGpu,
    devices: &[Device],
    is_held: &dyn Fn(&str) -> bool,
    preferred: &[Instance],
) -> Result<Vec<Instance>> {
    let fewest = pack(gpu, devices.to_vec());
    let mut choices = vec![Vec::<&GpuInstance>::new()];
    for instance in gpu.instances.iter().filter(|it| !it.compute.is_empty()) {
        let with_it = choices
            .iter()
            .map(|choice| [choice, &[instance][..]].concat());
        choices.extend(Vec::from_iter(with_it));
    }
    choices.sort_by_cached_key(|choice| {
        let held = choice
            .iter()
            .filter(|it| it.compute.iter().any(|it| is_held(&it.uuid)));
        Reverse((held.count(), choice.len()))
    });
    let complete = |choice: Vec<&GpuInstance>| {
        let mut rest = devices.to_vec();
        for instance in &choice {
            for compute in &instance.compute {
                let device = (instance.placement.profile_id, compute.slices);
                rest.remove(rest.iter().position(|wanted| *wanted == device)?);
            }
        }
        let (kept, new) = (
            Vec::from_iter(choice.into_iter().map(Instance::from)),
            pack(gpu, rest),
        );
        // An instance that got only some of its compute instances must not cost another its place.
        if !new.is_empty() && kept.len() + new.len() > fewest.len() {
            return None;
        }
        let mut new = geometry::place(gpu, &kept, new, preferred)?;
        new.sort_by_key(|new| preferred.iter().position(|old| old == new));
        Some([new, kept].concat())
    };
    choices.into_iter().find_map(complete).ok_or_else(|| {
        let profiles = Vec::from_iter(fewest.iter().map(|(profile, _)| *profile));
        misfit(geometry::shortage(gpu, &profiles))
    })
}

/// Puts the devices into few GPU instances, the largest first.
fn pack(gpu: &MigGpu, mut devices: Vec<Device>) -> Vec<Unplaced<'_>> {
    devices.sort_by_key(|device| Reverse(*device));
    let mut instances = Vec::<Unplaced<'_>>::new();
    for (id, slices) in devices {
        let has_room = |(profile, compute): &&mut Unplaced<'_>| {
            profile.id == id && compute.iter().sum::<u32>() + slices <= profile.slices
        };
        match instances.iter_mut().find(has_room) {
            Some((_, compute)) => compute.push(slices),
            None => {
                instances.extend(geometry::profile(gpu, id).map(|profile| (profile, vec![slices])))
            }
        }
    }
    instances
}

fn check_places(gpu: &MigGpu, instances: &[Instance]) -> Result<Vec<Instance>> {
    let mut unplaced = Vec::new();
    for Instance { placement, compute } in instances {
        let profile = geometry::profile(gpu, placement.profile_id);
        let profile = profile.filter(|profile| compute.iter().sum::<u32>() <= profile.slices);
        unplaced.push((
            profile.ok_or_else(|| misfit(Some("a profile is not this GPU's".into())))?,
            compute.clone(),
        ));
    }
    let placed = geometry::place(gpu, &[], unplaced, instances);
    placed
        .filter(|placed| placed.iter().all(|it| instances.contains(it)))
        .ok_or_else(|| misfit(None))
}

fn misfit(why: Option<String>) -> Problem {
    let why = why.unwrap_or(
        "its instances would overlap, since each profile may start only at some slices".into(),
    );
    Problem::invalid(
        format!("the layout does not fit: {why}"),
        "ask for fewer or smaller instances; `gpukit mig` lists the profiles",
    )
}

/// As in `keep 1 x 3g.40gb; destroy 1 x 2g.20gb; make 2 x 1g.10gb`.
impl Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |verb: &str, instances: &mut dyn Iterator<Item = Instance>| {
            let mut counts = BTreeMap::<String, u32>::new();
            for Instance { placement, compute } in instances {
                let parts = compute
                    .iter()
                    .copied()
                    .map(Some)
                    .chain(compute.is_empty().then_some(None));
                for slices in parts {
                    *counts
                        .entry(device_name(&self.gpu, placement.profile_id, slices))
                        .or_default() += 1;
                }
            }
            let counts = Vec::from_iter(
                counts
                    .iter()
                    .rev()
                    .map(|(name, count)| format!("{count} x {name}")),
            );
            (!counts.is_empty()).then(|| format!("{verb} {}", counts.join(", ")))
        };
        let kept = self
            .gpu
            .instances
            .iter()
            .filter(|it| !self.destroy.contains(it));
        let steps = [
            list("keep", &mut kept.map(Instance::from)),
            list("destroy", &mut self.destroy.iter().map(Instance::from)),
            (self.mode).map(|is_on| format!("turn MIG {}", if is_on { "on" } else { "off" })),
            list("make", &mut self.create.iter().cloned()),
        ];
        f.write_str(&Vec::from_iter(steps.into_iter().flatten()).join("; "))
    }
}
