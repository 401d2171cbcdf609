//! Sensors, memory errors and the fabric.

use crate::abi::*;
use crate::state::{Handle, call};

const SLOWDOWN_THRESHOLD: u32 = 1;
const MEMORY_THRESHOLD: u32 = 2;
const UNCORRECTED: u32 = 1;

#[repr(C)]
struct FabricInfo {
    cluster_uuid: [u8; 16],
    status: Code,
    clique: u32,
    state: u8,
}

#[repr(C)]
struct FabricInfoV3 {
    version: u32,
    cluster_uuid: [u8; 16],
    status: Code,
    clique: u32,
    state: u8,
    health_mask: u32,
    health_summary: u8,
}

#[repr(C)]
struct Temperature {
    version: u32,
    sensor: u32,
    celsius: i32,
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetTemperature(gpu: Handle, _sensor: u32, out: Out<u32>) -> Code {
    call(|state| {
        state
            .deprecated()
            .and_then(|()| put(out, state.of(gpu, "celsius")?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetTemperatureV(gpu: Handle, out: Option<&mut Temperature>) -> Code {
    call(|state| {
        state.since(12080)?;
        let out = out.ok_or(INVALID_ARGUMENT)?;
        check_version::<Temperature>(out.version, 1)?;
        out.celsius = state.of(gpu, "celsius")?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetTemperatureThreshold(gpu: Handle, kind: u32, out: Out<u32>) -> Code {
    call(|state| match kind {
        SLOWDOWN_THRESHOLD => put(out, state.of(gpu, "limit_celsius")?),
        MEMORY_THRESHOLD => put(out, state.of(gpu, "memory_limit_celsius")?),
        _ => Err(NOT_SUPPORTED),
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetPowerUsage(gpu: Handle, out: Out<u32>) -> Code {
    call(|state| put(out, state.of(gpu, "milliwatts")?))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetTotalEnergyConsumption(gpu: Handle, out: Out<u64>) -> Code {
    call(|state| put(out, state.of(gpu, "millijoules")?))
}

/// The result is that of the GPU and that of its memory.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetUtilizationRates(gpu: Handle, out: Out<[u32; 2]>) -> Code {
    call(|state| {
        if state.recorded(gpu, "mig") == Ok(true) {
            return Err(NOT_SUPPORTED);
        }
        put(
            out,
            [
                state.of(gpu, "utilization")?,
                state.of(gpu, "memory_activity")?,
            ],
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCurrentClocksThrottleReasons(gpu: Handle, out: Out<u64>) -> Code {
    call(|state| {
        state
            .deprecated()
            .and_then(|()| put(out, state.of(gpu, "throttle_reasons")?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCurrentClocksEventReasons(gpu: Handle, out: Out<u64>) -> Code {
    call(|state| {
        state
            .since(12020)
            .and_then(|()| put(out, state.of(gpu, "throttle_reasons")?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetTotalEccErrors(
    gpu: Handle,
    kind: u32,
    _counter: u32,
    out: Out<u64>,
) -> Code {
    let name = if kind == UNCORRECTED {
        "uncorrected"
    } else {
        "corrected"
    };
    call(|state| put(out, state.of(gpu, name)?))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetRemappedRows(
    gpu: Handle,
    corrected: Out<u32>,
    uncorrected: Out<u32>,
    pending: Out<u32>,
    failed: Out<u32>,
) -> Code {
    call(|state| {
        if state.mig_devices(gpu).next().is_some() {
            return Err(NOT_SUPPORTED);
        }
        put(pending, state.of::<bool>(gpu, "remap_pending")?.into())?;
        put(failed, state.of::<bool>(gpu, "remap_failed")?.into())?;
        put(corrected, 0).and(put(uncorrected, 0))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGpuFabricInfo(gpu: Handle, out: Out<FabricInfo>) -> Code {
    call(|state| {
        state.since(12000).and(state.deprecated())?;
        put(
            out,
            FabricInfo {
                cluster_uuid: state.of::<u128>(gpu, "cluster")?.to_be_bytes(),
                status: 0,
                clique: state.of(gpu, "clique")?,
                state: state.of(gpu, "fabric")?,
            },
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGpuFabricInfoV(gpu: Handle, out: Option<&mut FabricInfoV3>) -> Code {
    call(|state| {
        state.since(12040)?;
        let out = out.ok_or(INVALID_ARGUMENT)?;
        check_version::<FabricInfoV3>(out.version, 3)?;
        (out.status, out.state) = (0, state.of(gpu, "fabric")?);
        out.cluster_uuid = state.of::<u128>(gpu, "cluster")?.to_be_bytes();
        out.clique = state.of(gpu, "clique")?;
        Ok(())
    })
}

#[repr(C)]
struct SramStatus {
    version: u32,
    counts: [u64; 11],
    is_exceeded: u32,
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetSramEccErrorStatus(gpu: Handle, out: Option<&mut SramStatus>) -> Code {
    call(|state| {
        state.since(12040).and(crate::changes::require_root())?;
        let out = out.ok_or(INVALID_ARGUMENT)?;
        check_version::<SramStatus>(out.version, 1)?;
        out.is_exceeded = state.of::<bool>(gpu, "is_sram_worn")?.into();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetVirtualizationMode(gpu: Handle, out: Out<u32>) -> Code {
    call(|state| put(out, state.of::<bool>(gpu, "is_virtual")?.into()))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCurrPcieLinkGeneration(gpu: Handle, out: Out<u32>) -> Code {
    call(|state| put(out, state.of(gpu, "pcie_generation")?))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCurrPcieLinkWidth(gpu: Handle, out: Out<u32>) -> Code {
    call(|state| put(out, state.of(gpu, "pcie_width")?))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMaxPcieLinkWidth(gpu: Handle, out: Out<u32>) -> Code {
    call(|state| put(out, state.of(gpu, "pcie_max_width")?))
}
