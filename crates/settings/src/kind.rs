//! The types that settings have.

use std::fmt::{self, Display};

use gpukit_model::comma_list;
use serde_json::{Value, json};

/// Linux's `PATH_MAX`, less the closing NUL.
const MAX_PATH: usize = 4095;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Flag,
    Integer {
        least: u32,
        most: u32,
    },
    Path,
    Choice(&'static [&'static str]),
    /// One of the words, or a list of different ones.
    Choices(&'static [&'static str]),
    /// A list of Kubernetes namespaces, which may be empty. `*` stands for all.
    Namespaces,
}

impl Kind {
    /// The value that the text after a `=` stands for. It may still not be admitted.
    pub(crate) fn read(self, text: &str) -> Value {
        let json = || serde_json::from_str(text).unwrap_or_else(|_| json!(text));
        match self {
            Self::Flag | Self::Integer { .. } => json(),
            Self::Choices(_) | Self::Namespaces if text.starts_with('[') => json(),
            Self::Namespaces => comma_list(text).collect(),
            Self::Choices(_) if text.contains(',') => comma_list(text).collect(),
            Self::Path | Self::Choice(_) | Self::Choices(_) => json!(text),
        }
    }

    pub(crate) fn admits(self, value: &Value) -> bool {
        match (self, value) {
            (Self::Flag, Value::Bool(_)) => true,
            (Self::Integer { least, most }, _) => value
                .as_u64()
                .is_some_and(|number| (least.into()..=most.into()).contains(&number)),
            (Self::Path, Value::String(path)) => {
                path.starts_with('/') && path.len() <= MAX_PATH && !path.contains(char::is_control)
            }
            (Self::Choice(words) | Self::Choices(words), Value::String(word)) => {
                words.contains(&word.as_str())
            }
            (Self::Choices(words), Value::Array(items)) => {
                let named = words.iter().filter(|word| items.contains(&json!(word)));
                !items.is_empty() && named.count() == items.len()
            }
            (Self::Namespaces, Value::Array(items)) => {
                (items.iter()).all(|item| item.as_str().is_some_and(is_namespace))
            }
            _ => false,
        }
    }

    pub(crate) fn schema(self) -> Value {
        match self {
            Self::Flag => json!({"type": "boolean"}),
            Self::Integer { least, most } => {
                json!({"type": "integer", "minimum": least, "maximum": most})
            }
            Self::Path => json!({
                "type": "string",
                "pattern": r"^/[^\u0000-\u001f\u007f-\u009f]*$",
                "maxLength": MAX_PATH,
            }),
            Self::Choice(words) => json!({"type": "string", "enum": words}),
            Self::Choices(words) => {
                let one = Self::Choice(words).schema();
                let list =
                    json!({"type": "array", "items": one, "minItems": 1, "uniqueItems": true});
                json!({"oneOf": [one, list]})
            }
            Self::Namespaces => json!({
                "type": "array",
                "items": {"type": "string", "pattern": "^([*]|[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?)$"},
            }),
        }
    }
}

fn is_namespace(name: &str) -> bool {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    let is_label = name.chars().all(allowed) && name.trim_matches('-') == name;
    name == "*" || (is_label && (1..=63).contains(&name.len()))
}

impl Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Flag => write!(f, "true or false"),
            Self::Integer { least, most } => write!(f, "a whole number from {least} to {most}"),
            Self::Path => write!(f, "an absolute path"),
            Self::Choice(words) => write!(f, "one of {}", words.join(", ")),
            Self::Choices(words) => write!(f, "one or more of {}", words.join(", ")),
            Self::Namespaces => write!(f, "a list of Kubernetes namespaces"),
        }
    }
}
