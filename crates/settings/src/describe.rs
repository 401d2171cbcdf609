//! The table of keys as listings, a JSON Schema and a reference page.

use gpukit_config::{Effective, File, Key, keys};
use serde_json::{Value, json};

use crate::names::{self, EARLIER_PLUGIN_GROUP, PLUGIN_GROUP, ROOT, UNSUPPORTED, full, short};
use crate::{Settings, forms};

/// For people: every setting with its meaning, type, default and value.
pub fn listing(settings: &Settings) -> String {
    let entry = |key| {
        let value = match (settings.get(key), settings.in_force(key)) {
            (Some(value), _) => value.to_string(),
            (None, Some(default)) => format!("not set; the default, {default}, is in force"),
            (None, None) => "not set".to_owned(),
        };
        let default = match key.setting.and_then(|setting| setting.default) {
            Some(default) => format!("{default}, once any device plugin key is set"),
            None => "none; the file is left alone".to_owned(),
        };
        let (name, meaning, kind) = (full(key), key.meaning, forms::kind(key));
        format!(
            "{name}\n  {meaning}\n  Type:    {kind}\n  Default: {default}\n  Value:   {value}\n"
        )
    };
    Vec::from_iter(names::all().map(entry)).join("\n")
}

/// The same for programs.
pub fn listing_json(settings: &Settings) -> Value {
    let entry = |key| {
        json!({
            "key": full(key),
            "schema": forms::schema(forms::kind(key)),
            "default": forms::default(key),
            "value": settings.get(key),
            "in_force": settings.in_force(key),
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
    page += "\n## Bottlerocket's keys that are refused\n\n";
    page += "| Key or group | Not supported yet | Instead |\n|---|---|---|\n";
    for (name, feature, remedy) in UNSUPPORTED {
        page += &format!("| `{ROOT}{name}` | {feature} | {remedy} |\n");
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
