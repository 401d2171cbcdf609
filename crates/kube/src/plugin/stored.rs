//! What the plugin remembers across its restarts and the node's reboots.
//!
//! The files are beside the plugin's sockets, since that is the one directory of the host that
//! every deployment mounts writable. A kubelet that starts leaves subdirectories there alone.

use std::path::{Path, PathBuf};

use gpukit_linux::file::MIB;
use gpukit_linux::store::{Error, Format};
use gpukit_model::{Problem, Result};
use gpukit_node::storage;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::proto::device_plugin::DIRECTORY;

/// The limit has room for the largest config with every byte escaped.
const FORMAT: Format = Format::new(8 * MIB, 0o644);

#[derive(Serialize, Deserialize)]
struct Contents<T> {
    data: T,
}

pub(super) fn load<T: DeserializeOwned>(name: &str) -> Result<Option<T>> {
    let contents = FORMAT.load(path(name)).map_err(problem)?;
    Ok(contents.map(|Contents { data }| data))
}

pub(super) fn save(name: &str, data: &impl Serialize) -> Result<()> {
    let saved = FORMAT.save(path(name), &Contents { data });
    saved.map(drop).map_err(problem)
}

pub(super) fn path(name: &str) -> PathBuf {
    Path::new(DIRECTORY).join("gpukit").join(name)
}

fn problem(error: Error) -> Problem {
    let remedy = "run as root; in a pod, mount that directory from the host, writable";
    match error {
        Error::Io(error) => Problem::io(&error, remedy),
        _ => storage::problem(error, "have the plugin write a new one"),
    }
}
