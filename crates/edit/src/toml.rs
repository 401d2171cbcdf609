//! Edits a TOML file that someone else owns.
//!
//! Each edit splices the text, so every byte that it does not concern stays as it was: comments,
//! order, quoting, a byte order mark and line ends. What is added is TOML 1.0.

mod outline;
#[cfg(test)]
mod tests;

use std::fmt::{self, Display};
use std::ops::Range;

use serde_json::Value;
use toml_edit::{Document, Item};

use self::outline::{Entry, Section};
use gpukit_model::{Problem, Result};

const BOM: &str = "\u{feff}";

/// A key is given as its parts, unquoted: `["plugins", "io.containerd.grpc.v1.cri"]`.
/// `to_string` gives the file's new text.
#[derive(Debug, Clone)]
pub struct Editor {
    bom: &'static str,
    newline: &'static str,
    ends_in_newline: bool,
    /// Without the mark, and with a line end after every line.
    text: String,
    values: Value,
    sections: Vec<Section>,
}

impl Editor {
    pub fn parse(text: &str) -> Result<Self> {
        let (bom, text) = text
            .strip_prefix(BOM)
            .map_or(("", text), |rest| (BOM, rest));
        let mut editor = Self {
            bom,
            newline: newline_of(text),
            ends_in_newline: text.is_empty() || text.ends_with('\n'),
            text: String::new(),
            values: Value::Null,
            sections: Vec::new(),
        };
        let end = if editor.ends_in_newline {
            ""
        } else {
            editor.newline
        };
        editor.load(format!("{text}{end}"))?;
        Ok(editor)
    }

    /// The whole file as a tree. Dates are given as strings.
    pub fn values(&self) -> &Value {
        &self.values
    }

    pub fn get(&self, key: &[&str]) -> Option<&Value> {
        key.iter()
            .try_fold(&self.values, |table, part| table.get(part))
    }

    /// The value as it is spelled after its `=`.
    pub fn spelling(&self, key: &[&str]) -> Option<&str> {
        self.entry(key).map(|entry| &self.text[entry.value.clone()])
    }

    /// The number of the line on which the value starts.
    pub fn line(&self, key: &[&str]) -> Option<usize> {
        let before = &self.text[..self.entry(key)?.value.start];
        Some(1 + before.matches('\n').count())
    }

    /// Whether the key has a header or an `=` of its own, rather than being implied by longer keys.
    pub fn declares(&self, key: &[&str]) -> bool {
        self.entry(key).is_some() || self.sections.iter().any(|section| section.key == key)
    }

    /// Gives `key` this value, unless it has it in whatever spelling. A new table goes at the end.
    pub fn set(&mut self, key: &[&str], value: &Value) -> Result<()> {
        if self.get(key) == Some(value) {
            return Ok(());
        }
        self.set_spelling(key, &spell(value))
    }

    /// Like [`Self::set`], for a value that is already TOML.
    pub fn set_spelling(&mut self, key: &[&str], value: &str) -> Result<()> {
        let (range, text) = match self.entry(key) {
            Some(entry) => (entry.value.clone(), value.to_owned()),
            None => self.insertion(key, value),
        };
        self.splice(range, &text).map_err(|_| {
            Problem::new(
                format!("cannot set {}: the file uses that key, or a part of it, for another kind of value", spell_key(key)),
                "correct or remove that key",
            )
        })
    }

    /// Adds `value` to the end of a list, which is made if there is none.
    pub fn push(&mut self, key: &[&str], value: &Value) -> Result<()> {
        let list = self.entry(key).zip(self.get(key).and_then(Value::as_array));
        let Some((entry, items)) = list else {
            return self.set(key, &Value::Array(vec![value.clone()]));
        };
        let comma = if items.is_empty() { "" } else { ", " };
        let end = entry.content_end;
        self.splice(end..end, &format!("{comma}{}", spell(value)))
    }

