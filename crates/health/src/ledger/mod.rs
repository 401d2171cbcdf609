//! The faults and events that are remembered, and the rules by which faults begin and end.
//!
//! A device is identified by its PCI address, because the kernel log gives nothing else.

mod clear;
mod exceptions;
mod gpus;
mod links;
mod probes;
mod rdma;
mod state;
#[cfg(test)]
mod tests;
mod xids;

pub use clear::Cleared;
pub use state::Event;
pub(crate) use state::Ledger;
pub use xids::ErrorCount;
