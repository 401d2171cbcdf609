//! gpukit's daemons: one supervisor, the services that it runs, and the API.

pub mod api;
pub mod daemons;
pub mod metrics;
mod services;
mod supervisor;

pub use services::metrics::addresses;
pub use services::nri::NriFlags;
