//! Keeps the declared MIG layout, and takes it from the Node's label or the settings.

mod pass;
mod report;

use std::sync::Arc;
use std::time::{Duration, Instant};

use gpukit_health::Monitor;
use gpukit_mig::declared::LABEL;
use gpukit_model::inventory::Inventory;
use gpukit_model::{ErrorKind, Result};
use tokio::sync::watch;

pub use self::pass::MigFlags;
pub(crate) use self::pass::restore;
use self::pass::{Label, Progress, Sources};
use self::report::NodeReport;
use super::device_plugin::{Role, STANDS_BY};
use super::node_watch::Watched;
use crate::supervisor::{Service, State, blocking};

const INTERVAL: Duration = Duration::from_secs(1);
/// How long a start waits for the label, before it goes by the layout that is stored.
const LABEL_WAIT: Duration = Duration::from_secs(3);
/// How often to look whether a holder has gone.
const RECHECK: Duration = Duration::from_secs(5);
/// A change of the mode stops all monitors for a moment, so retries back off to this.
const MAX_BACKOFF: Duration = Duration::from_secs(5 * 60);

/// Which inventory the device plugin may offer GPUs from. A GPU that has lost its layout, as in a
/// reboot, must be cordoned first.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) enum Clearance {
    #[default]
    None,
    Only(Box<Inventory>),
    Any,
}

impl Clearance {
    pub(crate) fn covers(&self, inventory: &Inventory) -> bool {
        matches!(self, Self::Only(checked) if **checked == *inventory) || *self == Self::Any
    }
}

pub(crate) struct Inputs {
    pub(crate) flags: MigFlags,
    pub(crate) monitor: Arc<Monitor>,
    pub(crate) roles: watch::Receiver<Role>,
    pub(crate) nodes: Option<watch::Receiver<Watched>>,
    pub(crate) sends_events: bool,
}

/// The last pass, and what it started from.
struct Last {
    sources: Sources,
    inventory: Inventory,
    progress: Progress,
    at: Instant,
    backoff: Duration,
}

impl Last {
    /// Whether another client of the driver is in the way, and has not been for long.
    fn wants_driver(&self) -> bool {
        matches!(&self.progress, Progress::Failed(it) if it.kind == ErrorKind::Busy)
            && self.backoff < MAX_BACKOFF
    }

    fn is_due(&self) -> bool {
        match self.progress {
            Progress::Reached(_) | Progress::Undeclared => false,
            Progress::Waiting(None) => true,
            Progress::Waiting(_) | Progress::Blocked(_) => self.at.elapsed() > RECHECK,
            Progress::Failed(_) | Progress::Rejected(_) => self.at.elapsed() > self.backoff,
        }
    }
}

