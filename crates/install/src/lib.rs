//! Toolkit generations and engine configs.
//!
//! [`toolkit`] puts the programs and their config in place. [`register`] then makes an engine use
//! them, and [`uninstall`] undoes both, in the opposite order. Where a deb or an rpm has put the
//! programs in place, [`package`] does the rest.

// FORWARDER
pub use gpukit_edit::change;
pub mod choices;
pub mod engine;
mod in_use;
pub mod journal;
pub mod links;
pub mod lock;
pub mod package;
mod predecessor;
mod processes;
pub mod register;
pub mod service;
pub mod status;
pub mod target;
pub mod toolkit;
pub mod uninstall;

use std::fmt::Display;

use gpukit_edit::NOT_WRITABLE;

const UNREADABLE: &str = "run as root, and check that the path can be read";
const NO_PROC: &str = "check that /proc is mounted";

/// How a job is done, and where it tells what it does.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    /// Only tell what would be done.
    pub dry: bool,
    /// Takes a line, or a diff.
    pub tell: &'a dyn Fn(&str),
}

impl Run<'_> {
    pub fn say(self, message: impl Display) {
        (self.tell)(message.to_string().trim_end());
    }

    pub fn warn(self, message: impl Display) {
        self.say(format_args!("warning: {message}"));
    }

    /// Announces a step, given as an imperative in lower case, and tells whether to take it.
    pub fn step(self, step: impl Display) -> bool {
        let mark = if self.dry { "would" } else { "->" };
        self.say(format_args!("{mark} {step}"));
        !self.dry
    }
}
