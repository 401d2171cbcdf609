//! The agent's HTTP API, and a client for it. docs/openapi.yaml describes the routes.

pub mod client;
pub(crate) mod connections;
pub(crate) mod health;
pub(crate) mod readiness;
pub(crate) mod reply;
pub(crate) mod settings;
pub(crate) mod socket;
pub mod web_config;

pub const DEFAULT_SOCKET: &str = "/run/gpukit/api.sock";
