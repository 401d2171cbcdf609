//! One CUDA kernel through the driver's API, which needs no CUDA toolkit.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::fs::File;
use std::process::ExitCode;
use std::ptr::null_mut;

use libloading::Library;
use rustix::io::Errno;

use crate::Result;

/// The exit status where the container has all that it should, but no driver is behind its nodes.
pub(crate) const NO_GPU: u8 = 3;
const PTX: &str = concat!(include_str!("square.ptx"), "\0");
const THREADS: u32 = 256;

type Handle = *mut c_void;

pub(crate) fn main() -> ExitCode {
    let (status, said) = attempt().unwrap_or_else(|error| (1, error.to_string()));
    println!("{said}");
    status.into()
}

#[expect(unsafe_code, reason = "loading a library runs its code")]
fn attempt() -> Result<(u8, String)> {
    // SAFETY: this is the driver's own library, in a process that does nothing else.
    let library = unsafe { Library::new("libcuda.so.1") }?;
    // CUDA starts threads, which would outlive their code.
    let library = Box::leak(Box::new(library));
    if let Err(error) = File::open("/dev/nvidiactl") {
        return match Errno::from_io_error(&error) {
            Some(Errno::NXIO | Errno::NODEV) => {
                Ok((NO_GPU, "libcuda loads, but no GPU answers".into()))
            }
            _ => Err(format!("cannot open /dev/nvidiactl: {error}").into()),
        };
    }
    match squares(library)?
        .into_iter()
        .eq((0..THREADS).map(|index| index * index))
    {
        true => Ok((0, "Ran, and its results are right".into())),
        false => Err("the kernel ran, but its results are wrong".into()),
    }
}

#[expect(unsafe_code, reason = "ten calls do not warrant a crate of bindings")]
fn squares(library: &Library) -> Result<[u32; THREADS as usize]> {
    macro_rules! call {
        ($name:ident($($value:expr => $type:ty),*)) => {{
            let name = stringify!($name);
            // SAFETY: the types are those of cuda.h. Each pointer is to a local of the right size,
            // or to a string with its NUL, and no call keeps one.
            let code = unsafe {
                library.get::<extern "C" fn($($type),*) -> c_int>(name.as_bytes())?($($value),*)
            };
            if code != 0 {
                return Err(format!("{name} fails with CUDA error {code}").into());
            }
        }};
    }
    let (mut device, mut memory, mut results) = (0, 0_u64, [0_u32; THREADS as usize]);
    let [mut context, mut module, mut function]: [Handle; 3] = [null_mut(); 3];
    let size = size_of_val(&results);
    call!(cuInit(0 => c_uint));
    call!(cuDeviceGet(&raw mut device => *mut c_int, 0 => c_int));
    call!(cuDevicePrimaryCtxRetain(&raw mut context => *mut Handle, device => c_int));
    call!(cuCtxSetCurrent(context => Handle));
    call!(cuModuleLoadData(&raw mut module => *mut Handle, PTX.as_ptr() => *const u8));
    call!(cuModuleGetFunction(
        &raw mut function => *mut Handle, module => Handle, c"square".as_ptr() => *const c_char
    ));
    call!(cuMemAlloc_v2(&raw mut memory => *mut u64, size => usize));
    let mut parameters: [Handle; 1] = [(&raw mut memory).cast()];
    call!(cuLaunchKernel(
        function => Handle,
        1 => c_uint, 1 => c_uint, 1 => c_uint,
        THREADS => c_uint, 1 => c_uint, 1 => c_uint,
        0 => c_uint, null_mut() => Handle,
        parameters.as_mut_ptr() => *mut Handle, null_mut() => *mut Handle
    ));
    call!(cuCtxSynchronize());
    call!(cuMemcpyDtoH_v2(results.as_mut_ptr() => *mut u32, memory => u64, size => usize));
    Ok(results)
}
