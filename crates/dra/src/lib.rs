//! The driver `gpu.nvidia.com` for Kubernetes' dynamic resource allocation.
//!
//! ```text
//!                  ┌─▶ devices ──▶ slices ──▶ API server
//! ClaimOffer ──────┤
//! (the planner's)  └─▶ prepare ◀── kubelet    (a record and a CDI spec for each claim)
//! ```

mod allocation;
mod api;
mod config;
mod devices;
mod driver;
mod health;
mod kubelet;
mod mps;
mod prepare;
mod slices;
mod specs;

pub use api::Api;
pub use config::DeviceConfig;
pub use driver::Driver;
pub use kubelet::Registration;
pub use slices::{Publisher, Slice, gpus_in, watch_slices};
