//! What the device plugin and the DRA driver share, so that no GPU is ever given out by both.
//!
//! One planner divides the GPUs between them, and one check of the holders withholds a GPU from
//! either side while a pod of the other has it.

pub mod records;

use std::collections::BTreeMap;
use std::sync::Arc;

use gpukit_health::Snapshot;
use gpukit_model::Problem;
use gpukit_model::cdi::Spec;

pub const DRIVER: &str = "gpu.nvidia.com";
pub const CDI_KIND: &str = "k8s.gpu.nvidia.com/claim";

/// What the DRA driver may do now.
#[derive(Debug, Clone, PartialEq)]
pub struct ClaimOffer {
    /// While it is off, the driver only serves the claims that it has prepared before.
    pub is_enabled: bool,
    pub snapshot: Snapshot,
    /// Every device of the node by UUID, or why no claim can be prepared.
    pub spec: Result<Arc<Spec>, Problem>,
    /// By UUID, the devices that are DRA's.
    pub devices: BTreeMap<String, Availability>,
}

impl ClaimOffer {
    /// For the claims that are prepared already.
    pub fn closed(self) -> Self {
        Self {
            is_enabled: false,
            devices: BTreeMap::new(),
            ..self
        }
    }

    pub(crate) fn off(snapshot: Snapshot) -> Self {
        Self {
            is_enabled: false,
            snapshot,
            spec: Err(Problem::new(
                "DRA is switched off on this node",
                "switch it on again",
            )),
            devices: BTreeMap::new(),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Availability {
    Offered,
    Unhealthy,
    Cordoned,
    /// A pod has it, or may have it, by the device plugin or as part of an earlier MIG layout.
    Withheld,
}
