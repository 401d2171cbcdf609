//! Reads a GPU's sensors.

use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError, TemperatureThreshold};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::{
    field_id as field, nvmlReturn_enum_NVML_ERROR_DEPRECATED as DEPRECATED,
    nvmlReturn_enum_NVML_ERROR_GPU_NOT_FOUND as GPU_NOT_FOUND,
    nvmlReturn_enum_NVML_ERROR_NOT_READY as NOT_READY,
    nvmlReturn_enum_NVML_ERROR_UNKNOWN as UNKNOWN,
};
use serde::{Deserialize, Serialize};

use super::counters::PLAUSIBLE_CELSIUS;
use crate::calls;
use crate::errors::is_forbidden;
use crate::protocol::Request;
use crate::session::Session;

/// Newer GPUs state their limits as margins, which must not be taken for temperatures.
const PLAUSIBLE_LIMITS: std::ops::RangeInclusive<u32> = 60..=130;

#[derive(Serialize, Deserialize)]
pub struct ReadSensors {
    pub pci_bus_ids: Vec<String>,
}

/// The sensors of one GPU. A value that the GPU or its driver does not report is `None`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reading {
    pub pci_bus_id: String,
    pub failure: Option<Failure>,
    /// A return code of NVML that has no known meaning, such as one that a newer driver adds.
    pub unknown_error: Option<u32>,
    /// This process may not open the GPU, so its state is unknown.
    pub forbidden: bool,
    pub celsius: Option<u32>,
    /// The highest temperature at which the GPU is meant to run.
    pub limit_celsius: Option<u32>,
    pub memory_celsius: Option<u32>,
    pub memory_limit_celsius: Option<u32>,
    pub milliwatts: Option<u32>,
    pub memory_used_bytes: Option<u64>,
    pub memory_total_bytes: Option<u64>,
    pub utilization_percent: Option<u32>,
    /// Both ECC counts begin when the driver starts the GPU.
    pub corrected_ecc_errors: Option<u64>,
    pub uncorrected_ecc_errors: Option<u64>,
    pub remap_pending: Option<bool>,
    pub remap_failed: Option<bool>,
    pub is_sram_worn: Option<bool>,
    /// What the driver says that the GPU needs, as `nvmlDeviceGpuRecoveryAction_t`. 0 is nothing.
    pub recovery_action: Option<u64>,
    pub slowed_down: Option<bool>,
    /// `None` in a virtual machine, where the link is the hypervisor's invention.
    pub pcie: Option<PcieLink>,
    pub pcie_replays: Option<u64>,
    pub persistent: Option<bool>,
    pub mig_enabled: Option<bool>,
    pub nvlinks_up: Option<u32>,
    /// Of one link, in one direction.
    pub nvlink_megabytes_per_second: Option<u64>,
    /// Packets that arrived damaged and were sent again.
    pub nvlink_errors: Option<u64>,
    /// How often a link has had to train again.
    pub nvlink_recoveries: Option<u64>,
    pub fabric_ready: Option<bool>,
    /// The GPUs of one clique reach each other over NVLink, across nodes.
    pub clique: Option<String>,
    /// Energy used since the GPU was started. Absent without persistence mode, where the count
    /// begins again whenever the GPU's last user leaves.
    pub millijoules: Option<u64>,
}

/// An idle GPU lowers its generation, and some their width.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct PcieLink {
    pub generation: u32,
    pub width: u32,
    /// The most that both the GPU and its slot have.
    pub slot_width: u32,
}

/// Why a GPU does not answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Failure {
    Lost,
    ResetRequired,
    NoPower,
    NoInterrupts,
}

impl Request for ReadSensors {
    type Reply = Vec<Reading>;

    fn answer(self, session: &Session) -> gpukit_model::Result<Self::Reply> {
        let (nvml, gpus) = (session.nvml()?, self.pci_bus_ids.into_iter());
        Ok(gpus.map(|address| read(nvml, address)).collect())
    }
}

/// Collects the errors that say that the GPU itself has failed.
#[derive(Debug, Default, PartialEq, Eq)]
struct Answers {
    failure: Option<Failure>,
    unknown_error: Option<u32>,
}

impl Answers {
    fn take<T>(&mut self, answer: Result<T, NvmlError>) -> Option<T> {
        answer.inspect_err(|error| self.note(error)).ok()
    }

    fn note(&mut self, error: &NvmlError) {
        let mut fail = |failure| _ = self.failure.get_or_insert(failure);
        match *error {
            NvmlError::GpuLost | NvmlError::UnexpectedVariant(GPU_NOT_FOUND) => fail(Failure::Lost),
            NvmlError::ResetRequired => fail(Failure::ResetRequired),
            NvmlError::InsufficientPower => fail(Failure::NoPower),
            NvmlError::IrqIssue => fail(Failure::NoInterrupts),
            NvmlError::UnexpectedVariant(DEPRECATED | NOT_READY) => {}
            NvmlError::UnexpectedVariant(code) => self.unknown_error = Some(code),
            NvmlError::Unknown => self.unknown_error = Some(UNKNOWN),
            // The other named errors are about the query or the caller, not about the GPU.
            _ => {}
        }
    }
}

