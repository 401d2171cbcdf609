//! Switching MIG on and off, and making and destroying instances.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use crate::abi::*;
use crate::changes::{self, change, writable_root};
use crate::instances::{self, Compute, Instance};
use crate::state::{Handle, State};
use crate::{mig_profiles, processes, system};

/// Ampere changes its mode only with a reset. Later GPUs do so at once, if no other client has the
/// driver open.
#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceSetMigMode(gpu: Handle, mode: u32, activation: Out<Code>) -> Code {
    change(|state| {
        let (current, wanted) = (state.of::<bool>(gpu, "mig")?, mode == 1);
        if mode > 1 {
            return Err(INVALID_ARGUMENT);
        } else if current != wanted && !instances::of(state, gpu).is_empty() {
            return Err(IN_USE);
        }
        let needs_reset = state.of::<u32>(gpu, "compute_major")? == 8;
        let is_used = processes::is_busy(state, gpu)? || system::has_other_clients()?;
        let status = match (current == wanted, is_used, needs_reset) {
            (true, ..) | (_, false, false) => 0,
            (_, false, true) if state.of(gpu, "resets_itself")? => 0,
            (_, true, false) => return Err(IN_USE),
            (_, true, true) => IN_USE,
            (_, false, true) => RESET_REQUIRED,
        };
        changes::set(&gpu.key("mig_pending"), wanted)?;
        if status == 0 {
            changes::set(&gpu.key("mig"), wanted)?;
        }
        put(activation, status)
    })
}

fn create(state: &State, gpu: Handle, profile_id: u32, place: Option<[u32; 2]>) -> Result<Handle> {
    let profile = mig_profiles::by_id(state, gpu, profile_id)?;
    if !state.of::<bool>(gpu, "mig")? {
        return Err(NOT_SUPPORTED);
    }
    let is_asked = |start: &u32| place.is_none_or(|place| place == [*start, profile.size]);
    if !profile.starts.iter().any(is_asked) {
        return Err(INVALID_ARGUMENT);
    }
    let mut all = instances::of(state, gpu);
    let alike = all.iter().filter(|gi| gi.profile.id == profile_id).count();
    let lacks_media = profile.has_media && all.iter().any(|gi| gi.profile.has_media);
    let is_free = |start: &u32| {
        all.iter()
            .all(|gi| gi.start + gi.profile.size <= *start || start + profile.size <= gi.start)
    };
    // Left to itself, the driver fills the GPU from its far end.
    let start = profile
        .starts
        .iter()
        .copied()
        .filter(is_asked)
        .rfind(is_free);
    let start = start.filter(|_| alike < profile.most as usize && !lacks_media);
    let start = start.ok_or(INSUFFICIENT_RESOURCES)?;
    let id = (1..)
        .find(|id| all.iter().all(|gi| gi.id != *id))
        .ok_or(UNKNOWN)?;
    all.push(Instance {
        id,
        profile,
        start,
        compute: Vec::new(),
    });
    let handle = Handle::new(gpu.index(), Some(id), None);
    add_capability(state, handle)?;
    instances::store(gpu, &all).and(Ok(handle))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceCreateGpuInstance(gpu: Handle, profile_id: u32, out: Out<Handle>) -> Code {
    change(|state| put(out, create(state, gpu, profile_id, None)?))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceCreateGpuInstanceWithPlacement(
    gpu: Handle,
    profile_id: u32,
    place: Option<&[u32; 2]>,
    out: Out<Handle>,
) -> Code {
    change(|state| {
        let place = *place.ok_or(INVALID_ARGUMENT)?;
        put(out, create(state, gpu, profile_id, Some(place))?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlGpuInstanceCreateComputeInstance(
    gi: Handle,
    profile_id: u32,
    out: Out<Handle>,
) -> Code {
    change(|state| {
        let mut all = instances::of(state, state.check(gi)?);
        let instance = all
            .iter_mut()
            .find(|it| Some(it.id) == gi.gi())
            .ok_or(INVALID_ARGUMENT)?;
        let slices = instance.profile.compute_slices(profile_id)?;
        let taken: u32 = instance.compute.iter().map(|ci| ci.slices).sum();
        if taken + slices > instance.profile.slices {
            return Err(INSUFFICIENT_RESOURCES);
        }
        let id = (0..)
            .find(|id| instance.compute.iter().all(|ci| ci.id != *id))
            .ok_or(UNKNOWN)?;
        // As on a real GPU, the same instance in the same place gets the same UUID again.
        let mut hasher = DefaultHasher::new();
        (gi.index(), instance.profile.id, instance.start, id, slices).hash(&mut hasher);
        let hex = format!("{:016x}", hasher.finish());
        let uuid = format!(
            "MIG-{}-0000-5000-{}-00000000{}",
            &hex[..8],
            &hex[8..12],
            &hex[12..]
        );
        instance.compute.push(Compute { id, slices, uuid });
        let handle = Handle::new(gi.index(), gi.gi(), Some(id));
        add_capability(state, handle)?;
        instances::store(gi, &all).and(put(out, handle))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlComputeInstanceDestroy(ci: Handle) -> Code {
    change(|state| {
        if processes::is_busy(state, ci)? {
            return Err(IN_USE);
        }
        let mut all = instances::of(state, ci);
        for instance in all.iter_mut().filter(|it| Some(it.id) == ci.gi()) {
            instance.compute.retain(|it| Some(it.id) != ci.ci());
        }
        instances::store(ci, &all).and(remove_capability(state, ci))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlGpuInstanceDestroy(gi: Handle) -> Code {
    change(|state| {
        if !instances::find(state, gi)?.compute.is_empty() {
            return Err(IN_USE);
        }
        let mut all = instances::of(state, gi);
        all.retain(|it| Some(it.id) != gi.gi());
        instances::store(gi, &all).and(remove_capability(state, gi))
    })
}

/// The instance's directory in /proc, and its name in `mig-minors`.
fn capability(state: &State, handle: Handle) -> Result<(PathBuf, String)> {
    let minor: u32 = state.of(handle.gpu(), "minor")?;
    let inner = handle.ci().map(|id| format!("/ci{id}")).unwrap_or_default();
    let instance = format!("gi{}{inner}", handle.gi().ok_or(INVALID_ARGUMENT)?);
    let directory = format!("proc/driver/nvidia/capabilities/gpu{minor}/mig/{instance}");
    Ok((
        writable_root().join(directory),
        format!("gpu{minor}/{instance}/access "),
    ))
}

/// Like the kernel module, it makes no device node.
fn add_capability(state: &State, handle: Handle) -> Result {
    let (directory, name) = capability(state, handle)?;
    let minors = writable_root().join("proc/driver/nvidia-caps/mig-minors");
    let minors = fs::read_to_string(minors).or(Err(UNKNOWN))?;
    let minor = minors
        .lines()
        .find_map(|line| line.strip_prefix(&name))
        .ok_or(UNKNOWN)?;
    let text = format!("DeviceFileMinor: {minor}\nDeviceFileMode: 292\nDeviceFileModify: 1\n");
    fs::create_dir_all(&directory)
        .and_then(|()| fs::write(directory.join("access"), text))
        .or(Err(UNKNOWN))
}

fn remove_capability(state: &State, handle: Handle) -> Result {
    fs::remove_dir_all(capability(state, handle)?.0).or(Err(UNKNOWN))
}
