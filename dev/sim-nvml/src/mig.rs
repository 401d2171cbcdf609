//! MIG devices, and the GPU and compute instances behind them.

use crate::abi::*;
use crate::changes::require_root;
use crate::instances;
use crate::mig_profiles::{self, COMPUTE_SLICES, MULTIPROCESSORS_PER_SLICE};
use crate::state::{Handle, State, call};

#[repr(C)]
struct Attributes {
    multiprocessors: u32,
    engines: [u32; 5],
    gi_slices: u32,
    ci_slices: u32,
    memory_mib: u64,
}

#[repr(C)]
struct GpuInstanceInfo {
    gpu: Handle,
    id: u32,
    profile_id: u32,
    placement: [u32; 2],
}

#[repr(C)]
struct ComputeInstanceInfo {
    gpu: Handle,
    gpu_instance: Handle,
    id: u32,
    profile_id: u32,
    placement: [u32; 2],
}

fn compute_profile(slices: u32) -> Result<u32> {
    let mut known = (0..).zip(COMPUTE_SLICES);
    Ok(known.find(|&(_, known)| known == slices).ok_or(UNKNOWN)?.0)
}

fn gpu_instance(device: Handle) -> Handle {
    Handle::new(device.index(), device.gi(), None)
}

fn existing(state: &State, instance: Handle) -> Result<Handle> {
    state.check(instance.gpu())?;
    state.check(instance).or(Err(NOT_FOUND))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMigMode(gpu: Handle, current: Out<u32>, pending: Out<u32>) -> Code {
    call(|state| {
        let mode: bool = state.of(gpu, "mig")?;
        let next = state.of(gpu, "mig_pending").unwrap_or(mode);
        put(current, mode.into()).and(put(pending, next.into()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMaxMigDeviceCount(gpu: Handle, out: Out<u32>) -> Code {
    call(|state| {
        let is_on = state.recorded(state.check(gpu)?, "mig") == Ok(true);
        put(out, if is_on { 7 } else { 0 })
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMigDeviceHandleByIndex(
    gpu: Handle,
    slot: u32,
    out: Out<Handle>,
) -> Code {
    call(|state| {
        state.of::<bool>(gpu, "mig")?;
        put(
            out,
            state.mig_devices(gpu).nth(slot as usize).ok_or(NOT_FOUND)?,
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceIsMigDeviceHandle(device: Handle, out: Out<u32>) -> Code {
    call(|state| put(out, state.check(device)?.ci().is_some().into()))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetDeviceHandleFromMigDeviceHandle(
    device: Handle,
    out: Out<Handle>,
) -> Code {
    call(|state| {
        state.check(device)?.ci().ok_or(INVALID_ARGUMENT)?;
        put(out, device.gpu())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGpuInstanceId(device: Handle, out: Out<u32>) -> Code {
    call(|state| put(out, state.check(device)?.gi().ok_or(NOT_SUPPORTED)?))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetComputeInstanceId(device: Handle, out: Out<u32>) -> Code {
    call(|state| put(out, state.check(device)?.ci().ok_or(NOT_SUPPORTED)?))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetAttributes_v2(device: Handle, out: Out<Attributes>) -> Code {
    call(|state| {
        let ci_slices = state.of(device, "slices")?;
        let gi_slices = state.of(gpu_instance(device), "slices")?;
        let attributes = Attributes {
            multiprocessors: ci_slices * MULTIPROCESSORS_PER_SLICE,
            engines: [gi_slices, 0, 0, 0, 0],
            gi_slices,
            ci_slices,
            memory_mib: state.of(device, "memory_mib")?,
        };
        put(out, attributes)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGpuInstanceById(gpu: Handle, gi: u32, out: Out<Handle>) -> Code {
    call(|state| {
        put(
            out,
            existing(state, Handle::new(gpu.index(), Some(gi), None))?,
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlGpuInstanceGetComputeInstanceById(gi: Handle, ci: u32, out: Out<Handle>) -> Code {
    call(|state| {
        put(
            out,
            existing(state, Handle::new(gi.index(), gi.gi(), Some(ci)))?,
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlGpuInstanceGetInfo(gi: Handle, out: Out<GpuInstanceInfo>) -> Code {
    call(|state| {
        let instance = instances::find(state, gi)?;
        let info = GpuInstanceInfo {
            gpu: gi.gpu(),
            id: instance.id,
            profile_id: instance.profile.id,
            placement: [instance.start, instance.profile.size],
        };
        put(out, info)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlComputeInstanceGetInfo_v2(ci: Handle, out: Out<ComputeInstanceInfo>) -> Code {
    call(|state| {
        let slices = state.of(ci, "slices")?;
        let info = ComputeInstanceInfo {
            gpu: ci.gpu(),
            gpu_instance: gpu_instance(ci),
            id: ci.ci().ok_or(INVALID_ARGUMENT)?,
            profile_id: compute_profile(slices)?,
            placement: [0, slices],
        };
        put(out, info)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGpuInstances(
    gpu: Handle,
    profile_id: u32,
    out: Buffer<Handle>,
    count: Out<u32>,
) -> Code {
    call(|state| {
        require_root().and(mig_profiles::by_id(state, gpu, profile_id))?;
        if !state.of::<bool>(gpu, "mig")? {
            return Err(NOT_SUPPORTED);
        }
        let all = instances::of(state, gpu).into_iter();
        let alike = all.filter(|gi| gi.profile.id == profile_id);
        let handles = alike.map(|gi| Handle::new(gpu.index(), Some(gi.id), None));
        out.list(count, &Vec::from_iter(handles))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlGpuInstanceGetComputeInstances(
    gi: Handle,
    profile_id: u32,
    out: Buffer<Handle>,
    count: Out<u32>,
) -> Code {
    call(|state| {
        let instance = require_root().and(instances::find(state, gi))?;
        let slices = instance.profile.compute_slices(profile_id)?;
        let alike = instance.compute.iter().filter(|ci| ci.slices == slices);
        let handles = alike.map(|ci| Handle::new(gi.index(), gi.gi(), Some(ci.id)));
        out.list(count, &Vec::from_iter(handles))
    })
}
