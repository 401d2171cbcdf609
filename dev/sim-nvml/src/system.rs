//! Starting and stopping, and versions.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io::Write;
use std::sync::Mutex;
use std::sync::atomic::Ordering;
use std::time::Duration;
use std::{fs, hint, thread};

use crate::abi::*;
use crate::state::{self, State, USERS, call};

const RTLD_LAZY: c_int = 1;

/// A shared lock, which stands for the device nodes that a started NVML keeps open.
static CLIENT: Mutex<Option<fs::File>> = Mutex::new(None);

unsafe extern "C" {
    fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void;
}

/// The simulator overwrites this in each copy with that copy's file name.
static IDENTITY: [u8; 48] = *b"libnvidia-ml.so.VERSION-OF-THIS-COPY-GOES-HERE\0\0";

#[unsafe(no_mangle)]
extern "C" fn gpukit_sim_identity() -> *const c_char {
    hint::black_box(&IDENTITY).as_ptr().cast()
}

fn own_version() -> Result<&'static str> {
    let name = CStr::from_bytes_until_nul(hint::black_box(&IDENTITY)).or(Err(UNKNOWN))?;
    name.to_str()
        .ok()
        .and_then(|name| name.strip_prefix("libnvidia-ml.so."))
        .ok_or(UNKNOWN)
}

fn module_version() -> Result<String> {
    let read = |name| fs::read_to_string(state::path(name));
    (read("loaded/nvidia").or_else(|_| read("windows-driver"))).or(Err(DRIVER_NOT_LOADED))
}

fn start() -> Result {
    let starts = fs::File::options().append(true).open(state::path("starts"));
    // A read-only view of the node cannot count, but must still work.
    let _ = starts.and_then(|mut file| file.write_all(b"."));
    thread::sleep(Duration::from_millis(
        State::read()?.get("start_ms").unwrap_or(0),
    ));
    if module_version()? != own_version()? {
        return Err(LIB_RM_VERSION_MISMATCH);
    }
    let client = fs::File::open(state::path("clients")).or(Err(UNKNOWN))?;
    client.lock_shared().or(Err(UNKNOWN))?;
    *CLIENT.lock().or(Err(UNKNOWN))? = Some(client);
    USERS.fetch_add(1, Ordering::SeqCst);
    Ok(())
}

/// Whether another process has NVML started.
pub(crate) fn has_other_clients() -> Result<bool> {
    let client = CLIENT.lock().or(Err(UNKNOWN))?;
    let client = client.as_ref().ok_or(UNINITIALIZED)?;
    let is_alone = client.try_lock().is_ok();
    client.lock_shared().or(Err(UNKNOWN)).and(Ok(!is_alone))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlInit_v2() -> Code {
    start().err().unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlInitWithFlags(_flags: u32) -> Code {
    nvmlInit_v2()
}

#[unsafe(no_mangle)]
extern "C" fn nvmlShutdown() -> Code {
    let users = USERS.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |users| {
        users.checked_sub(1)
    });
    if let (Ok(1), Ok(mut client)) = (users, CLIENT.lock()) {
        *client = None;
    }
    users.map_or(UNINITIALIZED, |_| 0)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlSystemGetDriverVersion(out: Buffer<u8>, size: u32) -> Code {
    call(|_| out.text(size, &module_version()?))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlSystemGetNVMLVersion(out: Buffer<u8>, size: u32) -> Code {
    call(|state| {
        out.text(
            size,
            &format!("{}.{}", state.get::<u32>("cuda")? / 1000, own_version()?),
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlSystemGetCudaDriverVersion(out: Out<i32>) -> Code {
    call(|state| put(out, state.get("cuda")?))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlSystemGetCudaDriverVersion_v2(out: Out<i32>) -> Code {
    // SAFETY: the name ends in NUL.
    if unsafe { dlopen(c"libcuda.so.1".as_ptr(), RTLD_LAZY) }.is_null() {
        return LIBRARY_NOT_FOUND;
    }
    nvmlSystemGetCudaDriverVersion(out)
}
