//! The compute mode, and the memory limits of cgroups.

use std::path::Path;

use crate::abi::*;
use crate::changes::{self, change};
use crate::state::{Handle, call};

const NO_LIMIT: u64 = u64::MAX;

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetComputeMode(gpu: Handle, out: Out<u32>) -> Code {
    call(|state| {
        put(
            out,
            state
                .recorded(state.check(gpu)?, "compute_mode")
                .unwrap_or(0),
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceSetComputeMode(gpu: Handle, mode: u32) -> Code {
    change(|state| match (state.check(gpu)?.gi(), mode) {
        (Some(_), _) | (_, 1) => Err(NOT_SUPPORTED),
        (_, 4..) => Err(INVALID_ARGUMENT),
        _ => changes::set(&gpu.key("compute_mode"), mode),
    })
}

#[repr(C)]
struct MemoryLimits {
    cgroup: Text,
    soft: u64,
    hard: u64,
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceSetMemoryLimits_v1(gpu: Handle, limits: Option<&MemoryLimits>) -> Code {
    change(|state| {
        state.since(13040)?;
        let MemoryLimits { cgroup, soft, hard } = limits.ok_or(INVALID_ARGUMENT)?;
        let (cgroup, total) = (cgroup.get()?, state.of::<u64>(gpu, "memory_mib")? << 20);
        if gpu.gi().is_some() {
            Err(NOT_SUPPORTED)
        } else if soft > hard
            || [soft, hard]
                .iter()
                .any(|it| **it > total && **it != NO_LIMIT)
        {
            Err(INVALID_ARGUMENT)
        } else if !Path::new(cgroup).join("cgroup.events").exists() {
            Err(OPERATING_SYSTEM)
        } else {
            changes::set(
                &gpu.key(&format!("limit{cgroup}")),
                format!("{soft} {hard}"),
            )
        }
    })
}
