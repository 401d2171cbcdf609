//! A snapshot as administrators and their scripts get it.

use gpukit_model::{Problem, Version};
use gpukit_node::faults::State;
use serde::{Deserialize, Serialize};

use crate::ledger::Event;
use crate::snapshot::{Device, Snapshot, unwatched};

/// The reply of `GET /health`, and the output of `gpukit health --json`.
#[derive(Serialize, Deserialize)]
pub struct Report {
    pub driver_version: Option<Version>,
    /// Why there is no driver version.
    pub problem: Option<Problem>,
    pub devices: Vec<Device>,
    pub events: Vec<Event>,
    pub warnings: Vec<Problem>,
    /// What this platform does not show of a GPU's health.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unwatched: Option<String>,
}

impl From<Snapshot> for Report {
    fn from(snapshot: Snapshot) -> Self {
        let unwatched = (snapshot.inventory.iter()).find_map(|found| unwatched(&found.driver));
        let version = snapshot.inventory.map(|found| found.driver.version);
        Self {
            driver_version: version.clone().ok(),
            problem: version.err(),
            devices: snapshot.devices,
            events: snapshot.events,
            warnings: snapshot.warnings,
            unwatched: unwatched.map(str::to_owned),
        }
    }
}

impl Report {
    /// Whether no device is unhealthy. The error says why there is no driver.
    pub fn all_usable(self) -> Result<bool, Problem> {
        let is_usable = |device: &Device| device.state != State::Unhealthy;
        (self.problem).map_or(Ok(self.devices.iter().all(is_usable)), Err)
    }

    /// Each remedy once, with the devices that need it.
    pub fn remedies(&self) -> Vec<(String, Vec<&Device>)> {
        let mut remedies: Vec<(String, Vec<_>)> = Vec::new();
        for device in &self.devices {
            let Some(remedy) = device.remedy(&self.warnings) else {
                continue;
            };
            match remedies.iter_mut().find(|(known, _)| *known == remedy) {
                Some((_, devices)) => devices.push(device),
                None => remedies.push((remedy, vec![device])),
            }
        }
        remedies
    }
}