    /// Removes a value, or a table with all that is in it. Lines that hold only a comment stay.
    pub fn remove(&mut self, key: &[&str]) -> Result<()> {
        loop {
            let entry = self.entries().find(|entry| starts_with(&entry.key, key));
            let header = || {
                let mut tables = self.sections.iter().skip(1).rev();
                let section = tables.find(|section| starts_with(&section.key, key))?;
                Some(self.with_blank_line_before(&section.header))
            };
            // The values of a list of tables are no entries, and go with their header.
            let listed = self
                .sections
                .iter()
                .filter(|section| section.listed && starts_with(&section.key, key));
            let listed = listed.flat_map(|section| &section.entries).next();
            match entry
                .or(listed)
                .map(|entry| entry.extent.clone())
                .or_else(header)
            {
                Some(range) => self.splice(range, "")?,
                None => return Ok(()),
            }
        }
    }

    /// Removes the header of a table that has no values of its own, or an empty inline table.
    pub fn prune(&mut self, key: &[&str]) -> Result<()> {
        let mut tables = self.sections.iter().skip(1);
        match tables.find(|section| section.key == key && !section.listed) {
            Some(section) if section.entries.is_empty() => {
                self.splice(self.with_blank_line_before(&section.header), "")
            }
            None if self
                .get(key)
                .and_then(Value::as_object)
                .is_some_and(|table| table.is_empty()) =>
            {
                self.remove(key)
            }
            _ => Ok(()),
        }
    }

    fn load(&mut self, text: String) -> Result<()> {
        let document = Document::parse(text.as_str()).map_err(|error| {
            let start = error
                .span()
                .map_or(0, |span| span.start)
                .min(text.len().saturating_sub(1));
            let line = 1 + text
                .bytes()
                .take(start)
                .filter(|byte| *byte == b'\n')
                .count();
            Problem::new(
                format!(
                    "line {line} is not valid TOML: {}",
                    error.message().replace('\n', "; ")
                ),
                format!("correct line {line}"),
            )
        })?;
        self.values = tree(document.as_item());
        self.sections = outline::read(&text);
        self.text = text;
        Ok(())
    }

    /// Changes nothing if the result would not parse.
    fn splice(&mut self, range: Range<usize>, with: &str) -> Result<()> {
        let mut text = self.text.clone();
        text.replace_range(range, with);
        self.load(text)
    }

    fn tables(&self) -> impl Iterator<Item = &Section> {
        self.sections.iter().filter(|section| !section.listed)
    }

    /// Every `key = value`, outer ones before those inside them.
    fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.tables()
            .flat_map(|section| &section.entries)
            .flat_map(Entry::with_members)
    }

    fn entry(&self, key: &[&str]) -> Option<&Entry> {
        self.entries().find(|entry| entry.key == key)
    }

    /// TOML lets a table be defined once, so a new key must join the form that its table has.
    fn insertion(&self, key: &[&str], value: &str) -> (Range<usize>, String) {
        let newline = self.newline;
        let table = &key[..key.len().saturating_sub(1)];
        let inline = self
            .entries()
            .filter(|entry| entry.inline && shared(&entry.key, table) == entry.key.len());
        if let Some(inline) = inline.last() {
            return inline_insertion(inline, key, value);
        }
        let holds_table = |section: &&Section| {
            let dotted = || {
                section
                    .entries
                    .iter()
                    .any(|entry| starts_with(&entry.key, table))
            };
            section.key == table || (section.key.len() < table.len() && dotted())
        };
        let Some(section) = self.tables().find(holds_table) else {
            let gap = if self.text.is_empty() { "" } else { newline };
            let (header, name) = (spell_key(table), spell_key(&key[table.len()..]));
            let end = self.text.len();
            return (
                end..end,
                format!("{gap}[{header}]{newline}{name} = {value}{newline}"),
            );
        };
        let (at, model) = match section.entries.last() {
            Some(entry) => (entry.extent.end, &entry.extent),
            None if section.key.is_empty() => (self.preamble_end(), &section.header),
            None => (section.header.end, &section.header),
        };
        let model = &self.text[model.clone()];
        let indent = &model[..model.len() - model.trim_start_matches([' ', '\t']).len()];
        let name = spell_key(&key[section.key.len()..]);
        (at..at, format!("{indent}{name} = {value}{newline}"))
    }

    /// The end of the comment that opens the file, unless it belongs to the first header.
    fn preamble_end(&self) -> usize {
        let lines = self.text.split_inclusive('\n');
        let end = lines
            .take_while(|line| line.trim_start().starts_with('#'))
            .map(str::len)
            .sum();
        let above_header = self
            .sections
            .get(1)
            .is_some_and(|first| first.header.start == end);
        if above_header { 0 } else { end }
    }

    fn with_blank_line_before(&self, line: &Range<usize>) -> Range<usize> {
        let before = self.text[..line.start].strip_suffix(self.newline);
        let before = before.filter(|text| text.is_empty() || text.ends_with('\n'));
        before.map_or(line.start, str::len)..line.end
    }
}

