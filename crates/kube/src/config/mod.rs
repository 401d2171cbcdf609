//! The device plugin's settings, as NVIDIA's plugin names them.

mod file;
mod table;
#[cfg(test)]
mod tests;

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use gpukit_config::{Key, keys};
use gpukit_linux::file::{MIB, read_utf8};
use gpukit_model::request::Extra;
use gpukit_model::request::RequestRules;
use gpukit_model::{Problem, Remedy, Result};

pub const MAX_SIZE: u64 = MIB;
pub(crate) const DEFAULT_ANNOTATION_PREFIX: &str = "cdi.k8s.io/";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Config {
    pub mig_strategy: MigStrategy,
    pub fail_on_init_error: bool,
    /// On the host. Without it the driver is searched for.
    pub driver_root: Option<PathBuf>,
    pub dev_root: Option<PathBuf>,
    /// Where the plugin's container has the driver root.
    pub container_driver_root: PathBuf,
    pub pass_device_specs: bool,
    pub list_strategies: Vec<ListStrategy>,
    pub id_strategy: IdStrategy,
    /// The program on the host that CDI specs name as their hook.
    pub hook_path: Option<PathBuf>,
    pub annotation_prefix: String,
    pub policy: Policy,
    pub gdrcopy: bool,
    pub gds: bool,
    pub mofed: bool,
    pub imex_channels: Vec<u32>,
    pub imex_required: bool,
    pub time_slicing: TimeSlicing,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct TimeSlicing {
    pub rename_by_default: bool,
    pub fail_requests_greater_than_one: bool,
    pub shares: Vec<Share>,
}

/// Some devices of a resource, each to be advertised several times.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Share {
    pub name: ResourceName,
    pub rename: Option<ResourceName>,
    pub devices: Selection,
    pub replicas: u32,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Selection {
    All,
    First(u32),
    /// UUIDs, and indices such as `0` or `0:1`.
    Listed(Vec<String>),
}

macro_rules! words {
    ($name:ident { $($variant:ident = $word:literal),+ }) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum $name { $($variant),+ }

        impl FromStr for $name {
            type Err = Problem;

            fn from_str(word: &str) -> Result<Self> {
                match word.trim() {
                    $($word => Ok(Self::$variant),)+
                    _ => Err(Problem::new(
                        format!("{word:?} is not allowed"),
                        format!("give one of {}", [$($word),+].join(", ")),
                    )),
                }
            }
        }

        impl Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self { $(Self::$variant => $word),+ })
            }
        }
    };
}

words!(MigStrategy { None = "none", Single = "single", Mixed = "mixed" });
words!(IdStrategy { Uuid = "uuid", Index = "index" });
words!(Policy { Distributed = "distributed", Packed = "packed" });
words!(DiscoveryStrategy { Auto = "auto", Nvml = "nvml" });
words!(ListStrategy {
    Envvar = "envvar",
    VolumeMounts = "volume-mounts",
    CdiAnnotations = "cdi-annotations",
    CdiCri = "cdi-cri"
});

impl ListStrategy {
    fn is_cdi(self) -> bool {
        matches!(self, Self::CdiAnnotations | Self::CdiCri)
    }
}

/// An extended resource under `nvidia.com/`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct ResourceName(String);

impl ResourceName {
    const PREFIX: &str = "nvidia.com/";
    const MAX_LENGTH: usize = 63;

    pub fn gpu() -> Self {
        Self("gpu".to_owned())
    }

    /// What follows the slash.
    pub fn short(&self) -> &str {
        &self.0
    }
}

impl FromStr for ResourceName {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self> {
        let short = text.strip_prefix(Self::PREFIX).unwrap_or(text);
        let plain = |c: char| c.is_ascii_alphanumeric();
        let most = Self::MAX_LENGTH - Self::PREFIX.len();
        let valid = short.len() <= most
            && short.starts_with(plain)
            && short.ends_with(plain)
            && short.chars().all(|c| plain(c) || "-_.".contains(c));
        valid.then(|| Self(short.to_owned())).ok_or_else(|| {
            Problem::new(
                format!("{text:?} is not a resource name"),
                format!(
                    "give {}NAME, with up to {most} letters, digits, dots and dashes",
                    Self::PREFIX
                ),
            )
        })
    }
}

impl Display for ResourceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", Self::PREFIX, self.0)
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            mig_strategy: MigStrategy::None,
            fail_on_init_error: true,
            driver_root: None,
            dev_root: None,
            container_driver_root: "/driver-root".into(),
            pass_device_specs: false,
            list_strategies: vec![ListStrategy::Envvar],
            id_strategy: IdStrategy::Uuid,
            hook_path: None,
            annotation_prefix: DEFAULT_ANNOTATION_PREFIX.to_owned(),
            policy: Policy::Distributed,
            gdrcopy: false,
            gds: false,
            mofed: false,
            imex_channels: Vec::new(),
            imex_required: false,
            time_slicing: TimeSlicing::default(),
        }
    }
}

impl Config {
    /// Returns warnings as well. Both they and errors name the file and the line.
    pub fn load(path: &Path) -> Result<(Self, Vec<String>)> {
        Self::parse(&Self::read(path)?, path)
    }

    pub(crate) fn read(path: &Path) -> Result<String> {
        read_utf8(path, MAX_SIZE).remedy("restore the device plugin's config file")
    }

    /// `path` is only for messages.
    pub(crate) fn parse(text: &str, path: &Path) -> Result<(Self, Vec<String>)> {
        let (config, warnings) =
            file::parse(text).map_err(|problem| problem.within(path.display()))?;
        let named = |warning| format!("{}: {warning}", path.display());
        Ok((config, warnings.into_iter().map(named).collect()))
    }

    pub(crate) fn extras(&self) -> impl Iterator<Item = Extra> {
        let all = [
            (self.gdrcopy, Extra::Gdrcopy),
            (self.gds, Extra::Gds),
            (self.mofed, Extra::Mofed),
        ];
        all.into_iter()
            .filter_map(|(is_on, extra)| is_on.then_some(extra))
    }

    pub(crate) fn lists_by(&self, strategy: ListStrategy) -> bool {
        self.list_strategies.contains(&strategy)
    }

    /// The strategy that pods' GPUs would be listed by in vain, and the runtime's key that is off.
    pub fn ignored_by(&self, rules: &RequestRules) -> Option<(ListStrategy, Key)> {
        // CDI needs nothing of the runtime, and beside mounts the variable only points at them.
        if self.uses_cdi() {
            None
        } else if self.lists_by(ListStrategy::VolumeMounts) {
            (!rules.accept_volume_mounts)
                .then_some((ListStrategy::VolumeMounts, keys::ACCEPT_VOLUME_MOUNTS))
        } else {
            rules
                .unprivileged_env
                .is_ignored()
                .then_some((ListStrategy::Envvar, keys::ACCEPT_UNPRIVILEGED_ENV))
        }
    }

    pub(crate) fn uses_cdi(&self) -> bool {
        self.list_strategies
            .iter()
            .any(|strategy| strategy.is_cdi())
    }

    pub(crate) fn uses_only_cdi(&self) -> bool {
        self.list_strategies
            .iter()
            .all(|strategy| strategy.is_cdi())
    }
}
