//! A stored fault, and the rules for which devices it affects and how long it lasts.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use super::{Action, KnownGpu, State, Time, Uptime, XidFilter};

pub const DOUBLE_BIT_ERROR: u32 = 48;
/// The XID by which the driver tells that a GPU's recovery action has changed.
const RECOVERY_NOTICE: u32 = 154;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fault {
    pub address: String,
    /// The MIG GPU instance to which it is confined.
    pub instance: Option<u32>,
    pub cause: Cause,
    /// The state before any filter. Harmless XIDs are kept too, as a reader's filter may count them.
    pub state: State,
    pub reason: String,
    pub action: Action,
    pub since: Time,
    /// When it was last raised. Probes do not update it, or each would cause a write.
    pub raised: Uptime,
    /// The sensor that showed it no longer answers, so no probe can end it.
    pub unconfirmed: bool,
    pub ends: Ends,
}

/// A new one goes to the end: see [`lists`](super::lists).
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    Xid(u32),
    /// The address is the switch's, and every GPU is affected.
    Sxid(u32),
    NoAnswer,
    UncorrectedEcc,
    RemapPending,
    RemapFailed,
    Slowdown,
    Heat,
    LinkDown,
    Fabric,
    MemoryHeat,
    SramWorn,
    RecoveryAction,
    NarrowLink,
    PcieReplays,
    NvlinkErrors,
    /// For this and the next two, the address is no GPU's, and every GPU is affected.
    PortDown,
    PortFlaps,
    NoPeermem,
    /// This and the next two are the findings of a test.
    WrongAnswer,
    TestFailed,
    BadCopies,
}

impl Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Xid(code) => return write!(f, "xid-{code}"),
            Self::Sxid(code) => return write!(f, "sxid-{code}"),
            Self::NoAnswer => "no-answer",
            Self::UncorrectedEcc => "uncorrected-ecc",
            Self::RemapPending => "remap-pending",
            Self::RemapFailed => "remap-failed",
            Self::Slowdown => "slowdown",
            Self::Heat => "heat",
            Self::LinkDown => "link-down",
            Self::Fabric => "fabric",
            Self::MemoryHeat => "memory-heat",
            Self::SramWorn => "sram-threshold",
            Self::RecoveryAction => "recovery-action",
            Self::NarrowLink => "pcie-width",
            Self::PcieReplays => "pcie-replays",
            Self::NvlinkErrors => "nvlink-errors",
            Self::PortDown => "infiniband-down",
            Self::PortFlaps => "infiniband-flapping",
            Self::NoPeermem => "no-peermem",
            Self::WrongAnswer => "wrong-answer",
            Self::TestFailed => "test-failed",
            Self::BadCopies => "bad-copies",
        })
    }
}

/// What ends a fault, from the least effort to the most. Each also ends those before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ends {
    /// At the first good probe after this time.
    After(Uptime),
    /// When probes no longer show it.
    WhenGone,
    OnReset,
    OnReboot,
    OnClear,
}

impl Ends {
    pub fn by(action: Action) -> Self {
        match action {
            Action::InspectHardware => Self::OnClear,
            Action::Reboot => Self::OnReboot,
            _ => Self::OnReset,
        }
    }
}

impl Fault {
    pub fn is_same(&self, other: &Self) -> bool {
        (&self.address, self.instance, self.cause) == (&other.address, other.instance, other.cause)
    }

    /// The state that it gives with the administrator's exceptions.
    pub fn state_under(&self, filters: &[XidFilter]) -> State {
        let xid = match self.cause {
            // No filter makes such a GPU usable.
            Cause::NoAnswer => return self.state,
            Cause::Xid(code) => Some(code),
            Cause::UncorrectedEcc => Some(DOUBLE_BIT_ERROR),
            Cause::RecoveryAction => Some(RECOVERY_NOTICE),
            _ => None,
        };
        XidFilter::mildest(filters, xid, self.state)
    }

    /// Whether it makes a device unhealthy until a reset, a reboot or a repair.
    pub fn is_fatal(&self, filters: &[XidFilter]) -> bool {
        self.state_under(filters) == State::Unhealthy
            && self.action >= Action::ResetGpu
            && self.ends >= Ends::WhenGone
    }

    /// A GPU records a failed remap and the errors of its SRAM in its own flash memory, so only a probe
    /// can show that they are over.
    pub fn outlasts_reboot(&self) -> bool {
        self.ends == Ends::OnClear
            || matches!(
                (self.cause, self.ends),
                (Cause::RemapFailed | Cause::SramWorn, Ends::WhenGone)
            )
    }

    pub fn affects_every_gpu(&self) -> bool {
        matches!(
            self.cause,
            Cause::Sxid(_) | Cause::PortDown | Cause::PortFlaps | Cause::NoPeermem
        )
    }

    /// The GPU that has it. One that was last seen in an earlier boot counts only for a fault that
    /// dates from then, since it may have been replaced.
    pub fn gpu<'a>(&self, gpus: &'a [KnownGpu]) -> Option<&'a KnownGpu> {
        (gpus.iter())
            .find(|gpu| gpu.address == self.address && (gpu.present || self.outlasts_reboot()))
    }

    /// The MIG instance that alone is affected. Once that is destroyed, the whole GPU is, because the
    /// faulty part may now belong to any other instance.
    pub fn confined_to(&self, gpu: &KnownGpu) -> Option<u32> {
        (self.instance).filter(|id| gpu.mig_devices.iter().any(|mig| mig.instance == *id))
    }
}
