//! The agent's health duty: it runs the monitor, logs what changes, and keeps the CDI spec current.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use gpukit_config::location::Location;
use gpukit_health::{Device, Monitor, Options, Snapshot, State};
use gpukit_model::{Problem, Remedy, Result};

use super::upkeep::Upkeep;
use super::{Duties, REPORT, Stop, blocking, connections, health_routes};
use crate::output;

const SHORTEST_PERIOD: Duration = Duration::from_millis(100);
const LONGEST_PERIOD: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(clap::Args)]
#[group(id = "health")]
pub(super) struct Args {
    /// Also serve /metrics and /healthz, and nothing else, on this TCP address
    #[arg(long, value_name = "IP:PORT")]
    metrics_address: Option<SocketAddr>,
    /// How long a transient fault must stay away before it clears [default: 5m]
    #[arg(long, value_name = "PERIOD", value_parser = period)]
    health_quiet_period: Option<Duration>,
    /// How often to read the GPUs' sensors [default: 15s]
    #[arg(long, value_name = "PERIOD", value_parser = period)]
    health_probe_interval: Option<Duration>,
    /// Leave /var/run/cdi/nvidia.yaml alone
    #[arg(long)]
    no_cdi_spec: bool,
}

pub(crate) fn period(text: &str) -> Result<Duration, String> {
    let period = humantime::parse_duration(text.trim()).ok();
    period
        .filter(|period| (SHORTEST_PERIOD..=LONGEST_PERIOD).contains(period))
        .ok_or_else(|| "give a period from 100ms to 24h with its unit, such as 30s or 5m".into())
}

/// Returns the monitor, for other duties, and the routes.
pub(super) fn start(args: &Args, duties: &mut Duties) -> Result<(Arc<Monitor>, Router)> {
    let listener = args.metrics_address.map(listen).transpose()?;
    // A damaged config must not stop the agent, through which it can be mended.
    let mut options = Options::new(Location::find(None).load().config.driver);
    options.quiet_period = args.health_quiet_period.unwrap_or(options.quiet_period);
    options.probe_interval = args.health_probe_interval.unwrap_or(options.probe_interval);
    let monitor = Arc::new(Monitor::start(options.clone())?);

    let upkeep = Upkeep::new(!args.no_cdi_spec);
    duties.spawn(
        "health",
        follow(
            monitor.clone(),
            upkeep,
            options.probe_interval,
            duties.stop(),
        ),
    );
    let (public, private) = health_routes::routes(monitor.clone(), options);
    if let Some(listener) = listener {
        let (routes, stop) = (public.clone(), duties.stop());
        // Not a graceful end, which any client on the network could hold up.
        duties.spawn_until_stopped("the metrics", async move {
            connections::serve(listener, routes, stop).await;
            Ok(())
        });
    }
    Ok((monitor, public.merge(private)))
}

fn listen(address: SocketAddr) -> Result<tokio::net::TcpListener> {
    std::net::TcpListener::bind(address)
        .and_then(|listener| listener.set_nonblocking(true).map(|()| listener))
        .and_then(tokio::net::TcpListener::from_std)
        .remedy("give --metrics-address a free port on an address of this machine")
        .map_err(|problem| problem.within(format!("cannot listen on {address}")))
}

async fn follow(
    monitor: Arc<Monitor>,
    mut upkeep: Upkeep,
    interval: Duration,
    stop: Stop,
) -> Result<()> {
    let mut snapshots = monitor.subscribe();
    let mut before: Option<Snapshot> = None;
    let mut due = tokio::time::Instant::now();
    loop {
        let now = snapshots.borrow_and_update().clone();
        log_changes(before.as_ref(), &now);
        if due <= tokio::time::Instant::now()
            || before.is_none_or(|before| before.inventory != now.inventory)
        {
            let (monitor, inventory) = (monitor.clone(), now.inventory.clone().ok());
            upkeep = blocking(move || upkeep.run(&monitor, inventory.as_ref())).await?;
            due = tokio::time::Instant::now() + interval;
        }
        before = Some(now);
        tokio::select! {
            changed = snapshots.changed() => changed.or(Err(Problem::new("the monitor has stopped", REPORT)))?,
            () = tokio::time::sleep_until(due) => {}
            () = stop.clone().requested() => return Ok(()),
        }
    }
}

fn log_changes(before: Option<&Snapshot>, now: &Snapshot) {
    let is_new =
        |warning: &&Problem| before.is_none_or(|before| !before.warnings.contains(warning));
    now.warnings.iter().filter(is_new).for_each(output::warn);
    if before.is_none_or(|before| before.inventory != now.inventory) {
        match &now.inventory {
            Ok(found) => output::note(format_args!(
                "driver {}, GPUs: {}",
                found.driver.version,
                found.gpus.len()
            )),
            Err(problem) => output::warn(problem),
        }
    }
    for Device {
        uuid,
        state,
        reason,
        ..
    } in &now.devices
    {
        let old = before.and_then(|before| before.device(uuid));
        if old.map_or((State::Healthy, &None), |old| (old.state, &old.reason)) != (*state, reason) {
            let reason = reason
                .as_ref()
                .map(|reason| format!(": {reason}"))
                .unwrap_or_default();
            output::note(format_args!("{uuid} is {state}{reason}"));
        }
    }
}
