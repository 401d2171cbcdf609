//! Keeps the health of each GPU and MIG device.
//!
//! ```text
//! kernel log ──┐
//! XID events ──┼─▶ ledger ──▶ view ──▶ Snapshot
//! probes ──────┘
//! ```
//!
//! A *probe* reads the inventory and the sensors once. The *ledger* is the file of faults and
//! events, which any number of processes may share. A [`Monitor`] runs all this continuously, and
//! [`check()`] runs it once without storing anything. Both start an NVML worker, so the calling
//! process must be `gpukit`.

mod catalogue;
mod check;
mod clear;
mod config;
pub mod cordons;
mod directories;
pub mod kernel_log;
mod ledger;
mod ledgers;
mod monitor;
mod probe;
mod release;
mod report;
mod reset;
mod smi;
mod snapshot;
mod store;
mod tested;
mod view;

pub use check::{Measurement, check, check_with_usage, measure};
pub use clear::clear;
pub use config::{HealthConfig, parse_period, xid_filter};
pub use gpukit_node::faults::{Action, Cause, State, Time, XidFilter};
pub use gpukit_nvml::Reading;
pub use ledger::{Cleared, ErrorCount, Event};
pub use monitor::{Measurements, Monitor, Telemetry};
pub use probe::needs_fabric_manager;
pub use release::{DEFAULT_RELEASE, hold_driver, is_driver_released, release, resume};
pub use report::Report;
pub use reset::Reset;
pub use smi::Smi;
pub use snapshot::{Device, Snapshot, unwatched};
pub use tested::{Flaw, TestResult, is_tested, record_tests};
pub use view::LatestXid;
