//! What the commands that look for the driver share.

use std::path::PathBuf;

use gpukit_config::Config;
use gpukit_config::location::Location;
use gpukit_grant::cache::Reply;
use gpukit_model::Result;
use gpukit_model::inventory::{DriverSettings, Inventory};

/// Flags that override config.toml.
#[derive(Debug, Default, clap::Args)]
pub(crate) struct RootArgs {
    /// Use this driver root instead of searching for one
    #[arg(long, value_name = "DIR", env = "NVIDIA_CTK_DRIVER_ROOT", value_parser = any_path)]
    pub(crate) driver_root: Option<PathBuf>,
    /// The directory that holds the driver's `dev`
    #[arg(long, value_name = "DIR", env = "NVIDIA_CTK_DEV_ROOT", value_parser = any_path)]
    pub(crate) dev_root: Option<PathBuf>,
}

/// Unlike clap's own parser, this takes the empty value by which scripts say "unset".
pub(crate) fn any_path(text: &str) -> Result<PathBuf, std::convert::Infallible> {
    Ok(text.into())
}

impl RootArgs {
    /// A damaged config is an error, since it may name another driver than a search would find.
    pub(crate) fn settings(&self, config: Location) -> Result<DriverSettings> {
        Ok(self.over(config.load().intact()?))
    }

    /// The driver root and the dev root, where they are given.
    pub(crate) fn absolute(&self) -> [Option<PathBuf>; 2] {
        [&self.driver_root, &self.dev_root].map(|path| std::path::absolute(path.as_ref()?).ok())
    }

    pub(crate) fn over(&self, config: &Config) -> DriverSettings {
        let [root, dev_root] = self.absolute();
        config.driver_with(root, dev_root)
    }
}

/// Also logs the warnings of the discovery.
pub(crate) fn inventory_of(reply: Reply) -> Result<Inventory> {
    let discovery = reply.map_err(|unavailable| unavailable.problem)?;
    for warning in &discovery.warnings {
        tracing::warn!("{warning}");
    }
    Ok(discovery.inventory)
}
