//! The connection to the API server, and its errors.

use std::path::Path;
use std::time::Duration;

use gpukit_model::{ErrorKind, Problem, Remedy, Result};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};

const TIMEOUT: Duration = Duration::from_secs(10);

/// As the pod's service account, unless a `kubeconfig` is named. No request is made yet.
pub async fn connect(kubeconfig: Option<&Path>) -> Result<Client> {
    let mut config = match kubeconfig {
        None => Config::incluster()
            .remedy("run in a pod that has its service account's token, or give --kubeconfig"),
        Some(path) => {
            let remedy = "name a kubeconfig file that kubectl accepts";
            let file = Kubeconfig::read_from(path).remedy(remedy)?;
            let options = KubeConfigOptions::default();
            (Config::from_custom_kubeconfig(file, &options).await).remedy(remedy)
        }
    }
    .map_err(|problem| problem.within("cannot find the API server"))?;
    config.connect_timeout = Some(TIMEOUT);
    // Each caller retries with what is true by then.
    config.default_retry = false;
    Client::try_from(config).remedy("check the certificates for the API server")
}

/// Awaits one request. `action` completes "cannot".
pub async fn call<T>(action: &str, request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let answer = match tokio::time::timeout(TIMEOUT, request).await {
        Ok(answer) => answer.map_err(|error| problem(&error)),
        Err(_) => Err(unreachable("it gives no answer").with_kind(ErrorKind::TimedOut)),
    };
    answer.map_err(|problem| problem.within(format!("cannot {action}")))
}

/// A conflict, and an object that exists already, have the kind `Busy`.
pub(crate) fn problem(error: &kube::Error) -> Problem {
    let kube::Error::Api(status) = error else {
        let causes = std::iter::successors(Some::<&dyn std::error::Error>(error), |it| it.source());
        return unreachable(causes.last().unwrap_or(error));
    };
    let (kind, remedy) = match status.code {
        401 | 403 => (
            ErrorKind::PermissionDenied,
            "give the service account the rights that the message names",
        ),
        404 => (ErrorKind::NotFound, "check that what it names exists"),
        409 => (ErrorKind::Busy, "wait for the next try"),
        422 => (ErrorKind::Refused, "check the cluster's admission rules"),
        _ => (ErrorKind::Other, "check the API server"),
    };
    let cause = format!("the API server answers: {}", status.message);
    Problem::new(cause, remedy).with_kind(kind)
}

pub(crate) fn unreachable(cause: impl std::fmt::Display) -> Problem {
    Problem::new(
        format!("the API server is out of reach: {cause}"),
        "check the API server, and the pod's route to it",
    )
}
