//! Keeps the Node's labels, conditions and taint true.

use std::sync::Arc;
use std::time::Duration;

use gpukit_cluster::labels::{Labeller, Labels, MACHINE_TYPE_FILE};
use gpukit_cluster::{Node, ReportOptions, Reporter};
use gpukit_health::{Monitor, Snapshot};
use gpukit_model::{Remedy, Result};
use tokio::sync::watch;

use super::device_plugin::{Role, STANDS_BY};
use super::node_watch::Watched;
use crate::supervisor::{REPORT_BUG, Service};

/// For retries, the heartbeat, and what only the sensors show.
const INTERVAL: Duration = Duration::from_secs(1);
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
    };
    let reporting = async {
        loop {
            let snapshot = snapshots.borrow_and_update().clone();
            let role = roles.borrow_and_update().clone();
            let watched = nodes.borrow_and_update().clone();
            let mut warnings = Vec::new();
            if let Some(result) = report
                .update(&watched, &snapshot, &role, &mut warnings)
                .await
            {
                service.report_remote(result, warnings);
            }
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
}

impl Report {
    /// `None` while there is nothing to report from. The other services say why.
    async fn update(
        &mut self,
        watched: &Watched,
        snapshot: &Snapshot,
        role: &Role,
        warnings: &mut Vec<String>,
    ) -> Option<Result<String>> {
        let Watched::Current(client, node) = watched else {
            self.reporter = None;
            return None;
        };
        let new = || Reporter::new(client.clone(), Node::clone(node), self.options.clone());
        let reporter = self.reporter.get_or_insert_with(new);
        reporter.observe(node);
        if snapshot.is_starting() {
            return None;
        } else if !role.leads {
            return Some(Ok(STANDS_BY.to_owned()));
        }
        let health = Some(snapshot).filter(|_| !role.is_idle);
        let health = reporter.report_health(health, warnings).await;

        let (labeller, written) = (&mut self.labeller, reporter.written_labels());
        let is_paused = gpukit_cluster::pause(node).is_some();
        let labels = match &role.config {
            _ if role.is_idle || !self.options.labels => Labels::new(),
            Some(config) => labeller
                .labels(
                    snapshot,
                    &self.monitor.measurements().readings,
                    config,
                    warnings,
                )
                .unwrap_or_else(|| labeller.without_driver(written, is_paused)),
            None => written,
        };
        let summary = format!("{} labels", labels.len());
        let labels = reporter.report_labels(labels, warnings).await;
        Some(health.and(labels).map(|()| summary))
    }
}
