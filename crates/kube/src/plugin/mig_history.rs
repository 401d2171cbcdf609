//! Which device nodes each MIG device has or had. A pod may hold one that is gone, and its UUID
//! does not tell which GPU it was part of.

use std::collections::BTreeMap;
use std::path::PathBuf;

use gpukit_model::Result;

use super::stored;
use crate::resources::Device;

const FILE: &str = "mig-devices.json";
/// Each new layout brings new UUIDs. Beyond this many, those that are gone are forgotten.
const MAX_DEVICES: usize = 2000;

#[derive(Default)]
pub(super) struct MigHistory {
    nodes_by_uuid: BTreeMap<String, Vec<PathBuf>>,
    is_stored: bool,
}

impl MigHistory {
    /// Adds these devices and what an earlier plugin stored, and stores the whole.
    pub(super) fn record(&mut self, devices: &[&Device]) -> Result<()> {
        for device in devices.iter().filter(|device| device.is_mig) {
            let nodes: Vec<_> = device.nodes.iter().map(|node| node.path.clone()).collect();
            let old = self
                .nodes_by_uuid
                .insert(device.uuid.clone(), nodes.clone());
            self.is_stored &= old == Some(nodes);
        }
        if self.is_stored {
            return Ok(());
        }
        let mut all: BTreeMap<_, _> = stored::load(FILE)?.unwrap_or_default();
        all.append(&mut self.nodes_by_uuid);
        if all.len() > MAX_DEVICES {
            all.retain(|uuid, _| devices.iter().any(|device| device.uuid == *uuid));
        }
        self.nodes_by_uuid = all;
        if !self.nodes_by_uuid.is_empty() {
            stored::save(FILE, &self.nodes_by_uuid)?;
        }
        self.is_stored = true;
        Ok(())
    }

    /// Whether a container that was given the MIG device `uuid` may reach `device`. It keeps its
    /// device nodes when the GPU is partitioned again, and they then open the new MIG devices.
    pub(super) fn may_reach(&self, uuid: &str, device: &Device) -> bool {
        let Some(old) = self.nodes_by_uuid.get(uuid) else {
            // With no record of it, it may have been in the place of any MIG device.
            return device.is_mig;
        };
        let shared = device.nodes.iter().filter(|node| old.contains(&node.path));
        // All MIG devices of a GPU have that GPU's own node in common.
        shared.count() > usize::from(device.is_mig)
    }
}
