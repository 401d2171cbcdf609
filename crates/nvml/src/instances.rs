//! The calls on MIG's GPU instances and compute instances, none of which nvml-wrapper has.
#![expect(unsafe_code, reason = "this is NVML's C interface")]

use std::ptr::null_mut;

use gpukit_model::inventory::MigPlacement;
use nvml_wrapper::Device;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper_sys::bindings as sys;

use crate::calls::{ask, struct_version};

type Result<T> = std::result::Result<T, NvmlError>;
pub(crate) type ProfileInfo = sys::nvmlGpuInstanceProfileInfo_v2_t;

/// Far above the 18 profiles that NVML 13 numbers, and the 8 instances or places of a GPU.
const ROOM: usize = 64;

/// Asks for each number of a profile, until the driver says that there are no more.
fn each_profile<T>(ask: impl Fn(u32) -> Result<T>) -> Result<Vec<(u32, T)>> {
    let mut found = Vec::new();
    for number in (0..).take(ROOM) {
        match ask(number) {
            Ok(profile) => found.push((number, profile)),
            Err(NvmlError::NotSupported) => {}
            Err(NvmlError::InvalidArg) => break,
            Err(error) => return Err(error),
        }
    }
    Ok(found)
}

/// Each with its number. Older drivers give none while MIG is off.
pub(crate) fn profiles(gpu: &Device<'_>) -> Result<Vec<(u32, ProfileInfo)>> {
    each_profile(|number| {
        // SAFETY: the struct holds only numbers, for which zero is valid.
        let mut info: ProfileInfo = unsafe { std::mem::zeroed() };
        info.version = struct_version::<ProfileInfo>(2);
        ask!(gpu, nvmlDeviceGetGpuInstanceProfileInfoV, number, &mut info).and(Ok(info))
    })
}

/// Where an instance of the profile may lie.
pub(crate) fn placements(gpu: &Device<'_>, profile_id: u32) -> Result<Vec<MigPlacement>> {
    let function = nvml_sym(
        gpu.nvml()
            .lib()
            .nvmlDeviceGetGpuInstancePossiblePlacements_v2
            .as_ref(),
    )?;
    let fill = |places, count: &mut u32| {
        // SAFETY: the handle is live, as in `ask!`. Given null, the function only counts. Otherwise it
        // writes that many entries, for which there is room.
        nvml_try(unsafe { function(gpu.handle(), profile_id, places, count) })
    };
    let mut count = 0;
    fill(null_mut(), &mut count)?;
    let mut places = vec![sys::nvmlGpuInstancePlacement_t { start: 0, size: 0 }; count as usize];
    fill(places.as_mut_ptr(), &mut count)?;
    let placement = |place: &sys::nvmlGpuInstancePlacement_t| MigPlacement {
        profile_id,
        start: place.start,
        size: place.size,
    };
    Ok(places.iter().map(placement).collect())
}

/// Returns whether the mode has taken effect, or else why not.
pub(crate) fn set_mode(gpu: &Device<'_>, is_on: bool) -> Result<Result<()>> {
    let mut activation = 0;
    ask!(gpu, nvmlDeviceSetMigMode, is_on.into(), &mut activation)?;
    Ok(nvml_try(activation))
}

/// A GPU instance. It borrows its GPU, which keeps NVML started.
pub(crate) struct Instance<'a> {
    gpu: &'a Device<'a>,
    handle: sys::nvmlGpuInstance_t,
}

/// Like `ask!`, for a function whose first parameter is a GPU instance.
macro_rules! ask_instance {
    ($instance:expr, $function:ident $(, $argument:expr)*) => {{
        let function = nvml_sym($instance.gpu.nvml().lib().$function.as_ref())?;
        // SAFETY: NVML has given the handle, and only `destroy`, which consumes it, ends it here.
        // Each function writes one value of the type in its signature through each pointer.
        nvml_try(unsafe { function($instance.handle $(, $argument)*) })
    }};
}

