//! The record of a config: what must stay known after the file is damaged. It never grants a GPU.
//!
//! Container starts and commands keep one record for each config, under /var/lib/gpukit/records. An
//! installer also leaves one in its toolkit, for damage that comes before the first start.
//!
//! Records do not go through `gpukit_linux::store`, which refuses to read a newer format. A record
//! may name a sandbox, so later formats only add fields and this release still reads them.

use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use gpukit_linux::file::MIB;
use gpukit_linux::{Context, atomic};
use gpukit_node::storage::{Directories, hash, read_with_retry};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::keys::{
    ACCEPT_UNPRIVILEGED_ENV, ACCEPT_VOLUME_MOUNTS, Config, EXCLUSIVE_GPUS, ON_GPU_FAILURE, RUNTIMES,
};
use crate::paths::toolkit_of;
use crate::schema::{Key, KeyValues};
use crate::types::OnGpuFailure;

/// The installer's record, within a toolkit. It is outside `.config`, so as to outlive that directory.
pub const INSTALLED_NAME: &str = ".record.json";
const FORMAT: u32 = 1;
/// The keys of the largest config fit, also with JSON's escapes and indentation.
const MAX_SIZE: u64 = 8 * MIB;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    format: u32,
    /// The entry of `runtimes` that was in use. It may be a sandbox, so no other may replace it.
    runtime: String,
    /// The rest of `runtimes`, if the one in use is not known. An installer does not know it, because
    /// it cannot see the engine's `PATH`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    other_runtimes: Vec<String>,
    /// The hash of the installer's record at the time. After another install the two differ, and the
    /// installer's record counts instead of this one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    refines: Option<String>,
    on_gpu_failure: OnGpuFailure,
    accept_unprivileged_env: bool,
    accept_volume_mounts: bool,
    /// The keys that differed from their defaults. The first release did not record them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    keys: Option<KeyValues>,
    /// In an installer's record: the toolkit reads the system config, and has none of its own.
    #[serde(rename = "follows_site")]
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) follows_system: bool,
}

impl Record {
    /// What the installer leaves in a toolkit, as [`INSTALLED_NAME`].
    pub fn at_install(config: &Config, follows_system: bool) -> Self {
        Self {
            follows_system,
            ..Self::new(config, config.runtimes.clone())
        }
    }

    fn new(config: &Config, runtimes: Vec<String>) -> Self {
        let mut runtimes = runtimes.into_iter();
        Self {
            format: FORMAT,
            runtime: runtimes.next().unwrap_or_default(),
            other_runtimes: runtimes.collect(),
            refines: None,
            on_gpu_failure: config.on_gpu_failure,
            accept_unprivileged_env: !config.requests.unprivileged_env.is_ignored(),
            accept_volume_mounts: config.requests.accept_volume_mounts,
            keys: None,
            follows_system: false,
        }
    }

    /// Records the config at `path`, unless the stored record says the same. Without a `runtime`, the
    /// one that the shim last chose stays for as long as the config lists the same runtimes.
    pub(crate) fn save(
        path: &Path,
        config: &Config,
        chosen: KeyValues,
        runtime: Option<&str>,
    ) -> io::Result<()> {
        let stored = match Self::stored(path) {
            Err(error) if error.kind() == ErrorKind::InvalidData => None,
            stored => stored?,
        };
        if stored.as_ref().is_some_and(|stored| stored.format > FORMAT) {
            return Err(io::Error::other("the one there is from a newer release"));
        }
        let installers = toolkit_of(path).map_or(Ok(None), Self::installed)?;
        let refines = installers.as_ref().map(Self::hash);
        let lists_the_same =
            |keys: &KeyValues| keys.get(RUNTIMES.name) == chosen.get(RUNTIMES.name);
        let still_holds = |stored: &Self| {
            stored.refines == refines
                && config.runtimes.contains(&stored.runtime)
                && stored.keys.as_ref().is_none_or(lists_the_same)
        };
        let runtimes = match (runtime, &stored) {
            (Some(runtime), _) => vec![runtime.to_owned()],
            (None, Some(stored)) if still_holds(stored) => stored.runtimes(),
            (None, _) => config.runtimes.clone(),
        };
        let record = Self {
            keys: Some(chosen),
            refines,
            ..Self::new(config, runtimes)
        };
        if stored.as_ref() == Some(&record) {
            return Ok(());
        }
        let directories = Directories::records();
        let directory =
            (directories.writable()).ok_or_else(|| io::Error::other("no directory is writable"))?;
        atomic::write(directory.join(file_name(path)), &record.to_json(), 0o644).map(drop)
    }

