//! What an entry in the table of keys says.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// Values by the names of their keys.
pub type KeyValues = BTreeMap<String, Value>;

#[derive(Debug, Clone, Copy)]
pub struct Key {
    /// Its name in `file`, with its tables, joined by dots. `[]` stands for each item of a list.
    pub name: &'static str,
    pub file: File,
    pub kind: Kind,
    pub meaning: &'static str,
    /// `None` if `gpukit set` does not take it.
    pub setting: Option<Setting>,
    pub in_default_file: InDefaultFile,
    pub(crate) rule: Option<Rule>,
}

/// Where a key is written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum File {
    /// config.toml.
    Toml,
    /// The device plugin's YAML or JSON file.
    Plugin,
    /// Only the store of `gpukit set`.
    Settings,
}

/// A key as Bottlerocket names it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Setting {
    /// Without the leading `settings.`.
    pub name: &'static str,
    /// It may admit less than the key's own.
    pub kind: Kind,
    /// As it would be typed. It is in force while any setting of the device plugin is set.
    pub default: Option<&'static str>,
}

/// How `nvidia-ctk config default` shows a key. It follows NVIDIA's default file, because scripts
/// edit that with `sed`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum InDefaultFile {
    Set,
    Commented,
    /// Commented out, with this value.
    Example(&'static str),
}

/// A condition on a value, beyond its kind.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Rule {
    admits: fn(&Value) -> bool,
    expected: &'static str,
}

/// A key's type, holding its default.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Flag(bool),
    Integer {
        default: u32,
        least: u32,
        most: u32,
    },
    Text(&'static str),
    /// An absolute path, or empty for none.
    Path(&'static str),
    /// One of these words. The first is the default.
    Choice(&'static [&'static str]),
    /// One of these words, or a list of them. The first is the default.
    Choices(&'static [&'static str]),
    List(&'static [&'static str]),
    /// A list of whole numbers.
    Numbers,
    /// A list of Kubernetes namespaces, in which `*` stands for all.
    Namespaces,
    /// Text by name. Each name is set and unset by itself.
    Table,
    /// A list of tables, whose keys have entries of their own.
    Tables,
    /// Any value that the key's rule admits, if it has one.
    Any,
}

/// Starts an entry. The table fills in its file and its meaning.
pub(crate) const fn key(name: &'static str, kind: Kind) -> Key {
    Key {
        name,
        file: File::Toml,
        kind,
        meaning: "",
        setting: None,
        in_default_file: InDefaultFile::Commented,
        rule: None,
    }
}

/// Starts the entry of a key that is only a setting.
pub(crate) const fn setting(name: &'static str, kind: Kind) -> Key {
    key(name, kind).setting(name)
}

impl Key {
    pub(crate) const fn setting(mut self, name: &'static str) -> Self {
        self.setting = Some(Setting {
            name,
            kind: self.kind,
            default: None,
        });
        self
    }

    pub(crate) const fn setting_default(mut self, text: &'static str) -> Self {
        if let Some(setting) = &mut self.setting {
            setting.default = Some(text);
        }
        self
    }

    pub(crate) const fn setting_kind(mut self, kind: Kind) -> Self {
        if let Some(setting) = &mut self.setting {
            setting.kind = kind;
        }
        self
    }

    pub(crate) const fn in_default_file(mut self) -> Self {
        self.in_default_file = InDefaultFile::Set;
        self
    }

    pub(crate) const fn example(mut self, value: &'static str) -> Self {
        self.in_default_file = InDefaultFile::Example(value);
        self
    }

    pub(crate) const fn rule(mut self, admits: fn(&Value) -> bool, expected: &'static str) -> Self {
        self.rule = Some(Rule { admits, expected });
        self
    }

    /// The error describes the values that the key takes, as in "true or false".
    pub fn check(&self, value: &Value) -> Result<(), String> {
        match self.rule {
            _ if !self.kind.admits(value) => Err(self.kind.to_string()),
            Some(rule) if !(rule.admits)(value) => Err(rule.expected.to_owned()),
            _ => Ok(()),
        }
    }

