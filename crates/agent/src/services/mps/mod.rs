//! Runs the MPS daemons of the device plugin's shares. Those of claims are the DRA driver's.

mod keeper;
mod users;

use std::sync::Arc;
use std::time::Duration;

use gpukit_health::Monitor;
use gpukit_kube::plugin::{ConfigFile, mps_daemons};
use gpukit_model::Result;
use gpukit_mps::Root;
use tokio::sync::watch;

use self::keeper::Keeper;
pub use self::users::stop_unused;
use super::device_plugin::{Role, STANDS_BY};
use crate::supervisor::{Service, State, blocking};

const INTERVAL: Duration = Duration::from_secs(1);
/// Shares are not offered until their daemon has been seen to work.
const START_INTERVAL: Duration = Duration::from_millis(100);
/// A shutdown waits this long for the device plugin to hand over.
const STOP_WAIT: Duration = Duration::from_secs(5);

pub(crate) async fn run(
    service: Service,
    root: Root,
    monitor: Arc<Monitor>,
    mut roles: watch::Receiver<Role>,
) -> Result<()> {
    let mut keeper = Keeper::new(root.clone());
    loop {
        let (
            Role {
                leads,
                config,
                awaits_test,
                ..
            },
            snapshot,
        ) = (roles.borrow_and_update().clone(), monitor.snapshot());
        let has_shares = config.as_ref().is_some_and(|it| !it.mps.shares.is_empty());
        let (state, warnings) = if !leads {
            (
                if has_shares {
                    State::Ready(STANDS_BY.to_owned())
                } else {
                    State::Off
                },
                Vec::new(),
            )
        } else {
            let (settings, status);
            settings = monitor.driver_settings();
            (keeper, status) = blocking(move || {
                // The plugin reports it if what is wanted cannot be told.
                let wanted = config
                    .filter(|_| !awaits_test)
                    .and_then(|config| mps_daemons(&config, &snapshot).ok());
                let status = keeper.update(
                    wanted,
                    snapshot.inventory.ok().map(|it| it.driver),
                    &settings,
                );
                (keeper, status)
            })
            .await?;
            status
        };
        let pause = if state == State::Starting {
            START_INTERVAL
        } else {
            INTERVAL
        };
        service.report_with(state, warnings);
        tokio::select! {
            () = service.stopping() => break,
            Ok(()) = roles.changed() => {}
            () = tokio::time::sleep(pause) => {}
        }
    }
    // The channel closes when the device plugin has ended.
    let _ = tokio::time::timeout(STOP_WAIT, roles.wait_for(|_| false)).await;
    if roles.borrow().leads {
        blocking(move || keeper.finish(&monitor.driver_settings())).await?;
    }
    Ok(())
}

/// For `mps-control-daemon`, which has no plugin to tell it the config. While the file cannot be
/// read, the last config holds.
pub(crate) async fn follow_config(
    service: Service,
    file: ConfigFile,
    roles: watch::Sender<Role>,
) -> Result<()> {
    let file = Arc::new(file);
    loop {
        let file = file.clone();
        let read = blocking(move || file.current()).await?.map(|config| {
            let role = Role {
                leads: true,
                config: Some(config),
                ..Role::default()
            };
            roles.send_if_modified(|old| std::mem::replace(old, role) != *old);
            "it is valid".to_owned()
        });
        service.report(read);
        tokio::time::sleep(INTERVAL).await;
    }
}
