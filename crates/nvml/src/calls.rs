//! Queries that nvml-wrapper lacks or gets wrong, and fallbacks for functions that some drivers lack.
#![expect(unsafe_code, reason = "this is NVML's C interface")]

use std::ffi::{CStr, c_char};
use std::path::Path;

use gpukit_model::inventory::normal_bus_id;
use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::TemperatureSensor;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::{self as sys, nvmlReturn_t};
use serde::{Deserialize, Serialize};

use crate::errors::{ends_session, is_missing};

type Result<T> = std::result::Result<T, NvmlError>;

/// Above `NVML_NVLINK_MAX_LINKS`, which grows: 12, then 18, and 36 in NVML 13.3.
const MAX_NVLINKS: u32 = 64;
/// Far more than fit into a GPU's memory.
const MAX_PROCESSES: u32 = 1 << 16;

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
pub(crate) use ask;

/// `NVML_STRUCT_VERSION`
pub(crate) fn struct_version<T>(number: u32) -> u32 {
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

/// Windows' driver lacks much of NVML, and is not known to have the lookup by address.
pub(crate) fn gpu_at<'a>(nvml: &'a Nvml, address: &str) -> Result<Device<'a>> {
    let is_there = |gpu: &Device<'_>| {
        (gpu.pci_info()).is_ok_and(|pci| normal_bus_id(&pci.bus_id).is_some_and(|it| it == address))
    };
    match nvml.device_by_pci_bus_id(address) {
        Err(NvmlError::NotSupported) => (0..nvml.device_count()?)
            .find_map(|index| nvml.device_by_index(index).ok().filter(is_there))
            .ok_or(NvmlError::NotFound),
        found => found,
    }
}

/// The ids of a MIG device's GPU instance and compute instance.
pub(crate) fn instance_ids(device: &Device<'_>) -> Result<(u32, u32)> {
    let (mut outer, mut inner) = (0, 0);
    ask!(device, nvmlDeviceGetGpuInstanceId, &mut outer)?;
    ask!(device, nvmlDeviceGetComputeInstanceId, &mut inner)?;
    Ok((outer, inner))
}

/// Limits what the processes of a cgroup may allocate, in bytes. Drivers before 615 lack the function,
/// and so does nvml-wrapper.
pub(crate) fn limit_memory(
    library: &Path,
    gpu: &Device<'_>,
    cgroup: &CStr,
    [soft, hard]: [u64; 2],
) -> Result<()> {
    #[repr(C)]
    struct Limits {
        cgroup: *const c_char,
        soft: u64,
        hard: u64,
    }
    type Function = unsafe extern "C" fn(sys::nvmlDevice_t, *mut Limits) -> nvmlReturn_t;
    // SAFETY: the library is loaded already, so none of its code runs.
    let library =
        unsafe { libloading::Library::new(library) }.or(Err(NvmlError::LibraryNotFound))?;
    // SAFETY: the type is that of nvml.h.
    let function = unsafe { library.get::<Function>(b"nvmlDeviceSetMemoryLimits_v1\0") };
    let function = function.or(Err(NvmlError::FunctionNotFound))?;
    let mut limits = Limits {
        cgroup: cgroup.as_ptr(),
        soft,
        hard,
    };
    // SAFETY: the handle is live, as in `ask!`. The function reads the struct and its path, which ends
    // in NUL, and keeps no pointer.
    nvml_try(unsafe { function(gpu.handle(), &mut limits) })
}

pub(crate) fn addressing_mode(gpu: &Device<'_>) -> Result<&'static str> {
    let mut mode = sys::nvmlDeviceAddressingMode_t {
        version: struct_version::<sys::nvmlDeviceAddressingMode_t>(1),
        value: 0,
    };
    ask!(gpu, nvmlDeviceGetAddressingMode, &mut mode)?;
    let name = ["None", "HMM", "ATS"].get(mode.value as usize);
    name.copied().ok_or(NvmlError::NotSupported)
}

/// In bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    pub total: u64,
    pub used: u64,
    pub free: u64,
    /// The driver's own share.
    pub reserved: Option<u64>,
}

/// Before NVML 11.6 there is only the first version, whose `used` includes the driver's own share.
pub(crate) fn memory(gpu: &Device<'_>) -> Result<Memory> {
    let (total, used, free, reserved) = match gpu.memory_info() {
        Err(error) if is_missing(&error) => {
            let mut info = sys::nvmlMemory_t {
                total: 0,
                free: 0,
                used: 0,
            };
            ask!(gpu, nvmlDeviceGetMemoryInfo, &mut info)?;
            (info.total, info.used, info.free, None)
        }
        answer => answer.map(|info| (info.total, info.used, info.free, Some(info.reserved)))?,
    };
    Ok(Memory {
        total,
        used,
        free,
        reserved,
    })
}

