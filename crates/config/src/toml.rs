//! Reads config.toml, with errors that name the line.

#[cfg(test)]
mod tests;

use gpukit_model::problem::closest;
use gpukit_model::{ErrorKind, Problem, Result};
use serde_json::Value;
use toml_edit::{Document, Item, TableLike};

use crate::keys::{self, Config};
use crate::schema::{File, Key, KeyValues, Kind, leaf};

/// A key that gpukit ignores, as NVIDIA's tools do.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct UnknownKey {
    pub name: String,
    pub line: usize,
    /// The key that it seems to misspell or misplace.
    pub suggestion: Option<&'static str>,
}

impl Config {
    /// Errors name the line. The caller adds the file.
    pub fn parse(text: &str) -> Result<Self> {
        Ok(Self::new(&values(text)?))
    }

    /// What can still be read from a config that [`Config::parse`] refuses, with defaults for the
    /// rest. That is enough to find the low-level runtime, and must never grant a GPU.
    pub fn salvage(text: &str) -> Self {
        Self::new(&valid_values(text))
    }

    pub fn unknown_keys(text: &str) -> Vec<UnknownKey> {
        let mut found = Vec::new();
        if let Ok(reader) = Reader::new(text) {
            reader.collect_unknown(reader.document.as_item(), "", &mut found);
        }
        found
    }
}

/// The keys that `text` sets to other values than their defaults.
pub fn chosen(text: &str) -> Result<KeyValues> {
    let mut values = values(text)?;
    values.retain(|name, value| is_chosen(name, value));
    Ok(values)
}

pub(crate) fn is_chosen(name: &str, value: &Value) -> bool {
    match keys::find(File::Toml, name) {
        // For this key, `true` is not the same as leaving it out.
        Some(key) if key == keys::ACCEPT_UNPRIVILEGED_ENV => true,
        // This key has no effect, and may hold secrets.
        Some(key) if key == keys::CLI_ENVIRONMENT => false,
        key => key.is_some_and(|key| *value != key.kind.default_value()),
    }
}

/// Every known key that `text` sets.
pub(crate) fn values(text: &str) -> Result<KeyValues> {
    let (reader, mut values) = (Reader::new(text)?, KeyValues::new());
    for key in keys::of(File::Toml) {
        reader.check_spellings(key)?;
        values.extend(reader.entry(key)?);
    }
    Ok(values)
}

/// Like [`values`], but leaves out what is wrong.
pub(crate) fn valid_values(text: &str) -> KeyValues {
    let Ok(reader) = Reader::new(text) else {
        return KeyValues::new();
    };
    let entries = keys::of(File::Toml).filter_map(|key| reader.entry(key).ok()?);
    entries.collect()
}

/// Whether nothing is left of a file's text, as after a truncation or a power cut.
pub fn is_blank(text: &str) -> bool {
    (text.chars()).all(|c| c.is_whitespace() || matches!(c, '\0' | '\u{feff}'))
}

/// NVIDIA's reader, go-toml 1, looks for each part of a key as written and then in upper case.
pub fn spellings(part: &str) -> [String; 2] {
    [part.to_owned(), part.to_uppercase()]
}

/// The key that `name` misspells, or else the one that it names under a wrong table.
pub fn suggest(name: &str) -> Option<&'static str> {
    let names = keys::of(File::Toml).map(|key| key.name);
    let meant = closest(leaf(name), names.clone().map(leaf))?;
    let candidates = names.filter(|known| leaf(known) == meant);
    candidates.min_by_key(|known| strsim::osa_distance(name, known))
}

struct Reader<'a> {
    document: Document<&'a str>,
}

impl<'a> Reader<'a> {
    fn new(text: &'a str) -> Result<Self> {
        let document = Document::parse(text).map_err(|error| {
            let line = line_at(text, error.span().map_or(0, |span| span.start));
            let cause = match text.lines().nth(line - 1) {
                Some(line) if line.contains('\0') => {
                    "it holds NUL bytes, as a power cut during a write leaves them".to_owned()
                }
                _ => error.message().trim().replace('\n', "; "),
            };
            invalid(line, &cause, "correct that line, or restore the file")
        })?;
        Ok(Self { document })
    }

