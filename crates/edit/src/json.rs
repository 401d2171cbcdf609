//! Edits a JSON object by splicing its text, so that untouched bytes stay.

use std::fmt::{self, Display};
use std::ops::Range;

use gpukit_model::{ErrorKind, Problem, Result, without_bom};
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::document::{Document, at, is_hollow};
use crate::toml::newline_of;

const SPACE: [char; 4] = [' ', '\t', '\r', '\n'];
const USUAL_INDENT: &str = "    ";

pub struct Editor {
    text: String,
    values: Value,
}

struct Member {
    name: String,
    /// Where its name starts.
    start: usize,
    value: Range<usize>,
}

impl Editor {
    fn root(&self) -> Range<usize> {
        let start = self.text.len() - without_bom(&self.text).trim_start_matches(SPACE).len();
        start..self.text.trim_end_matches(SPACE).len()
    }

    /// In the order of the text, with repeated names. Empty if `object` is not an object.
    fn members(&self, object: &Range<usize>) -> Vec<Member> {
        let mut members = Vec::new();
        let mut position = object.start + 1;
        while self.text[object.clone()].starts_with('{') {
            let Some(name) = self.next_value(position, ',') else {
                break;
            };
            let Some(value) = self.next_value(name.end, ':') else {
                break;
            };
            position = value.end;
            let text = serde_json::from_str(&self.text[name.clone()]).unwrap_or_default();
            members.push(Member {
                name: text,
                start: name.start,
                value,
            });
        }
        members
    }

    fn next_value(&self, from: usize, separator: char) -> Option<Range<usize>> {
        let rest = self.text[from..].trim_start_matches(|c| c == separator || SPACE.contains(&c));
        let value: &RawValue = serde_json::Deserializer::from_str(rest)
            .into_iter()
            .next()?
            .ok()?;
        let start = self.text.len() - rest.len();
        Some(start..start + value.get().len())
    }

    /// If a name is repeated, the last one counts, as it does in Go.
    fn find(&self, key: &[&str]) -> Option<Range<usize>> {
        key.iter().try_fold(self.root(), |object, name| {
            Some(
                self.members(&object)
                    .into_iter()
                    .rfind(|member| member.name == *name)?
                    .value,
            )
        })
    }

    fn splice(&mut self, range: Range<usize>, with: &str) -> Result<()> {
        let mut text = self.text.clone();
        text.replace_range(range, with);
        *self = Self::parse(&text)?;
        Ok(())
    }

    fn space_before(&self, position: usize) -> &str {
        &self.text[self.text[..position].trim_end_matches(SPACE).len()..position]
    }

    /// `value` in the file's own layout, for a place at `depth`.
    fn spell(&self, value: &Value, depth: usize) -> String {
        let first = self.members(&self.root()).into_iter().next();
        let indent = match first.map(|member| self.space_before(member.start).rsplit_once('\n')) {
            Some(Some((_, indent))) => indent,
            Some(None) => return value.to_string(),
            None => USUAL_INDENT,
        };
        let mut text = Vec::new();
        let layout = serde_json::ser::PrettyFormatter::with_indent(indent.as_bytes());
        // Writing a value to memory cannot fail.
        let _ = value.serialize(&mut serde_json::Serializer::with_formatter(
            &mut text, layout,
        ));
        let line_start = format!("{}{}", newline_of(&self.text), indent.repeat(depth));
        String::from_utf8_lossy(&text).replace('\n', &line_start)
    }
}

impl Document for Editor {
    fn parse(text: &str) -> Result<Self> {
        let mut text = text.to_owned();
        if without_bom(&text).trim_matches(SPACE).is_empty() {
            text = "{}\n".to_owned();
        }
        let values: Value = serde_json::from_str(without_bom(&text)).map_err(|error| {
            let (line, message) = (error.line(), error.to_string());
            let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
            Problem::new(
                format!("line {line} is not valid JSON: {cause}"),
                format!("correct line {line}; JSON allows neither comments nor a comma after the last item"),
            )
            .with_kind(ErrorKind::InvalidInput)
        })?;
        if !values.is_object() {
            return Err(
                Problem::new("it is not a JSON object", "enclose the settings in { and }")
                    .with_kind(ErrorKind::InvalidInput),
            );
        }
        Ok(Self { text, values })
    }

    fn values(&self) -> &Value {
        &self.values
    }

    fn spelling(&self, key: &[&str]) -> Option<&str> {
        self.find(key).map(|range| &self.text[range])
    }

    fn declares(&self, key: &[&str]) -> bool {
        at(&self.values, key).is_some()
    }

    fn set(&mut self, key: &[&str], value: &Value) -> Result<()> {
        if at(&self.values, key) == Some(value) {
            return Ok(());
        }
        let (Some((name, table)), None) = (key.split_last(), self.find(key)) else {
            return self.set_spelling(key, &self.spell(value, key.len()));
        };
        let Some(object) = self
            .find(table)
            .filter(|_| !at(&self.values, table).is_some_and(is_hollow))
        else {
            return self.set(table, &json!({ *name: value }));
        };
        let Some(last) = self.members(&object).pop() else {
            let cause = format!("\"{}\" is not a JSON object", table.join("."));
            return Err(Problem::new(cause, "correct or remove that key")
                .with_kind(ErrorKind::InvalidInput));
        };
        let space = self.space_before(last.start);
        let value = if space.contains('\n') {
            self.spell(value, key.len())
        } else {
            value.to_string()
        };
        self.splice(
            last.value.end..last.value.end,
            &format!(",{space}{}: {value}", json!(name)),
        )
    }

    /// Does nothing if the key is absent.
    fn set_spelling(&mut self, key: &[&str], value: &str) -> Result<()> {
        self.find(key)
            .map_or(Ok(()), |range| self.splice(range, value))
    }

    fn remove(&mut self, key: &[&str]) -> Result<()> {
        let Some((name, table)) = key.split_last() else {
            return Ok(());
        };
        while let Some(object) = self.find(table) {
            let members = self.members(&object);
            let range = match members.iter().position(|member| member.name == *name) {
                None => break,
                Some(0) if members.len() == 1 => object.start + 1..object.end - 1,
                Some(0) => members[0].start..members[1].start,
                Some(index) => members[index - 1].value.end..members[index].value.end,
            };
            self.splice(range, "")?;
        }
        Ok(())
    }

    fn prune(&mut self, key: &[&str]) -> Result<()> {
        match at(&self.values, key) {
            Some(value) if is_hollow(value) => self.remove(key),
            _ => Ok(()),
        }
    }
}

impl Display for Editor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}
