//! The few calls of CUDA's driver API that the checks need. They run in a process that ends soon
//! after, so only memory is ever given back.
#![expect(unsafe_code, reason = "this is CUDA's C interface")]

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use libloading::Library;

use crate::child::Stop;

pub(crate) type Result<T> = std::result::Result<T, Stop>;
type Handle = *mut c_void;

pub(crate) const THREADS: u32 = 256;
pub(crate) const WORD: usize = size_of::<u64>();
const OUT_OF_MEMORY: c_int = 2;
const DEVICE_UNAVAILABLE: c_int = 46;
const PEER_ACCESS_ALREADY_ENABLED: c_int = 704;

#[derive(Clone, Copy)]
pub(crate) enum Attribute {
    Multiprocessors = 16,
    /// Its memory is the host's.
    IsIntegrated = 18,
    /// 0 admits any number of processes.
    ComputeMode = 20,
    Major = 75,
    Minor = 76,
}

/// Gives the function's status.
macro_rules! status {
    ($cuda:expr, $name:ident($($value:expr => $type:ty),*)) => {{
        let name = stringify!($name);
        // SAFETY: the types are those of cuda.h. Each pointer is to a value or a slice of the size
        // that the call is given, or to a string with its NUL, and no call keeps one.
        let function = unsafe { $cuda.0.get::<extern "C" fn($($type),*) -> c_int>(name.as_bytes()) };
        function.map_err(|_| Stop::Failed(format!("libcuda has no {name}")))?($($value),*)
    }};
}

macro_rules! call {
    ($cuda:expr, $name:ident $arguments:tt) => {
        $cuda.check(stringify!($name), status!($cuda, $name $arguments))
    };
}

#[derive(Clone, Copy)]
pub(crate) struct Cuda(&'static Library);

/// A GPU or a MIG device, with its context.
#[derive(Clone, Copy)]
pub(crate) struct Device {
    cuda: Cuda,
    number: c_int,
    context: Handle,
}

#[derive(Clone, Copy)]
pub(crate) struct Kernel(Handle);

/// Words in a device's memory.
pub(crate) struct Buffer {
    device: Device,
    pub(crate) address: u64,
    pub(crate) words: usize,
}

impl Cuda {
    /// `libcuda` loads its `companions` by name, which finds those that are loaded already. The
    /// loader's own search would miss them in a pod, or in a driver container's root.
    pub(crate) fn start(library: &Path, companions: &[PathBuf]) -> Result<Self> {
        // SAFETY: these are the driver's own libraries, in a process that does nothing else. CUDA
        // starts threads, so none is ever unloaded.
        let load = |path: &Path| unsafe { Library::new(path) }.map(|it| &*Box::leak(Box::new(it)));
        companions.iter().for_each(|path| drop(load(path)));
        let cuda = Self(load(library).map_err(|error| Stop::Failed(error.to_string()))?);
        call!(cuda, cuInit(0 => c_uint)).and(Ok(cuda))
    }

    fn check(self, function: &str, status: c_int) -> Result<()> {
        let mut name = null();
        match status {
            0 => return Ok(()),
            _ => {
                _ = status!(self, cuGetErrorName(status => c_int, &raw mut name => *mut *const c_char))
            }
        }
        // SAFETY: unless it is null, CUDA has pointed it at one of its constant strings.
        let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }.to_string_lossy());
        Err(Stop::Failed(format!(
            "{function} fails with {} ({status})",
            name.unwrap_or("an unknown error".into())
        )))
    }

    /// In the order of `CUDA_VISIBLE_DEVICES`.
    pub(crate) fn device(self, place: usize) -> Result<Device> {
        let (mut number, mut context) = (0, null_mut());
        call!(self, cuDeviceGet(&raw mut number => *mut c_int, place.try_into().unwrap_or(-1) => c_int))?;
        let status = status!(self, cuDevicePrimaryCtxRetain(&raw mut context => *mut Handle, number => c_int));
        let device = Device {
            cuda: self,
            number,
            context,
        };
        match status == DEVICE_UNAVAILABLE && device.attribute(Attribute::ComputeMode)? != 0 {
            true => Err(Stop::Taken),
            false => self
                .check("cuDevicePrimaryCtxRetain", status)
                .and(Ok(device)),
        }
    }
}

impl Device {
    /// Makes it the device that the next calls are for.
    fn enter(self) -> Result<Cuda> {
        call!(self.cuda, cuCtxSetCurrent(self.context => Handle)).and(Ok(self.cuda))
    }

    pub(crate) fn attribute(self, which: Attribute) -> Result<u32> {
        let mut value = 0;
        call!(self.cuda, cuDeviceGetAttribute(&raw mut value => *mut c_int, which as c_int => c_int, self.number => c_int))?;
        Ok(value.unsigned_abs())
    }

    pub(crate) fn kernels<const N: usize>(
        self,
        ptx: &str,
        names: [&CStr; N],
    ) -> Result<[Kernel; N]> {
        let (cuda, mut module) = (self.enter()?, null_mut());
        let ptx = CString::new(ptx).unwrap_or_default();
        call!(cuda, cuModuleLoadData(&raw mut module => *mut Handle, ptx.as_ptr() => *const c_char))?;
        let mut kernels = [Kernel(null_mut()); N];
        for (Kernel(function), name) in kernels.iter_mut().zip(names) {
            call!(cuda, cuModuleGetFunction(function => *mut Handle, module => Handle, name.as_ptr() => *const c_char))?;
        }
        Ok(kernels)
    }

