//! What is known of the node's devices at one moment.

use gpukit_model::Problem;
use gpukit_model::inventory::{Driver, Inventory, normal_bus_id};
use gpukit_model::platform::Platform;
use gpukit_node::faults::{Action, Cause, State, Time};
use serde::{Deserialize, Serialize};

use crate::ledger::Event;

/// The values of [`Device::fault`] which say that the device's state is unknown.
pub(crate) const NO_DRIVER: &str = "no-driver";
pub(crate) const NO_ACCESS: &str = "no-access";
pub(crate) const NO_LEDGER: &str = "no-ledger";
/// That of a device which stands for an expected GPU.
pub(crate) const GPU_COUNT: &str = "gpu-count";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Snapshot {
    /// The driver and the GPUs that answer, or why they are not known.
    pub inventory: Result<Inventory, Problem>,
    /// Each GPU, followed by its MIG devices. Unlike the inventory, this keeps those that were lost.
    pub devices: Vec<Device>,
    /// Why the GPUs are not being probed, as while NVML fails or the driver is released.
    pub unprobed: Option<Problem>,
    /// Oldest first.
    pub events: Vec<Event>,
    /// What cannot be watched or stored, such as the kernel log without root.
    pub warnings: Vec<Problem>,
}

impl Snapshot {
    pub(crate) fn starting() -> Self {
        let waiting = Problem::new("the driver has not answered yet", "wait a moment");
        Self {
            unprobed: Some(waiting.clone()),
            inventory: Err(waiting),
            devices: Vec::new(),
            events: Vec::new(),
            warnings: Vec::new(),
        }
    }

    /// Whether the driver has yet to answer or fail for the first time.
    pub fn is_starting(&self) -> bool {
        *self == Self::starting()
    }

    pub fn device(&self, uuid: &str) -> Option<&Device> {
        self.devices.iter().find(|device| device.uuid == uuid)
    }

    /// Whether new work may be put on this GPU or MIG device.
    pub fn is_usable(&self, uuid: &str) -> bool {
        self.device(uuid)
            .is_some_and(|device| device.state != State::Unhealthy)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Device {
    /// The PCI address stands in for a GPU that was lost before anyone learnt its UUID.
    pub uuid: String,
    /// `0`, or `0:1` for a MIG device. A GPU that NVML has never counted has none.
    pub index: Option<String>,
    pub name: String,
    pub pci_bus_id: String,
    /// For a MIG device, the UUID of its GPU.
    pub parent: Option<String>,
    /// For a MIG device, such as `1g.10gb`.
    pub profile: Option<String>,
    pub state: State,
    /// The reason, the time and the action are the worst fault's. A healthy device has none.
    pub reason: Option<String>,
    pub since: Option<Time>,
    pub action: Option<Action>,
    /// The reason as a word for programs, such as `xid-79` or `heat`.
    #[serde(default)]
    pub fault: Option<String>,
}

impl Device {
    /// By its index, its UUID or, for a whole GPU, its PCI address.
    pub(crate) fn answers_to(&self, name: &str) -> bool {
        self.uuid.eq_ignore_ascii_case(name)
            || self.index.as_deref() == Some(name)
            || (self.parent.is_none()
                && normal_bus_id(name).as_deref().unwrap_or(name) == self.pci_bus_id)
    }

    /// Whether its fault was seen in the device, and is not just a lack of knowledge about it.
    pub fn has_known_fault(&self) -> bool {
        let unknown = [NO_DRIVER, NO_ACCESS, NO_LEDGER];
        (self.fault.as_deref()).is_some_and(|fault| !unknown.contains(&fault))
    }

    /// Whether it is unhealthy until a reset, a reboot or a repair.
    pub fn has_fatal_fault(&self) -> bool {
        self.state == State::Unhealthy && self.action >= Some(Action::ResetGpu)
    }

    /// What to do about its worst fault. `warnings` are those of its snapshot.
    pub fn remedy(&self, warnings: &[Problem]) -> Option<String> {
        let action = self.action?;
        let own = [
            (
                GPU_COUNT.to_owned(),
                "compare `lspci -d 10de:` with the node's GPUs and have it inspected, or lower --expected-gpus",
            ),
            (
                Cause::NoPeermem.to_string(),
                "run `modprobe nvidia-peermem`, or `gpukit health clear nvidia-peermem` if it is no longer wanted",
            ),
            (
                Cause::TestFailed.to_string(),
                "run `gpukit test` for the details; the fault ends when it passes",
            ),
        ];
        if let Some((_, remedy)) = own
            .into_iter()
            .find(|(fault, _)| self.fault.as_ref() == Some(fault))
        {
            return Some(remedy.to_owned());
        }
        let warning = warnings
            .iter()
            .find(|warning| Some(&warning.cause) == self.reason.as_ref());
        Some(warning.map_or_else(
            || action.remedy(&self.pci_bus_id),
            |warning| warning.remedy.clone(),
        ))
    }
}

/// What cannot be seen of a GPU's health with this driver, if that is more than on a server.
pub fn unwatched(driver: &Driver) -> Option<&'static str> {
    match (driver.platform, &driver.nvml) {
        (_, None) => Some(
            "this driver reports no sensors or faults, so healthy means only that the GPU is there",
        ),
        (Platform::Wsl2, _) => Some("Windows keeps the GPU's log, so XIDs are not seen here"),
        _ => None,
    }
}
