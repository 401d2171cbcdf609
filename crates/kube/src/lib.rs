//! Gives GPUs to Kubernetes pods: the kubelet's device plugin, and an NRI plugin for the engine.

pub mod cri;
pub mod nri;
pub mod plugin;
pub mod pod_resources;
pub mod prefer;
pub mod proto;
pub mod resources;
mod sockets;
#[cfg(test)]
mod tests;
