//! Edits config.toml, in whichever case the file spells its keys.

mod default;
mod remains;
#[cfg(test)]
mod tests;

use std::fmt;

use gpukit_config::keys::{self, ACCEPT_UNPRIVILEGED_ENV, ACCEPT_VOLUME_MOUNTS};
use gpukit_config::{Config, File, Key, KeyValues, Kind, spellings, suggest};
use gpukit_model::request::{RequestRules, UnprivilegedEnv};
use gpukit_model::{Problem, Result, parse_bool};
use serde_json::{Value, json};

pub use self::default::default_text;
pub use self::remains::Remains;
use crate::document::Document;
use crate::toml::Editor;

/// `to_string` gives the file's new text.
#[derive(Debug, Clone)]
pub struct ConfigFile(Editor);

/// The text of a config with these keys set.
pub fn with_keys(text: &str, values: &KeyValues) -> Result<String> {
    let mut file = ConfigFile::parse(text)?;
    (values.iter()).try_for_each(|(name, value)| file.set(&parts(name), value))?;
    Ok(file.to_string())
}

/// A dotted name as a [`Document`] takes it.
pub fn parts(name: &str) -> Vec<&str> {
    name.split('.').collect()
}

impl ConfigFile {
    pub fn parse(text: &str) -> Result<Self> {
        Editor::parse(text).map(Self)
    }

    pub fn value(&self, key: Key) -> Option<&Value> {
        self.get(&parts(key.name))
    }

    pub fn put(&mut self, key: Key, value: impl Into<Value>) -> Result<()> {
        self.set(&parts(key.name), &value.into())
    }

    pub fn unset(&mut self, key: Key) -> Result<()> {
        self.remove(&parts(key.name))
    }

    /// Gives a key the value that it has in `other`, spelt the same way, or unsets it.
    pub fn copy_from(&mut self, other: &Self, key: Key) -> Result<()> {
        match other.spelling(&parts(key.name)) {
            Some(spelling) => self.set_spelling(&parts(key.name), spelling),
            None => self.unset(key),
        }
    }

    /// Rewrites every known key in lower case.
    pub fn normalize(&mut self) -> Result<()> {
        for key in keys::of(File::Toml) {
            let lower = parts(key.name);
            if let Some(value) = self.value(key).cloned() {
                for path in self.paths(&lower).iter().filter(|path| **path != lower) {
                    self.0.remove(&borrowed(path))?;
                }
                self.0.set(&lower, &value)?;
            }
        }
        Ok(())
    }

    /// Makes the two `accept-…` keys at least as strict as `rules`.
    pub fn tighten_to(&mut self, rules: &RequestRules) -> Result<()> {
        let own = Config::parse(&self.to_string())?.requests;
        if own.accept_volume_mounts && !rules.accept_volume_mounts {
            self.put(ACCEPT_VOLUME_MOUNTS, false)?;
        }
        match (own.unprivileged_env, rules.unprivileged_env) {
            (_, UnprivilegedEnv::Ignored) => self.put(ACCEPT_UNPRIVILEGED_ENV, false),
            (UnprivilegedEnv::Accepted, UnprivilegedEnv::AcceptedOutsidePods) => {
                self.unset(ACCEPT_UNPRIVILEGED_ENV)
            }
            _ => Ok(()),
        }
    }