pub(crate) async fn run(
    service: Service,
    mut inputs: Inputs,
    clearance: watch::Sender<Clearance>,
) -> Result<()> {
    if let Some(nodes) = inputs.nodes.as_mut().filter(|_| inputs.flags.follows_label) {
        let answered = nodes.wait_for(|watched| !matches!(watched, Watched::Waiting));
        let _ = tokio::time::timeout(LABEL_WAIT, answered).await;
    }
    let (mut snapshots, mut last) = (inputs.monitor.subscribe(), None::<Last>);
    let mut report = NodeReport::new(inputs.sends_events);
    loop {
        let inventory = snapshots.borrow_and_update().inventory.clone();
        let watched = inputs
            .nodes
            .as_ref()
            .map(|it| it.borrow().clone())
            .unwrap_or_default();
        let (label, mut warnings) = label(&watched, &inputs.flags);
        let flags = inputs.flags.clone();
        let sources = blocking(move || Sources::read(&label, &flags)).await?;
        let has_label = sources.has_label;
        let is_paused = watched
            .last_seen()
            .is_some_and(|node| gpukit_cluster::pause(node).is_some());
        // The plugin learns whether it leads only by offering, which must wait for the first pass.
        let leads = inputs.roles.borrow().leads || *clearance.borrow() == Clearance::None;
        let state = match inventory {
            _ if sources.is_empty() && last.as_ref().is_none_or(|it| it.sources.is_empty()) => {
                clearance.send_if_modified(|old| std::mem::replace(old, Clearance::Any) != *old);
                State::Off
            }
            _ if !leads => {
                // The leader may undo what this agent has done.
                last = None;
                clearance.send_replace(Clearance::Any);
                State::Ready(STANDS_BY.to_owned())
            }
            Ok(inventory) if !is_paused && !gpukit_mig::is_released_by_others() => {
                let is_same = |last: &Last| last.sources == sources && last.inventory == inventory;
                let done = match last.take() {
                    Some(last) if is_same(&last) && !last.is_due() => last,
                    old => {
                        if has_label
                            && old
                                .as_ref()
                                .is_none_or(|it| it.sources.wanted != sources.wanted)
                            && sources.is_new()
                        {
                            warnings.extend(
                                report.write(&watched, Some(&Progress::Waiting(None))).await,
                            );
                        }
                        let backoff = old
                            .filter(is_same)
                            .map_or(RECHECK, |it| MAX_BACKOFF.min(2 * it.backoff));
                        let (monitor, flags) = (inputs.monitor.clone(), inputs.flags.clone());
                        let (start, gate) = (sources.clone(), clearance.clone());
                        let progress = blocking(move || {
                            start.pursue(&monitor.driver_settings(), flags.resets, || {
                                _ = gate.send_replace(Clearance::Any)
                            })
                        });
                        Last {
                            progress: progress.await?,
                            sources,
                            inventory,
                            at: Instant::now(),
                            backoff,
                        }
                    }
                };
                // Whoever else is changing the GPUs has cordoned them, unless they too have only just begun.
                let is_anothers = done.progress == Progress::Waiting(None);
                clearance.send_if_modified(|old| {
                    let now = Clearance::Only(Box::new(done.inventory.clone()));
                    let is_cleared =
                        *old == Clearance::Any || (is_anothers && *old != Clearance::None);
                    is_cleared && std::mem::replace(old, now) != *old
                });
                let progress = &last.insert(done).progress;
                warnings.extend(report.write(&watched, has_label.then_some(progress)).await);
                progress.state(&mut warnings)
            }
            _ => State::Ready("waiting for the driver".to_owned()),
        };
        if state == State::Off && leads && inputs.flags.follows_label {
            warnings.extend(report.write(&watched, None).await);
        }
        if leads && inputs.flags.follows_label {
            warnings.extend(
                report
                    .pause_monitors(&watched, last.as_ref().is_some_and(Last::wants_driver))
                    .await,
            );
        }
        service.report_with(state, warnings);
        tokio::select! {
            Ok(()) = snapshots.changed() => {}
            () = tokio::time::sleep(INTERVAL) => {}
        }
    }
}

/// Also returns warnings.
fn label(watched: &Watched, flags: &MigFlags) -> (Label, Vec<String>) {
    let unfollowed = if flags.is_of_chart && !flags.follows_label {
        Label::Absent
    } else {
        Label::Unknown
    };
    let Some(node) = watched.last_seen() else {
        return (unfollowed, Vec::new());
    };
    let has_manager = gpukit_cluster::label(node, "nvidia.com/gpu.deploy.mig-manager").is_some();
    match (gpukit_cluster::label(node, LABEL), flags.follows_label) {
        (Some(name), true) => (Label::Named(name.to_owned()), Vec::new()),
        (Some(_), false) if !has_manager => {
            let warning = format!(
                "the label {LABEL} has no effect; to follow it, set the chart's mig.enabled, or give --mig-label"
            );
            (unfollowed, vec![warning])
        }
        (None, true) => (Label::Absent, Vec::new()),
        (_, false) => (unfollowed, Vec::new()),
    }
}
