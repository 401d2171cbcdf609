//! Updates the device plugin every second, and whenever a GPU's health changes.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use gpukit_health::Snapshot;
use gpukit_kube::plugin::{DevicePlugin, LoadedConfig, PluginOptions, Stamp};
use gpukit_model::{Remedy, Result};
use gpukit_settings::{PLUGIN_CONFIG, Settings};
use tokio::sync::watch;

use super::settings::Stored;
use crate::supervisor::{REPORT_BUG, Service, State, blocking};

const INTERVAL: Duration = Duration::from_secs(1);
/// The least time between updates, so that a storm of events does not cause a storm of updates.
const MIN_INTERVAL: Duration = Duration::from_millis(50);

/// With `stored`, the settings switch the plugin on and configure it. Without, its config file does.
pub(crate) async fn run(
    service: Service,
    options: PluginOptions,
    mut snapshots: watch::Receiver<Snapshot>,
    mut stored: Option<Stored>,
) -> Result<()> {
    let options = Arc::new(options);
    let mut plugin = None;
    let mut derived = FromSettings::default();
    loop {
        if let Some(stored) = &mut stored {
            if plugin.is_none() {
                stored.changed().await.remedy(REPORT_BUG)?;
            }
            let settings = stored.borrow_and_update().clone().unwrap_or_default();
            derived = blocking(move || derived.update(settings)).await?;
        }
        let mut warnings = Vec::from_iter(derived.warning.clone());
        if stored.is_some() && derived.config.is_none() {
            plugin = None;
            service.report_with(State::Off, warnings);
            continue;
        }
        let plugin = plugin.get_or_insert_with(|| {
            service.report_with(State::Starting, warnings.clone());
            DevicePlugin::new(options.clone())
        });
        let snapshot = snapshots.borrow_and_update().clone();
        let is_starting = snapshot.is_starting();
        let state = match plugin
            .update(snapshot, derived.config.clone(), &mut warnings)
            .await
        {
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

/// What the settings ask of the plugin.
#[derive(Default)]
struct FromSettings {
    /// `None` if the agent is not to run the plugin.
    config: Option<Result<LoadedConfig>>,
    /// What `config` was derived from. The file has the administrator's keys that no setting covers.
    inputs: (Settings, Option<Stamp>),
    /// As last known. If that is wrong, our plugin yields to one that already serves the socket.
    has_own_unit: bool,
    warning: Option<String>,
}

impl FromSettings {
    fn update(mut self, settings: Settings) -> Self {
        if !settings.runs_plugin() {
            (self.config, self.warning) = (None, None);
            return self;
        }
        self.warning = match gpukit_settings::plugin_unit() {
            Ok(unit) => {
                self.has_own_unit = unit.is_some();
                unit.map(|_| "leaving the device plugin to its own systemd unit".to_owned())
            }
            Err(problem) => Some(problem.to_string()),
        };
        let inputs = (settings, Stamp::of(Path::new(PLUGIN_CONFIG)));
        if self.has_own_unit {
            self.config = None;
        } else if inputs != self.inputs || !matches!(self.config, Some(Ok(_))) {
            let derived = gpukit_settings::plugin_config(&inputs.0);
            self.config = Some(derived.map(|derived| LoadedConfig {
                config: derived.config,
                warnings: derived.warnings,
                text: derived.document.to_string(),
            }));
            self.inputs = inputs;
        }
        self
    }
}
