//! The flags that a spec was generated with, from which it can be generated again.

use std::path::PathBuf;

use gpukit_config::Config;
use gpukit_config::options;
use gpukit_model::Result;
use gpukit_model::cdi::GPU_KIND;
use gpukit_model::inventory::{Driver, Inventory};
use gpukit_model::platform::Platform;
use serde::{Deserialize, Serialize};

use crate::generate::{Generator, Naming, default_hook};

/// The default is `cdi generate` without flags.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Recipe {
    pub kind: String,
    /// `None` for a spec of the GPUs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<String>,
    pub names: Vec<Naming>,
    pub device_ids: Vec<String>,
    pub all_device: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hook: Option<PathBuf>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub disabled_hooks: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub enabled_hooks: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub feature_flags: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub driver_root: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dev_root: Option<PathBuf>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub library_search_paths: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub config_search_paths: Vec<String>,
    /// From the modes `wsl` and `csv`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub platform: Option<Platform>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub csv_files: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub csv_ignore_patterns: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub csv_compat_root: Option<PathBuf>,
}

impl Default for Recipe {
    fn default() -> Self {
        Self {
            kind: GPU_KIND.to_owned(),
            mode: None,
            names: vec![Naming::Index, Naming::Uuid],
            device_ids: vec!["all".to_owned()],
            all_device: true,
            hook: None,
            disabled_hooks: Vec::new(),
            enabled_hooks: Vec::new(),
            feature_flags: Vec::new(),
            driver_root: None,
            dev_root: None,
            library_search_paths: Vec::new(),
            config_search_paths: Vec::new(),
            platform: None,
            csv_files: Vec::new(),
            csv_ignore_patterns: Vec::new(),
            csv_compat_root: None,
        }
    }
}

impl Recipe {
    /// The flags apply on top of the config.
    pub fn generator(&self, config: &Config) -> Result<Generator> {
        let mut options = options::from_config(config, false)?;
        for (hooks, on) in [(&self.disabled_hooks, false), (&self.enabled_hooks, true)] {
            (hooks.iter()).try_for_each(|name| options.steps.switch(name, on))?;
        }
        (self.feature_flags.iter()).try_for_each(|name| options.set_feature(name))?;
        Ok(Generator {
            kind: self.kind.clone(),
            names: self.names.clone(),
            device_ids: self.device_ids.clone(),
            all_device: self.all_device,
            hook: self.hook.clone().unwrap_or_else(default_hook),
            options,
        })
    }

    pub fn has_every_gpu(&self) -> bool {
        self.mode.is_none() && self.device_ids.iter().any(|id| id == "all")
    }

    /// Names the chosen devices by UUID, since an index may come to mean another GPU.
    pub fn pin_devices(&mut self, inventory: &Inventory) -> Result<()> {
        if !self.has_every_gpu() {
            let chosen = inventory.select(&self.device_ids)?;
            self.device_ids = chosen.iter().map(|device| device.uuid().into()).collect();
        }
        Ok(())
    }

    /// Whether its spec gives all that the spec of `other` would.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        let has = |id| self.device_ids.contains(id);
        (self.all_device || !other.all_device)
            && self.csv_flags() == other.csv_flags()
            && (self.has_every_gpu() || other.device_ids.iter().all(has))
    }

    fn csv_flags(&self) -> (&[String], &[String], &Option<PathBuf>) {
        (
            &self.csv_files,
            &self.csv_ignore_patterns,
            &self.csv_compat_root,
        )
    }

    /// Whether the inventory of a default search, which found `driver`, suits this recipe too.
    pub(crate) fn is_served_by(&self, driver: &Driver) -> bool {
        let roots = &driver.roots;
        let agrees =
            |named: &Option<PathBuf>, found| named.as_ref().is_none_or(|path| path == found);
        self.mode.is_none()
            && self.platform.is_none_or(|it| it == driver.platform)
            && self.csv_flags() == Self::default().csv_flags()
            && self.library_search_paths.is_empty()
            && self.config_search_paths.is_empty()
            && agrees(&self.driver_root, &roots.root)
            && agrees(&self.dev_root, &roots.dev_root)
    }

    /// The arguments of `cdi generate` that differ from the defaults, unquoted.
    pub fn flags(&self) -> Vec<String> {
        let usual = Self::default();
        let path = |path: &Option<PathBuf>| path.as_ref().map(|path| path.display().to_string());
        let list = |items: &[String]| (!items.is_empty()).then(|| items.join(","));
        let kind = self
            .kind
            .split_once('/')
            .filter(|_| self.kind != usual.kind);
        let names: Vec<_> = self.names.iter().map(|name| name.as_str().into()).collect();
        let platform = self.platform.map(|platform| match platform {
            Platform::Linux => "nvml",
            Platform::Wsl2 => "wsl",
            Platform::Tegra => "csv",
        });
        let values = [
            ("mode", self.mode.clone().or(platform.map(Into::into))),
            ("vendor", kind.map(|(vendor, _)| vendor.into())),
            ("class", kind.map(|(_, class)| class.into())),
            (
                "device-id",
                list(&self.device_ids).filter(|ids| ids != "all"),
            ),
            (
                "device-name-strategy",
                list(&names).filter(|_| self.names != usual.names),
            ),
            ("nvidia-cdi-hook-path", path(&self.hook)),
            ("disable-hook", list(&self.disabled_hooks)),
            ("enable-hook", list(&self.enabled_hooks)),
            ("feature-flag", list(&self.feature_flags)),
            ("driver-root", path(&self.driver_root)),
            ("dev-root", path(&self.dev_root)),
            ("library-search-path", list(&self.library_search_paths)),
            ("config-search-path", list(&self.config_search_paths)),
            ("csv.file", list(&self.csv_files)),
            ("csv.ignore-pattern", list(&self.csv_ignore_patterns)),
            ("csv.compat-container-root", path(&self.csv_compat_root)),
        ];
        let flags = values
            .into_iter()
            .filter_map(|(name, value)| Some(format!("--{name}={}", value?)));
        let switch = (!self.all_device).then(|| "--no-all-device".to_owned());
        flags.chain(switch).collect()
    }
}
