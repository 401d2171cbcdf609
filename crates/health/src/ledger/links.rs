//! Finds the PCIe links and NVLinks that are up, but not well.

use std::time::Duration;

use gpukit_model::inventory::{Gpu, Inventory};
use gpukit_node::faults::State::Degraded;
use gpukit_node::faults::{Action, Cause, Uptime};
use gpukit_nvml::Reading;

use super::state::{Finding, Ledger};
use crate::probe::Probe;

const WINDOW: Duration = Duration::from_secs(60);
/// A GPU that is this busy has woken its link.
const LOADED_PERCENT: u32 = 50;

impl Ledger {
    /// Every link has an error now and then, so only a storm counts.
    pub(super) fn error_findings(&mut self, reading: &Reading, at: Uptime) -> Vec<Finding> {
        let counters = [
            (
                reading.pcie_replays,
                80,
                Cause::PcieReplays,
                "its PCIe link has replayed",
                "packets",
            ),
            (
                reading.nvlink_errors,
                6000,
                Cause::NvlinkErrors,
                "its NVLinks have damaged",
                "packets",
            ),
            (
                reading.nvlink_recoveries,
                2,
                Cause::NvlinkErrors,
                "its NVLinks have had to recover",
                "times",
            ),
        ];
        let rises = self
            .gpu_mut(&reading.pci_bus_id)
            .into_iter()
            .flat_map(|gpu| &mut gpu.rises);
        let findings =
            rises
                .zip(counters)
                .filter_map(|(rise, (count, most, cause, what, unit))| {
                    let reason = format!("{what} more than {most} {unit} in a minute");
                    (rise.to(count?, at, WINDOW) > most).then_some((
                        cause,
                        Degraded,
                        Action::CheckLinks,
                        reason,
                    ))
                });
        findings.collect()
    }
}

/// A desktop's slots differ in ways that nothing reports, and a server's may all be narrow by design.
pub(super) fn narrow_link(gpu: &Gpu, inventory: &Inventory, probe: &Probe) -> Option<Finding> {
    let link_of = |gpu: &Gpu| probe.reading(&gpu.pci_bus_id)?.pcie;
    let link =
        link_of(gpu).filter(|link| link.width < link.slot_width && !gpu.is_for_desktops())?;
    (probe.reading(&gpu.pci_bus_id)?.utilization_percent).filter(|it| *it >= LOADED_PERCENT)?;
    let siblings = inventory.gpus.iter().filter(|other| other.name == gpu.name);
    let mut widths = siblings.filter_map(link_of).map(|other| other.width);
    widths.any(|width| width > link.width).then(|| {
        let reason = format!(
            "its PCIe link has {} of its slot's {} lanes under load, and fewer than a GPU like it",
            link.width, link.slot_width
        );
        (Cause::NarrowLink, Degraded, Action::CheckLinks, reason)
    })
}
