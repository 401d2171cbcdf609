//! The Docker containers that depend on a toolkit. Docker stores a runtime's name and a request for
//! GPUs in each container, and cannot start it again once either is no longer served.

use std::io;
use std::path::Path;

use gpukit_linux::Context;
use gpukit_linux::file::{self, MIB};
use gpukit_model::{Remedy, Result};
use gpukit_node::kernel;
use serde_json::Value;

use super::docker;
use super::docker_api::{self, HostConfig, SHORT_ID};
use super::process::is_absent;
use crate::target::Target;

const DEFAULT_DATA_ROOT: &str = "/var/lib/docker";

pub(crate) struct Container {
    pub name: String,
    pub runtime: String,
    pub requests_gpus: bool,
    pub requests_cdi_devices: bool,
}

/// Running or not. Those of a Docker that is stopped are read from its data directory.
pub(crate) fn containers(target: &Target) -> Result<Vec<Container>> {
    let listed = match docker_api::all_containers(&target.service.socket) {
        Err(error) if is_absent(&error) => {
            let settings = docker::settings(target)?;
            let named = settings.get("data-root").and_then(Value::as_str);
            let root = target.engine.host.seen(named.unwrap_or(DEFAULT_DATA_ROOT));
            stored(&root.join("containers"))
        }
        listed => listed,
    };
    let listed = listed
        .remedy("check that `docker ps --all` works, then run this again")
        .map_err(|problem| problem.within("cannot tell which containers need the GPU runtime"))?;
    let container = |(name, config): (String, HostConfig)| Container {
        name,
        requests_gpus: config.requests_gpus(),
        requests_cdi_devices: config.requests_cdi_devices(),
        runtime: config.runtime,
    };
    Ok(listed.into_iter().map(container).collect())
}

fn stored(directory: &Path) -> io::Result<Vec<(String, HostConfig)>> {
    let mut containers = Vec::new();
    for container in kernel::list(directory)? {
        let path = container.join("hostconfig.json");
        let Some(bytes) = file::optional(file::read(&path, 16 * MIB))? else {
            continue;
        };
        let config = serde_json::from_slice(&bytes).map_err(io::Error::from);
        let id = container.file_name().unwrap_or_default().to_string_lossy();
        let name = id.chars().take(SHORT_ID).collect();
        containers.push((name, config.cannot("read", &path)?));
    }
    Ok(containers)
}
