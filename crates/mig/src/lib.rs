//! Gives GPUs the MIG layout that was declared.
//!
//! ```text
//! label, settings, file ──▶ Layout ──(each GPU)──▶ Goal ──(its instances, their holders)──▶ Plan
//! ```
//!
//! There is no journal. Each run plans from what the GPUs have now, and so finishes what an earlier
//! one left. What a plan would destroy is cordoned first, and stays so until the plan is carried out.

mod apply;
pub mod declared;
mod geometry;
mod goal;
mod layout;
mod node;
pub mod parted;
mod plan;
mod release;
#[cfg(test)]
mod tests;

pub use apply::{Change, Obstacle, Outcome, Resets, forget};
pub use declared::{Declared, Origin};
pub use geometry::{Instance, device_name, room_for};
pub use gpukit_nvml::MigGpu;
pub use layout::{Form, Layout, Rule};
pub use node::Node;
pub use plan::Plan;
pub use release::is_released_by_others;
