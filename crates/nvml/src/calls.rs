//! Queries that nvml-wrapper lacks or gets wrong, and fallbacks for functions that some drivers lack.
#![expect(unsafe_code, reason = "this is NVML's C interface")]

use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::TemperatureSensor;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::{self as sys, nvmlReturn_t};

use crate::errors::{ends_session, is_missing};

type Result<T> = std::result::Result<T, NvmlError>;

/// Above `NVML_NVLINK_MAX_LINKS`, which grows: 12, then 18, and 36 in NVML 13.3.
const MAX_NVLINKS: u32 = 64;

/// Calls a function whose parameters after the GPU are numbers, and references that it writes through.
macro_rules! ask {
    ($gpu:expr, $function:ident, $($argument:expr),+) => {{
        let function = nvml_sym($gpu.nvml().lib().$function.as_ref())?;
        // SAFETY: a `Device` borrows the started NVML, so its handle is live and the library stays
        // loaded. Each function writes one value of the type in its signature through each pointer,
        // or of the type whose size the value's `version` gives, and keeps none.
        nvml_try(unsafe { function($gpu.handle(), $($argument),+) })
    }};
}

/// `NVML_STRUCT_VERSION`
fn struct_version<T>(number: u32) -> u32 {
    u32::try_from(size_of::<T>()).unwrap_or(0) | number << 24
}

/// The function's `_v2` fails unless the loader finds `libcuda.so.1`, which it does not when the
/// driver is in a container's root.
pub(crate) fn cuda_version(nvml: &Nvml) -> Result<i32> {
    let function = nvml_sym(nvml.lib().nvmlSystemGetCudaDriverVersion.as_ref())?;
    let mut version = 0;
    // SAFETY: `nvml` keeps the library loaded. The function writes one `int` and keeps no pointer.
    nvml_try(unsafe { function(&mut version) })?;
    Ok(version)
}

/// The ids of a MIG device's GPU instance and compute instance.
pub(crate) fn instance_ids(device: &Device<'_>) -> Result<(u32, u32)> {
    let (mut outer, mut inner) = (0, 0);
    ask!(device, nvmlDeviceGetGpuInstanceId, &mut outer)?;
    ask!(device, nvmlDeviceGetComputeInstanceId, &mut inner)?;
    Ok((outer, inner))
}

/// In bytes.
pub(crate) struct Memory {
    pub(crate) total: u64,
    pub(crate) used: u64,
}

/// Before NVML 11.6 there is only the first version, whose `used` includes the driver's own share.
pub(crate) fn memory(gpu: &Device<'_>) -> Result<Memory> {
    let (total, used) = match gpu.memory_info() {
        Err(error) if is_missing(&error) => {
            let mut info = sys::nvmlMemory_t {
                total: 0,
                free: 0,
                used: 0,
            };
            ask!(gpu, nvmlDeviceGetMemoryInfo, &mut info)?;
            (info.total, info.used)
        }
        answer => answer.map(|info| (info.total, info.used))?,
    };
    Ok(Memory { total, used })
}

/// NVML 13.0 deprecates the usual functions for the temperature, the throttle reasons and the fabric.
/// Older drivers lack their successors, so those are only the fallback.
pub(crate) fn celsius(gpu: &Device<'_>) -> Result<u32> {
    match gpu.temperature(TemperatureSensor::Gpu) {
        Err(error) if is_missing(&error) => {
            let mut info = sys::nvmlTemperature_v1_t {
                version: struct_version::<sys::nvmlTemperature_v1_t>(1),
                sensorType: TemperatureSensor::Gpu.as_c(),
                temperature: 0,
            };
            ask!(gpu, nvmlDeviceGetTemperatureV, &mut info)?;
            Ok(u32::try_from(info.temperature).unwrap_or(0))
        }
        answer => answer,
    }
}

pub(crate) fn throttle_reasons(gpu: &Device<'_>) -> Result<ThrottleReasons> {
    match gpu.current_throttle_reasons() {
        Err(error) if is_missing(&error) => {
            let mut bits = 0;
            ask!(gpu, nvmlDeviceGetCurrentClocksEventReasons, &mut bits)?;
            Ok(ThrottleReasons::from_bits_truncate(bits))
        }
        answer => answer,
    }
}

