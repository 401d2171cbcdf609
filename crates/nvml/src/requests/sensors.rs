//! Reads a GPU's sensors.

use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError, TemperatureThreshold};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::{
    nvmlReturn_enum_NVML_ERROR_DEPRECATED as DEPRECATED,
    nvmlReturn_enum_NVML_ERROR_GPU_NOT_FOUND as GPU_NOT_FOUND,
    nvmlReturn_enum_NVML_ERROR_NOT_READY as NOT_READY,
    nvmlReturn_enum_NVML_ERROR_UNKNOWN as UNKNOWN,
};
use serde::{Deserialize, Serialize};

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
    pub milliwatts: Option<u32>,
    pub memory_used_bytes: Option<u64>,
    pub memory_total_bytes: Option<u64>,
    pub utilization_percent: Option<u32>,
    /// Both ECC counts begin when the driver starts the GPU.
    pub corrected_ecc_errors: Option<u64>,
    pub uncorrected_ecc_errors: Option<u64>,
    pub remap_pending: Option<bool>,
    pub remap_failed: Option<bool>,
    pub slowed_down: Option<bool>,
    pub persistent: Option<bool>,
    pub mig_enabled: Option<bool>,
    pub nvlinks_up: Option<u32>,
    pub fabric_ready: Option<bool>,
    /// The GPUs of one clique reach each other over NVLink, across nodes.
    pub clique: Option<String>,
    /// Energy used since the GPU was started. Absent without persistence mode, where the count
    /// begins again whenever the GPU's last user leaves.
    pub millijoules: Option<u64>,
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
    let found = nvml.device_by_pci_bus_id(&*pci_bus_id);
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
    Reading {
        pci_bus_id,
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
        nvlinks_up: nvlinks_up(&gpu),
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

fn nvlinks_up(gpu: &Device<'_>) -> Option<u32> {
    let links = calls::nvlinks(gpu).ok()?.into_iter();
    links
        .map(|(_, up)| u32::from(up))
        .reduce(|sum, up| sum + up)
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
