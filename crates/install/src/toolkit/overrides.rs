//! Keys that the node's settings lay over a toolkit's own config.
//!
//! The host keeps them for toolkits that are installed later. Each toolkit keeps a copy, which is
//! the one that counts, because its installer may see nothing else of the host.

use std::path::{Path, PathBuf};

use gpukit_config::{ConfigFile, KeyValues};
use gpukit_model::{Problem, Result, beneath};
use serde::{Deserialize, Serialize};

use super::Toolkit;
use crate::change::{self, FileChange};
use crate::journal::Format;

const ON_HOST: &str = "/var/lib/gpukit/toolkit-overrides.json";

/// Values by their dotted names in config.toml.
pub type Overrides = KeyValues;

#[derive(Serialize, Deserialize)]
struct Stored {
    format: Format,
    keys: Overrides,
}

/// The changes that make every toolkit on the host follow exactly these overrides, now and after
/// any repair or install. A key that is left out goes back to the installer's value.
///
/// Apply them in order. `host_root` is where the host's `/` is seen.
pub fn follow(host_root: &Path, overrides: &Overrides) -> Result<Vec<FileChange>> {
    let mut files = vec![(beneath(host_root, ON_HOST), text(overrides))];
    for toolkit in Toolkit::all(host_root) {
        files.push((toolkit.overrides_path(), text(overrides)));
        if let Some(generation) = toolkit.current() {
            let texts = generation.manifest.texts(overrides)?;
            files.extend(
                texts
                    .into_iter()
                    .map(|(name, text)| (toolkit.path().join(name), Some(text))),
            );
        }
    }
    let changes = files
        .into_iter()
        .map(|(path, new)| FileChange::to(&path, new));
    changes.filter_map(Result::transpose).collect()
}

/// The host's overrides, if it has any.
fn of_host(host_root: &Path) -> Result<Option<Overrides>> {
    read(&beneath(host_root, ON_HOST))
}

/// The text of a config with these keys set.
pub fn apply(config: &str, overrides: &Overrides) -> Result<String> {
    let mut file = ConfigFile::parse(config)?;
    file.set_all(overrides)?;
    Ok(file.to_string())
}

impl Toolkit {
    pub(super) fn overrides_path(&self) -> PathBuf {
        self.state().join("overrides.json")
    }

    pub(super) fn overrides(&self) -> Result<Overrides> {
        Ok(read(&self.overrides_path())?.unwrap_or_default())
    }

    /// The overrides to install with, and the change that makes them the toolkit's own.
    pub(super) fn adopt_overrides(
        &self,
        host_root: &Path,
    ) -> Result<(Overrides, Option<FileChange>)> {
        let path = self.overrides_path();
        let own = read(&path);
        if let Ok(Some(own)) = own {
            return Ok((own, None));
        }
        match of_host(host_root)? {
            Some(keys) => Ok((keys.clone(), FileChange::to(&path, text(&keys))?)),
            None => own.map(|_| Default::default()),
        }
    }
}

fn text(keys: &Overrides) -> Option<String> {
    let stored = Stored {
        format: Format::One,
        keys: keys.clone(),
    };
    (!keys.is_empty()).then(|| format!("{:#}\n", serde_json::json!(stored)))
}

fn read(path: &Path) -> Result<Option<Overrides>> {
    let parse = |text: String| match serde_json::from_str::<Stored>(&text) {
        Ok(stored) => Ok(stored.keys),
        Err(error) => Err(Problem::new(
            format!(
                "{} is damaged, or from a newer release: {error}",
                path.display()
            ),
            "remove it, then run `gpukit set` for any key to write it again",
        )),
    };
    change::read(path)?.map(parse).transpose()
}
