//! What a monitor's threads send to its recorder.

use std::sync::mpsc::Sender;

use gpukit_model::{Problem, Remedy, Result};
use gpukit_node::faults::{Uptime, XidFilter};

use crate::kernel_log::{Record, Xid};
use crate::probe::Probe;

pub(super) enum Input {
    Record(Record),
    Xid(Xid, Uptime),
    Probe(Box<Probe>),
    LogFailed(Problem),
    Filter(XidFilter),
    /// The sender is dropped once all earlier inputs have been published.
    Flush(Sender<()>),
    Stop,
}

pub(super) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = std::thread::Builder::new().name(name.into()).spawn(work);
    (thread.map(drop).remedy("raise the limit on processes"))
        .map_err(|problem| problem.within("cannot start a thread"))
}
