//! A program that runs in a container and reports what it can open and load.
//!
//! Each argument is a library to load, or the `MAJOR:MINOR` of a device to make a node for.
//! Each line of output is a record of tab-separated fields:
//!
//! ```text
//! node     PATH    ERRNO   of open(), 0 on success
//! device   NUMBER  ERRNO   likewise; absent if mknod() is not permitted
//! library  NAME    PATH    IDENTITY
//! missing  NAME    the loader's message
//! env      NAME=VALUE
//! ```
//!
//! It uses only calls that glibc and musl both have, and not Rust's standard library, so that
//! one executable runs under either loader.
#![cfg_attr(panic = "abort", no_std, no_main)]
#![allow(unsafe_code, reason = "all of it is calls to the C library")]

use core::ffi::{CStr, c_char, c_int, c_void};
use core::ptr;

/// The leading fields of `glob_t`, and room for the rest.
#[repr(C)]
struct Glob {
    count: usize,
    paths: *const *const c_char,
    rest: [usize; 16],
}

/// The leading fields of `struct link_map`.
#[repr(C)]
struct LinkMap {
    address: usize,
    name: *const c_char,
}

#[link(name = "c")]
#[link(name = "dl")]
unsafe extern "C" {
    safe fn __errno_location() -> *mut c_int;
    safe fn close(fd: c_int) -> c_int;
    safe fn dlerror() -> *const c_char;
    fn dlinfo(library: *mut c_void, request: c_int, map: *mut *const LinkMap) -> c_int;
    fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char)
    -> Option<extern "C" fn() -> *const c_char>;
    fn glob(pattern: *const c_char, flags: c_int, on_error: usize, found: *mut Glob) -> c_int;
    fn mknod(path: *const c_char, mode: u32, device: u64) -> c_int;
    fn open(path: *const c_char, flags: c_int, ...) -> c_int;
    fn printf(format: *const c_char, ...) -> c_int;
    fn realpath(path: *const c_char, resolved: *mut c_char) -> *const c_char;
    fn unlink(path: *const c_char) -> c_int;
}

const O_RDONLY: c_int = 0;
const O_RDWR: c_int = 2;
const EISDIR: c_int = 21;
const RTLD_LAZY: c_int = 1;
const RTLD_DI_LINKMAP: c_int = 2;
const CHARACTER_DEVICE: u32 = 0o020_600;

fn open_errno(path: &CStr, flags: c_int) -> c_int {
    // SAFETY: `path` ends in NUL, and errno's location is valid for the life of the thread.
    unsafe {
        match open(path.as_ptr(), flags) {
            -1 => *__errno_location(),
            fd => close(fd),
        }
    }
}

fn report_nodes(pattern: &CStr, flags: c_int) {
    let mut found = Glob {
        count: 0,
        paths: ptr::null(),
        rest: [0; 16],
    };
    // SAFETY: `Glob` is larger than either library's `glob_t`; on success it holds `count` strings.
    unsafe {
        if glob(pattern.as_ptr(), 0, 0, &raw mut found) != 0 {
            return;
        }
        for &path in core::slice::from_raw_parts(found.paths, found.count) {
            let errno = open_errno(CStr::from_ptr(path), flags);
            if errno != EISDIR {
                printf(c"node\t%s\t%d\n".as_ptr(), path, errno);
            }
        }
    }
}

fn report_device(major: u32, minor: u32) {
    let path = c"/dev/.probe";
    let number = u64::from(major) << 8 | u64::from(minor & 0xff) | u64::from(minor >> 8) << 20;
    // SAFETY: the strings end in NUL, and the arguments match the format.
    unsafe {
        if mknod(path.as_ptr(), CHARACTER_DEVICE, number) == 0 {
            printf(
                c"device\t%u:%u\t%d\n".as_ptr(),
                major,
                minor,
                open_errno(path, O_RDONLY),
            );
            unlink(path.as_ptr());
        }
    }
}

fn report_library(name: &CStr) {
    // SAFETY: `dlinfo` cannot fail on an open library, whose file exists for `realpath`. Only the
    // simulator's libraries define the identity function, which returns a static string.
    unsafe {
        let library = dlopen(name.as_ptr(), RTLD_LAZY);
        if library.is_null() {
            printf(c"missing\t%s\t%s\n".as_ptr(), name.as_ptr(), dlerror());
            return;
        }
        let mut map = ptr::null();
        dlinfo(library, RTLD_DI_LINKMAP, &raw mut map);
        let path = realpath((*map).name, ptr::null_mut());
        let identity =
            dlsym(library, c"gpukit_sim_identity".as_ptr()).map_or(c"".as_ptr(), |f| f());
        printf(
            c"library\t%s\t%s\t%s\n".as_ptr(),
            name.as_ptr(),
            path,
            identity,
        );
    }
}

fn device_number(argument: &CStr) -> Option<(u32, u32)> {
    let (major, minor) = argument.to_str().ok()?.split_once(':')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}

/// # Safety
/// `list` points to strings that last for ever, followed by a null pointer.
unsafe fn strings(list: *const *const c_char) -> impl Iterator<Item = &'static CStr> {
    // SAFETY: the walk stops at the null pointer.
    (0..).map_while(move |i| unsafe { (*list.add(i)).as_ref().map(|text| CStr::from_ptr(text)) })
}

/// # Safety
/// Only the C library's start-up code may call this.
#[cfg_attr(panic = "abort", unsafe(no_mangle))]
pub unsafe extern "C" fn main(
    _: c_int,
    argv: *const *const c_char,
    envp: *const *const c_char,
) -> c_int {
    report_nodes(c"/dev/nvidia*", O_RDWR);
    // Capability nodes are opened for reading only.
    report_nodes(c"/dev/nvidia*/*", O_RDONLY);
    report_nodes(c"/dev/dri/*", O_RDWR);
    for pattern in [
        c"/dev/dxg",
        c"/dev/nvmap",
        c"/dev/nvhost-*",
        c"/dev/nvgpu/*/*",
    ] {
        report_nodes(pattern, O_RDWR);
    }
    for minor in 0..32 {
        report_device(195, minor);
    }
    // SAFETY: the kernel lays out both lists as `strings` requires.
    let (arguments, environment) = unsafe { (strings(argv), strings(envp)) };
    for argument in arguments.skip(1) {
        match device_number(argument) {
            Some((major, minor)) => report_device(major, minor),
            None => report_library(argument),
        }
    }
    for variable in environment {
        // SAFETY: the argument matches the format.
        unsafe { printf(c"env\t%s\n".as_ptr(), variable.as_ptr()) };
    }
    0
}

#[cfg(panic = "abort")]
mod without_std {
    unsafe extern "C" {
        safe fn abort() -> !;
    }

    #[panic_handler]
    fn on_panic(_: &core::panic::PanicInfo) -> ! {
        abort()
    }

    /// The prebuilt `core` refers to this, though nothing unwinds.
    #[unsafe(no_mangle)]
    extern "C" fn rust_eh_personality() {}
}
