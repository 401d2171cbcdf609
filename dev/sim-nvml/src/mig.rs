//! MIG devices, and the GPU and compute instances behind them.

use crate::abi::*;
use crate::state::{Handle, State, call};

/// Slices of GPU instance and compute instance profiles, by profile number, as on an A100.
const PROFILE_SLICES: [u32; 5] = [1, 2, 3, 4, 7];
/// The ids of those GPU instance profiles. A compute instance profile's id is its number.
const PROFILE_IDS: [u32; 5] = [19, 14, 9, 5, 0];
const MULTIPROCESSORS_PER_SLICE: u32 = 14;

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

/// The last fields of both kinds of profile.
#[repr(C)]
struct Profile {
    slices: u32,
    instances: u32,
    multiprocessors: u32,
    engines: [u32; 5],
}

#[repr(C)]
struct GpuInstanceProfile {
    id: u32,
    peer_to_peer: u32,
    profile: Profile,
    memory_mib: u64,
}

#[repr(C)]
struct ComputeInstanceProfile {
    id: u32,
    profile: Profile,
}

impl Profile {
    fn new(number: u32, available_slices: u32) -> Result<Self> {
        let slices = *PROFILE_SLICES.get(number as usize).ok_or(NOT_SUPPORTED)?;
        if slices > available_slices {
            return Err(NOT_SUPPORTED);
        }
        Ok(Self {
            slices,
            instances: available_slices / slices,
            multiprocessors: slices * MULTIPROCESSORS_PER_SLICE,
            engines: [slices, 0, 0, 0, 0],
        })
    }
}

fn profile_number(slices: u32) -> Result<u32> {
    (0..)
        .zip(PROFILE_SLICES)
        .find(|&(_, known)| known == slices)
        .map(|(number, _)| number)
        .ok_or(UNKNOWN)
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
        let mode = state.of::<bool>(gpu, "mig")?.into();
        put(current, mode).and(put(pending, mode))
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
        let slices = state.of(gi, "slices")?;
        let info = GpuInstanceInfo {
            gpu: gi.gpu(),
            id: gi.gi().ok_or(INVALID_ARGUMENT)?,
            profile_id: PROFILE_IDS[profile_number(slices)? as usize],
            placement: [state.of(gi, "start")?, slices.next_power_of_two()],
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
            profile_id: profile_number(slices)?,
            placement: [0, slices],
        };
        put(out, info)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGpuInstanceProfileInfo(
    gpu: Handle,
    number: u32,
    out: Out<GpuInstanceProfile>,
) -> Code {
    call(|state| {
        let profile = Profile::new(number, 7)?;
        let memory_mib = state.of(gpu, &format!("memory_mib_of_{}_slices", profile.slices))?;
        put(
            out,
            GpuInstanceProfile {
                id: PROFILE_IDS[number as usize],
                peer_to_peer: 0,
                profile,
                memory_mib,
            },
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlGpuInstanceGetComputeInstanceProfileInfo(
    gi: Handle,
    id: u32,
    _engines: u32,
    out: Out<ComputeInstanceProfile>,
) -> Code {
    call(|state| {
        put(
            out,
            ComputeInstanceProfile {
                id,
                profile: Profile::new(id, state.of(gi, "slices")?)?,
            },
        )
    })
}
