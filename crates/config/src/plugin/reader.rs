//! Checks a parsed document against the table of keys.

use std::path::Path;

use gpukit_model::problem::closest;
use gpukit_model::{ErrorKind, Problem, Result};
use serde_json::{Value, json};

use super::SHARINGS;
use super::yaml::{Lines, child};
use crate::keys;
use crate::schema::{File, Key, KeyValues, Kind, leaf};
use crate::types::not_allowed;

/// Also returns warnings. `file` is only for messages.
pub(super) fn read(top: &Value, file: &Path, lines: &Lines) -> Result<(KeyValues, Vec<String>)> {
    let mut reader = Reader {
        file,
        lines,
        warnings: Vec::new(),
    };
    let values = reader.table(top, "", "")?;
    Ok((values, reader.warnings))
}

/// In its methods, `path` is a value's place as the file spells it.
struct Reader<'a> {
    file: &'a Path,
    lines: &'a Lines,
    warnings: Vec<String>,
}

impl Reader<'_> {
    /// `name` is the table's in the schema.
    fn table(&mut self, table: &Value, name: &str, path: &str) -> Result<KeyValues> {
        let members = members(name);
        if !table.is_object() && !table.is_null() {
            let expected = format!("a table with keys such as {}", members[0]);
            return Err(self.error(path, not_allowed(table, expected)));
        }
        let mut values = KeyValues::new();
        for (written, value) in table.as_object().into_iter().flatten() {
            let path = child(path, written);
            // Go's JSON reader, which these files were written for, ignores the case of keys.
            let is_meant = |member: &&&str| member.eq_ignore_ascii_case(written);
            let Some(member) = members.iter().find(is_meant) else {
                let hint = hint(written, &members);
                self.warn(&path, &format!("is unknown and ignored; {hint}"));
                continue;
            };
            let name = child(name, member);
            match keys::find(File::Plugin, &name) {
                _ if value.is_null() => {}
                Some(key) => _ = values.insert(name, self.value(key, value, &path)?),
                None => values.extend(self.table(value, &name, &path)?),
            }
        }
        let has_shares = (values.get(&child(name, "resources"))).is_some_and(|it| *it != json!([]));
        // NVIDIA's programs write an empty `mps` into the configs that they print.
        let is_sharing = SHARINGS.iter().any(|(_, sharing)| name == *sharing);
        if is_sharing && !has_shares && (name, table) != (SHARINGS[0].1, &json!({})) {
            self.warn(path, "has no resources, so nothing is shared");
        }
        Ok(values)
    }

    fn value(&mut self, key: Key, value: &Value, path: &str) -> Result<Value> {
        if key == keys::RESOURCES {
            let advice = "is ignored; to name shared devices, use rename under sharing.timeSlicing";
            self.warn(path, advice);
        }
        let value = match (key.kind.of_items(), value) {
            (None, _) => value.clone(),
            (Some(kind), Value::Array(items)) => (items.iter().enumerate())
                .map(|(index, item)| self.item(key, kind, item, &child(path, index)))
                .collect::<Result<_>>()?,
            // A single value stands for a list of one.
            (Some(kind), item) => json!([self.item(key, kind, item, path)?]),
        };
        let Err(mut expected) = key.check(&value) else {
            return Ok(value);
        };
        if value.is_string() && matches!(key.kind, Kind::Flag(_) | Kind::Integer { .. }) {
            expected += ", without quotes";
        }
        Err(self.error(path, not_allowed(&value, expected)))
    }

    fn item(&mut self, list: Key, kind: Kind, item: &Value, path: &str) -> Result<Value> {
        if list.kind != Kind::Tables {
            let refusal = || self.error(path, not_allowed(item, kind));
            return kind.admits(item).then(|| item.clone()).ok_or_else(refusal);
        }
        let earlier = self.warnings.len();
        let values = self.table(item, &format!("{}[]", list.name), path)?;
        let required = ["name", "replicas"].map(|key| format!("{}[].{key}", list.name));
        let Some(missing) = required.iter().find(|name| !values.contains_key(*name)) else {
            return Ok(json!(values));
        };
        // The missing key may have been misspelt.
        let hints = self.warnings[earlier..].iter();
        let hints: String = hints.map(|hint| format!(" ({hint})")).collect();
        let cause = format!("an item has no {}{hints}", leaf(missing));
        let remedy = "write each item like {name: nvidia.com/gpu, replicas: 4}";
        let problem = Problem::new(cause, remedy).with_kind(ErrorKind::InvalidInput);
        Err(self.error(path, problem))
    }

    fn warn(&mut self, path: &str, remark: &str) {
        self.warnings.push(format!("{} {remark}", self.place(path)));
    }

    fn error(&self, path: &str, problem: Problem) -> Problem {
        problem.within(self.place(path))
    }

    /// As in `plugin.yaml: line 2: flags.migStrategy`.
    fn place(&self, path: &str) -> String {
        let parts = [
            Some(self.file.display().to_string()),
            self.lines.get(path).map(|line| format!("line {line}")),
            (!path.is_empty()).then(|| path.to_owned()),
        ];
        Vec::from_iter(parts.into_iter().flatten()).join(": ")
    }
}

/// The names of the keys and tables directly in `table`.
fn members(table: &str) -> Vec<&'static str> {
    let (prefix, mut members) = (child(table, ""), Vec::new());
    for rest in keys::of(File::Plugin).filter_map(|key| key.name.strip_prefix(&prefix)) {
        let member = rest.split(['.', '[']).next().unwrap_or(rest);
        if !members.contains(&member) {
            members.push(member);
        }
    }
    members
}

/// Names the key that `written` misspells or misplaces, or else the keys that could stand there.
fn hint(written: &str, members: &[&'static str]) -> String {
    let elsewhere = || {
        let with_tables =
            |name: &'static str| std::iter::successors(Some(name), |name| parent(name));
        let mut names = keys::of(File::Plugin).flat_map(|key| with_tables(key.name));
        let meant = closest(written, names.clone().map(leaf))?;
        names.find(|name| leaf(name) == meant)
    };
    match closest(written, members.iter().copied()).or_else(elsewhere) {
        Some(meant) => format!("did you mean {meant}?"),
        None => format!("the keys here are {}", members.join(", ")),
    }
}

fn parent(name: &'static str) -> Option<&'static str> {
    Some(name.rsplit_once('.')?.0)
}
