//! Decides what a container gets, and what happens to it when the node cannot serve it.

mod allocation;
pub mod cache;
pub mod claim;
mod decide;
mod from_specs;
mod helper;
pub mod kubelet;
mod live;
pub mod memory;
pub mod out_of_use;
mod outcome;

pub use decide::{Route, asked, decide};
pub use from_specs::{OUR_KINDS, why_moved};
pub use live::{Request, serve};
pub use outcome::{Failure, Grant, Holding, Warnings};
