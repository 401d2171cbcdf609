//! A GPU as the ledger remembers it, so that one that is lost keeps its name.

use std::time::Duration;

use gpukit_model::inventory::Gpu;
use serde::{Deserialize, Serialize};

use super::Uptime;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KnownGpu {
    pub address: String,
    pub uuid: Option<String>,
    pub name: String,
    pub index: Option<u32>,
    pub mig_devices: Vec<KnownMigDevice>,
    /// Seen in this boot. Others are kept only to recognise them when they return.
    pub present: bool,
    /// Seen in an earlier boot, and not yet accounted for in this one.
    #[serde(default)]
    pub expected: bool,
    pub most_nvlinks: u32,
    pub uncorrected_ecc_errors: u64,
    /// The energy counter while a fault waits for a reset, which turns that counter back.
    pub energy_mark: Option<(Uptime, u64)>,
    /// For its PCIe replays, NVLink errors and NVLink recoveries.
    #[serde(default)]
    pub rises: [Rise; 3],
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct KnownMigDevice {
    pub uuid: String,
    pub index: u32,
    pub profile: String,
    pub instance: u32,
}

/// A counter as it was when it last began to rise. One that stands still causes no write.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rise(Option<(Uptime, u64)>);

impl Rise {
    /// By how much it has risen within `window`. The step that begins a window does not count, since
    /// it may have taken any time.
    pub fn to(&mut self, count: u64, at: Uptime, window: Duration) -> u64 {
        match self.0 {
            // Another monitor's probe may be older than the mark.
            Some((since, before)) if count == before || at < since => 0,
            Some((since, before)) if count > before && at <= since.plus(window) => count - before,
            _ => {
                self.0 = Some((at, count));
                0
            }
        }
    }
}

impl KnownGpu {
    pub fn id(&self) -> &str {
        self.uuid.as_deref().unwrap_or(&self.address)
    }

    pub fn index_of(&self, mig: &KnownMigDevice) -> Option<String> {
        Some(format!("{}:{}", self.index?, mig.index))
    }

    pub fn forget_boot(&mut self) {
        let expected = self.present || self.expected;
        let Self {
            address,
            uuid,
            name,
            ..
        } = std::mem::take(self);
        *self = Self {
            address,
            uuid,
            name,
            expected,
            ..Self::default()
        };
    }

    pub fn update(&mut self, gpu: &Gpu) {
        self.index = Some(gpu.index);
        let devices = gpu.mig_devices.iter().map(|mig| KnownMigDevice {
            uuid: mig.uuid.clone(),
            index: mig.index,
            profile: mig.profile.clone(),
            instance: mig.gpu_instance,
        });
        self.mig_devices = devices.collect();
    }
}
