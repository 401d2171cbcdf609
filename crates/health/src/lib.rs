//! Keeps the health of each GPU and MIG device.
//!
//! A [`Monitor`] follows the node for as long as it lives; [`check`] looks once. Both give a
//! [`Snapshot`], and neither loads NVML into the calling process, which must be `gpukit`: they run
//! it again as a [`worker`], which can be killed.
//!
//! Reports from the kernel log, NVML's events and probes all go into one ledger, which is a file
//! that any number of processes may share. A snapshot is a view of that ledger.

mod catalogue;
mod clear;
mod directories;
mod follower;
mod keeper;
pub mod kernel_log;
mod ledger;
mod look;
mod monitor;
mod once;
mod options;
mod reading;
mod records;
mod release;
mod snapshot;
mod store;
mod view;
pub mod worker;

pub use clear::{clear, probe_and_clear};
pub use directories::Directories;
pub use gpukit_node::faults::{Action, State, Time, XidFilter};
pub use ledger::{Cleared, ErrorCount};
pub use look::needs_fabric_manager;
pub use monitor::{Measurements, Monitor};
pub use once::{check, measure};
pub use options::Options;
pub use reading::Reading;
pub use release::{release, resume};
pub use snapshot::{Device, Event, Snapshot};
