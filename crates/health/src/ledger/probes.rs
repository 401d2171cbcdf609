//! Enters what a look at the driver found.

use std::time::Duration;

use gpukit_model::inventory::LostGpu;
use gpukit_node::faults::Uptime;

use super::{Cause, Ends, Fault, Ledger};
use crate::look::Look;
use crate::reading::{Failure, Reading};
use crate::{Action, State};

/// Something wrong that a probe shows for as long as it lasts.
type Finding = (Cause, State, Action, String);

impl Ledger {
    pub(crate) fn enter_look(&mut self, look: &Look, quiet: Duration) {
        let Ok(inventory) = &look.inventory else {
            return;
        };
        for address in self.learn(inventory, look) {
            let is_forbidden = |lost: &LostGpu| lost.forbidden;
            let none_is_lost = look.readings().is_empty()
                && !inventory.lost_gpus.is_empty()
                && inventory.lost_gpus.iter().all(is_forbidden);
            if look.forbids(&address) || none_is_lost {
                continue;
            }
            let reading = look
                .readings()
                .iter()
                .find(|reading| reading.pci_bus_id == address);
            let failure = reading
                .and_then(|reading| reading.failure)
                .unwrap_or(Failure::Lost);
            // An earlier reason says more than that the GPU does not answer.
            if failure != Failure::Lost || !self.is_silent(&address) {
                self.enter_finding(&address, no_answer(failure));
            }
        }
        for reading in look.readings().iter().filter(|reading| !reading.forbidden) {
            let address = &reading.pci_bus_id;
            let Some(gpu) = inventory.gpus.iter().find(|gpu| gpu.pci_bus_id == *address) else {
                continue;
            };
            if let Some(failure) = reading.failure {
                self.enter_finding(address, no_answer(failure));
                continue;
            }
            self.notice_reset(reading, look.at);
            self.enter_ecc_errors(reading);
            let mut findings = findings(reading);
            // MIG turns NVLink off, and needs no fabric.
            findings.extend(self.link_finding(reading, gpu.mig_enabled));
            if reading.fabric_ready == Some(false) && !gpu.mig_enabled {
                // With an NVSwitch CUDA cannot start. Where the kernel shows none, we cannot tell.
                let state = if look.has_nvswitch {
                    State::Unhealthy
                } else {
                    State::Degraded
                };
                let reason = "the GPU has not joined the NVLink fabric".to_owned();
                findings.push((Cause::Fabric, state, Action::CheckFabricManager, reason));
            }
            self.notice_recovery(reading, &findings, look.at, quiet);
            findings
                .into_iter()
                .for_each(|finding| self.enter_finding(address, finding));
        }
    }

    fn is_silent(&self, address: &str) -> bool {
        self.faults.iter().any(|fault| {
            (&*fault.address, fault.cause, fault.state)
                == (address, Cause::NoAnswer, State::Unhealthy)
        })
    }

    /// The driver tries again whenever the GPU is opened, so a probe can end this.
    pub(super) fn enter_failed_start(&mut self, address: &str, at: Uptime) {
        let reason = "the driver could not start the GPU: RmInitAdapter failed".to_owned();
        let finding = (Cause::NoAnswer, State::Unhealthy, Action::Reboot, reason);
        self.enter_fault(address, finding, Ends::WhenGone, at);
    }

    fn enter_finding(&mut self, address: &str, finding: Finding) {
        self.enter_fault(address, finding, Ends::WhenGone, Uptime::now());
    }

    pub(super) fn enter_fault(
        &mut self,
        address: &str,
        (cause, state, action, reason): Finding,
        ends: Ends,
        at: Uptime,
    ) {
        let (since, message) = (at.time(), reason.clone());
        let fault = Fault {
            address: address.to_owned(),
            instance: None,
            cause,
            state,
            reason,
            action,
            since,
            raised: at,
            unconfirmed: false,
            ends,
        };
        if self.raise(fault) {
            self.note(Some(address), since, message);
        }
    }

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
                let comes_and_goes =
                    matches!(fault.cause, Cause::Slowdown | Cause::Heat | Cause::LinkDown);
                fault.ends = Ends::After(if comes_and_goes { at.plus(quiet) } else { at });
            }
        }
        self.end("a good probe", |fault| {
            // A switch has no probe of its own.
            let is_probed = fault.address == address || matches!(fault.cause, Cause::Sxid(_));
            is_probed && fault.ends <= Ends::After(at) && !may_last(fault)
        });
    }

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
            let finding = (
                Cause::UncorrectedEcc,
                State::Unhealthy,
                Action::ResetGpu,
                reason,
            );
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
            (Cause::LinkDown, State::Degraded, Action::ResetGpu, reason)
        })
    }
}

/// A sensor that has shown a fault and then fails to answer has not taken it back.
fn is_silent_on(reading: &Reading, cause: Cause) -> bool {
    match cause {
        Cause::RemapPending => reading.remap_pending.is_none(),
        Cause::RemapFailed => reading.remap_failed.is_none(),
        Cause::Slowdown => reading.slowed_down.is_none(),
        Cause::Heat => reading.celsius.is_none() || reading.limit_celsius.is_none(),
        Cause::LinkDown => reading.nvlinks_up.is_none(),
        Cause::Fabric => reading.fabric_ready.is_none(),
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
    (Cause::NoAnswer, State::Unhealthy, action, reason.to_owned())
}

fn findings(reading: &Reading) -> Vec<Finding> {
    use State::{Degraded, Unhealthy};
    let mut findings = Vec::new();
    if let Some(code) = reading.unknown_error {
        let reason = format!("NVML answers a query with error {code}, which has no known meaning");
        findings.push((Cause::NoAnswer, Degraded, Action::CheckDriver, reason));
    }
    if reading.remap_failed == Some(true) {
        let reason = "bad memory could not be remapped".to_owned();
        findings.push((
            Cause::RemapFailed,
            Unhealthy,
            Action::InspectHardware,
            reason,
        ));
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
    findings
}
