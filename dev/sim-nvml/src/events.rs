//! Event sets. The simulator appends a line of `GPU XID GI CI` to a file for each event.

use std::ffi::{CString, c_char, c_int, c_short, c_ulong};
use std::fs::{self, File};
use std::io::Read;
use std::os::fd::{AsRawFd, FromRawFd};
use std::time::{Duration, Instant};

use crate::abi::*;
use crate::state::{self, Handle, POLL, call};

const XID_ERROR: u64 = 0x8;
/// Single-bit and double-bit ECC errors, and XIDs. Only XIDs are ever raised.
const SUPPORTED: u64 = 0x1 | 0x2 | XID_ERROR;

const IN_MODIFY: u32 = 0x2;
const IN_CLOEXEC: c_int = 0x8_0000;
const POLLIN: c_short = 0x1;

#[repr(C)]
struct PollFd(c_int, c_short, c_short);

unsafe extern "C" {
    safe fn inotify_init1(flags: c_int) -> c_int;
    fn inotify_add_watch(fd: c_int, path: *const c_char, mask: u32) -> c_int;
    fn poll(fds: *mut PollFd, count: c_ulong, timeout_ms: c_int) -> c_int;
}

/// Wakes a waiter when the file grows, so that waiting costs as little as with the real NVML.
struct Watch(File);

impl Watch {
    /// `None` when the user's few inotify instances are used up.
    fn new() -> Option<Self> {
        let path = CString::new(state::path("events").to_str()?).ok()?;
        let fd = Some(inotify_init1(IN_CLOEXEC)).filter(|fd| *fd >= 0)?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        let watch = Self(unsafe { File::from_raw_fd(fd) });
        // SAFETY: `path` ends in NUL and outlives the call.
        (unsafe { inotify_add_watch(fd, path.as_ptr(), IN_MODIFY) } >= 0).then_some(watch)
    }

    fn wait(&mut self, longest: Duration) {
        let timeout_ms = c_int::try_from(longest.as_millis() + 1).unwrap_or(c_int::MAX);
        // SAFETY: the pointer is to the one entry that the count promises.
        if unsafe { poll(&mut PollFd(self.0.as_raw_fd(), POLLIN, 0), 1, timeout_ms) } > 0 {
            let _ = self.0.read(&mut [0; 4096]);
        }
    }
}

struct EventSet {
    watch: Option<Watch>,
    seen: usize,
    gpus: Vec<Handle>,
    is_spoilt: bool,
}

#[repr(C)]
struct Event {
    gpu: Handle,
    kind: u64,
    xid: u64,
    gi: u32,
    ci: u32,
}

fn raised() -> Vec<Event> {
    let parse = |line: &str| {
        let mut numbers = line.split(' ').map(str::parse::<u32>);
        let mut next = || numbers.next()?.ok();
        let gpu = Handle::new(next()?, None, None);
        Some(Event {
            gpu,
            kind: XID_ERROR,
            xid: next()?.into(),
            gi: next()?,
            ci: next()?,
        })
    };
    fs::read_to_string(state::path("events"))
        .unwrap_or_default()
        .lines()
        .map_while(parse)
        .collect()
}

#[unsafe(no_mangle)]
extern "C" fn nvmlEventSetCreate(out: Out<Box<EventSet>>) -> Code {
    call(|_| {
        put(
            out,
            Box::new(EventSet {
                watch: Watch::new(),
                seen: raised().len(),
                gpus: Vec::new(),
                is_spoilt: false,
            }),
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlEventSetFree(set: Option<Box<EventSet>>) -> Code {
    set.map_or(INVALID_ARGUMENT, |_| 0)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetSupportedEventTypes(gpu: Handle, out: Out<u64>) -> Code {
    call(|state| state.check(gpu).and_then(|_| put(out, SUPPORTED)))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceRegisterEvents(
    gpu: Handle,
    kinds: u64,
    set: Option<&mut EventSet>,
) -> Code {
    call(|state| {
        let (gpu, set) = (state.check(gpu)?, set.ok_or(INVALID_ARGUMENT)?);
        if kinds & !SUPPORTED != 0 || gpu != gpu.gpu() {
            return Err(NOT_SUPPORTED);
        }
        if state.of(gpu, "spoils_events")? {
            set.is_spoilt = true;
            return Err(UNKNOWN);
        }
        set.gpus.extend((kinds & XID_ERROR != 0).then_some(gpu));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlEventSetWait_v2(
    set: Option<&mut EventSet>,
    out: Out<Event>,
    timeout_ms: u32,
) -> Code {
    let deadline = Instant::now() + Duration::from_millis(timeout_ms.into());
    call(|_| {
        let set = set.ok_or(INVALID_ARGUMENT)?;
        if set.is_spoilt {
            return Err(UNKNOWN);
        }
        loop {
            for event in raised().into_iter().skip(set.seen) {
                set.seen += 1;
                if set.gpus.contains(&event.gpu) {
                    return put(out, event);
                }
            }
            if Instant::now() >= deadline {
                return Err(TIMEOUT);
            }
            match &mut set.watch {
                Some(watch) => watch.wait(deadline.saturating_duration_since(Instant::now())),
                None => std::thread::sleep(POLL),
            }
        }
    })
}
