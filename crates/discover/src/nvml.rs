//! Asks NVML for the GPUs. Any call may hang in the driver, so all run under a deadline.

pub mod calls;
mod errors;

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use gpukit_linux::Root;
use gpukit_model::inventory::{LostGpu, MigDevice, Peer, normal_bus_id};
use gpukit_model::{Problem, Remedy, Result, Version};
use gpukit_node::lookup;
use nvml_wrapper::enum_wrappers::device::Brand;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use self::errors::ends_session;
pub use self::errors::is_forbidden;
pub(crate) use self::errors::optional;

#[derive(Debug, Default)]
pub(crate) struct Answer {
    pub(crate) cuda_version: Option<Version>,
    pub(crate) gpus: Vec<GpuFacts>,
    pub(crate) lost: Vec<LostGpu>,
    pub(crate) warnings: Vec<String>,
}

#[derive(Debug)]
pub(crate) struct GpuFacts {
    pub(crate) index: u32,
    pub(crate) uuid: String,
    pub(crate) minor: u32,
    pub(crate) pci_bus_id: String,
    pub(crate) name: String,
    pub(crate) brand: &'static str,
    pub(crate) compute_capability: Option<Version>,
    pub(crate) memory_mib: Option<u64>,
    pub(crate) mig_enabled: bool,
    /// Without their nodes.
    pub(crate) mig_devices: Vec<MigDevice>,
    pub(crate) peers: Vec<Peer>,
}

/// Starts the NVML at `path`, which must be that of a located driver.
pub fn start(path: &Path) -> Result<Nvml> {
    Nvml::builder()
        .lib_path(path.as_os_str())
        .init()
        .map_err(|error| {
            let cause = errors::cause(&error);
            Problem::new(
                format!("cannot start NVML from {}: {cause}", path.display()),
                errors::remedy_for_start(&error),
            )
        })
}

/// Runs `work` on a thread that is left behind if it does not end in time.
fn with_deadline<T: Send + 'static>(
    timeout: Duration,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = mpsc::channel();
    let thread = std::thread::Builder::new().spawn(move || sender.send(work()));
    thread
        .remedy("raise the limit on processes")
        .map_err(|p| p.within("cannot start a thread"))?;
    receiver.recv_timeout(timeout).unwrap_or_else(|error| match error {
        RecvTimeoutError::Timeout => Err(Problem::new(
            format!("NVML hangs: no answer within {} s", timeout.as_secs()),
            "see `dmesg | grep NVRM` and reset the GPUs or reboot; if they are only slow to wake, \
             run nvidia-persistenced or raise gpukit.discovery-timeout-seconds",
        )),
        RecvTimeoutError::Disconnected => {
            Err(Problem::new("NVML lacks a function that every driver has", "reinstall the driver"))
        }
    })
}

pub(crate) fn ask(path: PathBuf, timeout: Duration) -> Result<Answer> {
    with_deadline(timeout, move || describe_all(&start(&path)?))
}

fn describe_all(nvml: &Nvml) -> Result<Answer> {
    let count = nvml.device_count().remedy("see `dmesg | grep NVRM`");
    let count = count.map_err(|problem| problem.within("NVML cannot count the GPUs"))?;
    let failed = |error: NvmlError| {
        let cause = format!(
            "NVML failed while it described the GPUs: {}",
            errors::cause(&error)
        );
        Problem::new(cause, "see `dmesg | grep NVRM`, and try again")
    };
    let cuda = optional(calls::cuda_version(nvml))
        .map_err(failed)?
        .and_then(|number| u32::try_from(number).ok());
    let cuda_version = cuda.map(|number| Version::major_minor(number / 1000, number % 1000 / 10));
    let mut answer = Answer {
        cuda_version,
        ..Answer::default()
    };
    for index in 0..count {
        match describe(nvml, index, &mut answer.warnings) {
            Ok(gpu) => answer.gpus.push(gpu),
            Err(error) if ends_session(&error) => return Err(failed(error)),
            Err(error) => answer.lost.push(LostGpu {
                index,
                reason: errors::cause(&error),
                forbidden: is_forbidden(&error),
            }),
        }
    }
    // NVML keeps descriptors for each GPU, and blames the GPU for which none was left.
    Root::open("/").map_err(lookup::problem)?;
    crate::topology::add_peers(nvml, &mut answer.gpus).map_err(failed)?;
    Ok(answer)
}

fn describe(nvml: &Nvml, index: u32, warnings: &mut Vec<String>) -> Result<GpuFacts, NvmlError> {
    let device = nvml.device_by_index(index)?;
    let mig_enabled = match device.mig_mode() {
        Ok(mode) => mode.current == 1,
        Err(NvmlError::NotSupported) => false,
        Err(error) if calls::is_missing(&error) => false,
        Err(error) => return Err(error),
    };
    let mut mig_devices = Vec::new();
    // The count is that of the slots, of which any may be empty.
    let slots = if mig_enabled {
        device.mig_device_count()?
    } else {
        0
    };
    for slot in 0..slots {
        match device
            .mig_device_by_index(slot)
            .and_then(|mig| describe_mig(&mig, slot))
        {
            Ok(mig) => mig_devices.push(mig),
            Err(NvmlError::NotFound) => {}
            Err(error) if ends_session(&error) => return Err(error),
            Err(error) => warnings.push(format!("leaving out MIG device {index}:{slot}: {error}")),
        }
    }
    let capability = optional(device.cuda_compute_capability())?;
    Ok(GpuFacts {
        index,
        uuid: device.uuid()?,
        minor: device.minor_number()?,
        pci_bus_id: normal_bus_id(&device.pci_info()?.bus_id).ok_or(NvmlError::GetPciInfoFailed)?,
        name: optional(device.name())?.unwrap_or_default(),
        brand: optional(device.brand())?.map_or("Unknown", brand_name),
        compute_capability: capability.map(|found| {
            Version::major_minor(found.major.unsigned_abs(), found.minor.unsigned_abs())
        }),
        memory_mib: optional(calls::memory(&device))?.map(|memory| memory.total >> 20),
        mig_enabled,
        mig_devices,
        peers: Vec::new(),
    })
}

fn describe_mig(device: &Device<'_>, index: u32) -> Result<MigDevice, NvmlError> {
    let (gpu_instance, compute_instance) = calls::instance_ids(device)?;
    // The name ends in the profile: "NVIDIA A100-SXM4-40GB MIG 1g.5gb".
    let name = optional(device.name())?.unwrap_or_default();
    let profile = name
        .rsplit_once("MIG ")
        .map_or("", |(_, profile)| profile)
        .to_owned();
    Ok(MigDevice {
        index,
        uuid: device.uuid()?,
        profile,
        gpu_instance,
        compute_instance,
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
