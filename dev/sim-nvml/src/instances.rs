//! A GPU's instances, as one value of the state: `GI,PROFILE,START,CI:SLICES:UUID,…` for each.

use std::fmt::Write;

use crate::abi::*;
use crate::changes;
use crate::mig_profiles::{self, Profile};
use crate::state::{Handle, State};

pub(crate) struct Instance {
    pub(crate) id: u32,
    pub(crate) profile: &'static Profile,
    pub(crate) start: u32,
    pub(crate) compute: Vec<Compute>,
}

pub(crate) struct Compute {
    pub(crate) id: u32,
    pub(crate) slices: u32,
    pub(crate) uuid: String,
}

pub(crate) fn of(state: &State, gpu: Handle) -> Vec<Instance> {
    let compute = |text: &str| {
        let mut fields = text.split(':');
        Some(Compute {
            id: fields.next()?.parse().ok()?,
            slices: fields.next()?.parse().ok()?,
            uuid: fields.next()?.to_owned(),
        })
    };
    let instance = |text: &str| {
        let mut fields = text.split(',');
        let mut number = || fields.next()?.parse().ok();
        Some(Instance {
            id: number()?,
            profile: mig_profiles::by_number(state, gpu, number()?).ok()?,
            start: number()?,
            compute: fields.map(compute).collect::<Option<_>>()?,
        })
    };
    let text: String = state.recorded(gpu.gpu(), "instances").unwrap_or_default();
    text.split_whitespace().filter_map(instance).collect()
}

pub(crate) fn store(gpu: Handle, instances: &[Instance]) -> Result {
    let mut text = String::new();
    for gi in instances {
        let _ = write!(text, " {},{},{}", gi.id, gi.profile.number, gi.start);
        for Compute { id, slices, uuid } in &gi.compute {
            let _ = write!(text, ",{id}:{slices}:{uuid}");
        }
    }
    changes::set(&gpu.gpu().key("instances"), text)
}

/// The GPU instance that `handle` is, or is a part of.
pub(crate) fn find(state: &State, handle: Handle) -> Result<Instance> {
    state.check(handle.gpu())?;
    let mut all = of(state, handle).into_iter();
    all.find(|gi| Some(gi.id) == handle.gi())
        .ok_or(INVALID_ARGUMENT)
}

/// What the state would hold for a GPU instance or a MIG device.
pub(crate) fn value(state: &State, handle: Handle, name: &str) -> Result<String> {
    let (gpu, all) = (handle.gpu(), of(state, handle));
    let gi = all.iter().find(|gi| Some(gi.id) == handle.gi());
    let gi = gi.ok_or(NOT_SUPPORTED)?;
    let ci = handle.ci().map(|id| {
        gi.compute
            .iter()
            .find(|ci| ci.id == id)
            .ok_or(NOT_SUPPORTED)
    });
    let memory_mib = || gi.profile.memory_mib(state, gpu);
    Ok(match (name, ci.transpose()?) {
        ("lost", _) => state.recorded(gpu, "lost")?,
        ("slices", ci) => ci.map_or(gi.profile.slices, |ci| ci.slices).to_string(),
        ("uuid", Some(ci)) => ci.uuid.clone(),
        ("memory_mib", Some(_)) => memory_mib()?.to_string(),
        ("index", Some(_)) => {
            let earlier = state.mig_devices(gpu).take_while(|other| *other != handle);
            earlier.count().to_string()
        }
        ("name", Some(ci)) => {
            let part = (ci.slices != gi.profile.slices).then(|| format!("{}c.", ci.slices));
            let model: String = state.recorded(gpu, "name")?;
            let profile = gi.profile.name(memory_mib()?);
            format!("{model} MIG {}{profile}", part.unwrap_or_default())
        }
        _ => return Err(NOT_SUPPORTED),
    })
}
