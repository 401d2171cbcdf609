//! Keeps the pods' labels for dcgm-exporter's series. While the API server is away, the last ones stay.

use std::sync::Arc;
use std::time::Duration;

use gpukit_cluster::pod_labels;
use gpukit_model::Result;

use super::node_watch::connect;
use crate::metrics::Exporter;
use crate::supervisor::Service;

/// Every node asks, so a short interval of the sensors must not become the API server's load.
const INTERVAL: Duration = Duration::from_secs(30);

pub(crate) async fn run(service: Service, exporter: Arc<Exporter>) -> Result<()> {
    let client = connect(&service, None).await;
    loop {
        let fetched = pod_labels::fetch(client.clone(), &exporter.node).await;
        service.report(fetched.map(|labels| {
            exporter.pod_labels.send_replace(labels);
            "the API server answers".to_owned()
        }));
        tokio::time::sleep(INTERVAL).await;
    }
}
