//! Enters what a probe found.

use std::time::Duration;

use gpukit_node::faults::State::{Degraded, Unhealthy};
use gpukit_node::faults::{Action, Cause, Ends, Fault, Uptime};
use gpukit_nvml::{Failure, Reading};

use super::links::narrow_link;
use super::state::{Finding, Ledger};
use crate::probe::Probe;

impl Ledger {
    pub(crate) fn enter_probe(&mut self, probe: &Probe, quiet: Duration) {
        let Ok(inventory) = &probe.inventory else {
            return;
        };
        if let Some(rdma) = &probe.rdma {
            self.enter_rdma(rdma, probe.at, quiet);
        }
        // Without readings, only the inventory tells a forbidden GPU from a lost one.
        let all_forbidden = probe.readings().is_empty()
            && !inventory.lost_gpus.is_empty()
            && inventory.lost_gpus.iter().all(|lost| lost.forbidden);
        for address in self.update_gpus(inventory, probe) {
            if probe.is_forbidden(&address) || all_forbidden {
                continue;
            }
            let failure = probe.reading(&address).and_then(|reading| reading.failure);
            let failure = failure.unwrap_or(Failure::Lost);
            // Keep an earlier reason, which is more specific than "the GPU is lost".
            if failure != Failure::Lost || !self.is_silent(&address) {
                self.enter_finding(&address, no_answer(failure));
            }
        }
        for reading in probe.readings().iter().filter(|reading| !reading.forbidden) {
            let address = &reading.pci_bus_id;
            let Some(gpu) = inventory.gpus.iter().find(|gpu| gpu.pci_bus_id == *address) else {
                continue;
            };
            if let Some(failure) = reading.failure {
                self.enter_finding(address, no_answer(failure));
                continue;
            }
            self.notice_reset(reading, probe.at);
            self.enter_ecc_errors(reading);
            let mut findings = findings(reading);
            findings.extend(self.error_findings(reading, probe.at));
            findings.extend(narrow_link(gpu, inventory, probe));
            // MIG turns NVLink off, and needs no fabric.
            findings.extend(self.link_finding(reading, gpu.mig_enabled));
            if reading.fabric_ready == Some(false) && !gpu.mig_enabled {
                // On a node with an NVSwitch, CUDA then cannot start. Without one it may still work.
                let state = if probe.has_nvswitch {
                    Unhealthy
                } else {
                    Degraded
                };
                let reason = "the GPU has not joined the NVLink fabric".to_owned();
                findings.push((Cause::Fabric, state, Action::CheckFabricManager, reason));
            }
            self.notice_recovery(reading, &findings, probe.at, quiet);
            for finding in findings {
                self.enter_finding(address, finding);
            }
        }
    }

    fn is_silent(&self, address: &str) -> bool {
        self.faults.iter().any(|fault| {
            (&*fault.address, fault.cause, fault.state) == (address, Cause::NoAnswer, Unhealthy)
        })
    }

    fn enter_finding(&mut self, address: &str, finding: Finding) {
        self.enter_fault(address, finding, Ends::WhenGone, Uptime::now());
    }

    /// Ends the faults that this reading no longer shows.
    fn notice_recovery(
        &mut self,
        reading: &Reading,
        findings: &[Finding],
        at: Uptime,
        quiet: Duration,
    ) {
        let address = &*reading.pci_bus_id;
        let may_last = |fault: &Fault| {
            // A milder finding of the same cause does not keep a worse fault alive.
            (findings.iter())
                .any(|(cause, state, ..)| *cause == fault.cause && *state >= fault.state)
                || is_silent_on(reading, fault.cause)
        };
        for fault in (self.faults.iter_mut()).filter(|fault| fault.address == address) {
            fault.unconfirmed = is_silent_on(reading, fault.cause);
            if fault.ends == Ends::WhenGone && !may_last(fault) {
                let comes_and_goes = matches!(
                    fault.cause,
                    Cause::Slowdown
                        | Cause::Heat
                        | Cause::MemoryHeat
                        | Cause::LinkDown
                        | Cause::PcieReplays
                        | Cause::NvlinkErrors
                );
                fault.ends = Ends::After(if comes_and_goes { at.plus(quiet) } else { at });
            }
        }
        self.end("a good probe", |fault| {
            // A switch has no probe of its own.
            let is_probed = fault.address == address || matches!(fault.cause, Cause::Sxid(_));
            is_probed && fault.ends <= Ends::After(at) && !may_last(fault)
        });
    }

    /// A reset turns the GPU's energy counter back, so that is watched while a fault awaits one.
    fn notice_reset(&mut self, reading: &Reading, at: Uptime) {
        let address = &reading.pci_bus_id;
        let waits = |fault: &Fault| fault.address == *address && fault.ends == Ends::OnReset;
        let is_waiting = self.faults.iter().any(waits);
        let Some(gpu) = self.gpu_mut(address) else {
            return;
        };
        match (gpu.energy_mark, reading.millijoules) {
            _ if !is_waiting => gpu.energy_mark = None,
            (None, Some(energy)) => gpu.energy_mark = Some((Uptime::now(), energy)),
            // Another monitor's probe may be older than the mark.
            (Some((marked, mark)), Some(energy)) if at > marked && energy < mark => {
                (gpu.energy_mark, gpu.uncorrected_ecc_errors) = (None, 0);
                self.end("a reset", waits);
            }
            _ => {}
        }
    }

