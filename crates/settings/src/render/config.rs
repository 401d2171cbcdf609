//! Puts settings into a config.toml that belongs to the site, and takes them out again.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use gpukit_config::{Config, ConfigFile};
use gpukit_model::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Settings;
use crate::keys::{KEYS, Target};

pub(crate) const PATH: &str = gpukit_config::location::SITE_CONFIG;

/// The parts of one file that settings have taken over.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Held {
    made_file: bool,
    made_tables: BTreeSet<String>,
    keys: BTreeMap<String, HeldKey>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct HeldKey {
    /// As the site spelled it.
    was: Option<String>,
    /// Any other value in the file is a later choice of the site's.
    wrote: Value,
}

/// Whether this is the node's config, or an installed toolkit's.
pub(crate) fn is_one(path: &Path) -> bool {
    path.ends_with("config.toml")
}

/// The keys of config.toml that `settings` decide.
pub(crate) fn values(settings: &Settings) -> Vec<(&'static str, Value)> {
    let values = KEYS.iter().filter_map(|key| match key.target {
        Target::Config(name) => Some((name, settings.in_force(key)?)),
        _ => None,
    });
    values.collect()
}

impl Held {
    pub(crate) fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    /// The keys that a newer release's settings hold, with their values.
    pub(crate) fn of_newer_release(&self) -> Vec<(String, Value)> {
        let is_ours = |name: &str| {
            (KEYS.iter()).any(|key| matches!(key.target, Target::Config(ours) if ours == name))
        };
        let others = self.keys.iter().filter(|(name, _)| !is_ours(name));
        (others.map(|(name, key)| (name.clone(), key.wrote.clone()))).collect()
    }

    /// Whether the administrator has since set a key to `false` that a setting had made `true`.
    pub(crate) fn was_switched_off(&self, text: &str, name: &str) -> bool {
        self.keys.get(name).is_some_and(|key| key.wrote == true)
            && ConfigFile::parse(text).is_ok_and(|file| file.get(name) == Some(&Value::Bool(false)))
    }

    /// The file's new text, in which exactly `wanted` is held. `None` stands for no file.
    pub(crate) fn render(
        &mut self,
        now: Option<&str>,
        wanted: &[(&str, Value)],
    ) -> Result<Option<String>> {
        let mut file = ConfigFile::parse(now.unwrap_or_default())?;
        self.made_file |= now.is_none();
        // Adding all anew keeps the order of lines from depending on the order of commands.
        let grows = wanted
            .iter()
            .any(|(name, _)| !self.keys.contains_key(*name));
        let stays = |name: &str| !grows && wanted.iter().any(|(wanted, _)| *wanted == name);
        for (name, key) in self.keys.extract_if(.., |name, _| !stays(name)) {
            if file.get(&name) == Some(&key.wrote) {
                file.put(&name, key.was.as_deref())?;
            }
        }
        for table in &self.made_tables {
            file.0.prune(&[table])?;
        }
        self.made_tables.retain(|table| file.0.declares(&[table]));
        for (name, value) in wanted {
            self.hold(&mut file, name, value)?;
        }
        let text = file.to_string();
        if !wanted.is_empty() {
            // The runtime would refuse the whole file, and so ignore the settings.
            Config::parse(&text)?;
        }
        Ok(Some(text).filter(|text| !(self.made_file && text.is_empty())))
    }

    fn hold(&mut self, file: &mut ConfigFile, name: &str, value: &Value) -> Result<()> {
        if let Some((table, _)) = name.split_once('.')
            && !file.0.declares(&[table])
        {
            self.made_tables.insert(table.to_owned());
        }
        let was = match self.keys.remove(name) {
            Some(held) if file.get(name) == Some(&held.wrote) => held.was,
            _ => file.spelling(name).map(str::to_owned),
        };
        let wrote = value.clone();
        self.keys.insert(name.to_owned(), HeldKey { was, wrote });
        file.set(name, value)
    }
}

/// Takes the change from `old` to `new` out of a file that the site has edited since.
pub(crate) fn undo(old: &str, new: &str, now: &str) -> Result<String> {
    let (old, new, mut now) = (
        ConfigFile::parse(old)?,
        ConfigFile::parse(new)?,
        ConfigFile::parse(now)?,
    );
    for key in KEYS {
        if let Target::Config(name) = key.target
            && now.get(name) == new.get(name)
        {
            now.put(name, old.spelling(name))?;
        }
    }
    Ok(now.to_string())
}
