//! What must outlive a damaged config. It never grants a GPU.

use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::{Config, KeyValues, OnGpuFailure, UnprivilegedEnv, keys};
use gpukit_linux::file::MIB;
use gpukit_linux::{Context, atomic};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::location::{Loaded, State, toolkit_of};
use gpukit_node::storage::{Directories, hash, read_with_retry};

/// The installer's record, within a toolkit. It is outside `.config`, so as to outlive that directory.
pub const INSTALLED_NAME: &str = ".record.json";
/// Later formats may only add fields, so that an older runtime can still fall back on them.
const FORMAT: u32 = 1;
/// The keys of the largest config fit, also with JSON's escapes and indentation.
const MAX_SIZE: u64 = 8 * MIB;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    format: u32,
    /// The one entry of `runtimes` that was in use. It may be a sandbox, so no other will do.
    runtime: String,
    /// The rest of `runtimes`, where the one in use is not known: the installer cannot see the
    /// engine's `PATH`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    other_runtimes: Vec<String>,
    /// A hash of the installer's record that this one refines. After another install it is void.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    refines: Option<String>,
    on_gpu_failure: OnGpuFailure,
    accept_unprivileged_env: bool,
    accept_volume_mounts: bool,
    /// The keys that differed from their defaults. The first release did not record them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    keys: Option<KeyValues>,
    /// In an installer's record: the toolkit has no config of its own.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) follows_site: bool,
}

impl Record {
    /// What the installer leaves in a toolkit, as [`INSTALLED_NAME`].
    pub fn at_install(config: &Config, follows_site: bool) -> Self {
        let mut runtimes = config.runtimes.iter().cloned();
        Self {
            format: FORMAT,
            runtime: runtimes.next().unwrap_or_default(),
            other_runtimes: runtimes.collect(),
            refines: None,
            on_gpu_failure: config.on_gpu_failure,
            accept_unprivileged_env: !config.requests.unprivileged_env.is_ignored(),
            accept_volume_mounts: config.requests.accept_volume_mounts,
            keys: None,
            follows_site,
        }
    }

    /// Records a good config, and the entry of its `runtimes` that the shim chose.
    pub fn keep(loaded: &Loaded, runtime: &str) -> io::Result<()> {
        Self::update(loaded, |_| vec![runtime.to_owned()])
    }

    /// Like [`Self::keep`], for a program whose `PATH` is not the shim's. The shim's choice stays
    /// while the config lists the same runtimes. Otherwise the choice is left to the shim.
    pub fn keep_without_runtime(loaded: &Loaded) -> io::Result<()> {
        let (listed, name) = (&loaded.config.runtimes, keys::RUNTIMES.name);
        let still_holds = |stored: &&Self| {
            let same_list = |keys: &KeyValues| keys.get(name) == loaded.chosen.get(name);
            listed.contains(&stored.runtime) && stored.keys.as_ref().is_none_or(same_list)
        };
        Self::update(loaded, |stored| {
            (stored.filter(still_holds)).map_or_else(|| listed.clone(), Self::runtimes)
        })
    }

    /// Makes the absence of the config mean the defaults again, after it was removed on purpose.
    pub fn forget(config_path: &Path) -> io::Result<()> {
        match Directories::records().writable() {
            Some(directory) => atomic::remove(directory.join(file_name(config_path))).map(drop),
            None => Ok(()),
        }
    }

    /// Writes only if the stored record differs.
    fn update(
        loaded: &Loaded,
        choose: impl FnOnce(Option<&Self>) -> Vec<String>,
    ) -> io::Result<()> {
        if loaded.state != State::Good {
            return Ok(());
        }
        let stored = match Self::stored(&loaded.path) {
            Err(error) if error.kind() == ErrorKind::InvalidData => None,
            stored => stored?,
        };
        if stored.as_ref().is_some_and(|stored| stored.format > FORMAT) {
            return Err(io::Error::other("the one there is from a newer release"));
        }
        let base = toolkit_of(&loaded.path).map_or(Ok(None), Self::installed)?;
        let refines = base.as_ref().map(Self::hash);
        let config = Config {
            runtimes: choose(stored.as_ref().filter(|stored| stored.refines == refines)),
            ..loaded.config.clone()
        };
        let record = Self {
            keys: Some(loaded.chosen.clone()),
            refines,
            ..Self::at_install(&config, false)
        };
        if stored.as_ref() == Some(&record) {
            return Ok(());
        }
        let directories = Directories::records();
        let directory = directories
            .writable()
            .ok_or_else(|| io::Error::other("no directory is writable"))?;
        let path = directory.join(file_name(&loaded.path));
        atomic::write(path, &record.to_json(), 0o644).map(drop)
    }

