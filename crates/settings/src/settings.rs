//! A set of checked values, and Bottlerocket's ways of showing one.

use std::collections::BTreeMap;

use gpukit_config::keys::{ACCEPT_UNPRIVILEGED_ENV, LIST_STRATEGY, PARTITIONING, PLUGIN_ENABLED};
use gpukit_config::{AgentConfig, File, Key, KeyValues};
use gpukit_model::{ErrorKind, Problem};
use serde::Serialize;
use serde_json::{Value, json};

use crate::forms;
use crate::names::{self, EARLIER_PLUGIN_GROUP, PLUGIN_GROUP, short};

/// The file that holds the node's [`Settings`].
pub(crate) const STORE: &str = "/var/lib/gpukit/settings/settings.json";

/// What the administrator set. Defaults are never among it, so that a later release can tell them
/// from choices.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Settings {
    /// By their short names.
    #[serde(flatten)]
    pub(crate) values: BTreeMap<&'static str, Value>,
    /// Stored by a newer release, and kept for it.
    #[serde(flatten)]
    pub(crate) unknown: BTreeMap<String, Value>,
    /// From the administrator's own config of the device plugin. They outrank the defaults.
    #[serde(skip)]
    pub(crate) inherited: BTreeMap<&'static str, Value>,
}

impl Settings {
    pub fn get(&self, key: Key) -> Option<&Value> {
        self.values.get(short(key))
    }

    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    /// Says which stored keys this release cannot apply, if there are any.
    pub fn unapplied(&self) -> Option<Problem> {
        let names = Vec::from_iter(self.unknown.keys().map(|name| format!("{name:?}"))).join(", ");
        let cause = format!("{STORE} has keys of a newer release, which have no effect: {names}");
        let remedy = "use that release, or remove each with `gpukit unset KEY`";
        (!names.is_empty()).then(|| Problem::new(cause, remedy).with_kind(ErrorKind::NewerRelease))
    }

    /// Whether any setting of the device plugin is set, which brings in Bottlerocket's defaults.
    pub(crate) fn drives_plugin(&self) -> bool {
        (self.values.keys()).any(|name| name.starts_with(PLUGIN_GROUP))
    }

    /// Whether the device plugin is to serve.
    pub fn runs_plugin(&self) -> bool {
        self.has(PLUGIN_ENABLED, true)
    }

    pub fn agent(&self) -> AgentConfig {
        AgentConfig::new(&self.values_in(File::Settings))
    }

    /// `None` leaves MIG alone. Otherwise MIG is on, with these profiles by model, or else off.
    pub fn partitioning(&self) -> Option<Option<BTreeMap<String, String>>> {
        let strategy = self.get(PARTITIONING)?;
        Some((strategy == "mig").then(|| self.agent().mig_profiles))
    }

    /// The values in force for the keys of one file, by their names in that file.
    pub fn values_in(&self, file: File) -> KeyValues {
        let keys = names::all().filter(|key| key.file == file);
        let values = keys.filter_map(|key| Some((key.name.to_owned(), self.in_force(key)?)));
        values.collect()
    }

    /// The value that is rendered. With `None` the key's file is left alone.
    pub fn in_force(&self, key: Key) -> Option<Value> {
        if let Some(value) = self.get(key) {
            return Some(value.clone());
        }
        if !self.drives_plugin() || (key == ACCEPT_UNPRIVILEGED_ENV && self.inherits_envvar()) {
            return None;
        }
        (self.inherited.get(short(key)).cloned()).or_else(|| forms::default(key))
    }

    /// Whether the administrator's plugin already lists GPUs by `envvar`, and goes on doing so.
    /// Bottlerocket's strict default would then take the driver from its pods.
    fn inherits_envvar(&self) -> bool {
        let is_envvar = |list: &Value| *list == json!("envvar") || *list == json!(["envvar"]);
        self.get(LIST_STRATEGY).is_none_or(is_envvar)
            && (self.inherited.get(short(LIST_STRATEGY))).is_some_and(is_envvar)
    }

    /// Whether the value in force is `value`, or a list that holds it.
    pub(crate) fn has(&self, key: Key, value: impl Into<Value>) -> bool {
        match self.in_force(key) {
            Some(Value::Array(items)) => items.contains(&value.into()),
            one => one == Some(value.into()),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (Key, &Value)> {
        names::all().filter_map(|key| Some((key, self.get(key)?)))
    }

    /// The values whose full name is `wanted`, as nested objects under `settings`. A value of the
    /// plugin's group has its earlier name if only that one is wanted.
    pub fn tree(&self, wanted: impl Fn(&str) -> bool) -> Value {
        let mut tree = json!({});
        for (key, value) in self.iter() {
            let name = names::full(key);
            let earlier = name.replace(PLUGIN_GROUP, EARLIER_PLUGIN_GROUP);
            if let Some(name) = [name, earlier].iter().find(|name| wanted(name)) {
                *name
                    .split('.')
                    .fold(&mut tree, |tree, part| &mut tree[part]) = value.clone();
            }
        }
        // apiclient prints in this order.
        tree.sort_all_objects();
        tree
    }

    /// Like [`Self::tree`], without the outer `settings`.
    pub fn inner_tree(&self, wanted: impl Fn(&str) -> bool) -> Value {
        let mut tree = self.tree(wanted);
        tree.get_mut("settings").map_or(json!({}), Value::take)
    }
}
