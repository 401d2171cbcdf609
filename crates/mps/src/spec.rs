//! What a daemon serves.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spec {
    pub devices: Vec<Limited>,
    /// Of the multiprocessors, for each client.
    pub thread_percent: Option<u32>,
    /// Otherwise a client waits until those of every other user have ended.
    pub is_multi_user: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limited {
    /// Of a GPU or a MIG device.
    pub uuid: String,
    /// For each client.
    pub memory_mib: Option<u64>,
}

impl Spec {
    /// By the ordinal of each device. The daemon also takes a UUID, and some ignore it without a word.
    pub(crate) fn memory_limits(&self) -> impl Iterator<Item = (usize, u64)> {
        let devices = self.devices.iter().enumerate();
        devices.filter_map(|(ordinal, device)| Some((ordinal, device.memory_mib?)))
    }

    /// The variables that set these limits, for a daemon or for a client.
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        let memory = Vec::from_iter(
            self.memory_limits()
                .map(|(ordinal, mib)| format!("{ordinal}={mib}M")),
        );
        let memory =
            (!memory.is_empty()).then(|| ("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", memory.join(",")));
        let threads =
            (self.thread_percent).map(|it| ("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", it.to_string()));
        threads.into_iter().chain(memory).collect()
    }
}