fn read(nvml: &Nvml, pci_bus_id: String) -> Reading {
    let mut answers = Answers::default();
    let found = calls::gpu_at(nvml, &pci_bus_id);
    // Only a refusal here concerns the whole GPU. Single sensors are refused too, as under MIG.
    let forbidden = found.as_ref().is_err_and(is_forbidden);
    let Some(gpu) = answers.take(found) else {
        let failure = answers.failure.or((!forbidden).then_some(Failure::Lost));
        return Reading {
            pci_bus_id,
            failure,
            forbidden,
            ..Reading::default()
        };
    };
    let memory = answers.take(calls::memory(&gpu));
    let remapping = answers.take(calls::remapping(&gpu));
    let fabric = answers.take(calls::fabric(&gpu));
    let ecc_errors = |kind| gpu.total_ecc_errors(kind, EccCounter::Volatile);
    let limit = |kind| {
        gpu.temperature_threshold(kind)
            .ok()
            .filter(|limit| PLAUSIBLE_LIMITS.contains(limit))
    };
    // The general HW_SLOWDOWN is also set for a moment whenever the clocks change.
    let brakes = ThrottleReasons::HW_THERMAL_SLOWDOWN | ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN;
    let persistent = gpu.is_in_persistent_mode().ok();
    let ids = [
        field::NVML_FI_DEV_MEMORY_TEMP,
        field::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION,
        field::NVML_FI_DEV_NVLINK_SPEED_MBPS_COMMON,
    ];
    let [memory_celsius, recovery_action, nvlink_speed] =
        calls::fields(&gpu, ids).unwrap_or_default();
    let links = calls::nvlinks(&gpu).unwrap_or_default();
    let up = Vec::from_iter(
        links
            .iter()
            .filter(|(_, is_up)| *is_up)
            .map(|(link, _)| *link),
    );
    // Blackwell has only the second of each pair.
    let over_links = |ids: [u32; 2]| {
        ids.into_iter()
            .find_map(|id| calls::sum_over_links(&gpu, id, &up))
    };
    Reading {
        pcie: pcie_link(&gpu, &pci_bus_id),
        pcie_replays: gpu.pcie_replay_counter().ok().map(u64::from),
        pci_bus_id,
        memory_celsius: (memory_celsius.filter(|it| PLAUSIBLE_CELSIUS.contains(it)))
            .and_then(|it| it.try_into().ok()),
        memory_limit_celsius: limit(TemperatureThreshold::MemoryMax),
        is_sram_worn: calls::is_sram_worn(&gpu).ok(),
        recovery_action,
        nvlink_megabytes_per_second: nvlink_speed,
        nvlink_errors: over_links([
            field::NVML_FI_DEV_NVLINK_ERROR_DL_CRC,
            field::NVML_FI_DEV_NVLINK_COUNT_RCV_ERRORS,
        ]),
        nvlink_recoveries: over_links([
            field::NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY,
            field::NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS,
        ]),
        celsius: answers.take(calls::celsius(&gpu)),
        limit_celsius: limit(TemperatureThreshold::GpuMax)
            .or_else(|| limit(TemperatureThreshold::Slowdown)),
        milliwatts: answers.take(gpu.power_usage()),
        memory_used_bytes: memory.as_ref().map(|memory| memory.used),
        memory_total_bytes: memory.as_ref().map(|memory| memory.total),
        utilization_percent: answers.take(gpu.utilization_rates()).map(|rates| rates.gpu),
        corrected_ecc_errors: answers.take(ecc_errors(MemoryError::Corrected)),
        uncorrected_ecc_errors: answers.take(ecc_errors(MemoryError::Uncorrected)),
        // Before Ampere, whole pages are retired instead.
        remap_pending: (remapping.map(|(pending, _)| pending))
            .or_else(|| gpu.are_pages_pending_retired().ok()),
        remap_failed: remapping.map(|(_, failed)| failed),
        slowed_down: answers
            .take(calls::throttle_reasons(&gpu))
            .map(|reasons| reasons.intersects(brakes)),
        nvlinks_up: (!links.is_empty()).then(|| up.len().try_into().unwrap_or(u32::MAX)),
        fabric_ready: fabric.as_ref().map(|fabric| fabric.has_joined),
        clique: fabric.and_then(|fabric| fabric.clique),
        persistent,
        mig_enabled: gpu.mig_mode().ok().map(|mode| mode.current == 1),
        millijoules: (persistent == Some(true))
            .then(|| gpu.total_energy_consumption().ok())
            .flatten(),
        failure: answers.failure,
        unknown_error: answers.unknown_error,
        forbidden,
    }
}

fn pcie_link(gpu: &Device<'_>, address: &str) -> Option<PcieLink> {
    calls::is_bare_metal(gpu).ok().filter(|it| *it)?;
    // NVML may give the card's own width for a slot that has fewer lanes wired, which its port knows.
    let port = format!("/sys/bus/pci/devices/{address}/../max_link_width");
    let port = std::fs::read_to_string(port)
        .ok()
        .and_then(|text| text.trim().parse().ok());
    let link = PcieLink {
        generation: gpu.current_pcie_link_gen().ok()?,
        width: gpu.current_pcie_link_width().ok()?,
        slot_width: gpu
            .max_pcie_link_width()
            .ok()?
            .min(port.unwrap_or(u32::MAX)),
    };
    Some(link).filter(|link| link.width > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_error_is_noted_and_a_missing_sensor_is_not() {
        for (error, failure, unknown_error) in [
            (NvmlError::NotSupported, None, None),
            (NvmlError::UnexpectedVariant(DEPRECATED), None, None),
            (
                NvmlError::UnexpectedVariant(GPU_NOT_FOUND),
                Some(Failure::Lost),
                None,
            ),
            (NvmlError::UnexpectedVariant(77), None, Some(77)),
            (NvmlError::Unknown, None, Some(999)),
        ] {
            let mut answers = Answers::default();
            answers.note(&error);
            assert_eq!(
                answers,
                Answers {
                    failure,
                    unknown_error
                },
                "{error:?}"
            );
        }
    }
}