/// Whether the GPU has joined its NVLink fabric. One that has none to join is `NotSupported`.
pub(crate) fn fabric_ready(gpu: &Device<'_>) -> Result<bool> {
    let (state, status) = match fabric_v1(gpu) {
        Err(error) if is_missing(&error) => fabric_v3(gpu),
        answer => answer,
    }?;
    has_joined(state.into(), nvml_try(status)).ok_or(NvmlError::NotSupported)
}

fn fabric_v1(gpu: &Device<'_>) -> Result<(u8, nvmlReturn_t)> {
    let mut info = sys::nvmlGpuFabricInfo_t {
        clusterUuid: [0; 16],
        status: 0,
        cliqueId: 0,
        state: 0,
    };
    ask!(gpu, nvmlDeviceGetGpuFabricInfo, &mut info)?;
    Ok((info.state, info.status))
}

fn fabric_v3(gpu: &Device<'_>) -> Result<(u8, nvmlReturn_t)> {
    let mut info = sys::nvmlGpuFabricInfo_v3_t {
        version: struct_version::<sys::nvmlGpuFabricInfo_v3_t>(3),
        clusterUuid: [0; 16],
        status: 0,
        cliqueId: 0,
        state: 0,
        healthMask: 0,
        healthSummary: 0,
    };
    ask!(gpu, nvmlDeviceGetGpuFabricInfoV, &mut info)?;
    Ok((info.state, info.status))
}

/// The status is valid only once joining has ended.
fn has_joined(state: u32, status: Result<()>) -> Option<bool> {
    match (state, status) {
        (sys::NVML_GPU_FABRIC_STATE_NOT_SUPPORTED, _)
        | (sys::NVML_GPU_FABRIC_STATE_COMPLETED, Err(NvmlError::NotSupported)) => None,
        (sys::NVML_GPU_FABRIC_STATE_COMPLETED, status) => Some(status.is_ok()),
        _ => Some(false),
    }
}

/// Whether a row waits to be remapped, and whether one could not be.
pub(crate) fn remapping(gpu: &Device<'_>) -> Result<(bool, bool)> {
    let [mut corrected, mut uncorrected, mut pending, mut failed] = [0; 4];
    ask!(
        gpu,
        nvmlDeviceGetRemappedRows,
        &mut corrected,
        &mut uncorrected,
        &mut pending,
        &mut failed
    )?;
    Ok((pending != 0, failed != 0))
}

/// The number of each NVLink that the GPU has, and whether it is up. The numbers may have gaps.
pub(crate) fn nvlinks(gpu: &Device<'_>) -> Result<Vec<(u32, bool)>> {
    let mut links = Vec::new();
    for link in 0..MAX_NVLINKS {
        match gpu.link_wrapper_for(link).is_active() {
            Ok(is_up) => links.push((link, is_up)),
            Err(NvmlError::UnexpectedVariant(sys::NVML_NVLINK_STATE_SLEEP)) => {
                links.push((link, true))
            }
            Err(NvmlError::NotSupported) => {}
            Err(error) if ends_session(&error) => return Err(error),
            Err(_) => break,
        }
    }
    Ok(links)
}

/// nvml-wrapper's version of this drops the answer.
pub(crate) fn leads_to_switch(gpu: &Device<'_>, link: u32) -> Result<bool> {
    let mut kind = 0;
    ask!(gpu, nvmlDeviceGetNvLinkRemoteDeviceType, link, &mut kind)?;
    Ok(kind == sys::nvmlIntNvLinkDeviceType_enum_NVML_NVLINK_DEVICE_TYPE_SWITCH)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fabrics_status_counts_only_once_joining_has_ended() {
        let unsupported = || Err(NvmlError::NotSupported);
        for (state, status, expected) in [
            (0, Ok(()), None),
            (2, Ok(()), Some(false)),
            (2, unsupported(), Some(false)),
            (3, Ok(()), Some(true)),
            (3, unsupported(), None),
            (3, Err(NvmlError::Timeout), Some(false)),
        ] {
            assert_eq!(has_joined(state, status), expected, "{state}");
        }
    }
}