    /// Does not wait for the kernel, which must have `N` parameters.
    pub(crate) fn launch<const N: usize>(
        self,
        kernel: Kernel,
        blocks: u32,
        mut parameters: [u64; N],
    ) -> Result<()> {
        let cuda = self.enter()?;
        let mut pointers: [Handle; N] = parameters
            .each_mut()
            .map(|it| std::ptr::from_mut(it).cast());
        call!(cuda, cuLaunchKernel(
            kernel.0 => Handle,
            blocks => c_uint, 1 => c_uint, 1 => c_uint,
            THREADS => c_uint, 1 => c_uint, 1 => c_uint,
            0 => c_uint, null_mut() => Handle,
            pointers.as_mut_ptr() => *mut Handle, null_mut() => *mut Handle
        ))
    }

    pub(crate) fn wait(self) -> Result<()> {
        let cuda = self.enter()?;
        call!(cuda, cuCtxSynchronize())
    }

    pub(crate) fn free_words(self) -> Result<usize> {
        let (cuda, mut free, mut total) = (self.enter()?, 0, 0);
        call!(cuda, cuMemGetInfo_v2(&raw mut free => *mut usize, &raw mut total => *mut usize))?;
        Ok(free / WORD)
    }

    /// `None` if there is no room.
    pub(crate) fn try_buffer(self, words: usize) -> Result<Option<Buffer>> {
        let (cuda, mut address) = (self.enter()?, 0);
        match status!(cuda, cuMemAlloc_v2(&raw mut address => *mut u64, words * WORD => usize)) {
            OUT_OF_MEMORY => Ok(None),
            status => cuda.check("cuMemAlloc", status).map(|()| {
                Some(Buffer {
                    device: self,
                    address,
                    words,
                })
            }),
        }
    }

    pub(crate) fn buffer(self, words: usize) -> Result<Buffer> {
        self.try_buffer(words)?
            .ok_or_else(|| Stop::Failed("it has no free memory".into()))
    }

    pub(crate) fn buffer_of(self, words: &[u64]) -> Result<Buffer> {
        let buffer = self.buffer(words.len())?;
        buffer.write(words).and(Ok(buffer))
    }

    /// Words in the host's memory that a device can copy at full speed.
    pub(crate) fn pinned(self, words: usize) -> Result<&'static mut [u64]> {
        let (cuda, mut start) = (self.enter()?, null_mut());
        call!(cuda, cuMemAllocHost_v2(&raw mut start => *mut *mut u64, words * WORD => usize))?;
        // SAFETY: CUDA has allocated so many words, aligned to a page, and they are never freed.
        Ok(unsafe {
            start.write_bytes(0, words);
            std::slice::from_raw_parts_mut(start, words)
        })
    }

    /// Tells whether it can write to the other's memory directly.
    pub(crate) fn reach(self, other: Self) -> Result<bool> {
        let (cuda, mut can) = (self.enter()?, 0);
        call!(cuda, cuDeviceCanAccessPeer(&raw mut can => *mut c_int, self.number => c_int, other.number => c_int))?;
        if can == 0 {
            return Ok(false);
        }
        match status!(cuda, cuCtxEnablePeerAccess(other.context => Handle, 0 => c_uint)) {
            PEER_ACCESS_ALREADY_ENABLED => Ok(true),
            status => cuda.check("cuCtxEnablePeerAccess", status).and(Ok(true)),
        }
    }

    /// In seconds by the device's clock, which a busy host does not stretch.
    pub(crate) fn time(self, work: impl FnOnce() -> Result<()>) -> Result<f64> {
        let mark = || {
            let (cuda, mut event) = (self.enter()?, null_mut());
            call!(cuda, cuEventCreate(&raw mut event => *mut Handle, 0 => c_uint))?;
            call!(cuda, cuEventRecord(event => Handle, null_mut() => Handle)).and(Ok(event))
        };
        let (start, (), end, mut milliseconds) = (mark()?, work()?, mark()?, 0.0);
        call!(self.cuda, cuEventSynchronize(end => Handle))?;
        call!(self.cuda, cuEventElapsedTime(&raw mut milliseconds => *mut f32, start => Handle, end => Handle))?;
        Ok(f64::from(milliseconds) / 1000.0)
    }
}

/// Each copy is of as many words as both ends have.
impl Buffer {
    pub(crate) fn write(&self, from: &[u64]) -> Result<()> {
        let (cuda, bytes) = (self.device.enter()?, WORD * self.words.min(from.len()));
        call!(cuda, cuMemcpyHtoD_v2(self.address => u64, from.as_ptr() => *const u64, bytes => usize))
    }

    pub(crate) fn read(&self, into: &mut [u64]) -> Result<()> {
        let (cuda, bytes) = (self.device.enter()?, WORD * self.words.min(into.len()));
        call!(cuda, cuMemcpyDtoH_v2(into.as_mut_ptr() => *mut u64, self.address => u64, bytes => usize))
    }

    pub(crate) fn send(&self, to: &Self) -> Result<()> {
        let (cuda, bytes) = (self.device.enter()?, WORD * self.words.min(to.words));
        call!(cuda, cuMemcpyPeer(
            to.address => u64, to.device.context => Handle,
            self.address => u64, self.device.context => Handle, bytes => usize
        ))
    }

    fn free(&self) -> Result<()> {
        let cuda = self.device.enter()?;
        call!(cuda, cuMemFree_v2(self.address => u64))
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // Whatever has broken the context shows in the next call too.
        let _ = self.free();
    }
}
