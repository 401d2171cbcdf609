//! Reads a GPU's sensors.

use gpukit_discover::nvml::{calls, is_forbidden};
use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError, TemperatureThreshold};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use crate::reading::{Failure, Reading};

/// Newer GPUs state their limits as margins, which must not be taken for temperatures.
const PLAUSIBLE_LIMITS: std::ops::RangeInclusive<u32> = 60..=130;

/// Notes whether any answer said that the GPU itself has failed.
struct Answers(Option<Failure>);

impl Answers {
    fn take<T>(&mut self, answer: Result<T, NvmlError>) -> Option<T> {
        self.0 = self.0.or(match answer {
            Err(NvmlError::GpuLost) => Some(Failure::Lost),
            Err(NvmlError::ResetRequired) => Some(Failure::ResetRequired),
            Err(NvmlError::InsufficientPower) => Some(Failure::NoPower),
            Err(NvmlError::IrqIssue) => Some(Failure::NoInterrupts),
            _ => None,
        });
        answer.ok()
    }
}

pub(super) fn read(nvml: &Nvml, pci_bus_id: String) -> Reading {
    let mut answers = Answers(None);
    let found = nvml.device_by_pci_bus_id(&*pci_bus_id);
    // Only here is it the whole GPU: a single sensor may be refused too, as under MIG.
    let forbidden = found.as_ref().is_err_and(is_forbidden);
    let Some(gpu) = answers.take(found) else {
        let failure = answers.0.or((!forbidden).then_some(Failure::Lost));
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
        failure: answers.0,
        forbidden,
    }
}

fn nvlinks_up(gpu: &Device<'_>) -> Option<u32> {
    let links = calls::nvlinks(gpu).ok()?.into_iter();
    links
        .map(|(_, up)| u32::from(up))
        .reduce(|sum, up| sum + up)
}
