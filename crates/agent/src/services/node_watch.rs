//! Publishes this node's Node object to the other services.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use gpukit_cluster::{Client, Node, NodeWatch};
use gpukit_model::Result;
use tokio::sync::watch;

use crate::supervisor::{Service, State};

const RECONNECT: Duration = Duration::from_secs(5);

/// How to find the Node.
#[derive(Debug, Clone)]
pub struct NodeAddress {
    pub name: String,
    /// Without it, the pod's service account is used.
    pub kubeconfig: Option<PathBuf>,
}

#[derive(Clone, Default)]
pub(crate) enum Watched {
    /// There has been neither an answer nor a failure.
    #[default]
    Waiting,
    Current(Client, Arc<Node>),
    /// With the Node as it was last seen.
    Failing(Option<Arc<Node>>),
}

impl Watched {
    pub(crate) fn last_seen(&self) -> Option<&Arc<Node>> {
        match self {
            Self::Waiting | Self::Failing(None) => None,
            Self::Current(_, node) | Self::Failing(Some(node)) => Some(node),
        }
    }
}

pub(crate) async fn run(
    service: Service,
    address: NodeAddress,
    publisher: watch::Sender<Watched>,
) -> Result<()> {
    let client = connect(&service, address.kubeconfig.as_deref()).await;
    let mut changes = NodeWatch::new(client.clone(), address.name.clone());
    loop {
        let next = changes.next().await;
        let name = next.as_ref().map(|_| address.name.clone());
        service.report_remote(name.map_err(Clone::clone), Vec::new());
        publisher.send_modify(|watched| {
            *watched = match next {
                Ok(node) => Watched::Current(client.clone(), Arc::new(node)),
                Err(_) => Watched::Failing(watched.last_seen().cloned()),
            }
        });
    }
}

/// Waits until there are credentials. Their lack must not end the daemon, which has other work.
pub(crate) async fn connect(service: &Service, kubeconfig: Option<&Path>) -> Client {
    loop {
        match gpukit_cluster::connect(kubeconfig).await {
            Ok(client) => return client,
            Err(problem) => service.report(State::Failed(problem)),
        }
        tokio::time::sleep(RECONNECT).await;
    }
}
