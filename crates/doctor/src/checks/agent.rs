//! Whether the agent, if one runs, does what it was told to.

use std::path::Path;
use std::time::Duration;

use gpukit_agent::api::DEFAULT_SOCKET;
use gpukit_agent::api::client::{Readiness, readiness};

use super::Findings;
use crate::facts::Facts;
use crate::report::Finding;

const TIMEOUT: Duration = Duration::from_secs(5);

/// A service that is down only warns, since containers start without the agent.
pub(super) fn services(_: &Facts) -> Findings {
    Ok(vec![match readiness(Path::new(DEFAULT_SOCKET), TIMEOUT) {
        Ok(Readiness::NoAgent) => Finding::skip(format!("none listens on {DEFAULT_SOCKET}")),
        Ok(Readiness::Sound) => Finding::ok("no service has failed"),
        Ok(Readiness::NotServing(problem)) => Finding::warn(problem.cause, problem.remedy),
        Err(problem) => Finding::of(false, &problem),
    }])
}
