//! Logs what the health monitor finds. A missing driver or a faulty GPU does not fail this service.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpukit_health::{Monitor, State as Health};
use gpukit_model::{Remedy, Result};

use crate::supervisor::{REPORT_BUG, Service, State};

pub(crate) async fn run(service: Service, monitor: Arc<Monitor>) -> Result<()> {
    let mut snapshots = monitor.subscribe();
    let mut logged = BTreeMap::new();
    loop {
        let snapshot = snapshots.borrow_and_update().clone();
        let mut warnings: Vec<_> = snapshot.warnings.iter().map(ToString::to_string).collect();
        let state = match &snapshot.inventory {
            _ if snapshot.is_starting() => State::Starting,
            Ok(found) => {
                let (version, gpus) = (&found.driver.version, found.gpus.len());
                State::Ready(format!("driver {version}, GPUs: {gpus}"))
            }
            Err(problem) => {
                warnings.push(problem.to_string());
                State::Ready("waiting for the driver".to_owned())
            }
        };
        service.report_with(state, warnings);

        let before = std::mem::take(&mut logged);
        for device in snapshot.devices {
            let (uuid, now) = (device.uuid, (device.state, device.reason));
            match &now {
                _ if now == *before.get(&uuid).unwrap_or(&(Health::Healthy, None)) => {}
                (state, Some(reason)) => tracing::info!("{uuid} is {state}: {reason}"),
                (state, None) => tracing::info!("{uuid} is {state}"),
            }
            logged.insert(uuid, now);
        }
        snapshots.changed().await.remedy(REPORT_BUG)?;
    }
}
