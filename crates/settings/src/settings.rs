//! A set of checked values, and Bottlerocket's ways of showing one.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Value, json};

use crate::keys::{ENABLED, KEYS, Key, ROOT};

/// What the user set. Defaults are never among it, so a later release can tell them from choices.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Settings(pub(crate) BTreeMap<&'static str, Value>);

impl Settings {
    pub fn get(&self, key: &Key) -> Option<&Value> {
        self.0.get(key.name)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the node's device plugin is ours to configure, which brings in the defaults.
    pub(crate) fn drives_plugin(&self) -> bool {
        self.iter().any(|(key, _)| key.is_for_plugin())
    }

    /// Whether that plugin is to serve.
    pub fn runs_plugin(&self) -> bool {
        self.has(ENABLED, true)
    }

    /// The value that is rendered. With `None` the key's file is left alone.
    pub fn in_force(&self, key: &Key) -> Option<Value> {
        let default = || key.default_value().filter(|_| self.drives_plugin());
        self.get(key).cloned().or_else(default)
    }

    /// Whether the value in force is `value`, or a list that holds it.
    pub(crate) fn has(&self, key: &Key, value: impl Into<Value>) -> bool {
        match self.in_force(key) {
            Some(Value::Array(items)) => items.contains(&value.into()),
            one => one == Some(value.into()),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'static Key, &Value)> {
        KEYS.iter().filter_map(|&key| Some((key, self.get(key)?)))
    }

    /// The values whose full name is `wanted`, nested from the root, which `settings` is a member
    /// of. A value has its earlier name if only that one is wanted.
    pub fn tree(&self, wanted: impl Fn(&str) -> bool) -> Value {
        let mut tree = json!({});
        for (key, value) in self.iter() {
            let earlier = key.earlier_name().map(|name| format!("{ROOT}{name}"));
            let mut names = std::iter::once(key.to_string()).chain(earlier);
            if let Some(name) = names.find(|name| wanted(name)) {
                *place(&mut tree, &name) = value.clone();
            }
        }
        // The order in which apiclient prints.
        tree.sort_all_objects();
        tree
    }

    /// Like [`Self::tree`], without the outer `settings`.
    pub fn inner_tree(&self, wanted: impl Fn(&str) -> bool) -> Value {
        let mut tree = self.tree(wanted);
        tree.get_mut("settings").map_or(json!({}), Value::take)
    }
}

/// Where a dotted path leads, with objects made on the way. A number picks from an existing list.
pub(crate) fn place<'a>(tree: &'a mut Value, path: &str) -> &'a mut Value {
    path.split('.')
        .fold(tree, |tree, part| match part.parse::<usize>() {
            Ok(index) => &mut tree[index],
            Err(_) => &mut tree[part],
        })
}
