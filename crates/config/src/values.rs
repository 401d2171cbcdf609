//! Reads typed values out of the TOML text, with errors that name the line.

use toml_edit::{Document, Item, TableLike};

use super::file::{KeyValues, spellings};
use super::keys::{self, KEYS, Key, Kind, MAX_SECONDS};
use gpukit_edit::toml::tree;
use gpukit_model::problem::closest;
use gpukit_model::{Problem, Result, without_bom};

pub(super) struct Values<'a> {
    text: &'a str,
    top: Item,
}

/// A key that gpukit ignores, as NVIDIA's tools do.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct UnknownKey {
    pub name: String,
    pub line: usize,
    /// The key that it seems to misspell or misplace.
    pub suggestion: Option<&'static str>,
}

impl<'a> Values<'a> {
    pub(super) fn empty() -> Self {
        Self {
            text: "",
            top: toml_edit::table(),
        }
    }

    pub(super) fn parse(text: &'a str) -> Result<Self> {
        let text = without_bom(text);
        match Document::parse(text) {
            Ok(document) => Ok(Self {
                text,
                top: document.into_item(),
            }),
            Err(error) => {
                let line = line_at(text, error.span().map_or(0, |span| span.start));
                let zeroed = text
                    .lines()
                    .nth(line - 1)
                    .is_some_and(|line| line.contains('\0'));
                let cause = if zeroed {
                    "it holds NUL bytes, as a power cut during a write leaves them"
                } else {
                    error.message().trim()
                };
                let cause = format!("line {line}: {}", cause.replace('\n', "; "));
                Err(Problem::new(
                    cause,
                    "correct that line, or restore the file",
                ))
            }
        }
    }

    /// Checks the type of one key. The getters give the default for a key that fails this.
    pub(super) fn check(&self, key: Key) -> Result<()> {
        self.check_spellings(key)?;
        let Some(item) = self.find(key)? else {
            return Ok(());
        };
        let (valid, expected) = match key.kind {
            Kind::Flag(_) => (item.is_bool(), "true or false, without quotes".to_owned()),
            Kind::Text(_) => (item.is_str(), "text in quotes".to_owned()),
            Kind::Path => (
                item.as_str()
                    .is_some_and(|path| path.is_empty() || path.starts_with('/')),
                "an absolute path in quotes".to_owned(),
            ),
            Kind::Choice(words) => (
                item.as_str().is_some_and(|word| words.contains(&word)),
                format!("one of \"{}\"", words.join("\", \"")),
            ),
            Kind::List(_) => (
                strings(item).is_some(),
                "a list such as [\"a\", \"b\"]".to_owned(),
            ),
            Kind::Seconds(_) => (
                seconds(item).is_some(),
                format!("a whole number from 1 to {MAX_SECONDS}"),
            ),
        };
        if valid {
            Ok(())
        } else {
            Err(self.wrong(key.name, item, &expected))
        }
    }

    /// Refuses a key that is written a second time, in another case, to another effect.
    fn check_spellings(&self, key: Key) -> Result<()> {
        let mut items = vec![&self.top];
        for part in key.name.split('.') {
            let tables = items.iter().filter_map(|item| item.as_table_like());
            let members = tables.flat_map(|table| spellings(part).map(|part| table.get(&part)));
            items = members.flatten().collect();
        }
        let in_force = self.get(key).map(tree);
        match items.iter().find(|item| Some(tree(item)) != in_force) {
            Some(item) => Err(Problem::new(
                format!(
                    "line {}: `{}` or its table is written in both lower and upper case, and the \
                     two disagree",
                    self.line(item),
                    key.name
                ),
                "keep only the one in lower case",
            )),
            None => Ok(()),
        }
    }

    /// The keys that differ from their defaults. `environment` has no effect, and may hold secrets.
    pub(super) fn chosen(&self) -> KeyValues {
        let chosen = |key: &Key| {
            let value = tree(self.get(*key)?);
            // For this one key, `true` is not the same as leaving it out.
            (*key == keys::ACCEPT_UNPRIVILEGED_ENV || value != key.kind.default_value())
                .then(|| (key.name.to_owned(), value))
        };
        let keys = KEYS.iter().filter(|key| **key != keys::CLI_ENVIRONMENT);
        keys.filter_map(chosen).collect()
    }

    /// Refuses the value of a key that is set.
    pub(super) fn refuse(&self, key: Key, expected: &str) -> Problem {
        self.wrong(key.name, self.get(key).unwrap_or(&Item::None), expected)
    }

