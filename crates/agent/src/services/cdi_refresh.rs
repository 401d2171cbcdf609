//! Keeps the node's CDI spec current.

use std::time::Duration;

use gpukit_cdi::refresh::{self, Outcome};
use gpukit_health::Snapshot;
use gpukit_model::Result;
use gpukit_model::cdi::NODE_SPEC;
use tokio::sync::watch;

use crate::supervisor::{Service, State, blocking};

/// It also runs every `interval`, since the spec names the driver's sockets, which come and go
/// while the inventory stays the same.
pub(crate) async fn run(
    service: Service,
    mut snapshots: watch::Receiver<Snapshot>,
    interval: Duration,
) -> Result<()> {
    loop {
        let snapshot = snapshots.borrow().clone();
        match snapshot.inventory.clone() {
            // There is no spec without a device, and a faulty GPU must not make the agent unready.
            Ok(inventory) if inventory.usable_devices().next().is_none() => {
                service.report(State::Ready("waiting for a usable GPU".to_owned()));
            }
            Ok(inventory) => match blocking(move || refresh::node_spec(&inventory)).await? {
                Ok(outcomes) => report(&service, &outcomes),
                Err(problem) => service.report(State::Failed(problem)),
            },
            Err(_) if snapshot.is_starting() => {}
            Err(_) => service.report(State::Ready("waiting for the driver".to_owned())),
        }
        tokio::select! {
            Ok(_) = snapshots.wait_for(|new| new.inventory != snapshot.inventory) => {}
            goes_on = service.pause(interval) => if !goes_on { return Ok(()) },
        }
    }
}

fn report(service: &Service, outcomes: &[Outcome]) {
    let mut warnings = Vec::new();
    for outcome in outcomes {
        match outcome {
            Outcome::Wrote(_) => tracing::info!("{outcome}"),
            Outcome::Unchanged(_) => {}
            _ => warnings.push(outcome.to_string()),
        }
    }
    // There is no outcome in a container, or where nvidia-cdi-refresh.service has the job.
    let state = match outcomes {
        [] => State::Off,
        _ => State::Ready(NODE_SPEC.to_owned()),
    };
    service.report_with(state, warnings);
}