    /// The key's value in `values`, which have been checked, or else its default.
    pub(crate) fn read<T: DeserializeOwned + Default>(&self, values: &KeyValues) -> T {
        let value = (values.get(self.name).cloned()).unwrap_or_else(|| self.kind.default_value());
        let typed = T::deserialize(match (self.kind, value) {
            (Kind::Choices(_), word @ Value::String(_)) => json!([word]),
            (_, value) => value,
        });
        debug_assert!(typed.is_ok(), "{} has a field of another type", self.name);
        typed.unwrap_or_default()
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        (self.file, self.name) == (other.file, other.name)
    }
}

impl Eq for Key {}

impl Kind {
    pub fn default_value(self) -> Value {
        match self {
            Self::Flag(flag) => json!(flag),
            Self::Integer { default, .. } => json!(default),
            Self::Text(text) | Self::Path(text) => json!(text),
            Self::Choice(words) => json!(words.first()),
            Self::Choices(words) => json!([words.first()]),
            Self::List(items) => json!(items),
            Self::Numbers | Self::Namespaces | Self::Tables => json!([]),
            Self::Table => json!({}),
            Self::Any => Value::Null,
        }
    }

    pub fn admits(self, value: &Value) -> bool {
        match (self, value) {
            (Self::Any, _) | (Self::Flag(_), Value::Bool(_)) => true,
            (Self::Text(_), Value::String(_)) => true,
            (Self::Table, Value::Object(table)) => table.values().all(Value::is_string),
            (Self::Integer { least, most, .. }, _) => {
                whole_number(value).is_some_and(|number| (least..=most).contains(&number))
            }
            (Self::Path(_), Value::String(path)) => path.is_empty() || path.starts_with('/'),
            (Self::Choice(words) | Self::Choices(words), Value::String(word)) => {
                words.contains(&word.as_str())
            }
            (Self::Choices(_), Value::Array(items)) if items.is_empty() => false,
            (Self::Namespaces, Value::Array(items)) => {
                (items.iter()).all(|item| item.as_str().is_some_and(is_namespace))
            }
            (_, Value::Array(items)) => {
                (self.of_items()).is_some_and(|kind| items.iter().all(|item| kind.admits(item)))
            }
            _ => false,
        }
    }

    /// The kind of a list's items.
    pub(crate) fn of_items(self) -> Option<Self> {
        match self {
            Self::Choices(words) => Some(Self::Choice(words)),
            Self::List(_) => Some(Self::Text("")),
            Self::Numbers => Some(Self::Integer {
                default: 0,
                least: 0,
                most: u32::MAX,
            }),
            Self::Tables => Some(Self::Any),
            _ => None,
        }
    }
}

impl Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Flag(_) => write!(f, "true or false"),
            Self::Integer { least, most, .. } => write!(f, "a whole number from {least} to {most}"),
            Self::Text(_) => write!(f, "text"),
            Self::Path(_) => write!(f, "an absolute path"),
            Self::Choice(words) => write!(f, "one of {}", words.join(", ")),
            Self::Choices(words) => write!(f, "one or more of {}", words.join(", ")),
            Self::List(_) => write!(f, "a list such as [\"a\", \"b\"]"),
            Self::Numbers => write!(f, "a list of whole numbers"),
            Self::Namespaces => write!(f, "a list of Kubernetes namespaces"),
            Self::Table => write!(f, "a table of text"),
            Self::Tables => write!(f, "a list of tables"),
            Self::Any => write!(f, "any value"),
        }
    }
}

/// The last part of a dotted name.
pub fn leaf(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

pub(crate) fn whole_number(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}

fn is_namespace(name: &str) -> bool {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    let is_label = name.chars().all(allowed) && name.trim_matches('-') == name;
    name == "*" || (is_label && (1..=63).contains(&name.len()))
}