    /// Makes the absence of the config mean the defaults again, after it was removed on purpose.
    pub fn forget(config_path: &Path) -> io::Result<()> {
        match Directories::records().writable() {
            Some(directory) => atomic::remove(directory.join(file_name(config_path))).map(drop),
            None => Ok(()),
        }
    }

    /// The record for the config at `config_path`. A corrupt one is an error of kind `InvalidData`.
    pub fn load(config_path: &Path) -> io::Result<Option<Self>> {
        let installers = toolkit_of(config_path).map_or(Ok(None), Self::installed);
        match (Self::stored(config_path), installers) {
            (Ok(Some(stored)), Ok(Some(newer))) if stored.refines != Some(newer.hash()) => {
                Ok(Some(newer))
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

    fn read(path: &Path) -> io::Result<Option<Self>> {
        use ErrorKind::{
            FileTooLarge, InvalidData, InvalidInput, IsADirectory, NotADirectory, NotFound,
            PermissionDenied,
        };
        // Unlike `open`, this works when no descriptor is left. A directory that this user may not
        // enter holds no record of theirs.
        if let Err(error) = path.symlink_metadata()
            && matches!(error.kind(), NotFound | NotADirectory | PermissionDenied)
        {
            return Ok(None);
        }
        let corrupt = |error| io::Error::new(InvalidData, error);
        let bytes = read_with_retry(path, MAX_SIZE).map_err(|error| match error.kind() {
            FileTooLarge | InvalidInput | IsADirectory | NotFound => corrupt(error),
            _ => error,
        })?;
        let record = serde_json::from_slice(&bytes).map_err(|error| corrupt(error.into()));
        record.cannot("read", path)
    }

    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec_pretty(self).unwrap_or_default()
    }

    fn hash(&self) -> String {
        hash(&self.to_json())
    }

    pub(crate) fn runtimes(&self) -> Vec<String> {
        [std::slice::from_ref(&self.runtime), &self.other_runtimes].concat()
    }

    /// The keys that the config set to other values than their defaults. `None` if the record does
    /// not show that the file had any content, since the first release recorded an empty file too.
    pub fn keys(&self) -> Option<KeyValues> {
        if self.keys.is_some() {
            return self.keys.clone();
        }
        let keys = [
            (!Config::default().runtimes.contains(&self.runtime))
                .then(|| (RUNTIMES, json!(self.runtimes()))),
            (self.on_gpu_failure != OnGpuFailure::Refuse)
                .then(|| (ON_GPU_FAILURE, json!(self.on_gpu_failure))),
            (!self.accept_unprivileged_env).then_some((ACCEPT_UNPRIVILEGED_ENV, json!(false))),
            (self.accept_volume_mounts).then_some((ACCEPT_VOLUME_MOUNTS, json!(true))),
        ];
        let named = |(key, value): (Key, Value)| (key.name.to_owned(), value);
        let keys: KeyValues = keys.into_iter().flatten().map(named).collect();
        (!keys.is_empty()).then_some(keys)
    }

    pub(crate) fn has_key(&self, key: Key) -> bool {
        self.keys().is_some_and(|keys| keys.contains_key(key.name))
    }

    /// The values that replace those of a damaged file. `None` means that the key was unset.
    pub(crate) fn values(&self) -> [(Key, Option<Value>); 5] {
        let accepted =
            (self.keys()).and_then(|keys| keys.get(ACCEPT_UNPRIVILEGED_ENV.name)?.as_bool());
        [
            (RUNTIMES, Some(json!(self.runtimes()))),
            (ON_GPU_FAILURE, Some(json!(self.on_gpu_failure))),
            (ACCEPT_UNPRIVILEGED_ENV, accepted.map(Value::from)),
            (ACCEPT_VOLUME_MOUNTS, Some(json!(self.accept_volume_mounts))),
            (
                EXCLUSIVE_GPUS,
                self.keys()
                    .and_then(|mut keys| keys.remove(EXCLUSIVE_GPUS.name)),
            ),
        ]
    }
}

fn file_name(config_path: &Path) -> String {
    format!("{}.json", hash(config_path.as_os_str().as_bytes()))
}
