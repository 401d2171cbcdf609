//! The table of keys as listings, a JSON Schema and a reference page.

use gpukit_config::{Effective, File, Key, KeyValues, Origin, keys, plugin};
use serde_json::{Value, json};

use crate::names::{self, EARLIER_PLUGIN_GROUP, PLUGIN_GROUP, ROOT, full, short};
use crate::{Settings, forms};

/// What the node runs with.
pub struct InForce<'a> {
    pub settings: &'a Settings,
    /// The config.toml in force, credited with the settings.
    pub config: &'a Effective,
    /// The values of the device plugin's file.
    pub plugin: &'a KeyValues,
}

impl InForce<'_> {
    fn value(&self, key: Key) -> (Value, Origin) {
        if key.file == File::Toml {
            return (self.config.value(key), self.config.origin(key));
        }
        let in_file = (key.file == File::Plugin).then(|| self.in_plugin_file(key));
        match (self.settings.in_force(key), in_file.flatten()) {
            (Some(set), None) => (set, Origin::Settings),
            (Some(set), Some(found)) if set == found => (set, Origin::Settings),
            (_, Some(found)) => (found, Origin::File),
            (None, None) => (key.kind.default_value(), Origin::Default),
        }
    }

    /// For a key of a list's items, this is the value in the first item.
    fn in_plugin_file(&self, key: Key) -> Option<Value> {
        match key.name.split_once("[]") {
            Some((list, _)) => self.plugin.get(list)?.get(0)?.get(key.name).cloned(),
            None => self.plugin.get(key.name).cloned(),
        }
    }

    fn source(&self, key: Key, origin: Origin) -> String {
        match origin {
            Origin::Default => "the built-in default".to_owned(),
            Origin::Settings if self.settings.get(key).is_some() => "`gpukit set`".to_owned(),
            Origin::Settings => "the default above".to_owned(),
            Origin::File if key.file == File::Plugin => plugin::PATH.to_owned(),
            Origin::File => self.config.path.display().to_string(),
            Origin::Installer => "the installer".to_owned(),
            Origin::Record => format!("the record of the damaged {}", self.config.path.display()),
        }
    }
}

/// For people: every setting with its meaning, type, default, and the value in force.
pub fn listing(node: &InForce<'_>) -> String {
    let entry = |key| {
        let (value, origin) = node.value(key);
        let mut text = match &value {
            Value::Null => "not set".to_owned(),
            value => format!("{value}, from {}", node.source(key, origin)),
        };
        if let Some(set) = node.settings.get(key).filter(|set| **set != value) {
            text += &format!("; the setting, {set}, is not applied");
        }
        let default = match key.setting.and_then(|setting| setting.default) {
            Some(default) => format!("{default}, once any device plugin key is set"),
            None => "none; the file is left alone".to_owned(),
        };
        let (name, meaning, kind) = (full(key), key.meaning, forms::kind(key));
        format!("{name}\n  {meaning}\n  Type:    {kind}\n  Default: {default}\n  Value:   {text}\n")
    };
    Vec::from_iter(names::all().map(entry)).join("\n")
}

/// The same for programs.
pub fn listing_json(node: &InForce<'_>) -> Value {
    let entry = |key| {
        let (settings, (effective, origin)) = (node.settings, node.value(key));
        json!({
            "key": full(key),
            "schema": forms::schema(forms::kind(key)),
            "default": forms::default(key),
            "value": settings.get(key),
            "in_force": settings.in_force(key),
            "effective": effective,
            "origin": origin,
            "meaning": key.meaning,
        })
    };
    names::all().map(entry).collect()
}

/// For people: each key of config.toml with its value and that value's origin.
pub fn effective(effective: &Effective) -> String {
    let line = |key: Key| {
        let origin = format!("{:?}", effective.origin(key)).to_lowercase();
        format!("{origin:10} {} = {}\n", key.name, effective.value(key))
    };
    let lines: String = keys::of(File::Toml).map(line).collect();
    format!("In force: {}\n{lines}", effective.path.display())
}

