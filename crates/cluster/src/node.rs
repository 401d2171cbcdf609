//! Watches one Node, and reads what its labels ask of the programs on it.

use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use gpukit_model::{ErrorKind, Problem, Result};
pub use k8s_openapi::api::core::v1::Node;
use kube::runtime::watcher::{Error, watch_object};
use kube::{Api, Client, ResourceExt};

use crate::client::{problem, unreachable};
use crate::pace::backoff;

/// The GPU Operator adds `paused-for-<reason>` to these while it changes the driver or MIG.
const DEPLOY_LABELS: [&str; 2] = [
    "nvidia.com/gpu.deploy.device-plugin",
    "nvidia.com/gpu.deploy.client",
];
const FIRST_ANSWER: Duration = Duration::from_secs(10);
/// A watch that has lasted this long ends a row of failures.
const STABLE: Duration = Duration::from_secs(60);
const GONE: u16 = 410;

pub fn label<'a>(node: &'a Node, name: &str) -> Option<&'a str> {
    let value = node.labels().get(name)?;
    Some(value.as_str()).filter(|value| !value.is_empty())
}

/// Why the GPU Operator wants the driver left alone.
pub fn pause(node: &Node) -> Option<Problem> {
    DEPLOY_LABELS.iter().find_map(|name| {
        let value = label(node, name).filter(|value| value.contains("paused-for-"))?;
        let cause = format!("the GPU Operator has paused this node with {name}={value}");
        let remedy = "wait until it has finished; if the Operator is gone, remove that label";
        Some(Problem::new(cause, remedy).with_kind(ErrorKind::Busy))
    })
}

type Changes = BoxStream<'static, Result<Option<Node>, Error>>;

pub struct NodeWatch {
    api: Api<Node>,
    name: String,
    changes: Option<(Changes, Instant)>,
    failures: u32,
}

impl NodeWatch {
    pub fn new(client: Client, name: String) -> Self {
        Self {
            api: Api::all(client),
            name,
            changes: None,
            failures: 0,
        }
    }

    /// The Node as it is now, and from then on each change. After an error it starts anew, so that
    /// the next success shows without a change of the Node.
    pub async fn next(&mut self) -> Result<Node> {
        let next = loop {
            let next = self.receive().await;
            match next {
                // The API server no longer has the history that the watch would go on from.
                Ok(Err(Error::WatchError(status))) if status.code == GONE => self.forget(),
                next => break next,
            }
        };
        let name = self.name.clone();
        let missing = || Problem::new("it does not exist", "set NODE_NAME to this node's name");
        let node = next.and_then(|next| match next {
            Ok(node) => node.ok_or_else(missing),
            Err(Error::WatchError(status)) => Err(problem(&kube::Error::Api(status))),
            Err(
                Error::InitialListFailed(error)
                | Error::WatchStartFailed(error)
                | Error::WatchFailed(error),
            ) => Err(problem(&error)),
            Err(error) => Err(unreachable(error)),
        });
        node.inspect_err(|_| self.forget())
            .map_err(|problem| problem.within(format!("cannot watch the Node {name}")))
    }

    async fn receive(&mut self) -> Result<Result<Option<Node>, Error>> {
        let next = match &mut self.changes {
            Some((changes, _)) => changes.next().await,
            none => {
                if self.failures > 0 {
                    tokio::time::sleep(backoff(self.failures)).await;
                }
                let changes = watch_object(self.api.clone(), &self.name).boxed();
                let (changes, _) = none.insert((changes, Instant::now()));
                let first = tokio::time::timeout(FIRST_ANSWER, changes.next()).await;
                first.unwrap_or_default()
            }
        };
        next.ok_or_else(|| unreachable("it gives no answer"))
    }

    fn forget(&mut self) {
        let was_stable = (self.changes.take()).is_some_and(|(_, since)| since.elapsed() > STABLE);
        self.failures = if was_stable {
            1
        } else {
            self.failures.saturating_add(1)
        };
    }
}
