//! What a running Docker says about itself and its containers.

use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use gpukit_linux::Context;
use gpukit_linux::file::{self, MIB};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::socket;

/// A listing has about 2 KiB for each container.
const REPLY_LIMIT: u64 = 256 * MIB;
const NOT_FOUND: u16 = 404;
/// The length at which `docker ps` cuts an ID.
pub(crate) const SHORT_ID: usize = 12;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Summary {
    id: String,
    names: Option<Vec<String>>,
    #[serde(default)]
    image: String,
}

/// A container that `docker ps` shows.
pub struct ListedContainer {
    pub id: String,
    pub name: String,
    pub image: String,
}

/// What a container was created with, and needs again at each start.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct HostConfig {
    #[serde(default)]
    pub runtime: String,
    device_requests: Option<Vec<DeviceRequest>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DeviceRequest {
    driver: Option<String>,
    capabilities: Option<Vec<Vec<String>>>,
}

struct Reply {
    status: u16,
    body: String,
}

impl Summary {
    /// A name with a second slash is the alias that a linked container has for it.
    fn name(&self) -> String {
        let names = self.names.iter().flatten();
        let mut own = names.map(|name| name.trim_start_matches('/'));
        let name = own.find(|name| !name.contains('/'));
        name.map_or_else(|| self.id.chars().take(SHORT_ID).collect(), str::to_owned)
    }
}

impl HostConfig {
    /// Whether the container was created with `--gpus`.
    pub(super) fn requests_gpus(&self) -> bool {
        let requests = self.device_requests.iter().flatten();
        let mut capabilities = requests.flat_map(|one| one.capabilities.iter().flatten().flatten());
        capabilities.any(|capability| capability == "gpu")
    }

    pub(super) fn requests_cdi_devices(&self) -> bool {
        let mut requests = self.device_requests.iter().flatten();
        requests.any(|request| request.driver.as_deref() == Some("cdi"))
    }
}

impl Reply {
    fn parse<T: DeserializeOwned>(&self) -> io::Result<T> {
        if !(200..300).contains(&self.status) {
            return Err(self.refusal());
        }
        Ok(serde_json::from_str(&self.body)?)
    }

    fn refusal(&self) -> io::Error {
        let body: Value = serde_json::from_str(&self.body).unwrap_or_default();
        let message = body["message"].as_str().unwrap_or("no reason given");
        io::Error::other(format!("Docker answered {}: {message}", self.status))
    }
}

/// With HTTP/1.0 the body is never chunked, and ends with the connection.
fn call(socket: &Path, method: &str, resource: &str, body: &str) -> io::Result<Reply> {
    call_within(socket::TIMEOUT, socket, method, resource, body)
}

fn call_within(
    timeout: Duration,
    socket: &Path,
    method: &str,
    resource: &str,
    body: &str,
) -> io::Result<Reply> {
    let exchange = || {
        let mut stream = socket::open(socket)?;
        stream.set_read_timeout(Some(timeout))?;
        let request = format!(
            "{method} {resource} HTTP/1.0\r\nContent-Type: application/json\r\n\
             Content-Length: {}\r\n\r\n{body}",
            body.len()
        );
        stream.write_all(request.as_bytes())?;
        let reply = file::read_stream(stream, REPLY_LIMIT)?;
        let reply = file::decode(&reply);
        let parts = reply.split_once("\r\n\r\n").and_then(|(head, body)| {
            let status = head.split(' ').nth(1)?.parse().ok()?;
            let body = body.to_owned();
            Some(Reply { status, body })
        });
        parts.ok_or_else(|| io::Error::other("its answer is not HTTP"))
    };
    exchange().cannot("reach", socket)
}

/// What `docker info` shows.
pub(crate) fn info(socket: &Path) -> io::Result<Value> {
    call(socket, "GET", "/info", "")?.parse()
}

/// The running, paused and restarting containers.
pub fn list_containers(socket: &Path) -> io::Result<Vec<ListedContainer>> {
    let running: Vec<Summary> = call(socket, "GET", "/containers/json", "")?.parse()?;
    let listed = running.into_iter().map(|container| ListedContainer {
        name: container.name(),
        id: container.id,
        image: container.image,
    });
    Ok(listed.collect())
}

/// Their names.
pub(super) fn running_containers(socket: &Path) -> io::Result<Vec<String>> {
    Ok(list_containers(socket)?
        .into_iter()
        .map(|one| one.name)
        .collect())
}

/// Every container by name, stopped ones included.
pub(super) fn all_containers(socket: &Path) -> io::Result<Vec<(String, HostConfig)>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Details {
        host_config: HostConfig,
    }
    let all: Vec<Summary> = call(socket, "GET", "/containers/json?all=1", "")?.parse()?;
    let mut containers = Vec::new();
    for container in all {
        let resource = format!("/containers/{}/json", container.id);
        let reply = call(socket, "GET", &resource, "")?;
        // It may have been removed since the listing.
        if reply.status != NOT_FOUND {
            containers.push((container.name(), reply.parse::<Details>()?.host_config));
        }
    }
    Ok(containers)
}

/// Runs a container to its end, removes it, and returns its output. `config` is the body of
/// `POST /containers/create`, and must ask for a terminal, so that the output is plain text.
pub fn run_container(
    socket: &Path,
    name: &str,
    config: &Value,
    timeout: Duration,
) -> io::Result<String> {
    let create = format!("/containers/create?name={name}");
    let _: Summary = call(socket, "POST", &create, &config.to_string())?.parse()?;
    let step = |method, action: &str| {
        let resource = format!("/containers/{name}/{action}");
        let reply = call_within(timeout, socket, method, &resource, "")?;
        match (200..300).contains(&reply.status) {
            true => Ok(reply.body),
            false => Err(reply.refusal()),
        }
    };
    let output = (step("POST", "start"))
        .and_then(|_| step("POST", "wait"))
        .and_then(|_| step("GET", "logs?stdout=1"));
    remove_container(socket, name).and(output)
}

/// Succeeds if there is no such container.
pub fn remove_container(socket: &Path, name: &str) -> io::Result<()> {
    call(socket, "DELETE", &format!("/containers/{name}?force=1"), "").map(drop)
}

/// Whether Docker registered its GPU driver when it started, which `--gpus` needs.
///
/// No call lists the drivers, so this tries to start a container that has no image and asks for
/// GPUs both by count and by ID. Docker refuses it before any runtime is called: the driver objects
/// to the contradiction, or else there is no driver.
pub(super) fn offers_gpus(socket: &Path) -> io::Result<bool> {
    let probe = json!({
        "Cmd": ["gpukit-probe"],
        "NetworkDisabled": true,
        "HostConfig": {
            "Runtime": "runc",
            "NetworkMode": "none",
            "LogConfig": { "Type": "none" },
            "DeviceRequests": [
                { "Driver": "nvidia", "Count": 1, "DeviceIDs": ["0"], "Capabilities": [["gpu"]] },
            ],
        },
    });
    let created: Summary =
        call(socket, "POST", "/containers/create", &probe.to_string())?.parse()?;
    let container = format!("/containers/{}", created.id);
    let started = call(socket, "POST", &format!("{container}/start"), "");
    call(socket, "DELETE", &format!("{container}?force=1"), "")?;
    match started? {
        reply if reply.body.contains("could not select device driver") => Ok(false),
        reply if reply.body.contains("both Count and DeviceIDs") => Ok(true),
        reply => Err(reply.refusal()),
    }
}
