//! The handle of a monitor, and what its sources tell it.

use std::sync::mpsc::{self, Sender, SyncSender};
use std::time::Duration;

use gpukit_model::inventory::DriverSettings;
use gpukit_model::{Problem, Result};
use gpukit_node::faults::Uptime;
use tokio::sync::watch;

use crate::follower::{Follower, Order};
use crate::keeper::Keeper;
use crate::kernel_log::Record;
use crate::ledger::{ErrorCount, Xid};
use crate::look::Look;
use crate::worker::spawn;
use crate::{Options, Reading, Snapshot, Time};

/// How long a start waits for the driver. One that is slow or hangs must not hold up the caller.
const FIRST_LOOK: Duration = Duration::from_secs(2);
const QUEUE: usize = 256;
const REFRESH_WAIT: Duration = Duration::from_secs(10);

pub(crate) enum Input {
    Record(Record),
    Xid(Xid, Uptime),
    Look(Box<Look>),
    LogFailed(Problem),
    /// The sender is dropped once all that came before has been published.
    Flush(Sender<()>),
    Stop,
}

/// What changes too often to be part of a [`Snapshot`].
#[derive(Debug, Clone, Default)]
pub struct Measurements {
    /// Empty unless the latest probe succeeded.
    pub readings: Vec<Reading>,
    /// When a probe last succeeded.
    pub probed: Option<Time>,
    pub errors: Vec<ErrorCount>,
}

/// Stops when it is dropped.
pub struct Monitor {
    snapshots: watch::Receiver<Snapshot>,
    measurements: watch::Receiver<Measurements>,
    inputs: SyncSender<Input>,
    orders: Sender<Order>,
}

impl Monitor {
    /// Blocks for at most about two seconds. Until the driver has answered or failed, snapshots
    /// list no device; the first that does holds the stored faults, the XIDs that were already in
    /// the kernel log, and a probe. A missing driver is no error: snapshots tell of it.
    pub fn start(options: Options) -> Result<Self> {
        let (snapshots_in, snapshots) = watch::channel(Snapshot::starting());
        let (measurements_in, measurements) = watch::channel(Measurements::default());
        let (inputs, received) = mpsc::sync_channel(QUEUE);
        let (orders, ordered) = mpsc::channel();
        let (first_look, looked) = mpsc::channel();
        let follower = Follower::new(options.clone(), inputs.clone());
        let mut keeper = Keeper::new(options, inputs.clone(), snapshots_in, measurements_in);
        spawn("health", move || {
            keeper.prepare();
            // If a thread cannot be had, the closed channel of snapshots tells the caller.
            if spawn("driver", move || follower.run(&ordered)).is_ok() {
                keeper.run(&received, first_look);
            }
        })?;
        let _ = looked.recv_timeout(FIRST_LOOK);
        Ok(Self {
            snapshots,
            measurements,
            inputs,
            orders,
        })
    }

    /// A new snapshot may differ from the last in its events alone.
    pub fn subscribe(&self) -> watch::Receiver<Snapshot> {
        let mut snapshots = self.snapshots.clone();
        snapshots.mark_unchanged();
        snapshots
    }

    pub fn snapshot(&self) -> Snapshot {
        self.snapshots.borrow().clone()
    }

    pub fn measurements(&self) -> Measurements {
        self.measurements.borrow().clone()
    }

    /// Follows another driver from now on, if these settings differ.
    pub fn follow(&self, settings: DriverSettings) {
        let _ = self.orders.send(Order::Follow(settings));
    }

    /// Starts a look at the driver, and blocks until what others have stored is published.
    pub fn refresh(&self) {
        let _ = self.orders.send(Order::LookNow);
        let (sender, flushed) = mpsc::channel();
        let _ = self.inputs.send(Input::Flush(sender));
        let _ = flushed.recv_timeout(REFRESH_WAIT);
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        let _ = self.inputs.try_send(Input::Stop);
    }
}
