//! Lists the GPUs and their MIG devices.

use std::fs::File;

use gpukit_model::inventory::{Gpu, LostGpu, MigAttributes, MigDevice, normal_bus_id};
use gpukit_model::{ErrorKind, Remedy, Result, Version};
use gpukit_node::lookup;
use nvml_wrapper::enum_wrappers::device::Brand;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use serde::{Deserialize, Serialize};

use crate::calls;
use crate::errors::{self, cannot_describe, ends_session, optional};
use crate::instances::Instance;
use crate::protocol::Request;
use crate::session::Session;

#[derive(Serialize, Deserialize)]
pub struct ListGpus;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct GpuList {
    pub cuda_version: Option<Version>,
    pub gpus: Vec<GpuInfo>,
    pub lost: Vec<LostGpu>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GpuInfo {
    /// Without its minor, MIG, its peers and what only the kernel knows.
    pub gpu: Gpu,
    /// `None` where the GPU has no device node of its own.
    pub minor: Option<u32>,
    pub mig_capable: bool,
    pub mig_enabled: bool,
    /// Without their device nodes.
    pub mig_devices: Vec<MigDevice>,
}

impl Request for ListGpus {
    type Reply = GpuList;

    fn answer(self, session: &Session) -> Result<GpuList> {
        let nvml = session.nvml()?;
        let count = nvml.device_count().remedy("see `dmesg | grep NVRM`");
        let count = count.map_err(|problem| {
            (problem.within("NVML cannot count the GPUs")).with_kind(ErrorKind::DriverUnavailable)
        })?;
        let cuda_version = optional(calls::cuda_version(nvml))
            .map_err(cannot_describe)?
            .and_then(cuda_version);
        let mut list = GpuList {
            cuda_version,
            ..GpuList::default()
        };
        for index in 0..count {
            match describe(nvml, index, &mut list.warnings) {
                Ok(gpu) => list.gpus.push(gpu),
                Err(error) if ends_session(&error) => return Err(cannot_describe(error)),
                Err(error) => list.lost.push(LostGpu {
                    index,
                    reason: errors::cause(&error),
                    forbidden: errors::is_forbidden(&error),
                }),
            }
        }
        // NVML keeps descriptors open for each GPU. If they run out, it reports a GPU as faulty.
        File::open("/").map_err(|error| lookup::problem(error).within("cannot open /"))?;
        Ok(list)
    }
}

/// For a driver whose version is in no file's name.
#[derive(Serialize, Deserialize)]
pub struct ReadDriverVersion;

impl Request for ReadDriverVersion {
    type Reply = Version;

    fn answer(self, session: &Session) -> Result<Version> {
        let version = session.nvml()?.sys_driver_version();
        (version.map_err(cannot_describe)?.parse()).remedy("reinstall the driver")
    }
}

/// CUDA writes 12.4 as 12040.
pub(super) fn cuda_version(number: i32) -> Option<Version> {
    let number = u32::try_from(number).ok()?;
    Some(Version::major_minor(number / 1000, number % 1000 / 10))
}

fn describe(nvml: &Nvml, index: u32, warnings: &mut Vec<String>) -> Result<GpuInfo, NvmlError> {
    let device = nvml.device_by_index(index)?;
    let mig_mode = super::mig::mode(&device)?;
    let mig_enabled = mig_mode.is_some_and(|mode| mode.is_on);
    let mut mig_devices = Vec::new();
    // NVML counts the slots, and any of them may be empty.
    let slots = if mig_enabled {
        device.mig_device_count()?
    } else {
        0
    };
    for slot in 0..slots {
        match device
            .mig_device_by_index(slot)
            .and_then(|mig| describe_mig(&device, &mig, slot))
        {
            Ok(mig) => mig_devices.push(mig),
            Err(NvmlError::NotFound) => {}
            Err(error) if ends_session(&error) => return Err(error),
            Err(error) => warnings.push(format!("leaving out MIG device {index}:{slot}: {error}")),
        }
    }
    let capability = optional(device.cuda_compute_capability())?;
    let gpu = Gpu {
        index,
        uuid: device.uuid()?,
        pci_bus_id: normal_bus_id(&device.pci_info()?.bus_id).ok_or(NvmlError::GetPciInfoFailed)?,
        name: optional(device.name())?.unwrap_or_default(),
        brand: optional(device.brand())?
            .map_or("Unknown", brand_name)
            .to_owned(),
        compute_capability: capability.map(|found| {
            Version::major_minor(found.major.unsigned_abs(), found.minor.unsigned_abs())
        }),
        memory_mib: optional(calls::memory(&device))?.map(|memory| memory.total >> 20),
        addressing_mode: optional(calls::addressing_mode(&device))?.map(Into::into),
        ..Gpu::default()
    };
    Ok(GpuInfo {
        gpu,
        minor: match device.minor_number() {
            Err(NvmlError::NotSupported) => None,
            minor => Some(minor?),
        },
        mig_capable: mig_mode.is_some(),
        mig_enabled,
        mig_devices,
    })
}

fn describe_mig(gpu: &Device<'_>, device: &Device<'_>, index: u32) -> Result<MigDevice, NvmlError> {
    let (gpu_instance, compute_instance) = calls::instance_ids(device)?;
    // The name ends in the profile: "NVIDIA A100-SXM4-40GB MIG 1g.5gb".
    let name = optional(device.name())?.unwrap_or_default();
    let profile = name
        .rsplit_once("MIG ")
        .map_or("", |(_, profile)| profile)
        .to_owned();
    let attributes = optional(device.attributes())?.map(|found| MigAttributes {
        memory_mib: found.memory_size_mb,
        multiprocessors: found.multiprocessor_count,
        gpu_instance_slices: found.gpu_instance_slice_count,
        compute_instance_slices: found.compute_instance_slice_count,
        copy_engines: found.shared_copy_engine_count,
        decoders: found.shared_decoder_count,
        encoders: found.shared_encoder_count,
        jpeg_engines: found.shared_jpeg_count,
        ofa_engines: found.shared_ofa_count,
    });
    Ok(MigDevice {
        index,
        uuid: device.uuid()?,
        profile,
        gpu_instance,
        compute_instance,
        attributes,
        placement: optional(Instance::by_id(gpu, gpu_instance).and_then(|it| it.info()))?
            .map(|(_, at)| at),
        nodes: Vec::new(),
    })
}

/// The names that NVIDIA's images use in `NVIDIA_REQUIRE_CUDA`.
fn brand_name(brand: Brand) -> &'static str {
    match brand {
        Brand::Unknown => "Unknown",
        Brand::Quadro => "Quadro",
        Brand::Tesla => "Tesla",
        Brand::NVS => "NVS",
        Brand::GRID => "GRID",
        Brand::GeForce => "GeForce",
        Brand::Titan => "TITAN",
        Brand::VApps => "VApps",
        Brand::VPC => "VPC",
        Brand::VCS => "VCS",
        Brand::VWS => "VWS",
        Brand::CloudGaming | Brand::VGaming => "CloudGaming",
        Brand::QuadroRTX => "QuadroRTX",
        Brand::NvidiaRTX => "NvidiaRTX",
        Brand::Nvidia => "Nvidia",
        Brand::GeForceRTX => "GeForceRTX",
        Brand::TitanRTX => "TitanRTX",
    }
}
