//! The services. Each is an async function that takes its [`Service`](crate::supervisor::Service)
//! and what it needs, and reports its state.

pub(crate) mod api;
pub(crate) mod cdi_refresh;
pub(crate) mod device_plugin;
pub(crate) mod driver_config;
pub(crate) mod health;
pub(crate) mod install_repair;
pub(crate) mod metrics;
pub(crate) mod nri;
pub(crate) mod pod_labels;
pub(crate) mod ready_file;
pub(crate) mod settings;
pub(crate) mod settings_recovery;
