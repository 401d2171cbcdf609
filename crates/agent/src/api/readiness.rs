//! `/readyz`: a line for each service, and 503 unless all that are switched on are ready.

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use gpukit_model::Problem;
use tokio::sync::watch;

use super::reply::ApiError;
use crate::supervisor::{State, Status, Statuses};

pub(super) const NOT_SERVING: &str = "is not serving";

pub(crate) fn routes(statuses: watch::Receiver<Statuses>) -> Router {
    Router::new().route("/readyz", get(async move || describe(&statuses.borrow())))
}

fn describe(statuses: &Statuses) -> Result<String, ApiError> {
    let mut services: Vec<_> = statuses.iter().collect();
    // Failures come first, since kubectl shows only the first line of a failed probe.
    services.sort_by_key(|(_, status)| !matches!(status.state, State::Failed(_)));
    let (mut lines, mut problems) = (Vec::new(), Vec::new());
    for (name, status) in services {
        lines.push(match &status.state {
            State::Starting => format!("{name} is starting"),
            State::Ready(summary) => format!("{name} is serving: {summary}"),
            State::Off => format!("{name} is switched off"),
            State::Interrupted(problem) => format!("{name} {NOT_SERVING}: {}", problem.cause),
            State::Failed(problem) => {
                problems.push(problem);
                format!("{name} {NOT_SERVING}: {}", problem.cause)
            }
        });
        if status.is_ready() {
            lines.extend(
                status
                    .warnings
                    .iter()
                    .map(|text| format!("  warning: {text}")),
            );
        }
    }
    let text = lines.join("\n");
    let problem = match problems.first() {
        Some(first) => {
            let remedies: Vec<_> = problems.iter().map(|problem| &*problem.remedy).collect();
            Problem::new(text, remedies.join("; ")).with_kind(first.kind)
        }
        None if statuses.values().all(Status::is_ready) => return Ok(text + "\n"),
        None => Problem::new(text, "wait until it has started"),
    };
    Err(ApiError(StatusCode::SERVICE_UNAVAILABLE, problem))
}
