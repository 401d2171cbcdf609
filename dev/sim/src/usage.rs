//! What runs on a GPU.

/// The lists of NVML in which a process appears.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Work {
    Compute,
    Graphics,
    Both,
    /// An MPS client. It is in the compute list too, and has no utilisation of its own.
    Mps,
}

/// NVML lists it while its pid exists in the caller's /proc, as newer drivers do.
#[derive(Clone, Debug, PartialEq)]
pub struct GpuProcess {
    pub pid: u32,
    pub work: Work,
    /// `None` where the driver cannot tell.
    pub memory_mib: Option<u64>,
    pub utilization_percent: u32,
    /// The place of its MIG device in the GPU's list.
    pub mig: Option<usize>,
    /// It is listed even so, as older drivers list a pid of the host to a container.
    pub is_foreign: bool,
}

/// What a call for a GPU's processes does, while every other call answers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProcessList {
    Given,
    Fails,
    Hangs,
}

impl GpuProcess {
    pub fn new(pid: u32, memory_mib: u64, utilization_percent: u32) -> Self {
        Self {
            pid,
            work: Work::Compute,
            memory_mib: Some(memory_mib),
            utilization_percent,
            mig: None,
            is_foreign: false,
        }
    }
}
