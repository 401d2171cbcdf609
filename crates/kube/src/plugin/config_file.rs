//! The plugin's config file, and the stored copy of the last config that could be served.

use std::path::{Path, PathBuf};

use gpukit_model::{Problem, Result};
use serde::{Deserialize, Serialize};

use super::stored;
use gpukit_config::plugin::{CONFIG_LABEL, Config, ListStrategy, named_config};

const LAST_GOOD: &str = "last-good-config.json";

pub struct ConfigFile {
    /// `None` leaves the defaults.
    pub path: Option<PathBuf>,
    /// The directory of the files that the node's label can choose instead.
    pub named: Option<PathBuf>,
    /// Applies the flags, which outrank the file.
    pub flags: Box<dyn Fn(&mut Config) + Send + Sync>,
}

/// Which config the node's label, or its settings, ask for.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Choice {
    #[default]
    Default,
    Named(String),
    /// The API server has not answered yet.
    Unknown,
    /// No file counts, because the settings give every GPU to DRA.
    OnlyDra,
}

#[derive(Clone, PartialEq)]
pub(super) struct LoadedConfig {
    /// With the flags applied.
    pub config: Config,
    pub warnings: Vec<String>,
    /// This is stored instead of `config`, so that the flags of a later start apply to it.
    pub text: String,
    /// It comes from no file, and so is not stored.
    pub is_built_in: bool,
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
        Ok(self.load(&Choice::Default).or_else(last_good)?.config)
    }

    pub fn current(&self) -> Result<Config> {
        Ok(self.load(&Choice::Default)?.config)
    }

    pub(super) fn load(&self, choice: &Choice) -> Result<LoadedConfig> {
        let path = match (&self.named, choice) {
            (_, Choice::OnlyDra) => {
                let mut loaded = self.parse(String::new(), None)?;
                loaded.config.dra = true;
                loaded.config.list_strategies = vec![ListStrategy::CdiCri];
                return Ok(loaded);
            }
            (Some(directory), Choice::Named(name)) => {
                let label = format!("the label {CONFIG_LABEL}");
                Some(named_config(directory, name).map_err(|problem| problem.within(label))?)
            }
            // The default is a worse guess than what the node served before.
            (Some(_), Choice::Unknown) if self.last_good()?.is_some() => {
                let cause = format!("the node's label {CONFIG_LABEL} is not known");
                return Err(Problem::new(cause, "let the agent reach the API server"));
            }
            _ => self.path.clone(),
        };
        let text = path.as_deref().map(Config::read).transpose()?;
        self.parse(text.unwrap_or_default(), path.as_deref())
    }

    /// A copy of another file does not count.
    pub(super) fn last_good(&self) -> Result<Option<LoadedConfig>> {
        let copy = stored::load::<StoredCopy>(LAST_GOOD)?;
        let copy = copy.filter(|copy| Some(&copy.path) == self.path.as_ref());
        (copy.map(|copy| self.parse(copy.text, Some(&copy.path)))).transpose()
    }

    pub(super) fn store_last_good(&self, loaded: &LoadedConfig) -> Result<()> {
        let Some(path) = self.path.clone() else {
            return Ok(());
        };
        let text = loaded.text.clone();
        stored::save(LAST_GOOD, &StoredCopy { path, text })
    }

    fn parse(&self, text: String, path: Option<&Path>) -> Result<LoadedConfig> {
        let (mut config, warnings) = match path {
            Some(path) => Config::parse(&text, path)?,
            None => Default::default(),
        };
        (self.flags)(&mut config);
        Ok(LoadedConfig {
            config,
            warnings,
            text,
            is_built_in: path.is_none(),
        })
    }
}
