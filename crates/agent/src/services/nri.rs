//! Keeps the NRI plugin connected to the engine.

use std::path::PathBuf;
use std::time::Duration;

use gpukit_kube::cri::Cri;
use gpukit_kube::nri::{DEFAULT_INDEX, NriPlugin, Rules};
use gpukit_linux::host::Host;
use gpukit_model::{Remedy, Result};
use gpukit_settings::Settings;
use tokio::sync::watch;

use super::device_plugin::{Role, STANDS_BY};
use super::settings::Stored;
use crate::supervisor::{REPORT_BUG, Service, State};

const RECONNECT: Duration = Duration::from_secs(1);

/// Each flag that is given outranks its setting.
pub struct NriFlags {
    pub enabled: bool,
    pub socket: PathBuf,
    pub namespaces: Option<Vec<String>>,
    pub management_namespaces: Option<Vec<String>>,
}

impl NriFlags {
    /// `None` if the plugin is switched off.
    fn rules(&self, settings: &Option<Settings>) -> Option<Rules> {
        let config = settings.as_ref()?.agent();
        (self.enabled || config.nri).then(|| Rules {
            namespaces: self.namespaces.clone().unwrap_or(config.nri_namespaces),
            management_namespaces: (self.management_namespaces.clone())
                .unwrap_or(config.nri_management_namespaces),
        })
    }
}

pub(crate) async fn run(
    service: Service,
    plugin: NriPlugin,
    rules: impl Fn() -> Rules,
) -> Result<()> {
    let report = |result: Result<()>| {
        service.report(result.map(|()| format!("connected to {}", plugin.socket.display())));
    };
    loop {
        report(Err(plugin.serve(&rules, report).await));
        tokio::time::sleep(RECONNECT).await;
    }
}

/// Runs the plugin while the flags or the settings switch it on.
pub(crate) async fn run_if_enabled(
    service: Service,
    flags: NriFlags,
    cri: Cri,
    mut stored: Stored,
    mut roles: watch::Receiver<Role>,
) -> Result<()> {
    let plugin = NriPlugin {
        socket: flags.socket.clone(),
        host: Host::visible(),
        name: "gpukit".to_owned(),
        index: DEFAULT_INDEX,
        cri: Some(cri),
    };
    let latest = stored.clone();
    let rules = || flags.rules(&latest.borrow());
    loop {
        stored.changed().await.remedy(REPORT_BUG)?;
        if rules().is_some() {
            // The engine fails a container to which two plugins add the same device.
            if !roles.borrow().leads {
                service.report(State::Ready(STANDS_BY.to_owned()));
                if roles.wait_for(|role| role.leads).await.is_err() {
                    return Ok(());
                }
            }
            service.report(State::Starting);
            tokio::select! {
                ended = run(service.clone(), plugin.clone(), || rules().unwrap_or_default()) => ended?,
                _ = stored.wait_for(|settings| flags.rules(settings).is_none()) => {}
            }
        }
        service.report(State::Off);
    }
}
