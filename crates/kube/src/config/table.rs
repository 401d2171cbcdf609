//! Reads YAML tables key by key, and knows afterwards which keys nobody asked for.

use std::fmt;

use gpukit_model::problem::closest;
use gpukit_model::{Problem, Result, without_bom};
use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::Spanned;

#[derive(Debug)]
pub(super) enum Value {
    Null,
    Bool(bool),
    Number(i128),
    Text(String),
    List(Vec<Value>),
    Table(Vec<(Spanned<String>, Value)>),
}

impl Value {
    pub(super) fn parse(text: &str) -> Result<Self> {
        let text = without_bom(text);
        let options = serde_saphyr::options! { with_snippet: false };
        serde_saphyr::from_str_with_options(text, options).map_err(|error| {
            let cause = error.to_string().replace('\n', "; ");
            Problem::new(cause, "correct the YAML or JSON there")
        })
    }
}

/// A value and where it stands.
#[derive(Clone)]
pub(super) struct Entry<'a> {
    pub(super) value: &'a Value,
    path: String,
    line: u64,
}

impl<'a> Entry<'a> {
    pub(super) fn top(value: &'a Value) -> Self {
        Self {
            value,
            path: String::new(),
            line: 1,
        }
    }

    pub(super) fn blame(&self, problem: Problem) -> Problem {
        match self.path.as_str() {
            "" => problem.within(format!("line {}", self.line)),
            path => problem.within(format!("line {}: {path}", self.line)),
        }
    }

    pub(super) fn expected(&self, what: &str) -> Problem {
        let found = match self.value {
            Value::Null => "an empty value".to_owned(),
            Value::Bool(value) => value.to_string(),
            Value::Number(value) => value.to_string(),
            Value::Text(value) => format!("{:?}", value.chars().take(80).collect::<String>()),
            Value::List(_) => "this list".to_owned(),
            Value::Table(_) => "a table".to_owned(),
        };
        self.blame(Problem::new(
            format!("{found} is not allowed"),
            format!("give {what}"),
        ))
    }

    pub(super) fn switch(&self) -> Result<bool> {
        match self.value {
            Value::Bool(value) => Ok(*value),
            _ => Err(self.expected("true or false, without quotes")),
        }
    }

    pub(super) fn number(&self, least: u32) -> Result<u32> {
        match self.value {
            Value::Number(value) => u32::try_from(*value).ok().filter(|value| *value >= least),
            _ => None,
        }
        .ok_or_else(|| self.expected(&format!("a whole number from {least} up, without quotes")))
    }

    pub(super) fn text(&self) -> Result<&'a str> {
        match self.value {
            Value::Text(value) => Ok(value),
            _ => Err(self.expected("a string")),
        }
    }

    pub(super) fn parsed<T: std::str::FromStr<Err = Problem>>(&self) -> Result<T> {
        self.text()?.parse().map_err(|problem| self.blame(problem))
    }

    /// The items of a list. Any other value is a list of one.
    pub(super) fn items(&self) -> Vec<Self> {
        let item = |value| Self {
            value,
            ..self.clone()
        };
        match self.value {
            Value::List(items) => items.iter().map(item).collect(),
            _ => vec![self.clone()],
        }
    }

    /// Calls `read` for each key that has a value, spelt as in `keys`. Go's JSON reader, which
    /// these files were written for, ignores the case of keys.
    pub(super) fn each(
        &self,
        keys: &[&'static str],
        warnings: &mut Vec<String>,
        mut read: impl FnMut(&'static str, Entry<'a>, &mut Vec<String>) -> Result<()>,
    ) -> Result<()> {
        let entries = match self.value {
            Value::Table(entries) => entries.as_slice(),
            Value::Null => &[],
            _ => return Err(self.expected(&format!("a table with keys such as {}", keys[0]))),
        };
        for (name, value) in entries {
            let path = format!("{}.{}", self.path, name.value);
            let entry = Self {
                value,
                path: path.trim_start_matches('.').to_owned(),
                line: name.referenced.line(),
            };
            match keys
                .iter()
                .find(|key| key.eq_ignore_ascii_case(&name.value))
            {
                Some(_) if matches!(value, Value::Null) => {}
                Some(key) => read(key, entry, warnings)?,
                None => warnings.push(entry.unknown(&name.value, keys)),
            }
        }
        Ok(())
    }

    pub(super) fn remark(&self, what: &str) -> String {
        format!("line {}: {} {what}", self.line, self.path)
    }

    fn unknown(&self, name: &str, here: &[&'static str]) -> String {
        let elsewhere = || {
            super::file::TABLES.iter().find_map(|(table, keys)| {
                let key = closest(name, keys.iter().copied())?;
                Some(format!("{table}.{key}").trim_start_matches('.').to_owned())
            })
        };
        let meant = closest(name, here.iter().copied()).map(str::to_owned);
        match meant.or_else(elsewhere) {
            Some(key) => self.remark(&format!("is unknown and ignored; did you mean {key}?")),
            None => self.remark(&format!(
                "is unknown and ignored; the keys here are {}",
                here.join(", ")
            )),
        }
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnyValue)
    }
}

struct AnyValue;

impl<'de> Visitor<'de> for AnyValue {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(Value::Bool(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(Value::Number(value.into()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(Value::Number(value.into()))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(Value::Text(format!("{value:?}")))
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(Value::Text(value.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        let items = std::iter::from_fn(|| list.next_element().transpose());
        items.collect::<Result<_, _>>().map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut table: A) -> Result<Value, A::Error> {
        let entries = std::iter::from_fn(|| table.next_entry().transpose());
        entries.collect::<Result<_, _>>().map(Value::Table)
    }
}
