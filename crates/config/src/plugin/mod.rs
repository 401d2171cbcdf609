//! The device plugin's config, in the format of NVIDIA's plugin.

mod named;
mod reader;
#[cfg(test)]
mod tests;
mod yaml;

use std::path::Path;

use gpukit_linux::file::{MIB, read_text};
use gpukit_model::request::{Extra, RequestRules};
use gpukit_model::{Remedy, Result};

pub use self::named::{CONFIG_LABEL, config_names, named_config};
pub use self::yaml::{parse_as, parse_document};
use crate::keys::{ACCEPT_UNPRIVILEGED_ENV, ACCEPT_VOLUME_MOUNTS};
pub use crate::keys::{DEFAULT_ANNOTATION_PREFIX, PluginConfig as Config, Share, Sharing};
use crate::schema::{Key, KeyValues};
pub use crate::types::{
    DiscoveryStrategy, IdStrategy, ListStrategy, MigStrategy, Policy, ResourceName, Selection,
};

/// Where Bottlerocket has the file, and where the settings are rendered.
pub const PATH: &str = "/etc/nvidia-k8s-device-plugin/settings.yaml";
pub const EMPTY: &str = "/dev/null";
pub const MAX_SIZE: u64 = MIB;
/// Each way of sharing as the settings call it, and the table that holds its keys.
pub const SHARINGS: [(&str, &str); 2] = [
    ("mps", "sharing.mps"),
    ("time-slicing", "sharing.timeSlicing"),
];

/// The keys that the file sets, and none if there is no file.
pub fn values(path: &Path) -> Result<KeyValues> {
    match path.try_exists() {
        Ok(false) => Ok(KeyValues::new()),
        _ => Ok(parse(&Config::read(path)?, path)?.0),
    }
}

fn parse(text: &str, path: &Path) -> Result<(KeyValues, Vec<String>)> {
    let document = parse_document(text).map_err(|problem| problem.within(path.display()))?;
    reader::read(&document, path, &yaml::Lines::of(text, &document))
}

impl Config {
    /// Also returns warnings. Both they and errors name the file and the line.
    pub fn load(path: &Path) -> Result<(Self, Vec<String>)> {
        Self::parse(&Self::read(path)?, path)
    }

    pub fn read(path: &Path) -> Result<String> {
        // config-manager links the file there when no config is chosen.
        if path
            .read_link()
            .is_ok_and(|target| target == Path::new(EMPTY))
        {
            return Ok(String::new());
        }
        read_text(path, MAX_SIZE).remedy("restore the device plugin's config file")
    }

    /// `path` is only for messages.
    pub fn parse(text: &str, path: &Path) -> Result<(Self, Vec<String>)> {
        let (values, warnings) = parse(text, path)?;
        Ok((Self::new(&values), warnings))
    }

    pub fn extras(&self) -> impl Iterator<Item = Extra> {
        let all = [
            (self.gdrcopy, Extra::Gdrcopy),
            (self.gds, Extra::Gds),
            (self.mofed, Extra::Mofed),
        ];
        (all.into_iter()).filter_map(|(is_on, extra)| is_on.then_some(extra))
    }

    pub fn lists_by(&self, strategy: ListStrategy) -> bool {
        self.list_strategies.contains(&strategy)
    }

    pub fn uses_cdi(&self) -> bool {
        self.list_strategies.iter().any(is_cdi)
    }

    pub fn uses_only_cdi(&self) -> bool {
        self.list_strategies.iter().all(is_cdi)
    }

    /// The list strategy that a runtime with these `rules` would ignore, and its key that is off.
    pub fn ignored_by(&self, rules: &RequestRules) -> Option<(ListStrategy, Key)> {
        // CDI needs nothing of the runtime. With mounts, the variable only names their directory.
        if self.uses_cdi() {
            None
        } else if self.lists_by(ListStrategy::VolumeMounts) {
            let ignored = (ListStrategy::VolumeMounts, ACCEPT_VOLUME_MOUNTS);
            (!rules.accept_volume_mounts).then_some(ignored)
        } else {
            let ignored = (ListStrategy::Envvar, ACCEPT_UNPRIVILEGED_ENV);
            rules.unprivileged_env.is_ignored().then_some(ignored)
        }
    }
}

fn is_cdi(strategy: &ListStrategy) -> bool {
    use ListStrategy::{CdiAnnotations, CdiCri};
    matches!(strategy, CdiAnnotations | CdiCri)
}
