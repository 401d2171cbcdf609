//! Repairs an install whenever one of its files changes.

use std::sync::Arc;

use gpukit_install::repair::{INTERVAL, Watcher};
use gpukit_install::{Desired, Outcome};
use gpukit_model::Result;

use crate::supervisor::{Service, blocking};

/// `first` is the outcome of the install. A shutdown waits for a repair that is under way.
pub(crate) async fn run(service: Service, desired: Arc<Desired>, first: Outcome) -> Result<()> {
    let mut watcher = Watcher::new(first);
    loop {
        service.report(
            (watcher.state()).map(|()| "Watching the install until a signal comes".to_owned()),
        );
        if !service.pause(INTERVAL).await {
            return Ok(());
        }
        let desired = desired.clone();
        let repaired = blocking(move || {
            watcher.repair_due(&desired);
            watcher
        });
        watcher = repaired.await?;
    }
}
