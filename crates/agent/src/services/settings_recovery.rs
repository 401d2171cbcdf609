//! Finishes or undoes a change of the settings whose writer was killed. That may wait for systemd,
//! so neither the agent's start nor another service does it.

use gpukit_install::SETTINGS;
use gpukit_model::Result;

use super::settings::POLL;
use crate::supervisor::{Service, blocking};

pub(crate) async fn run(service: Service) -> Result<()> {
    loop {
        let recovered = blocking(|| SETTINGS.recover()).await?;
        service.report(recovered.map(|()| "no change is interrupted".to_owned()));
        tokio::time::sleep(POLL).await;
    }
}
