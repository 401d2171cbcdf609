//! Finishes or undoes a change of the settings whose writer was killed. That may wait for systemd,
//! so neither the agent's start nor another service does it.

use gpukit_model::Result;
use gpukit_settings::transaction;

use super::settings::POLL;
use crate::api::settings::logged;
use crate::supervisor::Service;

pub(crate) async fn run(service: Service) -> Result<()> {
    loop {
        let recovered = logged(transaction::mend).await;
        service.report(recovered.map(|()| "no change is interrupted".to_owned()));
        tokio::time::sleep(POLL).await;
    }
}
