//! The end-to-end tests: one executable, so that it is linked once, with a module per topic.
#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "all of it is test code"
)]

mod bug_report;
mod cdi_config;
mod cdi_generate;
mod cdi_refresh;
mod cdi_specs;
mod common;
mod config_in_force;
mod config_loss;
mod configure;
mod configure_toml;
mod container_cli;
mod discovery;
mod discovery_failed_reads;
mod doctor;
mod doctor_common;
mod doctor_routes;
mod doctor_smoke;
mod engines;
mod fail_closed;
mod faulty_gpus;
mod harness;
mod health;
mod health_common;
mod health_driver;
mod health_failed_reads;
mod health_lost;
mod health_metrics;
mod health_socket;
mod health_state;
mod hook;
mod hook_commands;
mod hook_driver;
mod hook_hostile;
mod hook_ldconfig;
mod hook_limits;
mod hook_root;
mod install;
mod install_engines;
mod install_failed_reads;
mod install_faults;
mod install_fixture;
mod install_operator;
mod install_records;
mod install_restarts;
mod install_whole;
mod inventory_cache;
mod kubernetes;
mod kubernetes_image;
mod kubernetes_operator;
mod manual;
mod nri;
mod nvml;
mod packages;
mod packages_archives;
mod packages_fixture;
mod peers;
mod plugin;
mod plugin_agent;
mod plugin_holders;
mod plugin_kubelet;
mod plugin_start;
mod pod_allocation;
mod prestart;
mod public_reports;
mod real_images;
mod real_nodes;
mod routes_fixture;
mod settings;
mod settings_api;
mod settings_crash;
mod settings_plugin_config;
mod settings_store;
mod settings_systemd;
mod shim;
mod shim_failures;
mod simulator;
mod start_cost;
mod upgrade;
mod withheld_gpus;
