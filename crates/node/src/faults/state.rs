//! The state of a device, and what to do about it.

use std::fmt::{self, Display};

use gpukit_model::inventory::LostGpu;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Healthy,
    /// It works and is still given out, but needs attention.
    Degraded,
    Unhealthy,
}

impl Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Healthy => "healthy",
            Self::Degraded => "degraded",
            Self::Unhealthy => "unhealthy",
        })
    }
}

/// What an administrator should do, from the least trouble to the most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    Wait,
    CheckCooling,
    CheckLinks,
    CheckAccess,
    CheckDriver,
    CheckFabricManager,
    /// The stored faults cannot be read. This one is never stored itself.
    CheckLedger,
    ResetGpu,
    Reboot,
    InspectHardware,
}

impl Action {
    /// As an imperative, fit to follow "To fix:".
    pub fn remedy(self, pci_bus_id: &str) -> String {
        match self {
            Self::Wait => "wait: it clears by itself unless it comes again".into(),
            Self::CheckCooling => "check the GPU's cooling and power supply".into(),
            Self::CheckLinks => {
                "have that link's card, riser, bridge or cable reseated or replaced".into()
            }
            Self::CheckAccess => LostGpu::FORBIDDEN_REMEDY.into(),
            Self::CheckDriver => "run `gpukit doctor`, and see `dmesg | grep NVRM`".into(),
            Self::CheckFabricManager => {
                "see `systemctl status nvidia-fabricmanager` on the host".into()
            }
            Self::CheckLedger => "follow the warning of `gpukit health`".into(),
            Self::ResetGpu => format!(
                "stop the GPU's work, then run `gpukit health reset {pci_bus_id}`, or reboot"
            ),
            Self::Reboot => "drain the node and reboot it".into(),
            Self::InspectHardware => {
                format!(
                    "run nvidia-bug-report.sh on the host, have the hardware inspected, then run `gpukit health clear {pci_bus_id}`"
                )
            }
        }
    }
}
