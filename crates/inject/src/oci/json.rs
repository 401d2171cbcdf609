//! A JSON tree that is opened only where it is edited. The rest keeps its bytes, so fields that we
//! do not know, and numbers that no type of ours holds, survive.

use std::fmt;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;
use serde_json::{Error, Result, Value};

#[derive(Debug)]
pub(super) enum Json<'a> {
    Untouched(&'a RawValue),
    New(Box<RawValue>),
    Object(Vec<(String, Json<'a>)>),
    Array(Vec<Json<'a>>),
}

impl<'a> Json<'a> {
    pub(super) fn new(value: impl Serialize) -> Result<Self> {
        serde_json::value::to_raw_value(&value).map(Self::New)
    }

    /// The field at the end of `path`. What is absent or null on the way is made.
    pub(super) fn at(&mut self, path: &[&str]) -> Result<&mut Self> {
        let Some((name, rest)) = path.split_first() else {
            return Ok(self);
        };
        let fields = self.object()?;
        // Of duplicate fields, runtimes take the last.
        let position = fields
            .iter()
            .rposition(|(key, _)| key == name)
            .unwrap_or_else(|| {
                fields.push(((*name).to_owned(), Self::Untouched(RawValue::NULL)));
                fields.len() - 1
            });
        fields[position].1.at(rest)
    }

    pub(super) fn has(&mut self, path: &[&str]) -> Result<bool> {
        let Some((name, rest)) = path.split_first() else {
            return Ok(true);
        };
        let field = self.object()?.iter_mut().rfind(|(key, _)| key == name);
        field.map_or(Ok(false), |(_, value)| value.has(rest))
    }

    pub(super) fn array(&mut self) -> Result<&mut Vec<Self>> {
        if let Self::Untouched(raw) = self {
            let items: Option<Vec<&RawValue>> = serde_json::from_str(raw.get())?;
            *self = Self::Array(items.into_iter().flatten().map(Self::Untouched).collect());
        }
        match self {
            Self::Array(items) => Ok(items),
            _ => Err(expected("an array")),
        }
    }

    /// A text field of an object that has not been opened.
    pub(super) fn text(&self, name: &str) -> Option<String> {
        self.field(name)?.as_str().map(str::to_owned)
    }

    pub(super) fn field(&self, name: &str) -> Option<Value> {
        let Self::Untouched(raw) = self else {
            return None;
        };
        let Fields(fields) = serde_json::from_str(raw.get()).ok()?;
        serde_json::from_str(fields.iter().rfind(|(key, _)| key == name)?.1.get()).ok()
    }

    fn object(&mut self) -> Result<&mut Vec<(String, Self)>> {
        if let Self::Untouched(raw) = self {
            let fields: Option<Fields<'_>> = serde_json::from_str(raw.get())?;
            let fields = fields.into_iter().flat_map(|Fields(fields)| fields);
            *self = Self::Object(
                fields
                    .map(|(key, raw)| (key, Self::Untouched(raw)))
                    .collect(),
            );
        }
        match self {
            Self::Object(fields) => Ok(fields),
            _ => Err(expected("an object")),
        }
    }
}

fn expected(what: &str) -> Error {
    serde::de::Error::custom(format_args!("expected {what}"))
}

impl Serialize for Json<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        match self {
            Self::Untouched(raw) => raw.serialize(serializer),
            Self::New(value) => value.serialize(serializer),
            Self::Object(fields) => serializer.collect_map(fields.iter().map(|(k, v)| (k, v))),
            Self::Array(items) => serializer.collect_seq(items),
        }
    }
}

/// An object's fields in their order.
struct Fields<'a>(Vec<(String, &'a RawValue)>);

impl<'de> Deserialize<'de> for Fields<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        deserializer.deserialize_map(Fields(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Fields<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> std::result::Result<Self, A::Error> {
        while let Some(field) = map.next_entry()? {
            self.0.push(field);
        }
        Ok(self)
    }
}
