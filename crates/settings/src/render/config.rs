//! Puts settings into the administrator's config.toml, and takes them out again.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use gpukit_config::keys::{ACCEPT_UNPRIVILEGED_ENV, ACCEPT_VOLUME_MOUNTS};
pub(crate) use gpukit_config::location::SYSTEM_CONFIG as PATH;
use gpukit_config::{Config, File, Key, KeyValues};
use gpukit_edit::config_file::{ConfigFile, parts};
use gpukit_edit::document::Document;
use gpukit_edit::draft::Draft;
use gpukit_edit::undo::{Edit, Undo};
use gpukit_model::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::names;

/// The keys that widen access to GPUs when they are switched on.
pub(crate) const ACCEPT_KEYS: [Key; 2] = [ACCEPT_VOLUME_MOUNTS, ACCEPT_UNPRIVILEGED_ENV];

/// The keys of config.toml that settings hold: an [`Undo`], in the form that format
/// version 1 of displaced.json has.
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
    was: Option<String>,
    wrote: Value,
}

impl Held {
    pub(crate) fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    /// The keys that a newer release's settings hold.
    pub(crate) fn of_newer_release(&self) -> KeyValues {
        let unknown =
            (self.keys.iter()).filter(|(name, _)| names::all().all(|key| key.name != *name));
        (unknown.map(|(name, key)| (name.clone(), key.wrote.clone()))).collect()
    }

    /// Whether the administrator has since set a key to `false` that a setting had made `true`.
    pub(crate) fn was_switched_off(&self, text: &str, key: Key) -> bool {
        (self.keys.get(key.name)).is_some_and(|held| held.wrote == true) && is_false(text, key)
    }

    /// The file's new text, in which exactly `wanted` is held. `None` stands for no file.
    pub(crate) fn render(
        &mut self,
        now: Option<String>,
        wanted: &KeyValues,
    ) -> Result<Option<String>> {
        let mut draft =
            Draft::<ConfigFile>::new(PATH.as_ref(), now.clone(), Some(&self.to_undo()))?;
        // A new key has all keys added again, so that the order of the lines does not depend on the
        // order of the commands.
        let grows = wanted.keys().any(|name| !self.keys.contains_key(name));
        draft.restore_all(|_, key| !grows && wanted.contains_key(&key.join(".")))?;
        for (name, value) in wanted {
            draft.edit(&parts(name), |file| file.set(&parts(name), value))?;
        }
        if !wanted.is_empty() {
            // The runtime would refuse an invalid file, and the settings with it.
            Config::parse(&draft.document.to_string()).map_err(|problem| draft.blame(problem))?;
        }
        let (change, undo) = draft.finish();
        *self = Self::from_undo(undo);
        Ok(change.map_or(now, |change| change.new))
    }

    fn to_undo(&self) -> Undo {
        let edit = |name: &String, held: Option<&HeldKey>| Edit {
            key: name.split('.').map(str::to_owned).collect(),
            before: held.and_then(|held| held.was.clone()),
            after: held.map(|held| held.wrote.clone()),
        };
        let tables = self.made_tables.iter().map(|name| edit(name, None));
        let keys = self.keys.iter().map(|(name, held)| edit(name, Some(held)));
        Undo {
            created: self.made_file,
            blank: None,
            edits: tables.chain(keys).collect(),
        }
    }

    fn from_undo(undo: Undo) -> Self {
        let mut held = Self {
            made_file: undo.created,
            ..Self::default()
        };
        for Edit { key, before, after } in undo.edits {
            match (before, after) {
                (was, Some(wrote)) => _ = held.keys.insert(key.join("."), HeldKey { was, wrote }),
                (None, None) => _ = held.made_tables.insert(key.join(".")),
                // An inline table that was empty becomes so again when its keys go.
                (Some(_), None) => {}
            }
        }
        held
    }
}

/// Whether this is the system config, or a toolkit's own.
pub(crate) fn is_one(path: &Path) -> bool {
    path.ends_with("config.toml")
}

pub(crate) fn is_false(text: &str, key: Key) -> bool {
    ConfigFile::parse(text).is_ok_and(|file| file.value(key) == Some(&Value::Bool(false)))
}

/// Takes the change from `old` to `new` out of a file that the administrator has edited since.
pub(crate) fn undo(old: &str, new: &str, now: &str) -> Result<String> {
    let (old, new) = (ConfigFile::parse(old)?, ConfigFile::parse(new)?);
    let mut now = ConfigFile::parse(now)?;
    for key in names::all().filter(|key| key.file == File::Toml) {
        if now.value(key) == new.value(key) {
            now.copy_from(&old, key)?;
        }
    }
    Ok(now.to_string())
}
