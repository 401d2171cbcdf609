//! An engine's config as Go's decoders read it. They ignore the case of a field's name, so
//! `binaryName` is `BinaryName`, but not that of a name that the administrator chose.

use std::fmt::{self, Display};

use gpukit_edit::document::{Document, at, merge};
use gpukit_model::Result;
use serde_json::{Map, Value};

/// The tables whose keys are names, not fields.
const MAPS: [&str; 3] = ["features", "plugins", "runtimes"];
/// The fields that gpukit reads or writes in a containerd handler's `options`.
const OPTIONS: [&str; 3] = ["BinaryName", "Runtime", "SystemdCgroup"];
/// Those that it reads or writes anywhere else.
const FIELDS: [&str; 21] = [
    "container_annotations",
    "containerd",
    "crio",
    "default-runtime",
    "default_runtime",
    "default_runtime_name",
    "disabled_plugins",
    "enable_cdi",
    "features",
    "imports",
    "inherit_default_runtime",
    "options",
    "path",
    "plugins",
    "runtime",
    "runtimeType",
    "runtime_config_path",
    "runtime_path",
    "runtime_type",
    "runtimes",
    "version",
];

/// Keys are given, and values shown, with the spelling of the lists above. The file keeps its own.
pub(super) struct Caseless<D> {
    file: D,
    values: Value,
}

fn usual<'a>(table: Option<&str>, name: &'a str) -> &'a str {
    let fields: &[&'static str] = match table {
        Some(table) if MAPS.contains(&table) => &[],
        Some("options") => &OPTIONS,
        _ => &FIELDS,
    };
    let field = fields.iter().find(|field| field.eq_ignore_ascii_case(name));
    field.copied().unwrap_or(name)
}

/// Of two spellings of one option, containerd 2 takes the one that sorts last.
fn folded(table: Option<&str>, value: &Value) -> Value {
    let Some(members) = value.as_object() else {
        return value.clone();
    };
    // The keys keep the file's order, which is the order in which a handler inherits them.
    let keys = members.keys().map(|name| usual(table, name).to_owned());
    let mut result = Map::from_iter(keys.map(|name| (name, Value::Null)));
    let mut sorted = Vec::from_iter(members);
    sorted.sort_by_key(|(name, _)| *name);
    for (name, member) in sorted {
        let name = usual(table, name);
        merge(&mut result[name], &folded(Some(name), member));
    }
    result.into()
}

fn borrowed(path: &[String]) -> Vec<&str> {
    path.iter().map(String::as_str).collect()
}

impl<D: Document> Caseless<D> {
    /// Each place where the file sets the key, or else the one place where it would go.
    fn paths(&self, key: &[&str]) -> Vec<Vec<String>> {
        let (mut paths, mut table) = (vec![Vec::new()], None);
        for part in key {
            let wanted = usual(table, part);
            let mut longer = Vec::new();
            for path in &paths {
                let members = at(self.file.values(), &borrowed(path)).and_then(Value::as_object);
                let names = members.into_iter().flat_map(Map::keys);
                let names = names.filter(|name| usual(table, name) == wanted);
                longer.extend(names.map(|name| [&path[..], std::slice::from_ref(name)].concat()));
            }
            if longer.is_empty() {
                longer.push([&paths[0][..], &[(*part).to_owned()]].concat());
            }
            (paths, table) = (longer, Some(wanted));
        }
        paths
    }

    /// Runs `change` on each place of the key.
    pub(super) fn change(
        &mut self,
        key: &[&str],
        change: impl Fn(&mut D, &[&str]) -> Result<()>,
    ) -> Result<()> {
        let paths = self.paths(key);
        let changed = (paths.iter()).try_for_each(|path| change(&mut self.file, &borrowed(path)));
        self.values = folded(None, self.file.values());
        changed
    }

    /// Repeats the key's value under each spelling that `earlier` has for it. containerd merges
    /// `options` by exact name, so only then does this file override that one.
    pub(super) fn override_spellings(&mut self, earlier: &Self, key: &[&str]) -> Result<()> {
        let (Some(value), Some(_)) = (self.get(key).cloned(), earlier.get(key)) else {
            return Ok(());
        };
        let theirs = earlier.paths(key);
        self.change(key, |file, path| {
            let table = &path[..path.len() - 1];
            let mut names = theirs.iter().filter_map(|path| path.last());
            names.try_for_each(|name| file.set(&[table, &[name.as_str()]].concat(), &value))
        })
    }
}

impl<D: Document> Document for Caseless<D> {
    fn parse(text: &str) -> Result<Self> {
        let file = D::parse(text)?;
        let values = folded(None, file.values());
        Ok(Self { file, values })
    }
    fn values(&self) -> &Value {
        &self.values
    }
    fn spelling(&self, key: &[&str]) -> Option<&str> {
        self.file.spelling(&borrowed(self.paths(key).iter().max()?))
    }
    fn declares(&self, key: &[&str]) -> bool {
        (self.paths(key).iter()).any(|path| self.file.declares(&borrowed(path)))
    }
    fn set(&mut self, key: &[&str], value: &Value) -> Result<()> {
        self.change(key, |file, path| file.set(path, value))
    }
    fn set_spelling(&mut self, key: &[&str], value: &str) -> Result<()> {
        self.change(key, |file, path| file.set_spelling(path, value))
    }
    fn remove(&mut self, key: &[&str]) -> Result<()> {
        self.change(key, D::remove)
    }
    fn prune(&mut self, key: &[&str]) -> Result<()> {
        self.change(key, D::prune)
    }
}

impl<D: Display> Display for Caseless<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.file.fmt(f)
    }
}
