//! Asks `libcuda` about a GPU of which NVML knows next to nothing, as under Jetson's `nvgpu`.
#![expect(unsafe_code, reason = "this is CUDA's C interface")]

use std::ffi::{CStr, c_int, c_uint};

use gpukit_model::{Result, Version};
use serde::{Deserialize, Serialize};

use super::gpus::cuda_version;
use crate::protocol::Request;
use crate::session::Session;

const COMPUTE_CAPABILITY: [c_int; 2] = [75, 76];

/// The worker must have been started on `libcuda`. It makes no context.
#[derive(Serialize, Deserialize)]
pub struct DescribeByCuda;

/// CUDA's first GPU. What CUDA does not tell is `None`.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct CudaGpu {
    pub cuda_version: Option<Version>,
    pub name: Option<String>,
    /// Without `GPU-`.
    pub uuid: Option<String>,
    pub compute_capability: Option<Version>,
    /// Why CUDA has not opened the GPU.
    pub failure: Option<String>,
}

macro_rules! call {
    ($library:expr, $name:ident($($value:expr => $type:ty),*)) => {{
        let name = stringify!($name).as_bytes();
        // SAFETY: the types are those of cuda.h. Each pointer is to a value or a buffer of the size
        // that the call writes, and no call keeps one.
        let function = unsafe { $library.get::<extern "C" fn($($type),*) -> c_int>(name) };
        match function.map(|function| function($($value),*)) {
            Ok(0) => Ok(()),
            Ok(code) => Err(format!("{} fails with error {code}", stringify!($name))),
            Err(error) => Err(error.to_string()),
        }
    }};
}

impl Request for DescribeByCuda {
    type Reply = CudaGpu;

    fn answer(self, session: &Session) -> Result<CudaGpu> {
        let cuda = session.load("reinstall JetPack's driver")?;
        let (mut version, mut device) = (0, 0);
        let mut gpu = CudaGpu {
            cuda_version: call!(cuda, cuDriverGetVersion(&raw mut version => *mut c_int))
                .ok()
                .and_then(|()| cuda_version(version)),
            ..CudaGpu::default()
        };
        let opened = call!(cuda, cuInit(0 => c_uint))
            .and_then(|()| call!(cuda, cuDeviceGet(&raw mut device => *mut c_int, 0 => c_int)));
        gpu.failure = opened.err();
        if gpu.failure.is_some() {
            return Ok(gpu);
        }
        let (mut name, mut uuid) = ([0; 256], [0; 16]);
        gpu.name = call!(cuda, cuDeviceGetName(name.as_mut_ptr() => *mut u8, 255 => c_int, device => c_int)).ok()
            .and_then(|()| Some(CStr::from_bytes_until_nul(&name).ok()?.to_string_lossy().into()));
        gpu.uuid = call!(cuda, cuDeviceGetUuid(uuid.as_mut_ptr() => *mut u8, device => c_int))
            .ok()
            .map(|()| {
                let digits = format!("{:032x}", u128::from_be_bytes(uuid));
                [0..8, 8..12, 12..16, 16..20, 20..32]
                    .map(|part| &digits[part])
                    .join("-")
            });
        let [major, minor] = COMPUTE_CAPABILITY.map(|attribute| {
            let mut value = 0;
            call!(cuda, cuDeviceGetAttribute(&raw mut value => *mut c_int, attribute => c_int, device => c_int)).ok()?;
            u32::try_from(value).ok()
        });
        gpu.compute_capability =
            (major.zip(minor)).map(|(major, minor)| Version::major_minor(major, minor));
        Ok(gpu)
    }
}
