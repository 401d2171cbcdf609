//! Serves `/metrics` and `/healthz`, and nothing else, on TCP.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;

use axum::Router;
use gpukit_model::{Problem, Remedy, Result};
use gpukit_settings::Settings;
use tokio::net::TcpListener;

use super::settings::Stored;
use crate::api::connections;
use crate::metrics::Exporter;
use crate::supervisor::{REPORT_BUG, Service, State};

/// As Go's programs read an address. The first of the results that can be bound is used.
pub fn addresses(text: &str) -> Result<Vec<SocketAddr>, String> {
    let resolved = match text.strip_prefix(':').and_then(|port| port.parse().ok()) {
        Some(port) => Ok(vec![
            (Ipv6Addr::UNSPECIFIED, port).into(),
            (Ipv4Addr::UNSPECIFIED, port).into(),
        ]),
        None => text.to_socket_addrs().map(Vec::from_iter),
    };
    resolved.map_err(|error| format!("{error}; write it like :9400 or 127.0.0.1:9400"))
}

/// `source` is the flag or the setting that gave the addresses.
pub(crate) fn listen(addresses: &[SocketAddr], source: &str) -> Result<TcpListener> {
    let address = gpukit_model::text::abridged(addresses, 2);
    std::net::TcpListener::bind(addresses)
        .and_then(|listener| listener.set_nonblocking(true).map(|()| listener))
        .and_then(TcpListener::from_std)
        .remedy(format!(
            "give {source} a free port on an address of this machine"
        ))
        .map_err(|problem| problem.within(format!("cannot listen on {address}")))
}

pub(crate) async fn run(
    service: Service,
    listener: TcpListener,
    routes: Router,
    web_config: Option<PathBuf>,
) -> Result<()> {
    let address = listener.local_addr().remedy("start the agent again")?;
    let scheme = if web_config.is_some() { "" } else { "http://" };
    service.report(Ok(format!("{scheme}{address}/metrics")));
    connections::serve_protected(listener, routes, web_config, service.stopping()).await;
    Ok(())
}

/// Serves on the address in the settings, while there is one. A port that is taken is tried again.
pub(crate) async fn run_if_enabled(
    service: Service,
    exporter: Arc<Exporter>,
    mut stored: Stored,
) -> Result<()> {
    let wanted = |settings: &Option<Settings>| {
        settings
            .as_ref()
            .map(|settings| settings.agent().metrics_address)
    };
    stored.changed().await.remedy(REPORT_BUG)?;
    loop {
        let address = wanted(&stored.borrow_and_update());
        let listener = address
            .as_deref()
            .filter(|text| !text.is_empty())
            .map(|text| {
                let addresses = addresses(text)
                    .map_err(|cause| Problem::invalid(cause, "set metrics.address again"));
                listen(&addresses?, "metrics.address")
            });
        match listener {
            None => service.report(State::Off),
            Some(Err(problem)) => service.report(State::Failed(problem)),
            Some(Ok(listener)) => {
                let routes = exporter.clone().routes(service.statuses());
                tokio::select! {
                    ended = run(service.clone(), listener, routes, None) => return ended,
                    changed = stored.wait_for(|settings| wanted(settings) != address) => {
                        changed.remedy(REPORT_BUG)?;
                        continue;
                    }
                }
            }
        }
        stored.changed().await.remedy(REPORT_BUG)?;
    }
}
