//! The routes of the health duty. docs/openapi.yaml describes them.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Query, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use gpukit_health::{Device, Event, Monitor, Options, Snapshot};
use gpukit_model::{Problem, Result, Version};
use serde::{Deserialize, Serialize};

use super::health::period;
use super::{blocking, health_metrics, server};

pub(crate) const DEFAULT_RELEASE: &str = "15m";

/// The reply of `GET /health`, and the output of `gpukit health --json`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Report {
    pub(crate) driver_version: Option<Version>,
    /// Why there is no driver version.
    pub(crate) problem: Option<Problem>,
    pub(crate) devices: Vec<Device>,
    pub(crate) events: Vec<Event>,
    pub(crate) warnings: Vec<Problem>,
}

impl From<Snapshot> for Report {
    fn from(snapshot: Snapshot) -> Self {
        let Snapshot {
            inventory,
            devices,
            events,
            warnings,
        } = snapshot;
        let driver_version = inventory
            .as_ref()
            .ok()
            .map(|found| found.driver.version.clone());
        Self {
            driver_version,
            problem: inventory.err(),
            devices,
            events,
            warnings,
        }
    }
}

struct Api {
    monitor: Arc<Monitor>,
    options: Options,
}

type Shared = State<Arc<Api>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Clear {
    device: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Release {
    r#for: Option<String>,
}

/// The routes that may be served on TCP, and those that may not.
pub(super) fn routes(monitor: Arc<Monitor>, options: Options) -> (Router, Router) {
    let api = Arc::new(Api { monitor, options });
    let public = Router::new()
        // Of the agent and not of the GPUs, or a liveness probe would restart it for each fault.
        .route("/healthz", get(async || "ok\n"))
        .route("/metrics", get(metrics));
    let private = Router::new()
        .route(
            "/health",
            get(async |api: Shared| json(Ok(Report::from(api.monitor.snapshot())))),
        )
        .route("/health/clear", post(clear))
        .route("/health/release", post(release))
        .route("/health/resume", post(resume));
    (public.with_state(api.clone()), private.with_state(api))
}

async fn metrics(api: Shared) -> Response {
    let text = health_metrics::render(&api.monitor.snapshot(), &api.monitor.measurements());
    ([(header::CONTENT_TYPE, health_metrics::CONTENT_TYPE)], text).into_response()
}

async fn clear(api: Shared, Query(query): Query<Clear>) -> Response {
    let outcome = blocking(move || {
        let cleared = gpukit_health::clear(&api.options, &query.device);
        api.monitor.refresh();
        cleared
    });
    match outcome.await.flatten() {
        Ok(Err(unknown)) => refusal(StatusCode::NOT_FOUND, &unknown),
        outcome => json(outcome.flatten()),
    }
}

async fn release(api: Shared, Query(query): Query<Release>) -> Response {
    let text = query.r#for.as_deref().unwrap_or(DEFAULT_RELEASE);
    match period(text) {
        Ok(period) => {
            done(move || {
                gpukit_health::release(&api.options.directories, period, || api.monitor.refresh())
            })
            .await
        }
        Err(remedy) => refusal(
            StatusCode::BAD_REQUEST,
            &Problem::new(format!("cannot release for {text:?}"), remedy),
        ),
    }
}

async fn resume(api: Shared) -> Response {
    done(move || gpukit_health::resume(&api.options.directories).map(|()| api.monitor.refresh()))
        .await
}

async fn done(work: impl FnOnce() -> Result<()> + Send + 'static) -> Response {
    match blocking(work).await.flatten() {
        Ok(()) => StatusCode::NO_CONTENT.into_response(),
        Err(problem) => refusal(StatusCode::INTERNAL_SERVER_ERROR, &problem),
    }
}

fn json(outcome: Result<impl Serialize>) -> Response {
    match outcome {
        Ok(value) => server::json(serde_json::json!(value)),
        Err(problem) => refusal(StatusCode::INTERNAL_SERVER_ERROR, &problem),
    }
}

fn refusal(status: StatusCode, problem: &Problem) -> Response {
    (status, problem.to_string()).into_response()
}
