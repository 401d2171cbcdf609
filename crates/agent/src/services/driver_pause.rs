//! Lets go of the driver while the GPU Operator's labels say that it is being changed.

use std::sync::Arc;
use std::time::Duration;

use gpukit_health::Monitor;
use gpukit_model::Result;
use tokio::sync::watch;

use super::node_watch::Watched;
use crate::supervisor::{Service, blocking};

/// A release is short and is renewed, so that it ends soon if the agent is removed meanwhile.
const RELEASE: Duration = Duration::from_secs(120);
const RENEWAL: Duration = Duration::from_secs(30);

pub(crate) async fn run(
    service: Service,
    monitor: Arc<Monitor>,
    mut nodes: watch::Receiver<Watched>,
) -> Result<()> {
    let is_paused = |watched: &Watched| {
        (watched.last_seen()).is_some_and(|node| gpukit_cluster::pause(node).is_some())
    };
    service.report(Ok("no pause is asked for".to_owned()));
    while nodes.wait_for(is_paused).await.is_ok() {
        while is_paused(&nodes.borrow()) {
            let monitor = monitor.clone();
            let released = blocking(move || monitor.release(RELEASE)).await?;
            service.report(released.map(|()| "the driver is released".to_owned()));
            let resumed = nodes.wait_for(|watched| !is_paused(watched));
            let _ = tokio::time::timeout(RENEWAL, resumed).await;
        }
        let monitor = monitor.clone();
        // If this fails, the release still runs out.
        let warnings = blocking(move || monitor.resume()).await?.err();
        let warnings = warnings.iter().map(ToString::to_string).collect();
        service.report_with(Ok("no pause is asked for".to_owned()), warnings);
    }
    Ok(())
}
