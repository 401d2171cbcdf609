//! Decides what a container gets, and what happens to it when the node cannot serve it.

mod allocation;
pub mod cache;
mod decide;
pub mod faulty;
mod from_specs;
pub mod kubelet;
mod live;
mod outcome;

pub use decide::{Route, asked, decide};
pub use from_specs::{OUR_KINDS, why_moved};
pub use live::{Request, serve};
pub use outcome::{Failure, Grant, Warnings};
