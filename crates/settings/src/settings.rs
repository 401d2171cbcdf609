//! A set of checked values, and Bottlerocket's ways of showing one.

use std::collections::BTreeMap;

use gpukit_model::Problem;
use serde::Serialize;
use serde_json::{Value, json};

use crate::keys::{ENABLED, KEYS, Key, LIST_STRATEGY, ROOT, UNPRIVILEGED_ENV};
use crate::store::SETTINGS;

/// What the user set. Defaults are never among it, so a later release can tell them from choices.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Settings {
    #[serde(flatten)]
    pub(crate) values: BTreeMap<&'static str, Value>,
    /// Stored by a newer release. They are kept for it.
    #[serde(flatten)]
    pub(crate) unknown: BTreeMap<String, Value>,
    /// From the administrator's own config of the device plugin. They outrank the defaults.
    #[serde(skip)]
    pub(crate) inherited: BTreeMap<&'static str, Value>,
}

impl Settings {
    pub fn get(&self, key: &Key) -> Option<&Value> {
        self.values.get(key.name)
    }

    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    /// Says which stored keys this release cannot apply, if there are any.
    pub fn unapplied(&self) -> Option<Problem> {
        let names: Vec<_> = self
            .unknown
            .keys()
            .map(|name| format!("{name:?}"))
            .collect();
        (!names.is_empty()).then(|| {
            Problem::new(
                format!(
                    "{} has keys of a newer release, which have no effect: {}",
                    SETTINGS.path().display(),
                    names.join(", ")
                ),
                "use that release, or remove each with `gpukit unset KEY`",
            )
        })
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
        // The strict default would take the driver from the pods of a plugin that already works.
        let is_envvar = |list: &Value| *list == json!("envvar") || *list == json!(["envvar"]);
        let keeps_envvar = key == UNPRIVILEGED_ENV
            && self.get(LIST_STRATEGY).is_none_or(is_envvar)
            && self
                .inherited
                .get(LIST_STRATEGY.name)
                .is_some_and(is_envvar);
        let default = || (self.inherited.get(key.name).cloned()).or_else(|| key.default_value());
        let default = || default().filter(|_| self.drives_plugin() && !keeps_envvar);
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

/// Where a dotted name leads, with objects made on the way.
fn place<'a>(tree: &'a mut Value, name: &str) -> &'a mut Value {
    name.split('.').fold(tree, |tree, part| &mut tree[part])
}