    /// The record for the config at `config_path`. A corrupt one is an error of kind `InvalidData`.
    pub fn load(config_path: &Path) -> io::Result<Option<Self>> {
        let installed = toolkit_of(config_path).map_or(Ok(None), Self::installed);
        match (Self::stored(config_path), installed) {
            (Ok(Some(stored)), Ok(Some(base))) if stored.refines != Some(base.hash()) => {
                Ok(Some(base))
            }
            (Ok(Some(record)), _) | (_, Ok(Some(record))) => Ok(Some(record)),
            (Err(error), _) | (_, Err(error)) => Err(error),
            (Ok(None), Ok(None)) => Ok(None),
        }
    }

    fn stored(config_path: &Path) -> io::Result<Option<Self>> {
        let (directories, name) = (Directories::records(), file_name(config_path));
        (directories.readable().iter())
            .find_map(|directory| Self::read(&directory.join(&name)).transpose())
            .transpose()
    }

    pub(crate) fn installed(toolkit: &Path) -> io::Result<Option<Self>> {
        Self::read(&toolkit.join(INSTALLED_NAME))
    }

    fn hash(&self) -> String {
        hash(&self.to_json())
    }

    fn read(path: &Path) -> io::Result<Option<Self>> {
        use ErrorKind::{
            FileTooLarge, InvalidData, InvalidInput, IsADirectory, NotADirectory, NotFound,
            PermissionDenied,
        };
        // Unlike `open`, this needs no descriptor. A directory that is closed to this user holds no
        // record of theirs.
        if let Err(error) = path.symlink_metadata()
            && matches!(error.kind(), NotFound | NotADirectory | PermissionDenied)
        {
            return Ok(None);
        }
        let bytes = read_with_retry(path, MAX_SIZE).map_err(|error| match error.kind() {
            FileTooLarge | InvalidInput | IsADirectory | NotFound => {
                io::Error::new(InvalidData, error)
            }
            _ => error,
        })?;
        (serde_json::from_slice(&bytes))
            .map_err(|error| io::Error::new(InvalidData, error))
            .cannot("read", path)
    }

    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec_pretty(self).unwrap_or_default()
    }

    pub(crate) fn runtimes(&self) -> Vec<String> {
        [std::slice::from_ref(&self.runtime), &self.other_runtimes].concat()
    }

    /// The keys that the config set to other values than their defaults. `None` if the record does
    /// not show that the file had any content: the first release recorded an empty one too.
    pub fn keys(&self) -> Option<KeyValues> {
        if self.keys.is_some() {
            return self.keys.clone();
        }
        let keys = [
            (!Config::default().runtimes.contains(&self.runtime))
                .then(|| (keys::RUNTIMES, json!(self.runtimes()))),
            (self.on_gpu_failure != OnGpuFailure::Refuse)
                .then(|| (keys::ON_GPU_FAILURE, json!(self.on_gpu_failure))),
            (!self.accept_unprivileged_env)
                .then_some((keys::ACCEPT_UNPRIVILEGED_ENV, json!(false))),
            (self.accept_volume_mounts).then_some((keys::ACCEPT_VOLUME_MOUNTS, json!(true))),
        ];
        let named = |(key, value): (keys::Key, Value)| (key.name.to_owned(), value);
        Some(keys.into_iter().flatten().map(named).collect())
            .filter(|keys: &KeyValues| !keys.is_empty())
    }

    pub(crate) fn restore(self, config: &mut Config) {
        let accepted = (self.keys().as_ref())
            .and_then(|keys| keys.get(keys::ACCEPT_UNPRIVILEGED_ENV.name)?.as_bool());
        config.runtimes = self.runtimes();
        config.on_gpu_failure = self.on_gpu_failure;
        config.requests.unprivileged_env = UnprivilegedEnv::from_key(accepted);
        config.requests.accept_volume_mounts = self.accept_volume_mounts;
    }
}

fn file_name(config_path: &Path) -> String {
    format!("{}.json", hash(config_path.as_os_str().as_bytes()))
}
