//! Asks the API server for the labels of this node's pods, as the pod's service account.

use std::collections::{BTreeMap, HashMap};
use std::error::Error;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::http::{Request, header};
use gpukit_linux::file::{self, MIB};
use gpukit_model::edits::or_empty;
use gpukit_model::{Problem, Result};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use serde::Deserialize;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::api::web_config::{cryptography, trusted_roots};

const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// The pods without their specs and statuses.
const METADATA_ONLY: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";
const MAX_SIZE: usize = 64 << 20;
const TIMEOUT: Duration = Duration::from_secs(10);

/// By namespace and name.
pub(crate) type PodLabels = HashMap<(String, String), BTreeMap<String, String>>;

#[derive(Deserialize)]
struct List {
    #[serde(deserialize_with = "or_empty")]
    items: Vec<Item>,
}

#[derive(Deserialize)]
struct Item {
    metadata: Metadata,
}

#[derive(Deserialize)]
struct Metadata {
    namespace: String,
    name: String,
    #[serde(default)]
    labels: BTreeMap<String, String>,
}

pub(crate) async fn fetch(node: &str) -> Result<PodLabels> {
    let answer = tokio::time::timeout(TIMEOUT, ask(node)).await;
    answer
        .unwrap_or_else(|late| Err(late.into()))
        .map_err(|error| {
            let remedy =
                "run in a pod whose service account may list pods, with NODE_NAME set to its node";
            Problem::new(format!("cannot get the pods' labels: {error}"), remedy)
        })
}

async fn ask(node: &str) -> Result<PodLabels, Box<dyn Error + Send + Sync>> {
    let variable = |name| std::env::var(name).map_err(|_| format!("{name} is not set"));
    let (host, port) = (
        variable("KUBERNETES_SERVICE_HOST")?,
        variable("KUBERNETES_SERVICE_PORT")?,
    );
    if !node
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b".-".contains(&byte))
    {
        return Err(format!("{node:?} is not a node's name").into());
    }
    // The kubelet renews both files.
    let token = file::read_text(Path::new(ACCOUNT).join("token"), MIB)?;
    let roots = trusted_roots(&Path::new(ACCOUNT).join("ca.crt"))?;
    let config = ClientConfig::builder_with_provider(cryptography())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let stream = TcpStream::connect((&*host, port.parse()?)).await?;
    let stream = TlsConnector::from(Arc::new(config))
        .connect(host.try_into()?, stream)
        .await?;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    // It ends when the sender is dropped.
    tokio::spawn(connection);

    // With that version the API server answers from its cache.
    let request = Request::get(format!(
        "/api/v1/pods?resourceVersion=0&fieldSelector=spec.nodeName%3D{node}"
    ))
    .header(header::HOST, "kubernetes.default.svc")
    .header(header::ACCEPT, METADATA_ONLY)
    .header(header::AUTHORIZATION, format!("Bearer {}", token.trim()))
    .body(Body::empty())?;
    let response = sender.send_request(request).await?;
    if !response.status().is_success() {
        return Err(format!("the API server answered {}", response.status()).into());
    }
    let list: List =
        serde_json::from_slice(&to_bytes(Body::new(response.into_body()), MAX_SIZE).await?)?;
    let pods = list.items.into_iter().map(|item| item.metadata);
    Ok(pods
        .map(|pod| ((pod.namespace, pod.name), pod.labels))
        .collect())
}
