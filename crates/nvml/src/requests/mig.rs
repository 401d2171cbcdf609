//! Reads and changes how GPUs are partitioned. Both need root.

use gpukit_model::inventory::{LostGpu, MigPlacement, normal_bus_id};
use gpukit_model::{Problem, Result};
use nvml_wrapper::Device;
use nvml_wrapper::error::NvmlError;
use serde::{Deserialize, Serialize};

use crate::calls;
use crate::errors::{self, cannot_describe, refusal};
use crate::instances::{self, Instance, ProfileInfo};
use crate::protocol::Request;
use crate::session::Session;

#[derive(Serialize, Deserialize)]
pub struct ReadMig;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MigGpu {
    pub index: u32,
    pub uuid: String,
    pub minor: u32,
    pub pci_bus_id: String,
    pub name: String,
    /// The device's id and then the vendor's, as in `0x233010DE`.
    pub pci_id: u32,
    pub subsystem_id: u32,
    pub memory_mib: u64,
    /// `None` if it has no MIG.
    pub mode: Option<MigMode>,
    /// Older drivers list none while MIG is off.
    pub profiles: Vec<MigProfile>,
    /// In the order of their places.
    pub instances: Vec<GpuInstance>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct MigMode {
    pub is_on: bool,
    /// The mode after the next reset.
    pub is_on_next: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MigProfile {
    /// One of `NVML_GPU_INSTANCE_PROFILE_*`.
    pub number: u32,
    pub id: u32,
    /// Such as `1g.10gb+me`.
    pub name: String,
    pub slices: u32,
    pub memory_mib: u64,
    /// How many instances a GPU may have.
    pub most: u32,
    /// Its decoders, encoders, JPEG engines and optical flow engines.
    pub media: [u32; 4],
    pub placements: Vec<MigPlacement>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuInstance {
    pub id: u32,
    pub placement: MigPlacement,
    pub compute: Vec<ComputeInstance>,
}

/// A MIG device.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ComputeInstance {
    pub id: u32,
    /// The `1` of `0:1`.
    pub index: u32,
    pub slices: u32,
    pub uuid: String,
}

impl Request for ReadMig {
    type Reply = (Vec<MigGpu>, Vec<LostGpu>);

    fn answer(self, session: &Session) -> Result<Self::Reply> {
        let (nvml, mut gpus, mut lost) = (session.nvml()?, Vec::new(), Vec::new());
        for index in 0..nvml.device_count().map_err(cannot_describe)? {
            match nvml
                .device_by_index(index)
                .and_then(|gpu| describe(&gpu, index))
            {
                Ok(gpu) => gpus.push(gpu),
                Err(error)
                    if errors::is_forbidden(&error)
                        || errors::is_missing(&error)
                        || errors::ends_session(&error) =>
                {
                    return Err(refusal("read the MIG layout", &error));
                }
                Err(error) => lost.push(LostGpu {
                    index,
                    reason: errors::cause(&error),
                    forbidden: false,
                }),
            }
        }
        Ok((gpus, lost))
    }
}

pub(super) fn mode(gpu: &Device<'_>) -> Result<Option<MigMode>, NvmlError> {
    match gpu.mig_mode() {
        Ok(mode) => Ok(Some(MigMode {
            is_on: mode.current == 1,
            is_on_next: mode.pending == 1,
        })),
        Err(error) if matches!(error, NvmlError::NotSupported) || errors::is_missing(&error) => {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

fn describe(gpu: &Device<'_>, index: u32) -> Result<MigGpu, NvmlError> {
    let pci = gpu.pci_info()?;
    let mut found = MigGpu {
        index,
        uuid: gpu.uuid()?,
        minor: gpu.minor_number()?,
        pci_bus_id: normal_bus_id(&pci.bus_id).ok_or(NvmlError::GetPciInfoFailed)?,
        name: gpu.name()?,
        pci_id: pci.pci_device_id,
        subsystem_id: pci.pci_sub_system_id.unwrap_or(0),
        mode: mode(gpu)?,
        ..MigGpu::default()
    };
    let Some(mode) = found.mode else {
        return Ok(found);
    };
    found.memory_mib = calls::memory(gpu)?.total >> 20;
    for (number, info) in instances::profiles(gpu)? {
        found.profiles.push(profile(gpu, number, &info)?);
        if mode.is_on {
            for instance in Instance::of_profile(gpu, &info)? {
                let (id, placement) = instance.info()?;
                found.instances.push(GpuInstance {
                    id,
                    placement,
                    compute: Vec::new(),
                });
            }
        }
    }
    found.instances.sort_by_key(|it| it.placement.start);
    if mode.is_on {
        add_compute_instances(gpu, &mut found.instances)?;
    }
    Ok(found)
}

fn profile(gpu: &Device<'_>, number: u32, info: &ProfileInfo) -> Result<MigProfile, NvmlError> {
    let name = info.name.map(|letter| letter.to_ne_bytes()[0]);
    let name = String::from_utf8_lossy(&name);
    Ok(MigProfile {
        number,
        id: info.id,
        name: name
            .trim_start_matches("MIG ")
            .split('\0')
            .take(1)
            .collect(),
        slices: info.sliceCount,
        memory_mib: info.memorySizeMB,
        most: info.instanceCount,
        media: [
            info.decoderCount,
            info.encoderCount,
            info.jpegCount,
            info.ofaCount,
        ],
        placements: instances::placements(gpu, info.id)?,
    })
}

fn add_compute_instances(gpu: &Device<'_>, instances: &mut [GpuInstance]) -> Result<(), NvmlError> {
    for index in 0..gpu.mig_device_count()? {
        let device = match gpu.mig_device_by_index(index) {
            Err(NvmlError::NotFound) => continue,
            device => device?,
        };
        let (outer, id) = calls::instance_ids(&device)?;
        let (slices, uuid) = (
            device.attributes()?.compute_instance_slice_count,
            device.uuid()?,
        );
        let instance = instances.iter_mut().find(|it| it.id == outer);
        (instance.ok_or(NvmlError::NotFound)?.compute).push(ComputeInstance {
            id,
            index,
            slices,
            uuid,
        });
    }
    Ok(())
}

#[derive(Serialize, Deserialize)]
pub struct ChangeMig {
    pub uuid: String,
    pub step: MigStep,
}

#[derive(Serialize, Deserialize)]
pub enum MigStep {
    /// The mode may stay pending, which is no error.
    SetMode(bool),
    /// With the slices of each compute instance.
    Create(MigPlacement, Vec<u32>),
    Destroy(GpuInstance),
}

impl Request for ChangeMig {
    type Reply = ();

    fn answer(self, session: &Session) -> Result<()> {
        let gpu = &session.gpu(&self.uuid)?;
        let failed = |action: &str, error| -> Problem { refusal(action, &error) };
        match self.step {
            MigStep::SetMode(is_on) => match instances::set_mode(gpu, is_on) {
                Ok(Err(error @ NvmlError::InUse)) | Err(error) => {
                    Err(failed("change the MIG mode", error))
                }
                Ok(_) => Ok(()),
            },
            MigStep::Create(placement, compute) => Instance::create(gpu, placement)
                .and_then(|it| {
                    compute
                        .iter()
                        .try_for_each(|slices| it.add_compute(*slices))
                })
                .map_err(|error| failed("make an instance", error)),
            MigStep::Destroy(GpuInstance { id, compute, .. }) => Instance::by_id(gpu, id)
                .and_then(|it| it.destroy(compute.iter().map(|compute| compute.id)))
                .map_err(|error| failed("destroy an instance", error)),
        }
    }
}
