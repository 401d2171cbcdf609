//! Reads what users send, in apiclient's forms, into checked changes.

use std::collections::BTreeMap;

use gpukit_config::Key;
use gpukit_edit::toml::Editor;
use gpukit_linux::file::MIB;
use gpukit_model::{Problem, Result};
use serde_json::{Map, Value, json};

use crate::names::{self, short};
use crate::{Settings, forms};

/// The limit on a document. All settings together take about 1 KiB.
pub const MAX_INPUT: u64 = MIB;
/// Bottlerocket's limit on a key. A group with a longer name is refused without a look inside, which
/// would copy the name for each member.
const MAX_NAME: usize = 255;
/// Top-level keys that are ignored: the one that editors add, and one that Bottlerocket's `get` prints.
const IGNORED: [&str; 2] = ["$schema", "os"];

/// Keys to set, and with `None` to unset. A table has only the members that change. Text for it must
/// have been through `file::decode`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Edit {
    values: BTreeMap<&'static str, Option<Value>>,
    /// Keys of a newer release to unset.
    unknown: Vec<String>,
}

impl Edit {
    /// From `KEY=VALUE` texts. A later one wins.
    pub fn from_pairs(pairs: &[impl AsRef<str>]) -> Result<Self> {
        let mut edit = Self::default();
        for pair in pairs.iter().map(AsRef::as_ref) {
            let (name, text) = pair.split_once('=').ok_or_else(|| {
                Problem::invalid(
                    format!("{pair:?} has no value"),
                    "write KEY=VALUE, with no spaces",
                )
            })?;
            let (key, value) = match names::find_member(name) {
                Some((key, member)) => (key, json!({member: text})),
                None => names::find(name)
                    .map(|key| (key, forms::normal(key, &forms::read(key, text))))?,
            };
            forms::check(key, &value)?;
            edit.put(short(key), Some(value));
        }
        Ok(edit)
    }

    /// From a JSON object, whose outer `settings` is optional.
    pub fn from_json(text: &str) -> Result<Self> {
        Self::from_object(&json_object(text)?, &|_| None)
    }

    /// From a TOML or JSON file, which must have an outer `settings`.
    pub fn from_document(text: &str) -> Result<Self> {
        // No TOML document starts with a brace, so each format can have its own errors.
        let is_json = text.trim_start().starts_with('{');
        let toml = (!is_json).then(|| Editor::parse(text)).transpose()?;
        let mut document = match &toml {
            Some(toml) => toml.values().as_object().cloned().unwrap_or_default(),
            None => json_object(text)?,
        };
        document.retain(|name, _| !IGNORED.contains(&name.as_str()));
        let stray = document.keys().find(|name| *name != "settings");
        if stray.is_some() || document.is_empty() {
            let cause = stray.map_or("there is no top-level `settings`".to_owned(), |name| {
                format!("{name:?} is not under a top-level `settings`")
            });
            let remedy = "put every key under it, as in [settings.nvidia-container-runtime]";
            return Err(Problem::invalid(cause, remedy));
        }
        Self::from_object(&document, &|path| toml.as_ref()?.line(path))
    }

    /// Unsets keys, or whole groups.
    pub fn unsetting(names: &[impl AsRef<str>]) -> Result<Self> {
        let mut edit = Self::default();
        for name in names.iter().map(AsRef::as_ref) {
            if let Some((key, member)) = names::find_member(name) {
                forms::check(key, &json!({&member: "1"}))?;
                edit.put(short(key), Some(json!({member: null})));
                continue;
            }
            let mut keys: Vec<_> = names::members(&names::normal(name)).collect();
            // An empty variable in a script must not unset everything.
            if keys.is_empty() || !name.contains(char::is_alphabetic) {
                keys = vec![names::find(name)?];
            }
            edit.values
                .extend(keys.iter().map(|key| (short(*key), None)));
        }
        Ok(edit)
    }

    /// Like [`Self::unsetting`], but also takes the keys that a newer release has put in `stored`.
    pub fn unsetting_from(stored: &Settings, names: &[String]) -> Result<Self> {
        let is_unknown = |name: &&String| stored.unknown.contains_key(&names::normal(name));
        let (unknown, known): (Vec<_>, Vec<_>) = names.iter().partition(is_unknown);
        Ok(Self {
            unknown: unknown
                .into_iter()
                .map(|name| names::normal(name))
                .collect(),
            ..Self::unsetting(&known)?
        })
    }

