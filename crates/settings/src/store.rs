//! The files under /var/lib/gpukit/settings. None is ever overwritten unless it could be read.

use std::path::Path;

use gpukit_linux::file::MIB;
use gpukit_linux::store::{self, Format};
use gpukit_model::{ErrorKind, Remedy, Result};
use gpukit_node::storage;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::settings::STORE;
use crate::{Edit, Settings, names};

pub(crate) const DIRECTORY: &str = "/var/lib/gpukit/settings";
pub(crate) const LOCK: &str = "/var/lib/gpukit/settings/lock";
pub(crate) const SETTINGS: Stored = Stored {
    path: STORE,
    without_it: "start again from no settings",
};
pub(crate) const DISPLACED: Stored = Stored {
    path: "/var/lib/gpukit/settings/displaced.json",
    without_it: "forget what `unset` would put back",
};
pub(crate) const JOURNAL: Stored = Stored {
    path: "/var/lib/gpukit/settings/journal.json",
    without_it: "leave the files as they are, and run the last command again",
};

/// The journal holds two copies of each file that changes, and their modes may be strict.
const FORMAT: Format = Format::new(64 * MIB, 0o600);

pub(crate) struct Stored {
    path: &'static str,
    /// What moving the file away does.
    without_it: &'static str,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Store {
    settings: Map<String, Value>,
}

impl Stored {
    pub(crate) fn path(&self) -> &'static Path {
        Path::new(self.path)
    }

    pub(crate) fn load<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        let load = || {
            let Some(mut fields) = FORMAT.load::<Map<String, Value>>(self.path)? else {
                return Ok(None);
            };
            // The stored types deny unknown fields.
            fields.shift_remove("format");
            serde_json::from_value(fields.into()).map_err(|error| store::Error::Damaged {
                path: self.path.into(),
                cause: error.to_string(),
            })
        };
        load().map_err(|error| storage::problem(error, self.without_it))
    }

    pub(crate) fn save(&self, fields: &impl Serialize) -> Result<()> {
        let saved = FORMAT.save(self.path, fields).map(drop);
        saved.map_err(|error| storage::problem(error, self.without_it))
    }
}

/// `fields` must be a struct or a map.
pub(crate) fn text(fields: &impl Serialize) -> Result<String> {
    FORMAT.encode(fields).remedy("use paths that are UTF-8")
}

pub(crate) fn load_settings() -> Result<Settings> {
    let store: Store = SETTINGS.load()?.unwrap_or_default();
    // Every release stores dotted names, so a name without a dot is damage.
    let (unknown, known): (Map<_, _>, Map<_, _>) =
        (store.settings.into_iter()).partition(|(name, value)| {
            name.contains('.') && !value.is_null() && names::find(name).is_err()
        });
    let edit = Edit::from_object(&known, &|_| None).map_err(|problem| {
        let cause = format!("{} is damaged, or from a newer release", SETTINGS.path);
        let remedy = format!(
            "use that release, restore the file, or move it away to {}",
            SETTINGS.without_it
        );
        (problem.within(cause).with_remedy(remedy)).with_kind(ErrorKind::Damaged)
    })?;
    Ok(edit.applied_to(Settings {
        unknown: unknown.into_iter().collect(),
        ..Settings::default()
    }))
}

pub(crate) fn settings_text(settings: &Settings) -> Result<String> {
    text(&json!({"settings": settings}))
}