/// The same for programs.
pub fn effective_json(effective: &Effective) -> Value {
    let entry = |key: Key| json!({"key": key.name, "value": effective.value(key), "origin": effective.origin(key)});
    json!({
        "file": effective.path.to_string_lossy(),
        "keys": Value::from_iter(keys::of(File::Toml).map(entry)),
        "error": effective.intact().err(),
    })
}

/// Describes the documents that `gpukit apply` takes.
pub fn schema() -> Value {
    let mut schema = json!({
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "gpukit settings",
        "type": "object",
        "required": ["settings"],
        "properties": {"settings": {"$ref": "#/$defs/settings"}},
        "$defs": {"settings": {}},
    });
    let groups = &mut schema["$defs"]["settings"];
    for key in names::all() {
        let described = member(groups, short(key));
        *described = forms::schema(forms::kind(key));
        described["description"] = key.meaning.into();
        if let Some(default) = forms::default(key) {
            described["default"] = default;
        }
    }
    let current = PLUGIN_GROUP
        .trim_end_matches('.')
        .replace('.', "/properties/");
    *member(groups, EARLIER_PLUGIN_GROUP.trim_end_matches('.')) = json!({
        "$ref": format!("#/$defs/settings/properties/{current}"),
        "deprecated": true,
    });
    schema
}

/// The schema at a dotted name. Each group on the way is made an object with no other members.
fn member<'a>(schema: &'a mut Value, name: &str) -> &'a mut Value {
    name.split('.').fold(schema, |group, part| {
        group["type"] = "object".into();
        group["additionalProperties"] = false.into();
        &mut group["properties"][part]
    })
}

/// The reference page, in Markdown.
pub fn reference() -> String {
    let mut page = format!(
        "# Settings reference\n\n\
         This page lists every key of `gpukit set`, of config.toml and of the device plugin's file. \
         It is generated from `crates/config/src/keys.rs`.\n\n\
         ## Settings\n\n\
         [Settings](settings.md) has the commands. Each name may start with `{ROOT}`. A default is in \
         force only while some key under `{PLUGIN_GROUP}` is set. That group can also be spelled \
         `{EARLIER_PLUGIN_GROUP}`.\n\n\
         | Key | Values | Default | Meaning | Written as |\n|---|---|---|---|---|\n"
    );
    for key in names::all() {
        let default = key.setting.and_then(|setting| setting.default);
        let default = default.map_or("none".to_owned(), |text| format!("`{text}`"));
        let written = match key.file {
            File::Toml => format!("`{}` in config.toml", key.name),
            File::Plugin => format!("`{}` in settings.yaml", key.name),
            File::Settings => String::new(),
        };
        let (name, kind, meaning) = (short(key), forms::kind(key), key.meaning);
        page += &format!("| `{name}` | {kind} | {default} | {meaning} | {written} |\n");
    }
    for (file, title) in [
        (File::Toml, "config.toml"),
        (File::Plugin, "The device plugin's file"),
    ] {
        page +=
            &format!("\n## {title}\n\n| Key | Values | Default | Meaning |\n|---|---|---|---|\n");
        for key in keys::of(file) {
            let (name, kind, meaning) = (key.name, key.kind, key.meaning);
            let default = kind.default_value();
            page += &format!("| `{name}` | {kind} | `{default}` | {meaning} |\n");
        }
    }
    page
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_generated_files_are_current() {
        let docs = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs");
        for (name, text) in [
            ("settings-reference.md", reference()),
            ("settings.schema.json", format!("{:#}\n", schema())),
        ] {
            if std::env::var_os("REGENERATE").is_some() {
                std::fs::write(docs.join(name), &text).unwrap();
            }
            assert!(
                std::fs::read_to_string(docs.join(name)).unwrap() == text,
                "docs/{name} is stale: run `REGENERATE=1 cargo test -p gpukit-settings`"
            );
        }
    }
}
