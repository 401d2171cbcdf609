//! The routes under `/health`.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use gpukit_health::{DEFAULT_RELEASE, Monitor, Report, parse_period};
use gpukit_model::Problem;
use serde::Deserialize;

use super::reply::{ApiError, Reply, json, no_content};
use crate::supervisor::blocking;

type Shared = State<Arc<Monitor>>;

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

pub(crate) fn routes(monitor: Arc<Monitor>) -> Router {
    let report = async |monitor: Shared| json(Report::from(monitor.snapshot()));
    Router::new()
        .route("/health", get(report))
        .route("/health/clear", post(clear))
        .route("/health/release", post(release))
        .route("/health/resume", post(resume))
        .with_state(monitor)
}

async fn clear(monitor: Shared, Query(query): Query<Clear>) -> Reply {
    let cleared = blocking(move || monitor.clear(&query.device)).await??;
    cleared
        .map(json)
        .map_err(|unknown| ApiError(StatusCode::NOT_FOUND, unknown))
}

async fn release(monitor: Shared, Query(query): Query<Release>) -> Reply {
    let text = query.r#for.as_deref().unwrap_or(DEFAULT_RELEASE);
    let period = parse_period(text).map_err(|remedy| {
        ApiError::bad_request(Problem::new(format!("cannot release for {text:?}"), remedy))
    })?;
    blocking(move || monitor.release(period)).await??;
    Ok(no_content())
}

async fn resume(monitor: Shared) -> Reply {
    blocking(move || monitor.resume()).await??;
    Ok(no_content())
}
