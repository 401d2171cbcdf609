//! Edits config.toml by the dotted names of its keys, in whichever case the file spells them.

use std::collections::BTreeMap;
use std::fmt;

use serde_json::Value;

use super::Config;
use super::keys::{self, KEYS};
use gpukit_edit::toml::Editor;
use gpukit_model::Result;
use gpukit_model::request::UnprivilegedEnv;

/// Values by their dotted names.
pub type KeyValues = BTreeMap<String, Value>;

/// `to_string` gives the file's new text.
#[derive(Debug, Clone)]
pub struct ConfigFile(pub Editor);

/// NVIDIA's reader, go-toml 1, looks for each part of a key as written and then in upper case.
pub(super) fn spellings(part: &str) -> [String; 2] {
    [part.to_owned(), part.to_uppercase()]
}

impl ConfigFile {
    pub fn parse(text: &str) -> Result<Self> {
        Editor::parse(text).map(Self)
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        self.0.get(&borrowed(self.paths(name).first()?))
    }

    /// The value as it is written after its `=`.
    pub fn spelling(&self, name: &str) -> Option<&str> {
        self.0.spelling(&borrowed(self.paths(name).first()?))
    }

    pub fn set(&mut self, name: &str, value: &Value) -> Result<()> {
        self.edit(name, |file, path| file.set(path, value))
    }

    pub fn set_all(&mut self, keys: &KeyValues) -> Result<()> {
        keys.iter()
            .try_for_each(|(name, value)| self.set(name, value))
    }

    /// Like [`Self::set`], for a value that is already TOML. `None` removes the key.
    pub fn put(&mut self, name: &str, spelling: Option<&str>) -> Result<()> {
        self.edit(name, |file, path| match spelling {
            Some(spelling) => file.set_spelling(path, spelling),
            None => file.remove(path),
        })
    }

    /// Rewrites every known key in lower case.
    pub fn normalize(&mut self) -> Result<()> {
        for key in KEYS {
            let lower: Vec<_> = key.name.split('.').collect();
            if let Some(value) = self.get(key.name).cloned() {
                for path in self.paths(key.name).iter().filter(|path| **path != lower) {
                    self.0.remove(&borrowed(path))?;
                }
                self.0.set(&lower, &value)?;
            }
        }
        Ok(())
    }

    /// Makes the two `accept-…` keys at least as strict as in `other`.
    pub fn tighten_to(&mut self, other: &Config) -> Result<()> {
        let own = Config::parse(&self.to_string())?.requests;
        if own.accept_volume_mounts && !other.requests.accept_volume_mounts {
            self.set(keys::ACCEPT_VOLUME_MOUNTS.name, &false.into())?;
        }
        let name = keys::ACCEPT_UNPRIVILEGED_ENV.name;
        match (own.unprivileged_env, other.requests.unprivileged_env) {
            (_, UnprivilegedEnv::Ignored) => self.set(name, &false.into()),
            (UnprivilegedEnv::Accepted, UnprivilegedEnv::AcceptedOutsidePods) => {
                self.put(name, None)
            }
            _ => Ok(()),
        }
    }

    fn edit(
        &mut self,
        name: &str,
        edit: impl Fn(&mut Editor, &[&str]) -> Result<()>,
    ) -> Result<()> {
        let paths = self.paths(name);
        (paths.iter()).try_for_each(|path| edit(&mut self.0, &borrowed(path)))
    }

    /// Each place where the key is set, or else the one place where it would go.
    fn paths(&self, name: &str) -> Vec<Vec<String>> {
        let exists = |path: &Vec<String>| self.0.get(&borrowed(path)).is_some();
        let longer = |path: &[String], part| spellings(part).map(|part| [path, &[part]].concat());
        let (mut set, mut new) = (vec![Vec::new()], Vec::new());
        for part in name.split('.') {
            let candidates = set.iter().flat_map(|path| longer(path, part));
            set = candidates.filter(exists).collect();
            let [lower, upper] = longer(&new, part);
            let is_upper = !exists(&lower) && exists(&upper);
            new = if is_upper { upper } else { lower };
        }
        if set.is_empty() { vec![new] } else { set }
    }
}

impl fmt::Display for ConfigFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

fn borrowed(path: &[String]) -> Vec<&str> {
    path.iter().map(String::as_str).collect()
}
