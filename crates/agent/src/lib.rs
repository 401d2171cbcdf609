//! gpukit's daemons: one supervisor, the services that it runs, and the API.

pub mod api;
pub mod daemons;
pub mod metrics;
mod services;
mod supervisor;

pub use services::config_link::{Fallback, LinkOptions};
pub use services::feature_labels::{FeatureOptions, Output, Schedule};
pub use services::metrics::addresses;
pub use services::mig::MigFlags;
pub use services::mps::stop_unused;
pub use services::node_watch::NodeAddress;
pub use services::nri::NriFlags;
