//! The command lines of NVIDIA's tools, translated onto gpukit's own code.

pub(crate) mod config_manager;
pub(crate) mod container_cli;
pub(crate) mod ctk;
pub(crate) mod dcgm_exporter;
pub(crate) mod device_plugin;
pub(crate) mod feature_discovery;
mod given;
pub(crate) mod installer;
pub(crate) mod mig_parted;
pub(crate) mod mps_control_daemon;
pub(crate) mod switch;
