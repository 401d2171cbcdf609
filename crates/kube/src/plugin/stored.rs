//! What the plugin remembers across its restarts and the node's reboots.
//!
//! The files lie beside the plugin's sockets, since that is the one directory of the host that
//! every deployment mounts writable. A kubelet that starts leaves subdirectories there alone.

use std::path::{Path, PathBuf};

use gpukit_linux::atomic;
use gpukit_linux::file::{self, MIB};
use gpukit_model::{Problem, Remedy, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::api;

const FORMAT: u32 = 1;
/// Room for the largest config with every byte escaped.
const MAX_SIZE: u64 = 8 * MIB;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    data: T,
}

#[derive(Deserialize)]
struct Version {
    format: u32,
}

/// The name of a file that holds one value.
#[derive(Clone, Copy)]
pub(super) struct Stored(pub(super) &'static str);

impl Stored {
    fn path(self) -> PathBuf {
        Path::new(api::DIRECTORY).join("gpukit").join(self.0)
    }

    /// Fails for a file that must not be replaced: one that cannot be read, or a newer release's.
    fn read(self) -> Result<Option<Vec<u8>>> {
        let path = self.path();
        let bytes = file::optional(file::read(&path, MAX_SIZE))
            .remedy("make the file readable, or remove it")?;
        match bytes.as_deref().map(serde_json::from_slice) {
            Some(Ok(Version { format })) if format > FORMAT => Err(Problem::new(
                format!("{} is from a newer release of gpukit", path.display()),
                "upgrade gpukit again, or remove the file",
            )),
            _ => Ok(bytes),
        }
    }

    pub(super) fn load<T: DeserializeOwned>(self) -> Result<Option<T>> {
        let Some(bytes) = self.read()? else {
            return Ok(None);
        };
        let file: Versioned<T> = serde_json::from_slice(&bytes)
            .remedy("remove the file")
            .map_err(|problem| problem.within(self.path().display()))?;
        Ok(Some(file.data))
    }

    pub(super) fn save(self, data: &impl Serialize) -> Result<()> {
        self.read()?;
        let format = FORMAT;
        let bytes =
            serde_json::to_vec(&Versioned { format, data }).remedy("report this as a bug")?;
        atomic::write(self.path(), &bytes, 0o644)
            .map(drop)
            .remedy("run as root; in a pod, mount that directory from the host, writable")
    }
}