    /// The key's name and its checked value, if it is set.
    fn entry(&self, key: Key) -> Result<Option<(String, Value)>> {
        let Some(item) = self.find(key)? else {
            return Ok(None);
        };
        let value = to_value(item.as_value());
        // A stray byte in a comment does no harm, but here it would turn one path into another.
        if value.to_string().contains(char::REPLACEMENT_CHARACTER) {
            let cause = format!("the value of `{}` is not UTF-8", key.name);
            return Err(invalid(
                self.line(item),
                &cause,
                "correct it, or restore the file",
            ));
        }
        let Err(expected) = key.check(&value) else {
            return Ok(Some((key.name.to_owned(), value)));
        };
        let expected = match key.kind {
            kind if kind.admits(&value) => expected,
            Kind::Flag(_) => expected + ", without quotes",
            Kind::Text(_) | Kind::Path(_) => expected + " in quotes",
            Kind::Choice(words) => format!("one of \"{}\"", words.join("\", \"")),
            _ => expected,
        };
        Err(self.wrong(key.name, item, &expected))
    }

    fn find(&self, key: Key) -> Result<Option<&Item>> {
        let (mut item, mut parent) = (self.document.as_item(), "");
        for part in key.name.split('.') {
            let table =
                (item.as_table_like()).ok_or_else(|| self.wrong(parent, item, "a table"))?;
            let Some(inner) = spellings(part).iter().find_map(|name| table.get(name)) else {
                return Ok(None);
            };
            (item, parent) = (inner, part);
        }
        Ok(Some(item))
    }

    /// Refuses a key that is written in both lower and upper case, with different values.
    fn check_spellings(&self, key: Key) -> Result<()> {
        let mut items = vec![self.document.as_item()];
        for part in key.name.split('.') {
            let tables = items.iter().filter_map(|item| item.as_table_like());
            let members = tables.flat_map(|table| spellings(part).map(|part| table.get(&part)));
            items = members.flatten().collect();
        }
        let value = |item: &Item| to_value(item.as_value());
        let in_force = self.find(key)?.map(value);
        let Some(other) = items.iter().find(|item| Some(value(item)) != in_force) else {
            return Ok(());
        };
        let cause = format!(
            "`{}` or its table is written in both lower and upper case, and the two disagree",
            key.name
        );
        let remedy = "keep only the one in lower case";
        Err(invalid(self.line(other), &cause, remedy))
    }

    fn collect_unknown(&self, table: &Item, prefix: &str, found: &mut Vec<UnknownKey>) {
        for (leaf, item) in table.as_table_like().into_iter().flat_map(TableLike::iter) {
            let name = format!("{prefix}{leaf}");
            if item.is_table_like() {
                self.collect_unknown(item, &format!("{name}."), found);
            } else if !is_known(&name) {
                found.push(UnknownKey {
                    line: self.line(item),
                    suggestion: suggest(&name.to_lowercase()),
                    name,
                });
            }
        }
    }

    fn wrong(&self, name: &str, item: &Item, expected: &str) -> Problem {
        let written = (item.as_value()).and_then(|value| self.document.raw().get(value.span()?));
        let found = written.filter(|text| text.len() < 80 && !text.contains('\n'));
        let found = found.map_or_else(|| format!("this {}", item.type_name()), str::to_owned);
        let cause = format!("`{name}` cannot be {found}");
        invalid(self.line(item), &cause, &format!("make it {expected}"))
    }

    fn line(&self, item: &Item) -> usize {
        let start = item.span().map_or(0, |span| span.start);
        line_at(self.document.raw(), start)
    }
}

fn invalid(line: usize, cause: &str, remedy: &str) -> Problem {
    Problem::new(format!("line {line}: {cause}"), remedy).with_kind(ErrorKind::InvalidInput)
}

fn is_known(name: &str) -> bool {
    let lower = name.to_lowercase();
    let mut parts = name.split('.').zip(lower.split('.'));
    keys::find(File::Toml, &lower).is_some()
        && parts.all(|(written, part)| spellings(part).iter().any(|known| known == written))
}

fn line_at(text: &str, offset: usize) -> usize {
    let before = text.bytes().take(offset);
    1 + before.filter(|byte| *byte == b'\n').count()
}

/// Null for the types that no key has.
fn to_value(value: Option<&toml_edit::Value>) -> Value {
    use toml_edit::Value::{Array, Boolean, Integer, String};
    match value {
        Some(Boolean(flag)) => (*flag.value()).into(),
        Some(Integer(number)) => (*number.value()).into(),
        Some(String(text)) => text.value().as_str().into(),
        Some(Array(items)) => items.iter().map(Some).map(to_value).collect(),
        _ => Value::Null,
    }
}
