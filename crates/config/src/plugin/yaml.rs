//! Parses YAML or JSON, and finds the lines of its keys for messages.

use std::collections::BTreeMap;
use std::fmt;

use gpukit_model::{ErrorKind, Problem, Result};
use serde::de::{
    DeserializeOwned, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor,
};
use serde_json::Value;
use serde_saphyr::Spanned;

/// No known table has a longer path, so no message needs the lines below one.
const MAX_PATH: usize = 100;

/// Null if the text holds only comments.
pub fn parse_document(text: &str) -> Result<Value> {
    parse_as(text)
}

/// The error names the line.
pub fn parse_as<T: DeserializeOwned>(text: &str) -> Result<T> {
    let options = serde_saphyr::options! { with_snippet: false };
    serde_saphyr::from_str_with_options(text, options).map_err(|error| {
        let cause = error.to_string().replace('\n', "; ");
        Problem::new(cause, "correct the YAML or JSON there").with_kind(ErrorKind::InvalidInput)
    })
}

/// The path of a key, or of a list's item by its index.
pub(super) fn child(path: &str, name: impl fmt::Display) -> String {
    match path {
        "" => name.to_string(),
        _ => format!("{path}.{name}"),
    }
}

/// The line of each key, by its path.
#[derive(Default)]
pub(super) struct Lines(BTreeMap<String, u64>);

impl Lines {
    /// `document` is what `text` parses to.
    pub(super) fn of(text: &str, document: &Value) -> Self {
        let mut lines = Self([(String::new(), 1)].into());
        let top = Finder {
            value: document,
            path: "",
            lines: &mut lines,
        };
        // The text has been parsed before, and a line that is missing only makes a message vaguer.
        let _ = serde_saphyr::with_deserializer_from_str(text, |text| top.deserialize(text));
        lines
    }

    /// A list's item has no key, and so gets the line of its list.
    pub(super) fn get(&self, path: &str) -> Option<u64> {
        let parent = || self.0.get(path.rsplit_once('.')?.0);
        self.0.get(path).or_else(parent).copied()
    }
}

/// Reads the text of `value` again, since a [`Value`] does not keep its position.
struct Finder<'a> {
    value: &'a Value,
    path: &'a str,
    lines: &'a mut Lines,
}

impl<'de> DeserializeSeed<'de> for Finder<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, text: D) -> Result<(), D::Error> {
        match self.value {
            Value::Object(_) | Value::Array(_) if self.path.len() <= MAX_PATH => {
                text.deserialize_any(self)
            }
            _ => text.deserialize_ignored_any(IgnoredAny).map(drop),
        }
    }
}

impl<'de> Visitor<'de> for Finder<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table or a list")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut table: A) -> Result<(), A::Error> {
        while let Some(key) = table.next_key::<Spanned<String>>()? {
            let (value, path) = (&self.value[&key.value], &child(self.path, &key.value));
            let lines = &mut *self.lines;
            lines.0.insert(path.clone(), key.referenced.line());
            table.next_value_seed(Finder { value, path, lines })?;
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        for index in 0.. {
            let (value, path) = (&self.value[index], &child(self.path, index));
            let lines = &mut *self.lines;
            if (list.next_element_seed(Finder { value, path, lines })?).is_none() {
                break;
            }
        }
        Ok(())
    }
}
