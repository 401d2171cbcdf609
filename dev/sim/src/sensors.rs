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
    /// Besides that of the GPU's processes.
    pub memory_used_mib: u64,
    pub memory_reserved_mib: u64,
    pub memory_activity_percent: u32,
    pub memory_celsius: u32,
    pub sm_clock_mhz: u32,
    pub memory_clock_mhz: u32,
    pub encoder_percent: u32,
    pub decoder_percent: u32,
    pub memory_limit_celsius: u32,
    pub pcie_generation: u32,
    pub pcie_width: u32,
    pub pcie_max_width: u32,
    /// It is passed through to a virtual machine.
    pub is_virtual: bool,
    pub pcie_replays: u32,
    /// On its first link.
    pub nvlink_errors: u64,
    pub nvlink_recoveries: u64,
    pub is_sram_worn: bool,
    /// As in `nvmlDeviceGpuRecoveryAction_t`.
    pub recovery_action: u32,
    /// After correctable errors, and after uncorrectable ones.
    pub remapped_rows: [u32; 2],
    /// In each direction. It needs NVLinks.
    pub nvlink_kib_per_second: u64,
    /// By GPM's metric id. It needs compute capability 9. A MIG GPU instance reports the value plus its id.
    pub gpm: Vec<(u32, f64)>,
    pub thermal_slowdown: bool,
    pub corrected_ecc_errors: u64,
    pub uncorrected_ecc_errors: u64,
    pub remap_pending: bool,
    pub remap_failed: bool,
    pub fabric: Fabric,
    /// In a fabric that spans nodes, the cluster's UUID and the clique's id. Otherwise both are 0.
    pub clique: (u128, u32),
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
            memory_reserved_mib: 0,
            memory_activity_percent: 0,
            memory_celsius: 41,
            sm_clock_mhz: 210,
            memory_clock_mhz: 1512,
            encoder_percent: 0,
            decoder_percent: 0,
            memory_limit_celsius: 95,
            pcie_generation: 4,
            pcie_width: 16,
            pcie_max_width: 16,
            is_virtual: false,
            pcie_replays: 0,
            nvlink_errors: 0,
            nvlink_recoveries: 0,
            is_sram_worn: false,
            recovery_action: 0,
            remapped_rows: [0; 2],
            nvlink_kib_per_second: 0,
            gpm: [1, 2, 3, 5, 10, 11, 12, 13, 20, 21]
                .map(|id| (id, 0.0))
                .into(),
            thermal_slowdown: false,
            corrected_ecc_errors: 0,
            uncorrected_ecc_errors: 0,
            remap_pending: false,
            remap_failed: false,
            fabric: Fabric::None,
            clique: (0, 0),
        }
    }
}
