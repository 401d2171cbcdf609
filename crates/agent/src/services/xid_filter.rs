//! Tells the health monitor which XIDs the settings disable.

use std::sync::Arc;

use gpukit_health::{Monitor, XidFilter, xid_filter};
use gpukit_model::Result;
use gpukit_settings::Settings;

use super::settings::Stored;
use crate::supervisor::{Service, State, blocking};

pub(crate) fn of(settings: &Settings) -> XidFilter {
    xid_filter(&settings.agent().disabled_health_checks)
}

/// `filter` is the one that the monitor was started with.
pub(crate) async fn run(
    service: Service,
    monitor: Arc<Monitor>,
    mut filter: XidFilter,
    mut stored: Stored,
) -> Result<()> {
    service.report(State::Off);
    while stored.changed().await.is_ok() {
        let Some(settings) = stored.borrow().clone() else {
            continue;
        };
        if std::mem::replace(&mut filter, of(&settings)) != filter {
            let (monitor, filter) = (monitor.clone(), filter.clone());
            blocking(move || monitor.filter(filter)).await?;
        }
        service.report(match &*settings.agent().disabled_health_checks {
            "" => State::Off,
            xids => State::Ready(format!("it disables {xids}")),
        });
    }
    Ok(())
}
