//! What the JSON and TOML editors have in common, and helpers for their trees.

use std::fmt::Display;

use gpukit_model::Result;
use serde_json::Value;

use crate::toml;

/// The methods mean what those of [`toml::Editor`] do.
pub trait Document: Display + Sized {
    fn parse(text: &str) -> Result<Self>;
    fn values(&self) -> &Value;
    fn get(&self, key: &[&str]) -> Option<&Value> {
        at(self.values(), key)
    }
    fn spelling(&self, key: &[&str]) -> Option<&str>;
    fn declares(&self, key: &[&str]) -> bool;
    fn set(&mut self, key: &[&str], value: &Value) -> Result<()>;
    fn set_spelling(&mut self, key: &[&str], value: &str) -> Result<()>;
    fn remove(&mut self, key: &[&str]) -> Result<()>;
    fn prune(&mut self, key: &[&str]) -> Result<()>;
}

impl Document for toml::Editor {
    fn parse(text: &str) -> Result<Self> {
        Self::parse(text)
    }
    fn values(&self) -> &Value {
        self.values()
    }
    fn spelling(&self, key: &[&str]) -> Option<&str> {
        self.spelling(key)
    }
    fn declares(&self, key: &[&str]) -> bool {
        self.declares(key)
    }
    fn set(&mut self, key: &[&str], value: &Value) -> Result<()> {
        self.set(key, value)
    }
    fn set_spelling(&mut self, key: &[&str], value: &str) -> Result<()> {
        self.set_spelling(key, value)
    }
    fn remove(&mut self, key: &[&str]) -> Result<()> {
        self.remove(key)
    }
    fn prune(&mut self, key: &[&str]) -> Result<()> {
        self.prune(key)
    }
}

pub fn at<'a>(tree: &'a Value, key: &[&str]) -> Option<&'a Value> {
    key.iter().try_fold(tree, |table, part| table.get(part))
}

/// Engines take an empty string for no value.
pub fn text_at<'a>(tree: &'a Value, key: &[&str]) -> Option<&'a str> {
    at(tree, key)?.as_str().filter(|text| !text.is_empty())
}

pub fn join<'a>(table: &[&'a str], rest: &[&'a str]) -> Vec<&'a str> {
    [table, rest].concat()
}

/// Every value that is not a table, with its key. A table's own values come before its tables'.
pub fn leaves(tree: &Value) -> Vec<(Vec<&str>, &Value)> {
    let members = tree.as_object().into_iter().flatten();
    let (tables, own): (Vec<_>, Vec<_>) = members.partition(|(_, value)| value.is_object());
    let mut all: Vec<_> = own
        .into_iter()
        .map(|(name, value)| (vec![name.as_str()], value))
        .collect();
    for (name, table) in tables {
        all.extend(
            leaves(table)
                .into_iter()
                .map(|(key, value)| (join(&[name], &key), value)),
        );
    }
    all
}

/// Lays `upper` over `lower`, key by key.
pub fn merge(lower: &mut Value, upper: &Value) {
    match (lower, upper) {
        (Value::Object(lower), Value::Object(upper)) => {
            for (name, value) in upper {
                merge(lower.entry(name).or_insert(Value::Null), value);
            }
        }
        (lower, _) => *lower = upper.clone(),
    }
}

/// Null, or a table with nothing in it.
pub fn is_hollow(value: &Value) -> bool {
    value.is_null() || value.as_object().is_some_and(|table| table.is_empty())
}

/// Go's zero values, with which an engine's dump fills every key that was not set.
pub fn is_zero(value: &Value) -> bool {
    value == "" || value == false || value == 0 || value.as_array().is_some_and(Vec::is_empty)
}
