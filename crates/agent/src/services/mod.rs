//! The services. Each is an async function that takes its [`Service`](crate::supervisor::Service)
//! and what it needs, and reports its state.

pub(crate) mod api;
pub(crate) mod boot_test;
pub(crate) mod cdi_refresh;
pub(crate) mod config_link;
pub(crate) mod device_plugin;
pub(crate) mod dra;
pub(crate) mod driver_config;
pub(crate) mod driver_pause;
pub(crate) mod events;
pub(crate) mod feature_labels;
pub(crate) mod health;
pub(crate) mod install_repair;
pub(crate) mod metrics;
pub(crate) mod mig;
pub(crate) mod mps;
pub(crate) mod node_report;
pub(crate) mod node_watch;
pub(crate) mod nri;
pub(crate) mod pod_labels;
pub(crate) mod ready_file;
pub(crate) mod settings;
pub(crate) mod settings_recovery;
pub(crate) mod xid_filter;
