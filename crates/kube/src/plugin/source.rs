//! Where the plugin's config comes from, and the last one that it could serve.

use std::path::PathBuf;

use gpukit_model::Result;
use serde::{Deserialize, Serialize};

use super::stored::Stored;
use crate::config::Config;

const LAST_GOOD: Stored = Stored("last-good-config.json");

/// A config file, and the flags that outrank it.
pub struct Source {
    pub file: Option<PathBuf>,
    pub flags: Box<dyn Fn(&mut Config) + Send + Sync>,
}

#[derive(Clone, PartialEq)]
pub(super) struct Loaded {
    /// With the flags applied.
    pub(super) config: Config,
    pub(super) warnings: Vec<String>,
    copy: Option<FileCopy>,
}

/// The text is stored instead of the parsed config, so that the flags of a later start apply to it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct FileCopy {
    path: PathBuf,
    text: String,
}

impl Source {
    /// The error is that of the file as it is now.
    pub fn load_or_last_good(&self) -> Result<Config> {
        let loaded = self.load().or_else(|problem| match self.last_good() {
            Ok(Some(loaded)) => Ok(loaded),
            Ok(None) | Err(_) => Err(problem),
        });
        Ok(loaded?.config)
    }

    pub(super) fn load(&self) -> Result<Loaded> {
        let copy = match self.file.clone() {
            Some(path) => Some(FileCopy {
                text: Config::read(&path)?,
                path,
            }),
            None => None,
        };
        self.parse(copy)
    }

    /// What [`Loaded::store`] last stored, if that came from the same file.
    pub(super) fn last_good(&self) -> Result<Option<Loaded>> {
        let stored = LAST_GOOD.load::<FileCopy>()?;
        let copy = stored.filter(|copy| Some(&copy.path) == self.file.as_ref());
        copy.map(|copy| self.parse(Some(copy))).transpose()
    }

    fn parse(&self, copy: Option<FileCopy>) -> Result<Loaded> {
        let (mut config, warnings) = match &copy {
            Some(FileCopy { path, text }) => Config::parse(text, path)?,
            None => Default::default(),
        };
        (self.flags)(&mut config);
        Ok(Loaded {
            config,
            warnings,
            copy,
        })
    }
}

impl Loaded {
    pub(super) fn store(&self) -> Result<()> {
        self.copy.iter().try_for_each(|copy| LAST_GOOD.save(copy))
    }
}