    /// `later` wins.
    pub fn merge(&mut self, later: Self) {
        for (name, value) in later.values {
            self.put(name, value);
        }
        self.unknown.extend(later.unknown);
    }

    /// The members of a table add up.
    fn put(&mut self, name: &'static str, value: Option<Value>) {
        match (self.values.get_mut(name), value) {
            (Some(Some(Value::Object(table))), Some(Value::Object(more))) => table.extend(more),
            (_, value) => _ = self.values.insert(name, value),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.values.is_empty() && self.unknown.is_empty()
    }

    pub fn keys(&self) -> impl Iterator<Item = Key> {
        names::all().filter(|key| self.names(*key))
    }

    /// Whether it sets or unsets `key`.
    pub(crate) fn names(&self, key: Key) -> bool {
        self.values.contains_key(short(key))
    }

    pub fn applied_to(&self, mut settings: Settings) -> Settings {
        for (name, value) in &self.values {
            let old = settings.values.remove(name);
            let new = match value {
                Some(Value::Object(members)) => with_members(old, members),
                value => value.clone(),
            };
            settings.values.extend(new.map(|new| (*name, new)));
        }
        settings
            .unknown
            .retain(|name, _| !self.unknown.contains(name));
        settings
    }

    pub(crate) fn from_object(
        object: &Map<String, Value>,
        line_of: &dyn Fn(&[&str]) -> Option<usize>,
    ) -> Result<Self> {
        let mut edit = Self::default();
        for (path, value) in leaves(object) {
            edit.add(&path.join("."), value)
                .map_err(|problem| match line_of(&path) {
                    Some(line) => problem.within(format!("line {line}")),
                    None => problem,
                })?;
        }
        Ok(edit)
    }

    fn add(&mut self, name: &str, value: &Value) -> Result<()> {
        let (key, value) = match names::find_member(name) {
            Some((key, member)) => (key, &json!({member: value})),
            None => (names::find(name)?, value),
        };
        if value.is_null() {
            return Ok(());
        }
        let value = &forms::normal(key, value);
        forms::check(key, value)?;
        if value.is_object() {
            self.put(short(key), Some(value.clone()));
            return Ok(());
        }
        match self.values.insert(short(key), Some(value.clone())) {
            Some(Some(other)) if other != *value => Err(Problem::invalid(
                format!(
                    "{} is given twice, as {other} and as {value}",
                    names::full(key)
                ),
                "keep one of its spellings",
            )),
            _ => Ok(()),
        }
    }
}

/// A member that is null is taken out. `None` if no member is left.
fn with_members(table: Option<Value>, members: &Map<String, Value>) -> Option<Value> {
    let mut table = table
        .and_then(|it| it.as_object().cloned())
        .unwrap_or_default();
    table.extend(members.clone());
    table.retain(|_, value| !value.is_null());
    table.sort_keys();
    (!table.is_empty()).then(|| table.into())
}

/// Every value that is not a group. An empty or null group holds none.
fn leaves(object: &Map<String, Value>) -> Vec<(Vec<&str>, &Value)> {
    let mut found = Vec::new();
    let mut left: Vec<_> = (object.iter().rev())
        .map(|(name, value)| (vec![name.as_str()], value))
        .collect();
    while let Some((path, value)) = left.pop() {
        let name = path.join(".");
        let is_group = || names::members(&names::normal(&name)).next().is_some();
        match value {
            Value::Object(group) if name.len() <= MAX_NAME && names::find(&name).is_err() => {
                let members = group.iter().rev();
                left.extend(members.map(|(name, value)| ([&path[..], &[name]].concat(), value)));
            }
            Value::Null if is_group() => {}
            _ => found.push((path, value)),
        }
    }
    found
}

fn json_object(text: &str) -> Result<Map<String, Value>> {
    serde_json::from_str(text).map_err(|error| {
        Problem::invalid(
            format!("this is not a JSON object: {error}"),
            r#"write it like {"settings": {"nvidia-container-runtime": {"mode": "cdi"}}}"#,
        )
    })
}

#[cfg(test)]
mod tests;