impl<'a> Instance<'a> {
    pub(crate) fn by_id(gpu: &'a Device<'a>, id: u32) -> Result<Self> {
        let mut handle = null_mut();
        ask!(gpu, nvmlDeviceGetGpuInstanceById, id, &mut handle)?;
        Ok(Self { gpu, handle })
    }

    pub(crate) fn of_profile(gpu: &'a Device<'a>, profile: &ProfileInfo) -> Result<Vec<Self>> {
        let function = nvml_sym(gpu.nvml().lib().nvmlDeviceGetGpuInstances.as_ref())?;
        let (mut handles, mut count) = (
            vec![null_mut(); ROOM.max(profile.instanceCount as usize)],
            0,
        );
        // SAFETY: the handle is live, as in `ask!`. The function writes at most as many handles as
        // the profile has instances, for which there is room.
        nvml_try(unsafe { function(gpu.handle(), profile.id, handles.as_mut_ptr(), &mut count) })?;
        let handles = handles.into_iter().take(count as usize);
        Ok(handles.map(|handle| Self { gpu, handle }).collect())
    }

    pub(crate) fn create(gpu: &'a Device<'a>, at: MigPlacement) -> Result<Self> {
        let place = sys::nvmlGpuInstancePlacement_t {
            start: at.start,
            size: at.size,
        };
        let mut handle = null_mut();
        ask!(
            gpu,
            nvmlDeviceCreateGpuInstanceWithPlacement,
            at.profile_id,
            &place,
            &mut handle
        )?;
        Ok(Self { gpu, handle })
    }

    /// Its id and its place.
    pub(crate) fn info(&self) -> Result<(u32, MigPlacement)> {
        let mut info = sys::nvmlGpuInstanceInfo_t {
            device: null_mut(),
            id: 0,
            profileId: 0,
            placement: sys::nvmlGpuInstancePlacement_t { start: 0, size: 0 },
        };
        ask_instance!(self, nvmlGpuInstanceGetInfo, &mut info)?;
        let (profile_id, start, size) = (info.profileId, info.placement.start, info.placement.size);
        Ok((
            info.id,
            MigPlacement {
                profile_id,
                start,
                size,
            },
        ))
    }

    pub(crate) fn add_compute(&self, slices: u32) -> Result<()> {
        let profiles = each_profile(|number| {
            // SAFETY: the struct holds only numbers, for which zero is valid.
            let mut info: sys::nvmlComputeInstanceProfileInfo_t = unsafe { std::mem::zeroed() };
            let shared = sys::NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED;
            ask_instance!(
                self,
                nvmlGpuInstanceGetComputeInstanceProfileInfo,
                number,
                shared,
                &mut info
            )
            .and(Ok(info))
        })?;
        // Hopper has two profiles of one slice. The larger suits an instance that has no other.
        let is_whole = profiles.iter().all(|(_, info)| info.sliceCount <= slices);
        let alike = profiles
            .iter()
            .filter(|(_, info)| info.sliceCount == slices);
        let best = alike.min_by_key(|(_, info)| {
            is_whole.then_some(std::cmp::Reverse(info.multiprocessorCount))
        });
        let id = best.ok_or(NvmlError::NotSupported)?.1.id;
        ask_instance!(
            self,
            nvmlGpuInstanceCreateComputeInstance,
            id,
            &mut null_mut()
        )
    }

    /// `compute` are the ids of all its compute instances.
    pub(crate) fn destroy(self, compute: impl IntoIterator<Item = u32>) -> Result<()> {
        let destroy = nvml_sym(self.gpu.nvml().lib().nvmlComputeInstanceDestroy.as_ref())?;
        for id in compute {
            let mut handle = null_mut();
            ask_instance!(self, nvmlGpuInstanceGetComputeInstanceById, id, &mut handle)?;
            // SAFETY: NVML has just given the handle, and it is not used again.
            nvml_try(unsafe { destroy(handle) })?;
        }
        ask_instance!(self, nvmlGpuInstanceDestroy)
    }
}
