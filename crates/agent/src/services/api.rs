//! Serves every route on the agent's socket.

use std::sync::Arc;

use axum::http::{StatusCode, Uri};
use gpukit_health::Monitor;
use gpukit_model::{ErrorKind, Problem, Result};

use crate::api::reply::ApiError;
use crate::api::socket::Socket;
use crate::api::{connections, health, readiness, settings};
use crate::metrics::Exporter;
use crate::supervisor::{Service, State, blocking};

pub(crate) async fn run(
    service: Service,
    socket: Socket,
    monitor: Arc<Monitor>,
    exporter: Arc<Exporter>,
) -> Result<()> {
    let routes = (exporter.routes(service.statuses()))
        .merge(health::routes(monitor))
        .merge(readiness::routes(service.statuses()))
        .merge(settings::routes())
        .fallback(no_route);
    let listener = socket.listener()?;
    service.report(State::Ready(socket.path().display().to_string()));
    connections::serve(listener, routes, service.stopping()).await;
    blocking(move || drop(socket)).await
}

async fn no_route(uri: Uri) -> ApiError {
    let cause = format!("the agent has no route {}", uri.path());
    let problem = Problem::new(cause, "check the request against the API's routes");
    ApiError(
        StatusCode::NOT_FOUND,
        problem.with_kind(ErrorKind::NotFound),
    )
}
