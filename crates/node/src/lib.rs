//! What the node tells of its GPUs without NVML: the kernel's files, device nodes, and the stored
//! faults, cordons and grants.

pub mod cordons;
pub mod devices;
pub mod extras;
pub mod faults;
pub mod fingerprint;
pub mod gpu_nodes;
pub mod grants;
pub mod kernel;
pub mod lookup;
pub mod pci;
pub mod platform;
pub mod rdma;
pub mod recent;
pub mod storage;