/// One of NVML's three lists of the processes on a device.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ProcessList {
    Compute,
    Graphics,
    Mps,
}

/// Each pid, with its memory where that is known. Drivers 535.43 to 535.86 write longer entries in
/// `_v3` than any other, and 535.98 lacks it, so `trusts_v3` must be false for those.
pub(crate) fn processes(
    device: &Device<'_>,
    list: ProcessList,
    trusts_v3: bool,
) -> Result<Vec<(u32, Option<u64>)>> {
    let lib = device.nvml().lib();
    let (v3, v2) = match list {
        ProcessList::Compute => (
            &lib.nvmlDeviceGetComputeRunningProcesses_v3,
            &lib.nvmlDeviceGetComputeRunningProcesses_v2,
        ),
        ProcessList::Graphics => (
            &lib.nvmlDeviceGetGraphicsRunningProcesses_v3,
            &lib.nvmlDeviceGetGraphicsRunningProcesses_v2,
        ),
        ProcessList::Mps => (
            &lib.nvmlDeviceGetMPSComputeRunningProcesses_v3,
            &lib.nvmlDeviceGetMPSComputeRunningProcesses_v2,
        ),
    };
    let function = nvml_sym(
        v3.as_ref()
            .ok()
            .filter(|_| trusts_v3)
            .map_or(v2.as_ref(), Ok),
    )?;
    let empty = sys::nvmlProcessInfo_v2_t {
        pid: 0,
        usedGpuMemory: 0,
        gpuInstanceId: 0,
        computeInstanceId: 0,
    };
    let mut count = 64;
    loop {
        let room = count;
        let mut entries = vec![empty; room as usize];
        // SAFETY: the handle is live, as in `ask!`. The function writes at most `count` entries, for
        // which there is room, and keeps no pointer.
        match nvml_try(unsafe { function(device.handle(), &mut count, entries.as_mut_ptr()) }) {
            // More may start before the next call.
            Err(NvmlError::InsufficientSize(_)) if count.max(room) < MAX_PROCESSES => {
                count = 2 * count.max(room);
            }
            answer => {
                answer?;
                let known = |bytes| Some(bytes).filter(|bytes| *bytes != u64::MAX);
                let entries = entries.iter().take(count as usize);
                return Ok(entries
                    .map(|one| (one.pid, known(one.usedGpuMemory)))
                    .collect());
            }
        }
    }
}

/// The value of each field, for the whole GPU. nvml-wrapper cannot ask for the sum over all NVLinks.
pub(crate) fn fields<const N: usize>(gpu: &Device<'_>, ids: [u32; N]) -> Result<[Option<u64>; N]> {
    use sys::field_id::{
        NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX, NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX,
    };
    let by_link = [
        NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX,
        NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX,
    ];
    let scoped = ids.map(|id| (id, if by_link.contains(&id) { u32::MAX } else { 0 }));
    (scoped_fields(gpu, &scoped)?.try_into()).or(Err(NvmlError::InvalidArg))
}

/// The sum of a field over these NVLinks. `None` unless each has it, since a sum that lacks a link
/// now and then would seem to leap.
pub(crate) fn sum_over_links(gpu: &Device<'_>, id: u32, links: &[u32]) -> Option<u64> {
    let scoped = Vec::from_iter(links.iter().map(|link| (id, *link)));
    let values = (!links.is_empty()).then(|| scoped_fields(gpu, &scoped).ok())??;
    values
        .into_iter()
        .try_fold(0_u64, |sum, value| sum.checked_add(value?))
}

/// Whether so many errors of its SRAM could not be corrected that NVIDIA replaces it. It needs root.
pub(crate) fn is_sram_worn(gpu: &Device<'_>) -> Result<bool> {
    // SAFETY: the struct holds only numbers, for which zero is valid.
    let mut status: sys::nvmlEccSramErrorStatus_v1_t = unsafe { std::mem::zeroed() };
    status.version = struct_version::<sys::nvmlEccSramErrorStatus_v1_t>(1);
    ask!(gpu, nvmlDeviceGetSramEccErrorStatus, &mut status)?;
    Ok(status.bThresholdExceeded != 0)
}

