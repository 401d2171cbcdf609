//! A `device-filter`: a PCI id, perhaps with that of a board.

use gpukit_nvml::MigGpu;
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "Value")]
pub struct DeviceFilter {
    id: u32,
    subsystem: Option<u32>,
}

impl DeviceFilter {
    /// For every board with this GPU's chip.
    pub(super) fn of(gpu: &MigGpu) -> Self {
        Self {
            id: gpu.pci_id,
            subsystem: None,
        }
    }

    pub(crate) fn admits(self, gpu: &MigGpu) -> bool {
        self.id == gpu.pci_id && self.subsystem.is_none_or(|id| id == gpu.subsystem_id)
    }
}

impl TryFrom<Value> for DeviceFilter {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let hex =
            |text: &str| u32::from_str_radix(text.to_lowercase().strip_prefix("0x")?, 16).ok();
        let parse = || match value.as_str().map(|text| (text, text.split_once(':'))) {
            Some((_, Some((id, subsystem)))) => Some((hex(id)?, Some(hex(subsystem)?))),
            Some((id, None)) => Some((hex(id)?, None)),
            // Without quotes, YAML reads an id as a number.
            None => Some((value.as_u64()?.try_into().ok()?, None)),
        };
        // The lower half is the vendor's id.
        let parsed = parse().filter(|(id, _)| id & 0xffff == 0x10de);
        let shown = || String::from_iter(value.to_string().chars().take(40));
        let (id, subsystem) = parsed.ok_or_else(|| {
            format!(
                "the device-filter {} is no PCI id such as 0x233010DE",
                shown()
            )
        })?;
        Ok(Self { id, subsystem })
    }
}

impl From<DeviceFilter> for Value {
    fn from(DeviceFilter { id, subsystem }: DeviceFilter) -> Self {
        let subsystem = subsystem.map(|id| format!(":{id:#010X}"));
        format!("{id:#010X}{}", subsystem.unwrap_or_default()).into()
    }
}