    /// Only a rise is a fault, so that a clear holds although the counter stays up.
    fn enter_ecc_errors(&mut self, reading: &Reading) {
        let address = &reading.pci_bus_id;
        if let Some((gpu, count)) = self.gpu_mut(address).zip(reading.uncorrected_ecc_errors)
            && std::mem::replace(&mut gpu.uncorrected_ecc_errors, count) < count
        {
            gpu.energy_mark = None;
            let reason = format!("uncorrected memory errors: {count}");
            let finding = (Cause::UncorrectedEcc, Unhealthy, Action::ResetGpu, reason);
            self.enter_fault(address, finding, Ends::OnReset, Uptime::now());
        }
    }

    /// Links that were never up are no fault: many GPUs have no bridge, or only some.
    fn link_finding(&mut self, reading: &Reading, mig_enabled: bool) -> Option<Finding> {
        let (gpu, up) = self.gpu_mut(&reading.pci_bus_id).zip(reading.nvlinks_up)?;
        gpu.most_nvlinks = if mig_enabled {
            0
        } else {
            gpu.most_nvlinks.max(up)
        };
        (up < gpu.most_nvlinks).then(|| {
            let reason = format!("only {up} of {} NVLinks are up", gpu.most_nvlinks);
            (Cause::LinkDown, Degraded, Action::ResetGpu, reason)
        })
    }
}

/// Whether the sensor for this cause gave no answer, in which case its fault is not over.
fn is_silent_on(reading: &Reading, cause: Cause) -> bool {
    match cause {
        Cause::RemapPending => reading.remap_pending.is_none(),
        Cause::RemapFailed => reading.remap_failed.is_none(),
        Cause::Slowdown => reading.slowed_down.is_none(),
        Cause::Heat => reading.celsius.is_none() || reading.limit_celsius.is_none(),
        Cause::LinkDown => reading.nvlinks_up.is_none(),
        Cause::Fabric => reading.fabric_ready.is_none(),
        Cause::MemoryHeat => {
            reading.memory_celsius.is_none() || reading.memory_limit_celsius.is_none()
        }
        Cause::SramWorn => reading.is_sram_worn.is_none(),
        Cause::RecoveryAction => reading.recovery_action.is_none(),
        // The link is no better for the GPU's being idle.
        Cause::NarrowLink => reading.pcie.is_none_or(|link| link.width < link.slot_width),
        _ => false,
    }
}

fn no_answer(failure: Failure) -> Finding {
    let (action, reason) = match failure {
        Failure::Lost => (Action::Reboot, "the GPU is lost: it does not answer"),
        Failure::ResetRequired => (
            Action::ResetGpu,
            "the driver will not use the GPU before a reset",
        ),
        Failure::NoPower => (Action::InspectHardware, "the GPU lacks power"),
        Failure::NoInterrupts => (
            Action::InspectHardware,
            "the GPU's interrupts do not arrive",
        ),
    };
    (Cause::NoAnswer, Unhealthy, action, reason.to_owned())
}

fn findings(reading: &Reading) -> Vec<Finding> {
    let mut findings = Vec::new();
    if let Some(code) = reading.unknown_error {
        let reason = format!("NVML answers a query with error {code}, which has no known meaning");
        findings.push((Cause::NoAnswer, Degraded, Action::CheckDriver, reason));
    }
    if reading.remap_failed == Some(true) {
        let reason = "bad memory could not be remapped".to_owned();
        let action = Action::InspectHardware;
        findings.push((Cause::RemapFailed, Unhealthy, action, reason));
    }
    if reading.remap_pending == Some(true) {
        let reason = "bad memory waits to be remapped".to_owned();
        findings.push((Cause::RemapPending, Unhealthy, Action::ResetGpu, reason));
    }
    if reading.slowed_down == Some(true) {
        let reason = "the hardware has slowed the clocks, for heat or power".to_owned();
        findings.push((Cause::Slowdown, Degraded, Action::CheckCooling, reason));
    }
    if let Some((celsius, limit)) = reading.celsius.zip(reading.limit_celsius)
        && celsius > limit
    {
        let reason = format!("the temperature is above the GPU's limit of {limit} C");
        findings.push((Cause::Heat, Degraded, Action::CheckCooling, reason));
    }
    if let Some((celsius, limit)) = reading.memory_celsius.zip(reading.memory_limit_celsius)
        && celsius > limit
    {
        let reason = format!("its memory's temperature is above the limit of {limit} C");
        findings.push((Cause::MemoryHeat, Degraded, Action::CheckCooling, reason));
    }
    if reading.is_sram_worn == Some(true) {
        let reason = "its SRAM has had more uncorrected errors than NVIDIA allows".to_owned();
        findings.push((Cause::SramWorn, Unhealthy, Action::InspectHardware, reason));
    }
    findings.extend(reading.recovery_action.and_then(recovery));
    findings
}

/// For a value of `nvmlDeviceGpuRecoveryAction_t`.
fn recovery(action: u64) -> Option<Finding> {
    let (state, action, what) = match action {
        0 => return None,
        1 | 4 => (Unhealthy, Action::ResetGpu, "a reset".to_owned()),
        2 => (Unhealthy, Action::Reboot, "a reboot".to_owned()),
        3 => (
            Unhealthy,
            Action::ResetGpu,
            "its traffic with other GPUs to end".to_owned(),
        ),
        other => (
            Degraded,
            Action::CheckDriver,
            format!("recovery action {other}"),
        ),
    };
    Some((
        Cause::RecoveryAction,
        state,
        action,
        format!("the driver asks for {what}"),
    ))
}
