//! What a GPU tells of its condition.

/// NVML's numbers for a GPU's place in an NVLink fabric.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fabric {
    None = 0,
    /// It waits for the fabric manager.
    Joining = 2,
    Joined = 3,
}

/// The default is a sound GPU at rest.
#[derive(Clone, Debug, PartialEq)]
pub struct Sensors {
    /// Without it NVML answers "not supported" for all but the memory in use.
    pub supported: bool,
    pub celsius: u32,
    pub limit_celsius: u32,
    pub milliwatts: u32,
    /// A reset turns it back.
    pub millijoules: u64,
    pub utilization_percent: u32,
    pub memory_used_mib: u64,
    pub thermal_slowdown: bool,
    pub corrected_ecc_errors: u64,
    pub uncorrected_ecc_errors: u64,
    pub remap_pending: bool,
    pub remap_failed: bool,
    pub fabric: Fabric,
}

impl Default for Sensors {
    fn default() -> Self {
        Self {
            supported: true,
            celsius: 34,
            limit_celsius: 89,
            milliwatts: 61_500,
            millijoules: 5_000_000_000,
            utilization_percent: 0,
            memory_used_mib: 0,
            thermal_slowdown: false,
            corrected_ecc_errors: 0,
            uncorrected_ecc_errors: 0,
            remap_pending: false,
            remap_failed: false,
            fabric: Fabric::None,
        }
    }
}
