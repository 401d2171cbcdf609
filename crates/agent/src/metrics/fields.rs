//! The DCGM fields that NVML alone can give, under DCGM's names and in its units.

use gpukit_nvml::{Activity, Counters, Reading, Usage};

const MIB: f64 = (1 << 20) as f64;
pub(super) const XID_ERRORS: &str = "DCGM_FI_DEV_XID_ERRORS";
/// The one field that is text, and so can only be a label.
pub(super) const DRIVER_VERSION: &str = "DCGM_FI_DRIVER_VERSION";

/// What is known of a GPU, or of one of its MIG GPU instances. Readings and counters are always
/// the whole GPU's.
pub(super) struct Sample<'a> {
    pub(super) reading: Option<&'a Reading>,
    pub(super) counters: Option<&'a Counters>,
    pub(super) usage: Option<&'a Usage>,
    pub(super) activity: Option<&'a Activity>,
    pub(super) xid: Option<u32>,
}

#[derive(Debug)]
pub(super) struct Field {
    pub(super) name: &'static str,
    pub(super) is_counter: bool,
    pub(super) is_default: bool,
    pub(super) help: &'static str,
    pub(super) value: fn(&Sample<'_>) -> Option<f64>,
}

const fn gauge(
    name: &'static str,
    help: &'static str,
    value: fn(&Sample<'_>) -> Option<f64>,
) -> Field {
    Field {
        name,
        is_counter: false,
        is_default: true,
        help,
        value,
    }
}

impl Field {
    const fn counter(self) -> Self {
        Self {
            is_counter: true,
            ..self
        }
    }

    /// It is served only if a counters file names it.
    const fn optional(self) -> Self {
        Self {
            is_default: false,
            ..self
        }
    }
}

fn mib(bytes: u64) -> f64 {
    (bytes >> 20) as f64
}

#[rustfmt::skip]
pub(super) const FIELDS: &[Field] = &[
    gauge("DCGM_FI_DEV_SM_CLOCK", "Clock of the multiprocessors, in MHz.", |s| Some(s.counters?.sm_clock_mhz?.into())),
    gauge("DCGM_FI_DEV_MEM_CLOCK", "Clock of the memory, in MHz.", |s| Some(s.counters?.memory_clock_mhz?.into())),
    gauge("DCGM_FI_DEV_MEMORY_TEMP", "Temperature of the memory, in degrees Celsius.", |s| Some(s.counters?.memory_celsius? as f64)),
    gauge("DCGM_FI_DEV_GPU_TEMP", "Temperature of the core, in degrees Celsius.", |s| Some(s.reading?.celsius?.into())),
    gauge("DCGM_FI_DEV_POWER_USAGE", "Power that the board draws, in watts.", |s| Some(f64::from(s.reading?.milliwatts?) / 1000.0)),
    gauge("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", "Energy used since the driver started the GPU, in millijoules.", |s| Some(s.counters?.millijoules? as f64)).counter(),
    gauge("DCGM_FI_DEV_PCIE_REPLAY_COUNTER", "Packets that PCIe had to send again.", |s| Some(s.counters?.pcie_replays?.into())).counter(),
    gauge("DCGM_FI_DEV_GPU_UTIL", "Percentage of time in which a kernel ran.", |s| Some(s.usage?.utilization_percent?.into())),
    gauge("DCGM_FI_DEV_MEM_COPY_UTIL", "Percentage of time in which memory was read or written.", |s| Some(s.usage?.memory_activity_percent?.into())),
    gauge("DCGM_FI_DEV_ENC_UTIL", "Percentage of time in which the video encoder worked.", |s| Some(s.counters?.encoder_percent?.into())),
    gauge("DCGM_FI_DEV_DEC_UTIL", "Percentage of time in which the video decoder worked.", |s| Some(s.counters?.decoder_percent?.into())),
    gauge(XID_ERRORS, "The latest XID that has not cleared, or 0.", |s| s.xid.map(Into::into)),
    gauge("DCGM_FI_DEV_FB_FREE", "Free memory, in MiB.", |s| Some(mib(s.usage?.memory?.free))),
    gauge("DCGM_FI_DEV_FB_USED", "Memory in use, in MiB.", |s| Some(mib(s.usage?.memory?.used))),
    gauge("DCGM_FI_DEV_FB_RESERVED", "Memory that the driver keeps for itself, in MiB.", |s| Some(mib(s.usage?.memory?.reserved?))),
    gauge("DCGM_FI_DEV_FB_TOTAL", "All memory, in MiB.", |s| Some(mib(s.usage?.memory?.total))).optional(),
    gauge("DCGM_FI_DEV_ECC_SBE_VOL_TOTAL", "Corrected memory errors since the driver started the GPU.", |s| Some(s.reading?.corrected_ecc_errors? as f64)).counter().optional(),
    gauge("DCGM_FI_DEV_ECC_DBE_VOL_TOTAL", "Uncorrected memory errors since the driver started the GPU.", |s| Some(s.reading?.uncorrected_ecc_errors? as f64)).counter().optional(),
    gauge("DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL", "Traffic on all NVLinks in both directions, in thousands of KiB a second.", |s| Some((s.counters?.nvlink_kib_per_second? / 1000.0).floor())),
    gauge("DCGM_FI_DEV_VGPU_LICENSE_STATUS", "1 for a virtual GPU that has its licence.", |s| Some(s.counters?.is_licensed?.into())),
    gauge("DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS", "Rows of memory that were replaced after uncorrectable errors.", |s| Some(s.counters?.uncorrectable_remapped_rows? as f64)).counter(),
    gauge("DCGM_FI_DEV_CORRECTABLE_REMAPPED_ROWS", "Rows of memory that were replaced after correctable errors.", |s| Some(s.counters?.correctable_remapped_rows? as f64)).counter(),
    gauge("DCGM_FI_DEV_ROW_REMAP_FAILURE", "1 if a row of memory could not be replaced.", |s| Some(s.counters?.remap_failures? as f64)),
    gauge("DCGM_FI_PROF_GR_ENGINE_ACTIVE", "Share of time in which the graphics or compute engine worked.", |s| Some(s.activity?.graphics_percent? / 100.0)),
    gauge("DCGM_FI_PROF_SM_ACTIVE", "Share of time in which a multiprocessor had work.", |s| Some(s.activity?.sm_percent? / 100.0)).optional(),
    gauge("DCGM_FI_PROF_SM_OCCUPANCY", "Share of the possible warps that were resident.", |s| Some(s.activity?.sm_occupancy_percent? / 100.0)).optional(),
    gauge("DCGM_FI_PROF_PIPE_TENSOR_ACTIVE", "Share of time in which the tensor cores worked.", |s| Some(s.activity?.tensor_percent? / 100.0)),
    gauge("DCGM_FI_PROF_DRAM_ACTIVE", "Share of the memory's bandwidth that was used.", |s| Some(s.activity?.dram_percent? / 100.0)),
    gauge("DCGM_FI_PROF_PIPE_FP64_ACTIVE", "Share of time in which the FP64 units worked.", |s| Some(s.activity?.fp64_percent? / 100.0)).optional(),
    gauge("DCGM_FI_PROF_PIPE_FP32_ACTIVE", "Share of time in which the FP32 units worked.", |s| Some(s.activity?.fp32_percent? / 100.0)).optional(),
    gauge("DCGM_FI_PROF_PIPE_FP16_ACTIVE", "Share of time in which the FP16 units worked.", |s| Some(s.activity?.fp16_percent? / 100.0)).optional(),
    gauge("DCGM_FI_PROF_PCIE_TX_BYTES", "Bytes a second that the GPU sent over PCIe.", |s| Some((s.activity?.pcie_tx_mib_per_second? * MIB).round())),
    gauge("DCGM_FI_PROF_PCIE_RX_BYTES", "Bytes a second that the GPU received over PCIe.", |s| Some((s.activity?.pcie_rx_mib_per_second? * MIB).round())),
    gauge("DCGM_FI_PROF_NVLINK_TX_BYTES", "Bytes a second that the GPU sent over NVLink.", |s| Some((s.activity?.nvlink_tx_mib_per_second? * MIB).round())).optional(),
    gauge("DCGM_FI_PROF_NVLINK_RX_BYTES", "Bytes a second that the GPU received over NVLink.", |s| Some((s.activity?.nvlink_rx_mib_per_second? * MIB).round())).optional(),
];
