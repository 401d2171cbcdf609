//! What a container start reads from the node, without NVML: the config, the cached inventory and
//! CDI specs. [`grant`] puts them together, by the same rules for the shim and for the hook.

pub mod cache;
pub mod config;
pub mod devices;
pub mod extras;
pub mod faults;
pub mod fingerprint;
pub mod grant;
pub mod kernel;
pub mod kubelet;
pub mod lookup;
pub mod low_level;
pub mod options;
pub mod record;
pub mod specs;
pub mod stale;
mod storage;
