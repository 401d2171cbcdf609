//! The files under /var/lib/gpukit/settings. None is ever overwritten unless it could be read.

use std::path::Path;

use gpukit_linux::file::{self, MIB};
use gpukit_model::{Problem, Remedy, Result, without_bom};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::keys::Key;
use crate::{Edit, Settings};

pub(crate) const DIRECTORY: &str = "/var/lib/gpukit/settings";
pub(crate) const LOCK: &str = "/var/lib/gpukit/settings/lock";
pub(crate) const SETTINGS: Stored = Stored {
    path: "/var/lib/gpukit/settings/settings.json",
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

const FORMAT: u64 = 1;
/// The journal holds two copies of each file that changes.
const MAX_SIZE: u64 = 64 * MIB;

/// A JSON object with a `format`.
pub(crate) struct Stored {
    path: &'static str,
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
        let text = file::optional(file::read_utf8(self.path, MAX_SIZE))
            .remedy(format!("run as root; if it is damaged, {}", self.remedy()))?;
        text.map(|text| self.parse(&text)).transpose()
    }

    fn parse<T: DeserializeOwned>(&self, text: &str) -> Result<T> {
        let mut fields: Map<String, Value> =
            serde_json::from_str(without_bom(text)).map_err(|error| self.damaged(error))?;
        match fields
            .shift_remove("format")
            .and_then(|format| format.as_u64())
        {
            Some(FORMAT) => {
                serde_json::from_value(fields.into()).map_err(|error| self.damaged(error))
            }
            Some(format) if format > FORMAT => Err(Problem::new(
                format!(
                    "{} is from a newer release of gpukit: it has format {format}, not {FORMAT}",
                    self.path
                ),
                format!(
                    "use that release, or move the file away to {}",
                    self.without_it
                ),
            )),
            _ => Err(self.damaged("it names no format")),
        }
    }

    fn damaged(&self, cause: impl std::fmt::Display) -> Problem {
        Problem::new(format!("{} is damaged: {cause}", self.path), self.remedy())
    }

    fn remedy(&self) -> String {
        format!("restore the file, or move it away to {}", self.without_it)
    }
}

/// `fields` must be a struct or a map.
pub(crate) fn text(fields: &impl Serialize) -> Result<String> {
    #[derive(Serialize)]
    struct Versioned<T> {
        format: u64,
        #[serde(flatten)]
        fields: T,
    }
    let versioned = Versioned {
        format: FORMAT,
        fields,
    };
    let json = serde_json::to_string_pretty(&versioned).remedy("use paths that are UTF-8")?;
    Ok(json + "\n")
}

pub(crate) fn load_settings() -> Result<Settings> {
    let store: Store = SETTINGS.load()?.unwrap_or_default();
    // Every release stores dotted names, so a name without a dot is damage.
    let (unknown, known): (Map<_, _>, Map<_, _>) =
        (store.settings.into_iter()).partition(|(name, value)| {
            name.contains('.') && !value.is_null() && Key::find(name).is_err()
        });
    let edit = Edit::from_object(&known, &|_| None).map_err(|problem| {
        let cause = format!("{} is damaged, or from a newer release", SETTINGS.path);
        let remedy = format!("use that release, {}", SETTINGS.remedy());
        Problem::new(problem.cause, remedy).within(cause)
    })?;
    Ok(edit.applied_to(Settings {
        unknown: unknown.into_iter().collect(),
        ..Settings::default()
    }))
}

pub(crate) fn settings_text(settings: &Settings) -> Result<String> {
    text(&json!({"settings": settings}))
}
