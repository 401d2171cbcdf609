//! What the Kubernetes API server is told of a node: its labels, conditions, taint and events.
//!
//! Nothing that gives GPUs to pods waits for anything here.

mod clean;
mod client;
mod conditions;
mod events;
pub mod labels;
mod mig_state;
mod node;
pub mod node_feature;
mod node_object;
mod ownership;
mod pace;
pub mod pod_labels;
mod reporter;
mod watch;

pub use clean::clean_nodes;
pub use client::{call, connect};
pub use events::{Change, Events};
pub use kube::Client;
pub use mig_state::{has_mig_state, pause_monitors, write_mig_state};
pub use node::{Node, NodeWatch, label, pause};
pub use pace::Pace;
pub use reporter::{ReportOptions, Reporter};
pub use watch::Watch;
