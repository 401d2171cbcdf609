//! The file of `checkpoint` and `restore`, which has each instance in its place.

use std::cmp::Reverse;

use gpukit_model::inventory::MigPlacement;
use gpukit_model::{Problem, Result};
use gpukit_nvml::{GpuInstance, MigGpu};
use serde::{Deserialize, Serialize};

use super::Version;
use crate::geometry::{self, Instance};
use crate::layout::{Form, Layout};

/// The slices of NVML's compute instance profiles, by number.
const COMPUTE_SLICES: [u32; 9] = [1, 2, 3, 4, 7, 8, 6, 1, 7];

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Checkpoint {
    version: Version,
    mig_state: State,
}

/// Go writes an empty list as null.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct State {
    devices: Option<Vec<Gpu>>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Gpu {
    #[serde(rename = "UUID")]
    uuid: String,
    mig_mode: u8,
    gpu_instances: Option<Vec<Outer>>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Outer {
    #[serde(rename = "ProfileID")]
    number: u32,
    placement: Place,
    compute_instances: Option<Vec<Inner>>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Place {
    start: u32,
    size: u32,
}

#[derive(Serialize, Deserialize)]
struct Inner {
    #[serde(rename = "ProfileID")]
    number: usize,
    #[serde(rename = "EngProfileID")]
    engines: u32,
}

impl Checkpoint {
    pub fn of(gpus: &[MigGpu]) -> Self {
        let inner = |slices: u32| {
            Some(Inner {
                number: COMPUTE_SLICES.iter().position(|it| *it == slices)?,
                engines: 0,
            })
        };
        let describe = |gpu: &MigGpu| {
            let outer = |GpuInstance {
                             placement, compute, ..
                         }: &GpuInstance| {
                Some(Outer {
                    number: geometry::profile(gpu, placement.profile_id)?.number,
                    placement: Place {
                        start: placement.start,
                        size: placement.size,
                    },
                    compute_instances: compute.iter().map(|it| inner(it.slices)).collect(),
                })
            };
            Some(Gpu {
                uuid: gpu.uuid.clone(),
                mig_mode: gpu.mode?.is_on.into(),
                gpu_instances: geometry::by_index(gpu).map(outer).collect(),
            })
        };
        let devices = Some(gpus.iter().filter_map(describe).collect());
        Self {
            version: Version::V1,
            mig_state: State { devices },
        }
    }

    pub fn layout(self, gpus: &[MigGpu]) -> Result<Layout> {
        let mut layout = Layout::default();
        for saved in self.mig_state.devices.into_iter().flatten() {
            let foreign = || {
                let cause = format!(
                    "this node has no GPU {:?} with the saved profiles",
                    saved.uuid
                );
                Problem::invalid(cause, "restore a checkpoint on the node that made it")
            };
            let gpu = gpus
                .iter()
                .find(|gpu| gpu.uuid == saved.uuid)
                .ok_or_else(foreign)?;
            let instance = |outer: &Outer| {
                let profile_id = gpu.profiles.iter().find(|it| it.number == outer.number)?.id;
                let inner = outer.compute_instances.iter().flatten();
                let mut compute: Vec<_> = inner
                    .map(|it| COMPUTE_SLICES.get(it.number).copied())
                    .collect::<Option<_>>()?;
                compute.sort_by_key(|slices| Reverse(*slices));
                let Place { start, size } = outer.placement;
                Some(Instance {
                    placement: MigPlacement {
                        profile_id,
                        start,
                        size,
                    },
                    compute,
                })
            };
            let instances = saved
                .gpu_instances
                .iter()
                .flatten()
                .map(instance)
                .collect::<Option<_>>();
            let form = match saved.mig_mode {
                0 => Form::Off,
                _ => Form::Placed(instances.ok_or_else(foreign)?),
            };
            layout = layout.with(vec![gpu.index], form);
        }
        Ok(layout)
    }
}
