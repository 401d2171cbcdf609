//! Files that describe a node: the layout that it has, and the default ones that it can have.

use std::collections::{BTreeMap, BTreeSet};

use gpukit_nvml::MigGpu;

use super::{Configs, DeviceFilter, Entry};
use crate::geometry::device_name;
use crate::goal::{self, Device};
use crate::layout::{Form, Rule};

impl Configs {
    pub fn of_present(gpus: &[MigGpu], name: &str) -> Self {
        let present = |gpu: &MigGpu| {
            let devices = gpu.instances.iter().flat_map(|instance| {
                (instance.compute.iter()).map(|it| (instance.placement.profile_id, it.slices))
            });
            Some(match gpu.mode.is_some_and(|mode| mode.is_on) {
                true => counted(gpu, devices.collect()),
                false => Form::Off,
            })
        };
        Self {
            mig_configs: [(name.to_owned(), entries(gpus, present))].into(),
            ..Self::default()
        }
    }

    pub fn of_defaults(gpus: &[MigGpu]) -> Self {
        let profiles = gpus.iter().flat_map(|gpu| &gpu.profiles);
        let names = profiles.map(|profile| profile.name.replace('+', "."));
        let mut configs = Self::default();
        for name in names.chain(["disabled", "enabled", "balanced"].map(String::from)) {
            let name = format!("all-{name}");
            let entries = entries(gpus, |gpu| match Form::named(&name)? {
                Form::Named(_) => Some(counted(gpu, goal::named(gpu, &name).ok()?)),
                form => Some(form),
            });
            configs
                .mig_configs
                .extend((!entries.is_empty()).then_some((name, entries)));
        }
        configs
    }
}

fn counted(gpu: &MigGpu, devices: Vec<Device>) -> Form {
    let mut counts = BTreeMap::new();
    for (profile_id, slices) in devices {
        if let Ok(name) = device_name(gpu, profile_id, Some(slices)).parse() {
            *counts.entry(name).or_default() += 1;
        }
    }
    Form::Devices(counts)
}

/// One entry for the GPUs that have the same form, with a filter or indices only where it needs them.
fn entries(gpus: &[MigGpu], form_of: impl Fn(&MigGpu) -> Option<Form>) -> Vec<Entry> {
    let mut groups = Vec::<(Form, Vec<&MigGpu>)>::new();
    for (gpu, form) in gpus.iter().filter_map(|gpu| Some((gpu, form_of(gpu)?))) {
        match groups.iter_mut().find(|(other, _)| *other == form) {
            Some((_, members)) => members.push(gpu),
            None => groups.push((form, vec![gpu])),
        }
    }
    let is_mixed = gpus.iter().any(|gpu| gpu.pci_id != gpus[0].pci_id);
    let entry = |(form, members): (Form, Vec<&MigGpu>)| {
        let filters = BTreeSet::from_iter(members.iter().copied().map(DeviceFilter::of));
        let admitted = gpus
            .iter()
            .filter(|gpu| filters.iter().any(|it| it.admits(gpu)));
        let indices = (admitted.count() > members.len())
            .then(|| members.iter().map(|gpu| gpu.index).collect());
        let filters = filters
            .into_iter()
            .filter(|_| is_mixed && members.len() < gpus.len())
            .collect();
        Entry(Rule {
            indices,
            filters,
            form,
        })
    };
    groups.into_iter().map(entry).collect()
}
