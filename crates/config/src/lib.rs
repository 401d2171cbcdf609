//! config.toml, in the format of NVIDIA's toolkit, with a `[gpukit]` table for our own keys.

mod file;
pub mod keys;
pub mod location;
pub mod low_level;
pub mod options;
pub mod record;
mod values;

use std::path::PathBuf;
use std::time::Duration;

pub use file::{ConfigFile, KeyValues};
pub use keys::{KEYS, Key, Kind};
use serde::{Deserialize, Serialize};
use values::Values;
pub use values::{UnknownKey, suggest};

use gpukit_model::Result;
use gpukit_model::capability::Capabilities;
use gpukit_model::inventory::DriverSettings;
use gpukit_model::request::{RequestRules, UnprivilegedEnv};

/// The keys that still mean something here. The others are only checked for their type.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Config {
    pub runtimes: Vec<String>,
    pub mode: Mode,
    pub on_gpu_failure: OnGpuFailure,
    pub requests: RequestRules,
    pub driver: DriverSettings,
    pub default_kind: String,
    pub spec_dirs: Vec<PathBuf>,
    pub supported_capabilities: Capabilities,
    pub disable_require: bool,
    pub skip_mode_detection: bool,
    pub no_cgroups: bool,
    pub cuda_compat: bool,
    /// The legacy routes have switches of their own, besides `cuda_compat`.
    pub legacy_cuda_compat: bool,
    pub disabled_hooks: Vec<String>,
    pub feature_flags: Vec<String>,
    pub additional_gids: bool,
    pub create_imex_channels: bool,
    pub log_level: String,
    pub debug_file: Option<PathBuf>,
    /// Where the prestart hook logs.
    pub cli_debug_file: Option<PathBuf>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Auto,
    JitCdi,
    Cdi,
    Legacy,
    Csv,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OnGpuFailure {
    Refuse,
    StartWithoutGpu,
}

impl Config {
    /// Errors name the line; the caller adds the file.
    pub fn parse(text: &str) -> Result<Self> {
        Self::parse_with_keys(text).map(|(config, _)| config)
    }

    /// Also gives the known keys whose values differ from their defaults.
    pub fn parse_with_keys(text: &str) -> Result<(Self, KeyValues)> {
        let values = Values::parse(text)?;
        for key in KEYS {
            values.check(*key)?;
        }
        if values.list(keys::RUNTIMES).iter().all(String::is_empty) {
            return Err(values.refuse(keys::RUNTIMES, "name a runtime, as in [\"runc\"]"));
        }
        if Capabilities::parse(values.text(keys::SUPPORTED_CAPABILITIES)).is_err() {
            let expected = format!("\"all\" or a part of \"{}\"", Capabilities::ALL);
            return Err(values.refuse(keys::SUPPORTED_CAPABILITIES, &expected));
        }
        Ok((Self::read(&values), values.chosen()))
    }

    pub fn has_default_runtimes(&self) -> bool {
        self.runtimes == Values::empty().list(keys::RUNTIMES)
    }

    /// What can still be read from a config that [`Config::parse`] refuses, with defaults for the
    /// rest. Good for finding the low-level runtime; never for granting a GPU.
    pub fn salvage(text: &str) -> Self {
        Values::parse(text).map_or_else(|_| Self::default(), |values| Self::read(&values))
    }

    pub fn unknown_keys(text: &str) -> Vec<UnknownKey> {
        Values::parse(text)
            .map(|values| values.unknown_keys())
            .unwrap_or_default()
    }

    fn read(values: &Values<'_>) -> Self {
        let path = |key| {
            Some(values.text(key))
                .filter(|text| !text.is_empty())
                .map(PathBuf::from)
        };
        let log_file = |key| path(key).filter(|file| file.as_os_str() != "/dev/null");
        let mut runtimes = values.list(keys::RUNTIMES);
        runtimes.retain(|name| !name.is_empty());
        if runtimes.is_empty() {
            runtimes = Values::empty().list(keys::RUNTIMES);
        }
        Self {
            runtimes,
            mode: match values.text(keys::MODE) {
                "jit-cdi" => Mode::JitCdi,
                "cdi" => Mode::Cdi,
                "legacy" => Mode::Legacy,
                "csv" => Mode::Csv,
                _ => Mode::Auto,
            },
            on_gpu_failure: match values.text(keys::ON_GPU_FAILURE) {
                "start-without-gpu" => OnGpuFailure::StartWithoutGpu,
                _ => OnGpuFailure::Refuse,
            },
            requests: RequestRules {
                unprivileged_env: UnprivilegedEnv::from_key(
                    values.flag_if_set(keys::ACCEPT_UNPRIVILEGED_ENV),
                ),
                accept_volume_mounts: values.flag(keys::ACCEPT_VOLUME_MOUNTS),
                annotation_prefixes: values.list(keys::ANNOTATION_PREFIXES),
                swarm_variables: gpukit_model::comma_list(values.text(keys::SWARM_RESOURCE))
                    .map(str::to_owned)
                    .collect(),
                ignore_imex: values.flag(keys::IGNORE_IMEX_REQUESTS),
            },
            driver: DriverSettings {
                root: path(keys::ROOT),
                dev_root: path(keys::DEV_ROOT),
                driver_container: values.flag(keys::DRIVER_CONTAINER),
                load_modules: values.flag(keys::LOAD_KMODS),
                timeout: Duration::from_secs(values.seconds(keys::DISCOVERY_TIMEOUT).into()),
            },
            default_kind: values.text(keys::DEFAULT_KIND).to_owned(),
            spec_dirs: values
                .list(keys::SPEC_DIRS)
                .into_iter()
                .map(PathBuf::from)
                .collect(),
            supported_capabilities: Capabilities::parse(values.text(keys::SUPPORTED_CAPABILITIES))
                .unwrap_or(Capabilities::ALL),
            disable_require: values.flag(keys::DISABLE_REQUIRE),
            skip_mode_detection: values.flag(keys::SKIP_MODE_DETECTION),
            no_cgroups: values.flag(keys::NO_CGROUPS),
            cuda_compat: values.flag(keys::CUDA_COMPAT),
            legacy_cuda_compat: values.text(keys::LEGACY_CUDA_COMPAT_MODE) != "disabled"
                && !values.flag(keys::DISABLE_LEGACY_COMPAT_HOOK),
            disabled_hooks: values.list(keys::DISABLED_HOOKS),
            feature_flags: values.list(keys::FEATURE_FLAGS),
            additional_gids: !values.flag(keys::NO_ADDITIONAL_GIDS),
            create_imex_channels: !values.flag(keys::DISABLE_IMEX_CREATION),
            log_level: values.text(keys::LOG_LEVEL).to_owned(),
            debug_file: log_file(keys::DEBUG),
            cli_debug_file: log_file(keys::CLI_DEBUG),
        }
    }
}

impl Default for Config {
    fn default() -> Self {
        Self::read(&Values::empty())
    }
}

#[cfg(test)]
mod tests;
