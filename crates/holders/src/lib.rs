//! Finds out who holds each GPU, hands out free ones, and limits their memory.
//!
//! ```text
//! grant records ──┐
//! /proc ──────────┴─▶ containers ──┐
//! NVML's processes ────────────────┼─▶ Holders
//! the kubelet's allocations ───────┘
//! ```
//!
//! A container *holds* the GPUs that it named, whether or not it uses them. A container that was
//! given `all`, and a process on the host, hold those on which they have a process. Nothing is kept
//! up to date by a daemon: each answer is worked out from what runs now.

pub mod cgroups;
mod claim;
mod containers;
mod devices;
mod evidence;
mod finder;
mod holder;
mod identity;
mod memory;
mod overview;

pub use claim::claim;
pub use finder::{Finder, record_running};
pub use holder::{DeviceHolders, Holder, HolderKind, Holders, Unattributed};
pub use identity::Identity;
pub use memory::limit_memory;
pub use overview::{DeviceOverview, Overview};
