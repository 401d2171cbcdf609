//! The profiles of GPU instances and compute instances, as NVIDIA's MIG guide lists them.

use crate::abi::*;
use crate::changes::require_root;
use crate::instances;
use crate::state::{Handle, State, call};

pub(crate) const MULTIPROCESSORS_PER_SLICE: u32 = 14;
/// `NVML_GPU_INSTANCE_PROFILE_COUNT`
const NUMBERS: u32 = 18;
/// The slices of compute instance profiles, by number. Such a profile's id is its number.
pub(crate) const COMPUTE_SLICES: [u32; 5] = [1, 2, 3, 4, 7];
const A30: u32 = 0x20b7;

pub(crate) struct Profile {
    /// One of `NVML_GPU_INSTANCE_PROFILE_*`.
    pub(crate) number: u32,
    pub(crate) id: u32,
    pub(crate) slices: u32,
    /// In memory slices.
    pub(crate) size: u32,
    pub(crate) starts: &'static [u32],
    pub(crate) most: u32,
    /// It has the GPU's one engine for optical flow.
    pub(crate) has_media: bool,
}

const fn profile(
    [number, id, slices, size, most]: [u32; 5],
    starts: &'static [u32],
    has_media: bool,
) -> Profile {
    Profile {
        number,
        id,
        slices,
        size,
        starts,
        most,
        has_media,
    }
}

/// The A100's and the H100's. The whole GPU comes last.
const SEVEN_SLICES: &[Profile] = &[
    profile([0, 19, 1, 1, 7], &[0, 1, 2, 3, 4, 5, 6], false),
    profile([7, 20, 1, 1, 1], &[0, 1, 2, 3, 4, 5, 6], true),
    profile([9, 15, 1, 2, 4], &[0, 2, 4, 6], false),
    profile([1, 14, 2, 2, 3], &[0, 2, 4], false),
    profile([2, 9, 3, 4, 2], &[0, 4], false),
    profile([3, 5, 4, 4, 1], &[0], false),
    profile([4, 0, 7, 8, 1], &[0], true),
];

const FOUR_SLICES: &[Profile] = &[
    profile([0, 14, 1, 1, 4], &[0, 1, 2, 3], false),
    profile([7, 21, 1, 1, 1], &[0, 1, 2, 3], true),
    profile([1, 5, 2, 2, 2], &[0, 2], false),
    profile([8, 6, 2, 2, 1], &[0, 2], true),
    profile([3, 0, 4, 4, 1], &[0], true),
];

fn all(state: &State, gpu: Handle) -> Result<&'static [Profile]> {
    state.recorded::<bool>(gpu.gpu(), "mig")?;
    let is_a30 = state.recorded(gpu.gpu(), "pci_device") == Ok(A30);
    Ok(if is_a30 { FOUR_SLICES } else { SEVEN_SLICES })
}

pub(crate) fn by_number(state: &State, gpu: Handle, number: u32) -> Result<&'static Profile> {
    let found = all(state, gpu)?.iter().find(|it| it.number == number);
    found.ok_or(if number < NUMBERS {
        NOT_SUPPORTED
    } else {
        INVALID_ARGUMENT
    })
}

pub(crate) fn by_id(state: &State, gpu: Handle, id: u32) -> Result<&'static Profile> {
    let found = all(state, state.check(gpu)?)?.iter().find(|it| it.id == id);
    found.ok_or(NOT_SUPPORTED)
}

impl Profile {
    /// Its share of the GPU's memory, less what the driver reserves.
    pub(crate) fn memory_mib(&self, state: &State, gpu: Handle) -> Result<u64> {
        let whole = all(state, gpu)?.last().ok_or(UNKNOWN)?.size;
        let total: u64 = state.recorded(gpu, "memory_mib")?;
        Ok(total / u64::from(whole) * u64::from(self.size) - 256)
    }

