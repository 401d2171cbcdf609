//! The plugin's config file, and the stored copy of the last config that could be served.

use std::path::PathBuf;

use gpukit_model::Result;
use serde::{Deserialize, Serialize};

use super::stored;
use gpukit_config::plugin::Config;

const LAST_GOOD: &str = "last-good-config.json";

pub struct ConfigFile {
    /// `None` leaves the defaults.
    pub path: Option<PathBuf>,
    /// Applies the flags, which outrank the file.
    pub flags: Box<dyn Fn(&mut Config) + Send + Sync>,
}

#[derive(Clone, PartialEq)]
pub(super) struct LoadedConfig {
    /// With the flags applied.
    pub config: Config,
    pub warnings: Vec<String>,
    /// This is stored instead of `config`, so that the flags of a later start apply to it.
    pub text: String,
}

#[derive(Serialize, Deserialize)]
struct StoredCopy {
    path: PathBuf,
    text: String,
}

impl ConfigFile {
    /// If both fail, the error is the file's.
    pub fn load_or_last_good(&self) -> Result<Config> {
        let last_good = |problem| self.last_good().ok().flatten().ok_or(problem);
        Ok(self.load().or_else(last_good)?.config)
    }

    pub(super) fn load(&self) -> Result<LoadedConfig> {
        let text = self.path.as_deref().map(Config::read).transpose()?;
        self.parse(text.unwrap_or_default())
    }

    /// A copy of another file does not count.
    pub(super) fn last_good(&self) -> Result<Option<LoadedConfig>> {
        let copy = stored::load::<StoredCopy>(LAST_GOOD)?;
        let copy = copy.filter(|copy| Some(&copy.path) == self.path.as_ref());
        copy.map(|copy| self.parse(copy.text)).transpose()
    }

    pub(super) fn store_last_good(&self, loaded: &LoadedConfig) -> Result<()> {
        let Some(path) = self.path.clone() else {
            return Ok(());
        };
        let text = loaded.text.clone();
        stored::save(LAST_GOOD, &StoredCopy { path, text })
    }

    fn parse(&self, text: String) -> Result<LoadedConfig> {
        let (mut config, warnings) = match &self.path {
            Some(path) => Config::parse(&text, path)?,
            None => Default::default(),
        };
        (self.flags)(&mut config);
        Ok(LoadedConfig {
            config,
            warnings,
            text,
        })
    }
}
