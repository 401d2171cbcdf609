//! Keeps the file that the installer's `--check-ready` looks for, while all services are ready.

use std::sync::Arc;

use gpukit_install::pid_file::PidFile;
use gpukit_install::repair::INTERVAL;
use gpukit_model::Result;

use crate::supervisor::{Service, Status};

/// It also runs every [`INTERVAL`], in case the file could not be written or has been removed.
pub(crate) async fn run(service: Service, pid_file: Arc<PidFile>) -> Result<()> {
    service.report(Ok(pid_file.ready_path().display().to_string()));
    let mut statuses = service.statuses();
    loop {
        pid_file.set_ready(statuses.borrow_and_update().values().all(Status::is_ready));
        let _ = tokio::time::timeout(INTERVAL, statuses.changed()).await;
    }
}
