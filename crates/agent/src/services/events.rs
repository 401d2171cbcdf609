//! Tells the Node and the pods of each change of a device's health.

use std::time::Duration;

use gpukit_cluster::Events;
use gpukit_health::Snapshot;
use gpukit_kube::cri::Cri;
use gpukit_kube::plugin::gpu_pods;
use gpukit_model::{Remedy, Result};
use tokio::sync::watch;

use super::device_plugin::Role;
use super::node_watch::Watched;
use crate::supervisor::{REPORT_BUG, Service};

const RETRY: Duration = Duration::from_secs(1);

/// A refusal is only a warning, since one namespace's quota can cause it.
pub(crate) async fn run(
    service: Service,
    node_name: String,
    cri: Cri,
    mut snapshots: watch::Receiver<Snapshot>,
    nodes: watch::Receiver<Watched>,
    mut roles: watch::Receiver<Role>,
) -> Result<()> {
    let report = |warnings| service.report_with(Ok("on the Node and its pods".into()), warnings);
    report(Vec::new());
    if roles.wait_for(|role| role.leads).await.is_err() {
        return Ok(());
    }
    let mut events = Events::default();
    loop {
        let snapshot = snapshots.borrow_and_update().clone();
        let changes = events.changes(&snapshot);
        let mut pods = Vec::new();
        if changes.iter().any(|change| change.is_fault()) {
            match gpu_pods(&cri).await {
                Ok(found) => pods = found,
                Err(problem) => tracing::warn!("no pod is told of a GPU's fault: {problem}"),
            }
        }
        events.add(&changes, &node_name, &pods);
        let watched = nodes.borrow().clone();
        if let Watched::Current(client, node) = watched {
            let sent = events.send(&client, &node).await;
            report(sent.err().iter().map(ToString::to_string).collect());
        }
        if let Ok(changed) = tokio::time::timeout(RETRY, snapshots.changed()).await {
            changed.remedy(REPORT_BUG)?;
        }
    }
}