    pub(super) fn flag_if_set(&self, key: Key) -> Option<bool> {
        self.get(key).and_then(Item::as_bool)
    }

    pub(super) fn flag(&self, key: Key) -> bool {
        self.flag_if_set(key)
            .unwrap_or(key.kind == Kind::Flag(true))
    }

    pub(super) fn text(&self, key: Key) -> &str {
        self.get(key)
            .and_then(Item::as_str)
            .unwrap_or(match key.kind {
                Kind::Text(default) | Kind::Choice(&[default, ..]) => default,
                _ => "",
            })
    }

    pub(super) fn list(&self, key: Key) -> Vec<String> {
        self.get(key)
            .and_then(strings)
            .unwrap_or_else(|| match key.kind {
                Kind::List(default) => default.iter().map(|&text| text.to_owned()).collect(),
                _ => Vec::new(),
            })
    }

    pub(super) fn seconds(&self, key: Key) -> u32 {
        self.get(key).and_then(seconds).unwrap_or(match key.kind {
            Kind::Seconds(default) => default,
            _ => 0,
        })
    }

    pub(super) fn unknown_keys(&self) -> Vec<UnknownKey> {
        let mut found = Vec::new();
        self.collect_unknown(&self.top, "", &mut found);
        found
    }

    fn collect_unknown(&self, table: &Item, prefix: &str, found: &mut Vec<UnknownKey>) {
        for (leaf, item) in table.as_table_like().into_iter().flat_map(TableLike::iter) {
            let name = format!("{prefix}{leaf}");
            if item.is_table_like() {
                self.collect_unknown(item, &format!("{name}."), found);
            } else if !is_known(&name) {
                let (line, suggestion) = (self.line(item), suggest(&name.to_lowercase()));
                found.push(UnknownKey {
                    name,
                    line,
                    suggestion,
                });
            }
        }
    }

    fn get(&self, key: Key) -> Option<&Item> {
        self.find(key).ok().flatten()
    }

    fn find(&self, key: Key) -> Result<Option<&Item>> {
        let mut item = &self.top;
        let mut parent = "";
        for name in key.name.split('.') {
            let table = item
                .as_table_like()
                .ok_or_else(|| self.wrong(parent, item, "a table"))?;
            let Some(inner) = spellings(name).iter().find_map(|name| table.get(name)) else {
                return Ok(None);
            };
            (item, parent) = (inner, name);
        }
        Ok(Some(item))
    }

    fn wrong(&self, name: &str, item: &Item, expected: &str) -> Problem {
        let written = item
            .as_value()
            .and_then(|value| self.text.get(value.span()?));
        let found = written.filter(|text| text.len() < 80 && !text.contains('\n'));
        let found = found.map_or_else(|| format!("this {}", item.type_name()), str::to_owned);
        let cause = format!("line {}: `{name}` cannot be {found}", self.line(item));
        Problem::new(cause, format!("make it {expected}"))
    }

    fn line(&self, item: &Item) -> usize {
        line_at(self.text, item.span().map_or(0, |span| span.start))
    }
}

fn is_known(name: &str) -> bool {
    let lower = name.to_lowercase();
    let mut parts = name.split('.').zip(lower.split('.'));
    KEYS.iter().any(|key| key.name == lower)
        && parts.all(|(written, part)| spellings(part).iter().any(|known| known == written))
}

/// The key that `name` misspells, or else the one that it names under a wrong table.
pub fn suggest(name: &str) -> Option<&'static str> {
    let leaf = |name: &'static str| name.rsplit('.').next().unwrap_or(name);
    let names = || KEYS.iter().map(|key| key.name);
    let written_leaf = name.rsplit('.').next().unwrap_or(name);
    let right_leaf = closest(written_leaf, names().map(leaf))?;
    let candidates = names().filter(|known| leaf(known) == right_leaf);
    candidates.min_by_key(|known| strsim::osa_distance(name, known))
}

fn line_at(text: &str, offset: usize) -> usize {
    1 + text
        .bytes()
        .take(offset)
        .filter(|byte| *byte == b'\n')
        .count()
}

fn strings(item: &Item) -> Option<Vec<String>> {
    item.as_array()?
        .iter()
        .map(|value| value.as_str().map(str::to_owned))
        .collect()
}

fn seconds(item: &Item) -> Option<u32> {
    let seconds = u32::try_from(item.as_integer()?).ok()?;
    (1..=MAX_SECONDS).contains(&seconds).then_some(seconds)
}
