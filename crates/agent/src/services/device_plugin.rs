//! Updates the device plugin every second, and whenever a GPU's health changes.

use std::sync::Arc;
use std::time::Duration;

use gpukit_health::Snapshot;
use gpukit_kube::plugin::{DevicePlugin, PluginOptions};
use gpukit_model::{Remedy, Result};
use gpukit_settings::Settings;
use tokio::sync::watch;

use super::settings::Stored;
use crate::supervisor::{REPORT_BUG, Service, State, blocking};

const INTERVAL: Duration = Duration::from_secs(1);
/// The least time between updates, so that a storm of events does not cause a storm of updates.
const MIN_INTERVAL: Duration = Duration::from_millis(50);

/// With `stored`, the settings switch the plugin on and off. Its values always come from its config
/// file, because stored settings take effect only once they have been applied to all files.
pub(crate) async fn run(
    service: Service,
    options: PluginOptions,
    mut snapshots: watch::Receiver<Snapshot>,
    mut stored: Option<Stored>,
) -> Result<()> {
    let options = Arc::new(options);
    let (mut plugin, mut has_own_unit) = (None, false);
    loop {
        let mut warnings = Vec::new();
        if let Some(stored) = &mut stored {
            if plugin.is_none() {
                stored.changed().await.remedy(REPORT_BUG)?;
            }
            let is_on = (stored.borrow_and_update().as_ref()).is_some_and(Settings::runs_plugin);
            if is_on {
                match blocking(gpukit_settings::plugin_unit).await? {
                    Ok(unit) => has_own_unit = unit.is_some(),
                    // The last answer holds. If it is wrong, our plugin still yields its socket.
                    Err(problem) => warnings.push(problem.to_string()),
                }
                if has_own_unit {
                    warnings.push("leaving the device plugin to its own systemd unit".to_owned());
                }
            }
            if !is_on || has_own_unit {
                plugin = None;
                service.report_with(State::Off, warnings);
                continue;
            }
        }
        let plugin = plugin.get_or_insert_with(|| {
            service.report_with(State::Starting, warnings.clone());
            DevicePlugin::new(options.clone())
        });
        let snapshot = snapshots.borrow_and_update().clone();
        let is_starting = snapshot.is_starting();
        let state = match plugin.update(snapshot, &mut warnings).await {
            Err(_) if is_starting => State::Starting,
            result => result.into(),
        };
        service.report_with(state, warnings);
        if let Ok(changed) = tokio::time::timeout(INTERVAL, snapshots.changed()).await {
            changed.remedy(REPORT_BUG)?;
            tokio::time::sleep(MIN_INTERVAL).await;
        }
    }
}

/// Waits for the driver's first answer, and fails if there is no driver. NVML takes many seconds to
/// start on idle GPUs. If it hangs, the monitor's timeout ends the wait.
pub(crate) async fn require_driver(snapshots: &mut watch::Receiver<Snapshot>) -> Result<()> {
    let first = snapshots.wait_for(|snapshot| !snapshot.is_starting()).await;
    let Err(problem) = &first.remedy(REPORT_BUG)?.inventory else {
        return Ok(());
    };
    let or_wait = "to wait for the driver instead, give --fail-on-init-error=false";
    Err((problem.clone()).with_remedy(format!("{}; {or_wait}", problem.remedy)))
}
