//! Sets who may use a GPU, and how much of its memory. Both need root.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use gpukit_model::{Remedy, Result};
use nvml_wrapper::enum_wrappers::device::ComputeMode;
use nvml_wrapper::error::NvmlError;
use serde::{Deserialize, Serialize};

use crate::calls;
use crate::errors::refusal;
use crate::protocol::Request;
use crate::session::Session;

/// `NVML_COMPUTEMODE_EXCLUSIVE_PROCESS`
pub const EXCLUSIVE_PROCESS: u32 = 3;

/// Gives a GPU's compute mode, as NVML numbers it, and then sets `new`.
#[derive(Serialize, Deserialize)]
pub struct SwapComputeMode {
    pub uuid: String,
    pub new: Option<u32>,
}

impl Request for SwapComputeMode {
    type Reply = u32;

    fn answer(self, session: &Session) -> Result<u32> {
        let mut gpu = session.gpu(&self.uuid)?;
        let mut swap = || {
            let old = gpu.compute_mode()?.as_c();
            if let Some(new) = self.new.filter(|new| *new != old) {
                gpu.set_compute_mode(ComputeMode::try_from(new)?)?;
            }
            Ok(old)
        };
        swap().map_err(|error| refusal("set the compute mode", &error))
    }
}

#[derive(Serialize, Deserialize)]
pub struct LimitMemory {
    pub uuid: String,
    /// The full path of its directory.
    pub cgroup: PathBuf,
    pub request_mib: u64,
    pub limit_mib: Option<u64>,
}

impl Request for LimitMemory {
    type Reply = ();

    fn answer(self, session: &Session) -> Result<()> {
        let gpu = session.gpu(&self.uuid)?;
        let cgroup =
            CString::new(self.cgroup.as_os_str().as_bytes()).remedy("rename the cgroup")?;
        let bytes = |mib: u64| mib.saturating_mul(1 << 20);
        let limits = [
            bytes(self.request_mib),
            self.limit_mib.map_or(u64::MAX, bytes),
        ];
        calls::limit_memory(session.library(), &gpu, &cgroup, limits).map_err(|error| {
            let problem = refusal(&format!("limit {}", self.cgroup.display()), &error);
            match error {
                NvmlError::NotFound => problem
                    .with_remedy("add +dmem to cgroup.subtree_control of each cgroup above it"),
                _ => problem,
            }
        })
    }
}
