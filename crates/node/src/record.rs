//! The little that must outlive a damaged config. It never grants a GPU.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use gpukit_linux::atomic;
use gpukit_linux::file::{self, KIB};
use gpukit_model::config::{Config, OnGpuFailure, UnprivilegedEnv};
use serde::{Deserialize, Serialize};

use crate::config::toolkit_of;
use crate::low_level::LowLevel;
use crate::storage::{Folders, hash};

/// The installer's record, within a toolkit. It is outside `.config`, so as to outlive that folder.
pub const INSTALLED_NAME: &str = ".record.json";
/// Later formats may only add fields, so that an older runtime can still fall back on them.
const FORMAT: u32 = 1;
const MAX_SIZE: u64 = 64 * KIB;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    format: u32,
    /// The one entry of `runtimes` that was in use. It may be a sandbox, so no other will do.
    pub runtime: String,
    /// The rest of `runtimes`, where the one in use is not known: the installer cannot see the
    /// engine's `PATH`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    other_runtimes: Vec<String>,
    /// A hash of the installer's record that this one refines. After another install it is void.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    refines: Option<String>,
    pub on_gpu_failure: OnGpuFailure,
    pub accept_unprivileged_env: bool,
    pub accept_volume_mounts: bool,
}

impl Record {
    pub fn new(config: &Config, runtime: &str) -> Self {
        Self {
            format: FORMAT,
            runtime: runtime.to_owned(),
            other_runtimes: Vec::new(),
            refines: None,
            on_gpu_failure: config.on_gpu_failure,
            accept_unprivileged_env: !config.requests.unprivileged_env.is_ignored(),
            accept_volume_mounts: config.requests.accept_volume_mounts,
        }
    }

    /// What the installer leaves in a toolkit, as [`INSTALLED_NAME`].
    pub fn at_install(config: &Config) -> Self {
        let mut runtimes = config.runtimes.iter().cloned();
        let first = runtimes.next().unwrap_or_default();
        Self {
            other_runtimes: runtimes.collect(),
            ..Self::new(config, &first)
        }
    }

    /// The runtime to record, for a program whose `PATH` is not the shim's. The one that the shim
    /// has recorded stays while the config lists it.
    pub fn likely_runtime(recorded: Option<Self>, runtimes: &[String]) -> String {
        (recorded.map(|record| record.runtime))
            .filter(|name| runtimes.contains(name))
            .or_else(|| Some(LowLevel::first(runtimes)?.name))
            .or_else(|| runtimes.first().cloned())
            .unwrap_or_default()
    }

    /// Whether it still leaves the choice among several runtimes to the shim.
    pub fn is_undecided(&self) -> bool {
        !self.other_runtimes.is_empty()
    }

    /// The record for the config at `config_path`, unless it is absent or damaged too.
    pub fn load(config_path: &Path) -> Option<Self> {
        let name = file_name(config_path);
        let installed = Self::installed(config_path);
        let base = installed.as_ref().map(Self::hash);
        Folders::records()
            .readable()
            .iter()
            .find_map(|folder| Self::read(&folder.join(&name)))
            .filter(|stored| base.is_none() || stored.refines == base)
            .or(installed)
    }

    fn installed(config_path: &Path) -> Option<Self> {
        Self::read(&toolkit_of(config_path)?.join(INSTALLED_NAME))
    }

    fn hash(&self) -> String {
        hash(&self.to_json())
    }

    pub fn read(path: &Path) -> Option<Self> {
        serde_json::from_slice(&file::read(path, MAX_SIZE).ok()?).ok()
    }

    /// Writes only if the stored record differs.
    pub fn store(&self, config_path: &Path) -> io::Result<()> {
        let stored = Self::load(config_path).map(|stored| Self {
            format: FORMAT,
            refines: None,
            ..stored
        });
        if stored.as_ref() == Some(self) {
            return Ok(());
        }
        let folders = Folders::records();
        let folder = folders
            .writable()
            .ok_or_else(|| io::Error::other("no folder is writable"))?;
        let record = Self {
            refines: Self::installed(config_path).as_ref().map(Self::hash),
            ..self.clone()
        };
        atomic::write(
            folder.join(file_name(config_path)),
            &record.to_json(),
            0o644,
        )
        .map(drop)
    }

    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec_pretty(self).unwrap_or_default()
    }

    pub(crate) fn restore(self, config: &mut Config) {
        config.runtimes = [vec![self.runtime], self.other_runtimes].concat();
        config.on_gpu_failure = self.on_gpu_failure;
        config.requests.unprivileged_env =
            UnprivilegedEnv::from_key((!self.accept_unprivileged_env).then_some(false));
        config.requests.accept_volume_mounts = self.accept_volume_mounts;
    }
}

fn file_name(config_path: &Path) -> String {
    format!("{}.json", hash(config_path.as_os_str().as_bytes()))
}
