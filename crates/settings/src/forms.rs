//! The forms that the values of settings take: on a command line, and in JSON.

use gpukit_config::keys::DISABLED_HEALTH_CHECKS;
use gpukit_config::{Key, Kind};
use gpukit_model::{Problem, Result, comma_list};
use serde_json::{Value, json};

use crate::names::full;

/// Linux's `PATH_MAX`, less the closing NUL.
const MAX_PATH: usize = 4095;

pub(crate) fn kind(key: Key) -> Kind {
    key.setting.map_or(key.kind, |setting| setting.kind)
}

/// Bottlerocket's default.
pub(crate) fn default(key: Key) -> Option<Value> {
    Some(read(key, key.setting?.default?))
}

/// The value that the text after a `=` stands for. It has yet to be checked.
pub(crate) fn read(key: Key, text: &str) -> Value {
    let json = || serde_json::from_str(text).unwrap_or_else(|_| json!(text));
    match kind(key) {
        Kind::Text(_) | Kind::Path(_) | Kind::Choice(_) => json!(text),
        Kind::Choices(_) if !text.starts_with('[') && !text.contains(',') => json!(text),
        Kind::Choices(_) | Kind::List(_) | Kind::Namespaces if !text.starts_with('[') => {
            comma_list(text).collect()
        }
        _ => json(),
    }
}

/// Bottlerocket takes a number where it is one XID, or a count of instances.
pub(crate) fn normal(key: Key, value: &Value) -> Value {
    let text = |value: &Value| {
        value
            .as_u64()
            .map_or(value.clone(), |it| it.to_string().into())
    };
    match value {
        Value::Object(table) if key.kind == Kind::Table => {
            table.iter().map(|(name, it)| (name, text(it))).collect()
        }
        _ if key == DISABLED_HEALTH_CHECKS => text(value),
        _ => value.clone(),
    }
}

pub(crate) fn check(key: Key, value: &Value) -> Result<()> {
    // Bottlerocket is stricter than the config files.
    let is_well_formed = match (kind(key), value) {
        (Kind::Path(_), Value::String(path)) => {
            (1..=MAX_PATH).contains(&path.len()) && !path.contains(char::is_control)
        }
        (Kind::Choices(words), Value::Array(items)) => {
            let named = words.iter().filter(|word| items.contains(&json!(word)));
            named.count() == items.len()
        }
        _ => true,
    };
    let checked = match is_well_formed && kind(key).admits(value) {
        true => key.check(value),
        false => Err(kind(key).to_string()),
    };
    checked.map_err(|expected| {
        let cause = format!("{} cannot be {value}", full(key));
        Problem::invalid(cause, format!("make it {expected}"))
    })
}

/// The JSON Schema of the values that [`check`] accepts.
pub(crate) fn schema(kind: Kind) -> Value {
    match kind {
        Kind::Flag(_) => json!({"type": "boolean"}),
        Kind::Integer { least, most, .. } => {
            json!({"type": "integer", "minimum": least, "maximum": most})
        }
        Kind::Text(_) => json!({"type": "string"}),
        Kind::Path(_) => json!({
            "type": "string",
            "pattern": r"^/[^\u0000-\u001f\u007f-\u009f]*$",
            "maxLength": MAX_PATH,
        }),
        Kind::Choice(words) => json!({"type": "string", "enum": words}),
        Kind::Choices(words) => {
            let one = schema(Kind::Choice(words));
            let list = json!({"type": "array", "items": one, "minItems": 1, "uniqueItems": true});
            json!({"oneOf": [one, list]})
        }
        Kind::Namespaces => json!({
            "type": "array",
            "items": {"type": "string", "pattern": "^([*]|[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?)$"},
        }),
        Kind::List(_) | Kind::Numbers | Kind::Tables => json!({"type": "array"}),
        Kind::Table => {
            json!({"type": "object", "additionalProperties": {"type": ["string", "integer"]}})
        }
        Kind::Any => json!({}),
    }
}
