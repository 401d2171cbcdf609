//! Gives GPUs to Kubernetes pods: the kubelet's device plugin, and an NRI plugin for the engine.

pub mod claims;
pub mod cri;
pub mod listener;
pub mod live_pods;
pub mod nri;
pub mod plugin;
pub mod pod_resources;
pub mod prefer;
pub mod proto;
pub mod resources;
pub mod sockets;
mod stamp;
#[cfg(test)]
mod tests;