    pub(crate) fn name(&self, memory_mib: u64) -> String {
        let suffix = if self.has_media && self.id != 0 {
            "+me"
        } else {
            ""
        };
        format!("{}g.{}gb{suffix}", self.slices, memory_mib.div_ceil(1024))
    }

    /// The slices of the compute instance profile `id` within such a GPU instance.
    pub(crate) fn compute_slices(&self, id: u32) -> Result<u32> {
        let slices = COMPUTE_SLICES.get(id as usize).copied();
        let fits = |slices: &u32| *slices <= self.slices && (*slices, self.slices) != (3, 4);
        slices.filter(fits).ok_or(NOT_SUPPORTED)
    }
}

/// The last fields of both kinds of profile.
#[repr(C)]
struct Counts {
    slices: u32,
    instances: u32,
    multiprocessors: u32,
    /// For copies, decoding, encoding, JPEG and optical flow.
    engines: [u32; 5],
}

impl Counts {
    fn new(slices: u32, instances: u32, has_media: bool) -> Self {
        let media = has_media.into();
        Self {
            slices,
            instances,
            multiprocessors: slices * MULTIPROCESSORS_PER_SLICE,
            engines: [slices, 0, 0, media, media],
        }
    }
}

#[repr(C)]
struct Info {
    id: u32,
    peer_to_peer: u32,
    counts: Counts,
    memory_mib: u64,
}

#[repr(C)]
struct InfoV2 {
    version: u32,
    id: u32,
    peer_to_peer: u32,
    counts: Counts,
    memory_mib: u64,
    name: [u8; 96],
}

#[repr(C)]
struct ComputeInfo {
    id: u32,
    counts: Counts,
}

fn info(state: &State, gpu: Handle, number: u32) -> Result<(Info, String)> {
    // Before CUDA 12.2 the header allows this only in MIG mode.
    if !state.of::<bool>(gpu, "mig")? {
        state.since(12020).or(Err(NOT_SUPPORTED))?;
    }
    let profile = by_number(state, gpu, number)?;
    let memory_mib = profile.memory_mib(state, gpu)?;
    let counts = Counts::new(profile.slices, profile.most, profile.has_media);
    let info = Info {
        id: profile.id,
        peer_to_peer: 0,
        counts,
        memory_mib,
    };
    Ok((info, format!("MIG {}", profile.name(memory_mib))))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGpuInstanceProfileInfo(
    gpu: Handle,
    number: u32,
    out: Out<Info>,
) -> Code {
    call(|state| put(out, info(state, gpu, number)?.0))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGpuInstanceProfileInfoV(
    gpu: Handle,
    number: u32,
    out: Option<&mut InfoV2>,
) -> Code {
    call(|state| {
        let out = out.ok_or(INVALID_ARGUMENT)?;
        check_version::<InfoV2>(out.version, 2)?;
        let (info, name) = info(state, gpu, number)?;
        (out.id, out.counts, out.memory_mib) = (info.id, info.counts, info.memory_mib);
        out.name = crate::device::padded(&name);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGpuInstancePossiblePlacements_v2(
    gpu: Handle,
    id: u32,
    out: Buffer<[u32; 2]>,
    count: Out<u32>,
) -> Code {
    call(|state| {
        let profile = require_root().and(by_id(state, gpu, id))?;
        let places = profile.starts.iter().map(|start| [*start, profile.size]);
        out.list(count, &Vec::from_iter(places))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlGpuInstanceGetComputeInstanceProfileInfo(
    gi: Handle,
    id: u32,
    engines: u32,
    out: Out<ComputeInfo>,
) -> Code {
    call(|state| {
        let profile = instances::find(state, gi)?.profile;
        if engines != 0 || id > 8 {
            return Err(INVALID_ARGUMENT);
        }
        let slices = profile.compute_slices(id)?;
        let counts = Counts::new(slices, profile.slices / slices, profile.has_media);
        put(out, ComputeInfo { id, counts })
    })
}