impl Display for Editor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bare = self
            .text
            .strip_suffix(self.newline)
            .filter(|_| !self.ends_in_newline);
        write!(f, "{}{}", self.bom, bare.unwrap_or(&self.text))
    }
}

/// The line end that `text` uses, judged by its first line.
pub fn newline_of(text: &str) -> &'static str {
    match text.split_once('\n') {
        Some((first, _)) if first.ends_with('\r') => "\r\n",
        _ => "\n",
    }
}

/// A dotted key, quoted where it must be.
pub fn spell_key(key: &[&str]) -> String {
    let bare = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    let part = |part: &&str| match !part.is_empty() && part.chars().all(bare) {
        true => (*part).to_owned(),
        false => spell(&Value::from(*part)),
    };
    key.iter().map(part).collect::<Vec<_>>().join(".")
}

/// A value on one line. TOML has no null, so that becomes an empty string.
pub fn spell(value: &Value) -> String {
    match value {
        Value::Null => spell(&Value::from("")),
        // JSON's escapes are all TOML 1.0, but JSON leaves DEL as it is.
        Value::String(_) => value.to_string().replace('\x7f', "\\u007f"),
        Value::Array(items) => format!(
            "[{}]",
            items.iter().map(spell).collect::<Vec<_>>().join(", ")
        ),
        Value::Object(table) if table.is_empty() => "{}".to_owned(),
        Value::Object(table) => {
            let pair =
                |(name, value): (&String, _)| format!("{} = {}", spell_key(&[name]), spell(value));
            format!(
                "{{ {} }}",
                table.iter().map(pair).collect::<Vec<_>>().join(", ")
            )
        }
        Value::Bool(_) | Value::Number(_) => value.to_string(),
    }
}

fn inline_insertion(table: &Entry, key: &[&str], value: &str) -> (Range<usize>, String) {
    // Only what dotted neighbours have defined is spelled dotted: old parsers know nesting best.
    let defined = table
        .members
        .iter()
        .map(|member| shared(&member.key, key))
        .max();
    let split = (defined.unwrap_or(table.key.len()) + 1).min(key.len());
    let nest = |inner, part: &&str| format!("{{ {} = {inner} }}", spell_key(&[part]));
    let value = key[split..].iter().rev().fold(value.to_owned(), nest);
    let comma = if table.members.is_empty() { "" } else { ", " };
    let name = spell_key(&key[table.key.len()..split]);
    (
        table.content_end..table.content_end,
        format!("{comma}{name} = {value}"),
    )
}

fn shared(one: &[String], other: &[&str]) -> usize {
    one.iter().zip(other).take_while(|(a, b)| a == *b).count()
}

fn starts_with(key: &[String], prefix: &[&str]) -> bool {
    shared(key, prefix) == prefix.len()
}

fn tree(item: &Item) -> Value {
    use toml_edit::Value as Toml;
    if let Some(table) = item.as_table_like() {
        return table
            .iter()
            .map(|(name, item)| (name, tree(item)))
            .collect();
    }
    match item {
        Item::ArrayOfTables(tables) => tables
            .iter()
            .map(|table| tree(&Item::Table(table.clone())))
            .collect(),
        Item::Value(Toml::Array(items)) => items
            .iter()
            .map(|item| tree(&Item::Value(item.clone())))
            .collect(),
        Item::Value(Toml::String(text)) => text.value().as_str().into(),
        Item::Value(Toml::Integer(number)) => (*number.value()).into(),
        Item::Value(Toml::Float(number)) => (*number.value()).into(),
        Item::Value(Toml::Boolean(flag)) => (*flag.value()).into(),
        Item::Value(Toml::Datetime(time)) => time.value().to_string().into(),
        _ => Value::Null,
    }
}
