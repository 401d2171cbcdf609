//! Watches the node continuously. The prober, the kernel log and NVML's events each have a thread,
//! and send to the recorder, which alone touches the ledger.

mod input;
mod prober;
mod recorder;
mod telemetry;

use std::sync::mpsc::{self, Sender, SyncSender};
use std::time::Duration;

use gpukit_model::Result;
use gpukit_model::inventory::DriverSettings;
use gpukit_node::faults::XidFilter;
use input::{Input, spawn};
use prober::{Command, Prober};
pub use recorder::Measurements;
use recorder::Recorder;
pub use telemetry::Telemetry;
use tokio::sync::watch;

use crate::clear::clear_for_monitor;
use crate::config::HealthConfig;
use crate::ledger::Cleared;
use crate::release;
use crate::snapshot::Snapshot;

/// How long a start waits for the first probe. A driver that hangs must not hold up the caller.
const START_WAIT: Duration = Duration::from_secs(2);
const REFRESH_WAIT: Duration = Duration::from_secs(10);
const QUEUE: usize = 256;

/// Stops when it is dropped.
pub struct Monitor {
    config: HealthConfig,
    followed: watch::Sender<DriverSettings>,
    snapshots: watch::Receiver<Snapshot>,
    measurements: watch::Receiver<Measurements>,
    telemetry: watch::Receiver<Option<Telemetry>>,
    inputs: SyncSender<Input>,
    commands: Sender<Command>,
}

impl Monitor {
    /// Blocks for at most about two seconds. Until the driver has answered or failed, snapshots
    /// list no device; the first that does holds the stored faults, the XIDs that were already in
    /// the kernel log, and a probe. A missing driver is no error: snapshots report it.
    pub fn start(config: HealthConfig) -> Result<Self> {
        let (snapshots_in, snapshots) = watch::channel(Snapshot::starting());
        let (measurements_in, measurements) = watch::channel(Measurements::default());
        let (inputs, received) = mpsc::sync_channel(QUEUE);
        let (commands, commanded) = mpsc::channel();
        let (first_probe, probed) = mpsc::channel();
        let (telemetry_in, telemetry) = watch::channel(None);
        let prober = Prober::new(config.clone(), inputs.clone(), telemetry_in);
        let mut recorder = Recorder::new(
            config.clone(),
            inputs.clone(),
            snapshots_in,
            measurements_in,
        );
        spawn("health", move || {
            recorder.prepare();
            // If this thread cannot be started, the caller sees the channel of snapshots close.
            if spawn("prober", move || prober.run(&commanded)).is_ok() {
                recorder.run(&received, first_probe);
            }
        })?;
        let _ = probed.recv_timeout(START_WAIT);
        Ok(Self {
            followed: watch::Sender::new(config.driver.clone()),
            config,
            snapshots,
            measurements,
            telemetry,
            inputs,
            commands,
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

    /// It is read from the first call on, and is `None` until the first reading.
    pub fn telemetry(&self) -> watch::Receiver<Option<Telemetry>> {
        if self.telemetry.borrow().is_none() {
            let _ = self.commands.send(Command::StartTelemetry);
        }
        self.telemetry.clone()
    }

    /// Follows another driver from now on, if these settings differ.
    pub fn follow(&self, settings: DriverSettings) {
        self.followed.send_replace(settings.clone());
        let _ = self.commands.send(Command::Follow(settings));
    }

    /// Those that it follows.
    pub fn driver_settings(&self) -> DriverSettings {
        self.followed.borrow().clone()
    }

    /// Makes these the exceptions to the catalogue. It may block for a moment.
    pub fn filter(&self, filter: XidFilter) {
        let _ = self.inputs.send(Input::Filter(filter));
    }

    /// Like [`crate::clear()`]. This and the next two block.
    pub fn clear(&self, device: &str) -> Result<Result<Cleared>> {
        let cleared = clear_for_monitor(&self.config, device);
        self.refresh();
        cleared
    }

    /// Has every monitor on the node let go of the driver for `period`.
    pub fn release(&self, period: Duration) -> Result<()> {
        release::release_and_notify(period, || self.refresh())
    }

    pub fn resume(&self) -> Result<()> {
        release::resume().map(|()| self.refresh())
    }

    /// Starts a probe, and blocks until what others have stored is published.
    pub fn refresh(&self) {
        let _ = self.commands.send(Command::ProbeNow);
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
