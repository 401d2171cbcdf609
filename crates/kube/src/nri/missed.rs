//! Containers that started while the plugin was away, and so lack the GPUs that they asked for.
//!
//! After a reboot that is the usual case, since the kubelet starts the plugin's pod and a
//! monitoring pod together. Only a new container can be given the devices.

use std::time::Duration;

use super::Rules;
use crate::cri::Cri;
use crate::proto::nri::{Container, ContainerState, PodSandbox};

/// A pod with one of these belongs to a Deployment, a DaemonSet or a StatefulSet, which allow no
/// other restart policy than `Always`.
const CONTROLLER_LABELS: [&str; 2] = ["pod-template-hash", "controller-revision-hash"];
const RESTART_COUNT: &str = "io.kubernetes.container.restartCount";
/// How long the kubelet may take to start a container that it has created.
const START_TIME: Duration = Duration::from_secs(5);

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Missed {
    id: String,
    pub(super) who: String,
    has_started: bool,
    /// The engine does not know the pod's restart policy, so this errs towards `false`.
    pub(super) would_restart: bool,
}

pub(super) fn find(pods: &[PodSandbox], containers: &[Container], rules: &Rules) -> Vec<Missed> {
    let missed = |container: &Container| {
        let has_started = match container.state() {
            ContainerState::ContainerRunning => true,
            ContainerState::ContainerCreated => false,
            _ => return None,
        };
        let pod = pods.iter().find(|pod| pod.id == container.pod_sandbox_id)?;
        let devices = rules.devices(pod, &container.name).ok()?;
        let asked = devices.iter().any(|name| name.contains("nvidia.com/gpu="));
        // A privileged container has the device nodes anyway, so the driver's files are the sign.
        let mut mounts = container.mounts.iter();
        let has_driver = mounts.any(|mount| mount.destination.contains("/libnvidia-ml.so"));
        let restarts = container.annotations.get(RESTART_COUNT);
        (asked && !has_driver).then(|| Missed {
            id: container.id.clone(),
            who: super::describe(pod, &container.name),
            has_started,
            would_restart: restarts.is_some_and(|count| count != "0")
                || (CONTROLLER_LABELS.iter()).any(|label| pod.labels.contains_key(*label)),
        })
    };
    containers.iter().filter_map(missed).collect()
}

/// A kill counts as a failure, so the policy `OnFailure` restarts the container too.
pub(super) async fn restart(missed: Missed, cri: Option<Cri>) {
    let lacks = format!(
        "{} started without its GPUs, while the plugin was away",
        missed.who
    );
    let Some(cri) = cri.filter(|_| missed.would_restart) else {
        return tracing::warn!("{lacks}; to fix: create the pod again");
    };
    if !missed.has_started {
        tokio::time::sleep(START_TIME).await;
    }
    match cri.kill(missed.id).await {
        Ok(()) => tracing::info!("{lacks}, and was stopped so that the kubelet starts it again"),
        Err(problem) => tracing::warn!("{lacks}, and cannot be restarted: {problem}"),
    }
}
