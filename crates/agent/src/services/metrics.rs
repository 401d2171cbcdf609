//! Serves `/metrics` and `/healthz`, and nothing else, on TCP.

use std::net::SocketAddr;
use std::sync::Arc;

use gpukit_health::Monitor;
use gpukit_model::{Remedy, Result};
use tokio::net::TcpListener;

use crate::api::{connections, metrics};
use crate::supervisor::Service;

pub(crate) fn listen(addresses: &[SocketAddr]) -> Result<TcpListener> {
    let address = gpukit_model::text::abridged(addresses, 2);
    std::net::TcpListener::bind(addresses)
        .and_then(|listener| listener.set_nonblocking(true).map(|()| listener))
        .and_then(TcpListener::from_std)
        .remedy("give --metrics-address a free port on an address of this machine")
        .map_err(|problem| problem.within(format!("cannot listen on {address}")))
}

pub(crate) async fn run(
    service: Service,
    listener: TcpListener,
    monitor: Arc<Monitor>,
) -> Result<()> {
    let address = listener.local_addr().remedy("start the agent again")?;
    service.report(Ok(format!("http://{address}/metrics")));
    connections::serve(listener, metrics::routes(monitor), service.stopping()).await;
    Ok(())
}
