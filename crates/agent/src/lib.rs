//! gpukit's daemons: one supervisor, the services that it runs, and the API.

pub mod api;
pub mod daemons;
mod services;
mod supervisor;

pub use services::nri::NriFlags;
