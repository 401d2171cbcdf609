//! Installs the toolkit on a node, and registers it with the node's engines.
//!
//! A front end describes the node as a [`Desired`] value, and [`reconcile`] makes it so. The same
//! function serves a dry run and the daemon's [`repair`] passes. [`uninstall`] undoes it all, and
//! [`status`] reports on it.

pub mod choices;
pub mod desired;
pub mod engine;
mod hook_file;
pub mod host_install;
mod in_use;
mod job;
mod journal;
mod links;
pub mod lock;
mod low_level;
mod node_spec;
pub mod package;
pub mod pid_file;
mod predecessor;
mod processes;
pub mod reconcile;
mod register;
pub mod repair;
pub mod running;
mod search;
mod service;
mod settings;
mod socket;
pub mod spec;
pub mod status;
pub mod target;
pub mod toolkit;
pub mod uninstall;
mod units;
mod unregister;

use std::fmt::Display;

use gpukit_edit::NOT_WRITABLE;

pub use self::desired::Desired;
pub use self::reconcile::{Outcome, Pass, reconcile};
pub use self::settings::{SETTINGS, roll_back};

const UNREADABLE: &str = "run as root, and check that the path can be read";
const NO_PROC: &str = "check that /proc is mounted";
/// Where the toolkit's programs are linked. In systemd's `PATH` it precedes the packages' directories.
const LINK_DIRECTORY: &str = "/usr/local/bin";

/// Whether a command takes its steps, or only prints them.
#[derive(Debug, Clone, Copy)]
pub struct Run {
    pub dry: bool,
}

impl Run {
    pub const APPLY: Self = Self { dry: false };

    /// Logs a step, given as an imperative in lower case, and tells whether to take it.
    pub fn step(self, step: impl Display) -> bool {
        tracing::info!("{} {step}", if self.dry { "would" } else { "->" });
        !self.dry
    }
}
