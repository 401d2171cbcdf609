//! Keeps the Node's labels, conditions and taint true.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gpukit_cluster::labels::{DRIVER_PREFIX, Labeller, Labels, MACHINE_TYPE_FILE, TIMESTAMP};
use gpukit_cluster::{Node, ReportOptions, Reporter};
use gpukit_health::{Monitor, Snapshot};
use gpukit_model::{Remedy, Result};
use gpukit_node::kernel;
use tokio::sync::watch;

use super::device_plugin::{Role, STANDS_BY};
use super::node_watch::Watched;
use crate::supervisor::{REPORT_BUG, Service, State};

/// For retries, the heartbeat, and what only the sensors show.
const INTERVAL: Duration = Duration::from_secs(1);
/// Labels outlast a failure of the driver this long, so that one bad probe does not move pods.
const GRACE: Duration = Duration::from_secs(5);
/// A shutdown waits this long for the device plugin to hand over, and again for the last write.
const STOP_WAIT: Duration = Duration::from_secs(3);

pub(crate) async fn run(
    service: Service,
    options: ReportOptions,
    monitor: Arc<Monitor>,
    mut nodes: watch::Receiver<Watched>,
    mut roles: watch::Receiver<Role>,
) -> Result<()> {
    let mut snapshots = monitor.subscribe();
    let mut report = Report {
        options,
        monitor,
        reporter: None,
        labeller: Labeller::new(MACHINE_TYPE_FILE.into()),
        failing_since: None,
    };
    let reporting = async {
        loop {
            let snapshot = snapshots.borrow_and_update().clone();
            let role = roles.borrow_and_update().clone();
            let watched = nodes.borrow_and_update().clone();
            let mut warnings = Vec::new();
            let state = (report.update(&watched, &snapshot, &role, &mut warnings)).await;
            service.report_with(state, warnings);
            tokio::select! {
                changed = snapshots.changed() => changed.remedy(REPORT_BUG)?,
                Ok(()) = roles.changed() => {}
                Ok(()) = nodes.changed() => {}
                () = tokio::time::sleep(INTERVAL) => {}
            }
        }
    };
    tokio::select! {
        biased;
        () = service.stopping() => {}
        failed = reporting => return failed,
    }
    // The channel closes when the device plugin has ended.
    let _ = tokio::time::timeout(STOP_WAIT, roles.wait_for(|_| false)).await;
    let leads = roles.borrow().leads;
    if let Some(reporter) = report.reporter.as_mut().filter(|_| leads)
        && let Ok(Err(problem)) = tokio::time::timeout(STOP_WAIT, reporter.report_stop()).await
    {
        tracing::debug!("{problem}");
    }
    Ok(())
}

struct Report {
    options: ReportOptions,
    monitor: Arc<Monitor>,
    reporter: Option<Reporter>,
    labeller: Labeller,
    failing_since: Option<Instant>,
}

impl Report {
    async fn update(
        &mut self,
        watched: &Watched,
        snapshot: &Snapshot,
        role: &Role,
        warnings: &mut Vec<String>,
    ) -> State {
        // The watch's own service says why there is no Node.
        let Watched::Current(client, node) = watched else {
            self.reporter = None;
            return State::Starting;
        };
        let new = || Reporter::new(client.clone(), Node::clone(node), self.options.clone());
        let reporter = self.reporter.get_or_insert_with(new);
        reporter.observe(node);
        if !role.leads {
            return State::Ready(STANDS_BY.to_owned());
        } else if snapshot.is_starting() {
            return State::Starting;
        }
        let health = Some(snapshot).filter(|_| !role.is_idle);
        let health = reporter.report_health(health, warnings).await;

        let (readings, config) = (self.monitor.measurements().readings, &role.config);
        let found = (config.as_ref().filter(|_| self.options.labels))
            .map(|config| self.labeller.labels(snapshot, &readings, config, warnings));
        if snapshot.inventory.is_ok() {
            self.failing_since = None;
        }
        let mut written = reporter.written_labels();
        written.remove(TIMESTAMP);
        let labels = match found {
            _ if role.is_idle || !self.options.labels => Labels::new(),
            Some(Some(labels)) => labels,
            Some(None)
                if self
                    .failing_since
                    .get_or_insert_with(Instant::now)
                    .elapsed()
                    > GRACE =>
            {
                without_driver(written, gpukit_cluster::pause(node).is_some())
            }
            _ => written,
        };
        let summary = format!("{} labels", labels.len());
        let labels = reporter.report_labels(labels, warnings).await;
        health.and(labels).map(|()| summary).into()
    }
}

/// While the kernel module is loaded, pods may be at work on the GPUs, and a kubelet that restarts
/// ends those whose node selector no longer matches. So the hardware's labels stay.
fn without_driver(mut labels: Labels, is_paused: bool) -> Labels {
    let is_removed = !is_paused && matches!(kernel::module_version(), Ok(None));
    labels.retain(|name, _| !is_removed && !name.starts_with(DRIVER_PREFIX));
    labels
}
