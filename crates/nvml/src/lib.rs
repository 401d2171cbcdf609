//! Every NVML call, and the worker process that makes them.
//!
//! A call can hang in the driver for ever, and a process that has started NVML keeps the driver in
//! use. So only a [`Worker`] loads the library: a child process that answers [`Request`]s, and is
//! killed when it misses a deadline. The few questions to `libdxcore` and `libcuda` that discovery has
//! go the same way.
//!
//! To add an operation, implement [`Request`] in a file under `requests/`, and add one line to
//! `HANDLERS` in `serve.rs`.

mod calls;
mod errors;
mod instances;
mod protocol;
mod requests;
mod serve;
mod session;
mod worker;

pub use calls::Memory;
pub use protocol::Request;
pub use requests::counters::{Activity, Counters, ReadCounters};
pub use requests::cuda::{CudaGpu, DescribeByCuda};
pub use requests::dxcore::ListDriverStores;
pub use requests::gpus::{GpuInfo, GpuList, ListGpus, ReadDriverVersion};
pub use requests::kernel::{KernelGpu, ListKernelGpus, kernel_gpus};
pub use requests::limits::{EXCLUSIVE_PROCESS, LimitMemory, SwapComputeMode};
pub use requests::mig::{
    ChangeMig, ComputeInstance, GpuInstance, MigGpu, MigMode, MigProfile, MigStep, ReadMig,
};
pub use requests::sensors::{Failure, PcieLink, ReadSensors, Reading};
pub use requests::topology::ReadTopology;
pub use requests::usage::{GpuProcess, ProcessKind, ReadUsage, Usage};
pub use requests::xids::{WatchXids, XidEvent};
pub use serve::{answer_parent, serve};
pub use worker::{DriverLibrary, WORKER_COMMAND, Worker, hung};