pub(crate) fn is_bare_metal(gpu: &Device<'_>) -> Result<bool> {
    let mut mode = 0;
    ask!(gpu, nvmlDeviceGetVirtualizationMode, &mut mode)?;
    Ok(mode == sys::nvmlGpuVirtualizationMode_NVML_GPU_VIRTUALIZATION_MODE_NONE)
}

/// For each id and scope.
fn scoped_fields(gpu: &Device<'_>, ids: &[(u32, u32)]) -> Result<Vec<Option<u64>>> {
    let mut values = Vec::from_iter(ids.iter().map(|&(id, scope)| sys::nvmlFieldValue_t {
        fieldId: id,
        scopeId: scope,
        timestamp: 0,
        latencyUsec: 0,
        valueType: 0,
        nvmlReturn: sys::nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED,
        value: sys::nvmlValue_t { ullVal: 0 },
    }));
    let function = nvml_sym(gpu.nvml().lib().nvmlDeviceGetFieldValues.as_ref())?;
    let count = i32::try_from(values.len()).map_err(|_| NvmlError::InvalidArg)?;
    // SAFETY: the handle is live, as in `ask!`. The function writes `count` entries, and keeps no
    // pointer.
    nvml_try(unsafe { function(gpu.handle(), count, values.as_mut_ptr()) })?;
    Ok(Vec::from_iter(values.iter().map(|field| {
        nvml_try(field.nvmlReturn).ok()?;
        // SAFETY: all eight bytes of the union were set above, and any bits are a valid number.
        let (narrow, wide) = unsafe { (field.value.uiVal, field.value.ullVal) };
        match field.valueType {
            // Some drivers state the wrong type for this one.
            _ if field.fieldId == sys::field_id::NVML_FI_DEV_MEMORY_TEMP => Some(narrow.into()),
            sys::nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_INT => Some(narrow.into()),
            sys::nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_LONG
            | sys::nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_LONG_LONG => Some(wide),
            _ => None,
        }
    })))
}

/// Whether a virtual GPU has its licence. Any other GPU has none.
pub(crate) fn is_licensed(gpu: &Device<'_>) -> Result<bool> {
    // SAFETY: the struct holds only numbers, for which zero is valid.
    let mut info: sys::nvmlGridLicensableFeatures_t = unsafe { std::mem::zeroed() };
    let mut read = || ask!(gpu, nvmlDeviceGetGridLicensableFeatures_v4, &mut info);
    match read() {
        Ok(()) | Err(NvmlError::NotSupported) => {}
        Err(error) => return Err(error),
    }
    let mut features =
        (info.gridLicensableFeatures.iter()).take(info.licensableFeaturesCount as usize);
    Ok(info.isGridLicenseSupported != 0 && features.any(|feature| feature.featureState != 0))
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

/// A GPU's place in an NVLink fabric.
pub(crate) struct Fabric {
    pub(crate) has_joined: bool,
    /// As in `<cluster UUID>.<clique id>`. Only a fabric that spans nodes has a cluster.
    pub(crate) clique: Option<String>,
}

/// The state, the status, the cluster's UUID and the clique's id.
type FabricInfo = (u8, nvmlReturn_t, [u8; 16], u32);

/// `NotSupported` if the GPU needs no fabric.
pub(crate) fn fabric(gpu: &Device<'_>) -> Result<Fabric> {
    let (state, status, cluster, clique) = match fabric_v1(gpu) {
        Err(error) if is_missing(&error) => fabric_v3(gpu),
        answer => answer,
    }?;
    let has_joined = has_joined(state.into(), nvml_try(status)).ok_or(NvmlError::NotSupported)?;
    let hex = format!("{:032x}", u128::from_be_bytes(cluster));
    let uuid = [0..8, 8..12, 12..16, 16..20, 20..32].map(|digits| &hex[digits]);
    Ok(Fabric {
        has_joined,
        clique: (has_joined && cluster != [0; 16]).then(|| format!("{}.{clique}", uuid.join("-"))),
    })
}

fn fabric_v1(gpu: &Device<'_>) -> Result<FabricInfo> {
    let mut info = sys::nvmlGpuFabricInfo_t {
        clusterUuid: [0; 16],
        status: 0,
        cliqueId: 0,
        state: 0,
    };
    ask!(gpu, nvmlDeviceGetGpuFabricInfo, &mut info)?;
    Ok((info.state, info.status, info.clusterUuid, info.cliqueId))
}

fn fabric_v3(gpu: &Device<'_>) -> Result<FabricInfo> {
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
    Ok((info.state, info.status, info.clusterUuid, info.cliqueId))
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
