//! What one probe learns of one GPU. What a GPU or its driver does not tell is absent.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reading {
    pub pci_bus_id: String,
    pub(crate) failure: Option<Failure>,
    /// A return code of NVML that has no known meaning, such as one that a newer driver adds.
    pub(crate) unknown_error: Option<u32>,
    /// This process may not open the GPU, and so knows nothing of it.
    pub(crate) forbidden: bool,
    pub celsius: Option<u32>,
    /// The most that the GPU is meant to run at.
    pub limit_celsius: Option<u32>,
    pub milliwatts: Option<u32>,
    pub memory_used_bytes: Option<u64>,
    pub memory_total_bytes: Option<u64>,
    pub utilization_percent: Option<u32>,
    /// This and the next count from when the driver started the GPU.
    pub corrected_ecc_errors: Option<u64>,
    pub uncorrected_ecc_errors: Option<u64>,
    pub(crate) remap_pending: Option<bool>,
    pub(crate) remap_failed: Option<bool>,
    pub(crate) slowed_down: Option<bool>,
    pub persistent: Option<bool>,
    pub nvlinks_up: Option<u32>,
    pub(crate) fabric_ready: Option<bool>,
    /// Energy used since the GPU was started. Absent without persistence mode, where the count
    /// begins again whenever the GPU's last user leaves.
    pub(crate) millijoules: Option<u64>,
}

/// Why a GPU does not answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Failure {
    Lost,
    ResetRequired,
    NoPower,
    NoInterrupts,
}
