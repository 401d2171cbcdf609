//! Runs the control daemons of NVIDIA's Multi-Process Service.
//!
//! Each shared GPU, MIG device or claim has a daemon of its own, so that a fault or a new setting
//! reaches no other's clients. A daemon outlives the process that started it. All that is known of it
//! is in its directory, where the next keeper, and a device plugin in another pod, find it.

mod control;
mod daemon;
mod keep;
mod launch;
mod root;
mod spec;

pub use daemon::{Daemon, PIPE_VARIABLE};
pub use launch::{LAUNCH_COMMAND, launch};
pub use root::{POD_ROOT, Root};
pub use spec::{Limited, Spec};
