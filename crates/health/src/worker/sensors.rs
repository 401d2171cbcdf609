//! Reads a GPU's sensors.

use gpukit_discover::nvml::{calls, is_forbidden};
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

use crate::reading::{Failure, Reading};

/// Newer GPUs state their limits as margins, which must not be taken for temperatures.
const PLAUSIBLE_LIMITS: std::ops::RangeInclusive<u32> = 60..=130;

/// Notes whether any answer said that the GPU itself has failed.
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

pub(super) fn read(nvml: &Nvml, pci_bus_id: String) -> Reading {
    let mut answers = Answers::default();
    let found = nvml.device_by_pci_bus_id(&*pci_bus_id);
    // Only here is it the whole GPU: a single sensor may be refused too, as under MIG.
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
        fabric_ready: answers.take(calls::fabric_ready(&gpu)),
        persistent,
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