    /// Applies `KEY[=VALUE]` as `nvidia-ctk config --set` does. A list's items are split at
    /// `separator`, or at commas if it does not occur.
    pub fn assign(&mut self, assignment: &str, separator: &str) -> Result<()> {
        let (name, text) = match assignment.split_once('=') {
            Some((name, text)) => (name, Some(text)),
            None => (assignment, None),
        };
        let Some(key) = keys::find(File::Toml, name) else {
            let remedy = match suggest(name) {
                Some(known) => format!("use {known}"),
                None => "see `nvidia-ctk config default` for the keys".to_owned(),
            };
            return Err(Problem::invalid("there is no such key", remedy));
        };
        let value = match (key.kind, text) {
            (Kind::Flag(_), Some("nil")) => return self.unset(key),
            (Kind::Flag(_), None) => json!(true),
            (Kind::Flag(_), Some("")) => json!(false),
            (Kind::Flag(_), Some(text)) => parse_bool(text)
                .ok_or_else(|| Problem::invalid("the key is a switch", "give true or false"))?
                .into(),
            (_, None) => {
                let remedy = format!("write {name}=VALUE");
                return Err(Problem::invalid("the key needs a value", remedy));
            }
            (Kind::Integer { .. }, Some(text)) => {
                text.parse::<u32>().map_or(json!(text), Value::from)
            }
            (Kind::List(_), Some(text)) => {
                let separator = Some(separator).filter(|separator| text.contains(separator));
                let items = text.split(separator.unwrap_or(","));
                items.filter(|item| !item.is_empty()).collect()
            }
            (_, Some(text)) => json!(text),
        };
        if self.value(key).is_none() {
            self.uncomment(&parts(name));
        }
        self.put(key, value)
    }

    /// Takes the `#` off a line that would set `key`. If the line stayed, a script that uncomments
    /// it later would make a duplicate key.
    fn uncomment(&mut self, key: &[&str]) {
        let (text, leaf) = (self.to_string(), key[key.len() - 1]);
        let uncommented = (text.match_indices('#'))
            .map(|(at, _)| (&text[..at], text[at + 1..].trim_start_matches(' ')))
            .filter(|(_, rest)| rest.starts_with(leaf))
            .filter_map(|(before, rest)| Editor::parse(&format!("{before}{rest}")).ok())
            .find(|uncommented| uncommented.get(key).is_some());
        if let Some(uncommented) = uncommented {
            self.0 = uncommented;
        }
    }

    /// Each place where the key is set, or else the one place where it would go.
    fn paths(&self, key: &[&str]) -> Vec<Vec<String>> {
        let exists = |path: &Vec<String>| self.0.get(&borrowed(path)).is_some();
        let longer = |path: &[String], part| spellings(part).map(|part| [path, &[part]].concat());
        let (mut set, mut new) = (vec![Vec::new()], Vec::new());
        for part in key {
            let candidates = set.iter().flat_map(|path| longer(path, part));
            set = candidates.filter(exists).collect();
            let [lower, upper] = longer(&new, part);
            let is_upper = !exists(&lower) && exists(&upper);
            new = if is_upper { upper } else { lower };
        }
        if set.is_empty() { vec![new] } else { set }
    }
}

impl Document for ConfigFile {
    fn parse(text: &str) -> Result<Self> {
        Self::parse(text)
    }
    fn values(&self) -> &Value {
        self.0.values()
    }
    fn get(&self, key: &[&str]) -> Option<&Value> {
        self.0.get(&borrowed(self.paths(key).first()?))
    }
    fn spelling(&self, key: &[&str]) -> Option<&str> {
        self.0.spelling(&borrowed(self.paths(key).first()?))
    }
    fn declares(&self, key: &[&str]) -> bool {
        self.0.declares(key)
    }
    fn set(&mut self, key: &[&str], value: &Value) -> Result<()> {
        (self.paths(key).iter()).try_for_each(|path| self.0.set(&borrowed(path), value))
    }
    fn set_spelling(&mut self, key: &[&str], value: &str) -> Result<()> {
        (self.paths(key).iter()).try_for_each(|path| self.0.set_spelling(&borrowed(path), value))
    }
    fn remove(&mut self, key: &[&str]) -> Result<()> {
        (self.paths(key).iter()).try_for_each(|path| self.0.remove(&borrowed(path)))
    }
    fn prune(&mut self, key: &[&str]) -> Result<()> {
        self.0.prune(key)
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
