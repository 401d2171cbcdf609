//! Points the health monitor at the driver that config.toml names.

use std::sync::Arc;
use std::time::Duration;

use gpukit_health::Monitor;
use gpukit_linux::host::Host;
use gpukit_model::Result;

use crate::supervisor::{Service, blocking};

pub(crate) async fn run(service: Service, monitor: Arc<Monitor>, interval: Duration) -> Result<()> {
    loop {
        let effective = blocking(|| gpukit_config::effective(&Host::here())).await?;
        // While the file is damaged, the monitor keeps the driver that it has.
        let followed = effective
            .intact()
            .map(|config| monitor.follow(config.driver.clone()));
        let warnings = followed.err().iter().map(ToString::to_string).collect();
        service.report_with(Ok(effective.path.display().to_string()), warnings);
        tokio::time::sleep(interval).await;
    }
}
