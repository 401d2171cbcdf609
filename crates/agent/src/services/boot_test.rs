//! Tests the GPUs once after each boot. The device plugin and the DRA driver wait for it.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use gpukit_health::State::Unhealthy;
use gpukit_health::{Cause, HealthConfig, Monitor, is_tested, measure};
use gpukit_mig::declared;
use gpukit_model::Result;
use gpukit_selftest::{DEFAULT_TIMEOUT, Options, Status};
use tokio::sync::watch;

use super::mig::Clearance;
use crate::supervisor::{Service, State, blocking};

const INTERVAL: Duration = Duration::from_secs(1);
/// Between further tests of a GPU that has given no result. The pauses double.
const FIRST_RETRY: Duration = Duration::from_secs(30);
const LAST_RETRY: Duration = Duration::from_secs(600);
const MIG_WAIT: Duration = Duration::from_secs(300);
const FABRIC_WAIT: Duration = Duration::from_secs(120);
/// Less than systemd gives the agent to start.
const START_WAIT: Duration = Duration::from_secs(200);

/// For the agent's start on the host, which the engines and the kubelet wait for. Tells whether the
/// boot has had its test. If not, that goes on, or the service tries again and reports why it fails.
pub(crate) fn test_at_start(config: &HealthConfig) -> bool {
    let (config, (sender, ended)) = (config.clone(), mpsc::channel());
    let _ = thread::Builder::new().spawn(move || sender.send(test(&config, Vec::new())));
    ended.recv_timeout(START_WAIT) == Ok(Ok(()))
}

/// CUDA does not start before the fabric manager has done its work.
fn await_fabric(config: &HealthConfig) {
    let waits = || {
        let mut devices = measure(config, config.driver.timeout)
            .snapshot
            .devices
            .into_iter();
        devices.any(|it| it.state == Unhealthy && it.fault == Some(Cause::Fabric.to_string()))
    };
    let deadline = Instant::now() + FABRIC_WAIT;
    while waits() && Instant::now() < deadline {
        thread::sleep(INTERVAL);
    }
}

/// It blocks, and without `devices` it does nothing in a boot that has had its test.
fn test(config: &HealthConfig, devices: Vec<String>) -> Result<()> {
    // The instances that are being made are what is to be tested. This also keeps two agents apart.
    let _layout = declared::lock(MIG_WAIT)?;
    if devices.is_empty() {
        if is_tested(config)? {
            return Ok(());
        }
        await_fabric(config);
    }
    let options = Options {
        devices,
        burn: None,
        timeout: DEFAULT_TIMEOUT,
        is_of_boot: true,
        progress: |line| tracing::info!("{line}"),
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
            pause = FIRST_RETRY.min(2 * pause);
        } else {
            tested.send_replace(true);
            break;
        }
        tokio::time::sleep(pause).await;
    }
    service.report(State::Ready("this boot has had its test".to_owned()));
    pause = FIRST_RETRY;
    loop {
        tokio::time::sleep(pause).await;
        pause = LAST_RETRY.min(2 * pause);
        let devices = monitor.snapshot().devices.into_iter();
        let failed = devices
            .filter(|it| it.parent.is_none() && it.fault == Some(Cause::TestFailed.to_string()));
        let failed = Vec::from_iter(failed.map(|it| it.uuid));
        // An agent of release 0.1.0 that ran beside this one may have dropped the test's record.
        let is_lost = is_tested(&HealthConfig::new(monitor.driver_settings())) == Ok(false);
        if (is_lost || !failed.is_empty())
            && let Err(problem) = attempt(if is_lost { Vec::new() } else { failed }).await
        {
            tracing::warn!("cannot test again: {problem}");
        }
    }
}
