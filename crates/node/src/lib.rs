//! What the node tells of its GPUs without NVML: the kernel's files, device nodes and stored faults.

pub mod devices;
pub mod extras;
pub mod faults;
pub mod fingerprint;
pub mod kernel;
pub mod lookup;
pub mod recent;
pub mod storage;
