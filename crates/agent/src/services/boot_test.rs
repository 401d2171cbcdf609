//! Tests the GPUs once after each boot. The device plugin and the DRA driver wait for it.

use std::sync::Arc;
use std::time::Duration;

use gpukit_health::{Cause, HealthConfig, Monitor, is_tested};
use gpukit_mig::declared;
use gpukit_model::Result;
use gpukit_selftest::{DEFAULT_TIMEOUT, Options, Status};
use tokio::sync::watch;

use super::mig::Clearance;
use crate::supervisor::{Service, State, blocking};

const INTERVAL: Duration = Duration::from_secs(1);
/// CUDA may only have been started too early, as before the fabric manager.
const RETRIES: [u64; 5] = [30, 60, 120, 300, 600];
const MIG_WAIT: Duration = Duration::from_secs(300);

/// It blocks, and without `devices` it does nothing in a boot that has had its test.
pub(crate) fn test(config: &HealthConfig, devices: Vec<String>) -> Result<()> {
    if devices.is_empty() && is_tested(config)? {
        return Ok(());
    }
    // The instances that are being made are what is to be tested. This also keeps two agents apart.
    let _layout = declared::lock(MIG_WAIT)?;
    if devices.is_empty() && is_tested(config)? {
        return Ok(());
    }
    let options = Options {
        devices,
        burn: None,
        timeout: DEFAULT_TIMEOUT,
        is_of_boot: true,
        progress: &|line| tracing::info!("{line}"),
    };
    for gpu in gpukit_selftest::run(config, &options)?.gpus {
        let name = gpu.index.unwrap_or(gpu.uuid);
        match gpu.checks.iter().find(|check| check.status == gpu.status) {
            Some(check) if gpu.status == Status::Fail => tracing::warn!(
                "GPU {name} has failed the test {}: {}",
                check.name,
                check.detail
            ),
            Some(check) if gpu.status == Status::Skipped => {
                tracing::info!("GPU {name} is not tested, as {}", check.detail)
            }
            _ => tracing::info!("GPU {name} has passed the test"),
        }
    }
    Ok(())
}

pub(crate) async fn run(
    service: Service,
    monitor: Arc<Monitor>,
    clearance: watch::Receiver<Clearance>,
    tested: watch::Sender<bool>,
) -> Result<()> {
    let attempt = async |devices| {
        let monitor = monitor.clone();
        blocking(move || {
            test(&HealthConfig::new(monitor.driver_settings()), devices)
                .inspect(|()| monitor.refresh())
        })
        .await?
    };
    let mut pause = INTERVAL;
    while !*tested.borrow() {
        let snapshot = monitor.snapshot();
        if snapshot.unprobed.is_some()
            || snapshot.devices.is_empty()
            || *clearance.borrow() == Clearance::None
        {
            service.report(State::Ready("waiting for the driver".to_owned()));
        } else if let Err(problem) = attempt(Vec::new()).await {
            service.report(State::Failed(problem));
            pause = Duration::from_secs(RETRIES[0]).min(2 * pause);
        } else {
            tested.send_replace(true);
            break;
        }
        tokio::time::sleep(pause).await;
    }
    service.report(State::Ready("this boot has had its test".to_owned()));
    for seconds in RETRIES {
        tokio::time::sleep(Duration::from_secs(seconds)).await;
        let devices = monitor.snapshot().devices.into_iter();
        let failed = devices
            .filter(|it| it.parent.is_none() && it.fault == Some(Cause::TestFailed.to_string()));
        let failed = Vec::from_iter(failed.map(|it| it.uuid));
        if !failed.is_empty()
            && let Err(problem) = attempt(failed).await
        {
            tracing::warn!("cannot test again: {problem}");
        }
    }
    std::future::pending().await
}
