//! A stand-in for WSL2's `libdxcore.so`. Under the SONAME `libcuda.so.1` it is also the loader that
//! opens the `libcuda` of the driver store in use.
//!
//! The real library asks Windows through `/dev/dxg`. This one reads a file among the stores, with
//! each adapter's WDDM version and store on a line. Its arguments are read by their offsets, so that
//! it shares no mistake with the structs of its callers.
#![allow(unsafe_code, non_snake_case, reason = "this is a C interface")]

use std::ffi::{CString, c_char, c_int, c_void};
use std::{fs, slice};

const FAILURE: i32 = -1;
const FIRST_HANDLE: usize = 0x4000_0000;
const ADAPTER_SIZE: usize = 20;
const REGISTRY_QUERY_SIZE: usize = 1072;
const RTLD_LAZY: c_int = 1;

unsafe extern "C" {
    fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char)
    -> Option<extern "C" fn() -> *const c_char>;
}

fn adapters() -> Vec<(usize, String)> {
    let read = |root| fs::read_to_string(format!("{root}/usr/lib/wsl/drivers/.adapters")).ok();
    let text = ["", "/host"].into_iter().find_map(read).unwrap_or_default();
    let adapter = |line: &str| {
        let (model, store) = line.split_once(' ')?;
        Some((model.parse().ok()?, store.to_owned()))
    };
    text.lines().filter_map(adapter).collect()
}

fn get(bytes: &[u8], at: usize, size: usize) -> usize {
    (bytes[at..at + size].iter().rev()).fold(0, |number, byte| number << 8 | usize::from(*byte))
}

fn set(bytes: &mut [u8], at: usize, value: usize) {
    bytes[at..at + 4].copy_from_slice(&value.to_le_bytes()[..4]);
}

/// The `size` bytes behind the pointer at `at`.
fn behind(argument: &[u8], at: usize, size: usize) -> Option<&'static mut [u8]> {
    let pointer = std::ptr::with_exposed_provenance_mut::<u8>(get(argument, at, 8));
    // SAFETY: the caller of the library states that size for that pointer.
    (!pointer.is_null()).then(|| unsafe { slice::from_raw_parts_mut(pointer, size) })
}

fn enumerate(list: &mut [u8]) -> i32 {
    let count = adapters().len();
    if let Some(entries) = behind(list, 8, get(list, 0, 4) * ADAPTER_SIZE) {
        if entries.len() < count * ADAPTER_SIZE {
            return FAILURE;
        }
        (0..count).for_each(|at| set(entries, at * ADAPTER_SIZE, FIRST_HANDLE + at));
    }
    set(list, 0, count);
    0
}

#[unsafe(no_mangle)]
extern "C" fn D3DKMTEnumAdapters2(argument: &mut [u8; 16]) -> i32 {
    enumerate(argument)
}

#[unsafe(no_mangle)]
extern "C" fn D3DKMTEnumAdapters3(argument: &mut [u8; 24]) -> i32 {
    enumerate(&mut argument[8..])
}

#[unsafe(no_mangle)]
extern "C" fn D3DKMTQueryAdapterInfo(argument: &mut [u8; 24]) -> i32 {
    let answer = || {
        let place = get(argument, 0, 4).checked_sub(FIRST_HANDLE)?;
        let (model, store) = adapters().into_iter().nth(place)?;
        let data = behind(argument, 8, get(argument, 16, 4))?;
        match (get(argument, 4, 4), data.len()) {
            (13, 4) => set(data, 0, model),
            (48, REGISTRY_QUERY_SIZE..) if get(data, 0, 4) == 2 => {
                let size = 4 * (store.len() + 1);
                let fits = get(data, 1056, 4) >= size && data.len() >= 1064 + size;
                set(data, 1056, size);
                set(data, 1060, usize::from(!fits));
                for (at, byte) in store.bytes().chain([0]).enumerate().filter(|_| fits) {
                    set(data, 1064 + 4 * at, byte.into());
                }
            }
            _ => return None,
        }
        Some(0)
    };
    answer().unwrap_or(FAILURE)
}

/// That of the store's `libcuda`.
#[unsafe(no_mangle)]
extern "C" fn gpukit_sim_identity() -> *const c_char {
    let identity = |(_, store)| {
        let path = CString::new(format!("{store}/libcuda.so.1.1")).ok()?;
        // SAFETY: both names end in NUL, and the simulator's libraries define the function so.
        unsafe {
            let library = Some(dlopen(path.as_ptr(), RTLD_LAZY)).filter(|it| !it.is_null())?;
            Some(dlsym(library, c"gpukit_sim_identity".as_ptr())?())
        }
    };
    (adapters()
        .into_iter()
        .filter(|(model, _)| *model >= 2700)
        .find_map(identity))
    .unwrap_or(c"no store".as_ptr())
}
