//! A stand-in for `libcuda.so.1`, with the calls that `gpukit test` and Jetson's discovery make.
#![allow(unsafe_code, non_snake_case, reason = "this is a C interface")]
#![allow(
    clippy::cast_possible_truncation,
    clippy::float_cmp,
    reason = "a GPU does both"
)]

mod machine;
mod ptx;

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::slice;

use machine::{FREE_BYTES, INVALID_VALUE, MULTIPROCESSORS, Machine, Result, WORD, machine};
use ptx::Kernel;

const OUT_OF_MEMORY: i32 = 2;
const NO_DEVICE: i32 = 100;
const INVALID_PTX: i32 = 218;
const NOT_FOUND: i32 = 500;
const ILLEGAL_ADDRESS: i32 = 700;
const SYSTEM_NOT_READY: i32 = 802;

type Module = BTreeMap<String, Kernel>;

fn call(body: impl FnOnce(&mut Machine) -> Result) -> i32 {
    body(&mut machine()).err().unwrap_or(0)
}

fn put<T>(out: &mut T, value: T) -> i32 {
    *out = value;
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: u32) -> i32 {
    call(|machine| {
        machine.start();
        match machine.gpus.len() {
            0 => Err(NO_DEVICE),
            count if (0..count).any(|device| machine.has(device, "NoStart")) => {
                Err(SYSTEM_NOT_READY)
            }
            _ => Ok(()),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(status: i32, name: &mut *const c_char) -> i32 {
    match status {
        SYSTEM_NOT_READY => put(name, c"CUDA_ERROR_SYSTEM_NOT_READY".as_ptr()),
        _ => INVALID_VALUE,
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: &mut u32, place: u32) -> i32 {
    call(|machine| {
        machine
            .value(place as usize, "uuid")
            .map(|_| *device = place)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: &mut u32) -> i32 {
    let state = machine::state();
    let found = (state.lines()).find_map(|line| line.strip_prefix("cuda=")?.parse().ok());
    found.map_or(INVALID_VALUE, |found| put(version, found))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: &mut u32) -> i32 {
    put(count, machine().gpus.len() as u32)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetName(name: *mut u8, size: u32, device: u32) -> i32 {
    call(|machine| {
        let text = machine
            .value(device as usize, "name")?
            .replace(" (nvgpu)", "")
            + "\0";
        // SAFETY: the caller gives a buffer of that size.
        let buffer = unsafe { slice::from_raw_parts_mut(name, size as usize) };
        let start = buffer.get_mut(..text.len()).ok_or(INVALID_VALUE)?;
        start.copy_from_slice(text.as_bytes());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid(uuid: &mut [u8; 16], device: u32) -> i32 {
    call(|machine| {
        let digits = machine
            .value(device as usize, "uuid")?
            .replace("GPU", "")
            .replace('-', "");
        *uuid = u128::from_str_radix(&digits, 16)
            .or(Err(INVALID_VALUE))?
            .to_be_bytes();
        Ok(())
    })
}

/// A context is its device's number plus one.
#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: &mut usize, device: u32) -> i32 {
    put(context, device as usize + 1)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: usize) -> i32 {
    put(&mut machine().current, context - 1)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: &mut u32, which: u32, device: u32) -> i32 {
    call(|machine| {
        let number = |name| {
            machine
                .value(device as usize, name)?
                .parse()
                .or(Err(INVALID_VALUE))
        };
        *value = match which {
            16 => MULTIPROCESSORS,
            18 => 0,
            75 => number("compute_major")?,
            76 => number("compute_minor")?,
            _ => return Err(INVALID_VALUE),
        };
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(
    module: &mut Option<&'static Module>,
    text: *const c_char,
) -> i32 {
    // SAFETY: the caller gives a string with its NUL.
    let kernels = ptx::parse(&unsafe { CStr::from_ptr(text) }.to_string_lossy());
    kernels.map_or(INVALID_PTX, |kernels| {
        put(module, Some(Box::leak(Box::new(kernels))))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(
    kernel: &mut Option<&'static Kernel>,
    module: &'static Module,
    name: *const c_char,
) -> i32 {
    // SAFETY: as above.
    let found = module.get(&*unsafe { CStr::from_ptr(name) }.to_string_lossy());
    found.map_or(NOT_FOUND, |found| put(kernel, Some(found)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    kernel: &Kernel,
    blocks: u32,
    _: u32,
    _: u32,
    threads: u32,
    _: u32,
    _: u32,
    _shared: u32,
    _stream: usize,
    parameters: *const &u64,
    _extra: usize,
) -> i32 {
    // SAFETY: the caller gives a pointer for each parameter.
    let parameters = unsafe { slice::from_raw_parts(parameters, kernel.parameters) };
    let parameters = Vec::from_iter(parameters.iter().map(|value| **value));
    call(|machine| {
        let [errs, lacks_one] =
            ["WrongResult", "IdleMultiprocessor"].map(|fault| machine.has(machine.current, fault));
        for block in 0..blocks {
            let multiprocessor = block % (MULTIPROCESSORS - u32::from(lacks_one));
            for thread in 0..threads {
                let place = [thread, threads, block, blocks, multiprocessor].map(u64::from);
                kernel
                    .run(
                        place,
                        &parameters,
                        errs && (block, thread) == (1, 77),
                        machine,
                    )
                    .ok_or(ILLEGAL_ADDRESS)?;
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> i32 {
    call(|machine| {
        if machine.has(machine.current, "Crash") {
            std::process::abort();
        }
        while machine.has(machine.current, "Hang") {
            std::thread::park();
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: &mut usize, total: &mut usize) -> i32 {
    put(free, machine().free_bytes()) + put(total, FREE_BYTES)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: &mut u64, bytes: usize) -> i32 {
    call(|machine| {
        (bytes <= machine.free_bytes())
            .then_some(())
            .ok_or(OUT_OF_MEMORY)?;
        *address = machine.buffers.keys().next_back().unwrap_or(&0) + (1 << 32);
        // Only a test of most of the memory gets as far as that word.
        if machine.has(machine.current, fault_of("StuckBit", bytes)) {
            machine.stuck = Some(*address + FREE_BYTES as u64 / 8 * 7);
        }
        (machine.buffers).insert(*address, (machine.current, vec![0xBAD; bytes / WORD]));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> i32 {
    machine()
        .buffers
        .remove(&address)
        .map_or(INVALID_VALUE, |_| 0)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocHost_v2(start: &mut *mut u64, bytes: usize) -> i32 {
    put(start, vec![0; bytes / WORD].leak().as_mut_ptr())
}

/// Faults spare the small buffers, by which the kernels' answers travel.
fn fault_of(name: &str, bytes: usize) -> &str {
    if bytes > FREE_BYTES / 8 { name } else { "" }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoD_v2(to: u64, from: *const u64, bytes: usize) -> i32 {
    // SAFETY: the caller has so many bytes there.
    let mut words = unsafe { slice::from_raw_parts(from, bytes / WORD) }.to_vec();
    call(|machine| {
        machine.carry(
            machine.current,
            &mut words,
            "host_rate",
            fault_of("WrongUpload", bytes),
        )?;
        machine
            .words(to, bytes)
            .map(|to| to.copy_from_slice(&words))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoH_v2(to: *mut u64, from: u64, bytes: usize) -> i32 {
    // SAFETY: the caller has room for so many bytes there.
    let words = unsafe { slice::from_raw_parts_mut(to, bytes / WORD) };
    call(|machine| {
        words.copy_from_slice(machine.words(from, bytes)?);
        machine.carry(
            machine.current,
            words,
            "host_rate",
            fault_of("WrongDownload", bytes),
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyPeer(to: u64, _: usize, from: u64, context: usize, bytes: usize) -> i32 {
    call(|machine| {
        let mut words = machine.words(from, bytes)?.to_vec();
        machine.carry(context - 1, &mut words, "peer_rate", "WrongPeerCopy")?;
        machine
            .words(to, bytes)
            .map(|to| to.copy_from_slice(&words))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceCanAccessPeer(can: &mut u32, device: u32, _other: u32) -> i32 {
    call(|machine| {
        machine
            .value(device as usize, "peer_rate")
            .map(|rate| *can = (rate != "0").into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxEnablePeerAccess(_other: usize, _flags: u32) -> i32 {
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: &mut *mut f64, _flags: u32) -> i32 {
    put(event, Box::into_raw(Box::new(f64::NAN)))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: &mut f64, _stream: usize) -> i32 {
    put(event, machine().seconds)
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(_event: &f64) -> i32 {
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime(milliseconds: &mut f32, start: &f64, end: &f64) -> i32 {
    put(milliseconds, (1000.0 * (end - start)) as f32)
}
