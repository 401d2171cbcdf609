//! What each version of containerd's config format calls things.

use gpukit_model::{Problem, Result};
use serde_json::Value;

use crate::engine::file::EngineFile;
use crate::engine::handlers::{Handlers, Layout};
use gpukit_edit::document::{at, join, merge};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version(pub u64);

impl Version {
    /// One version for each name that the CRI section has had.
    pub(super) const SECTIONS: [Self; 3] = [Self(1), Self(2), Self(3)];

    /// `None` if the file does not say.
    pub(super) fn of(file: &EngineFile) -> Result<Option<Self>> {
        let Some(value) = file.get(&["version"]) else {
            return Ok(None);
        };
        let version = value.as_u64().ok_or_else(|| {
            file.blame(Problem::new(
                format!("version is {value}, not a whole number"),
                "write it as version = 2, without quotes",
            ))
        })?;
        Ok(Some(Self(version.max(1))))
    }

    pub(super) fn of_dump(tree: &Value) -> Self {
        Self(tree.get("version").and_then(Value::as_u64).unwrap_or(1))
    }

    pub(super) fn section(self) -> [&'static str; 2] {
        match self.0 {
            0 | 1 => ["plugins", "cri"],
            2 => ["plugins", "io.containerd.grpc.v1.cri"],
            _ => ["plugins", "io.containerd.cri.v1.runtime"],
        }
    }

    pub(super) fn key<'a>(self, rest: &[&'a str]) -> Vec<&'a str> {
        join(&self.section(), rest)
    }

    pub(super) fn layout(self) -> Layout {
        layout(self.key(&["containerd"]))
    }
}

fn layout(table: Vec<&'static str>) -> Layout {
    Layout {
        table,
        default: "default_runtime_name",
        program: &["options", "BinaryName"],
    }
}

/// The CRI section that results from `files`, each read by its own version or else by `version`.
/// containerd 2 merges them, and containerd 1 takes the last.
pub(super) fn section<'a>(
    files: impl IntoIterator<Item = &'a EngineFile>,
    version: Version,
    merged: bool,
) -> Value {
    let mut result = Value::Null;
    for file in files {
        let version = Version::of(file).ok().flatten().unwrap_or(version);
        match file.get(&version.section()) {
            Some(section) if merged => merge(&mut result, section),
            Some(section) => result = section.clone(),
            None => {}
        }
    }
    result
}

/// The handlers of a CRI section. The old `default_runtime` table appears as containerd 1 names it.
pub(super) fn handlers(section: &Value) -> Handlers {
    let mut handlers = layout(vec!["containerd"]).read(section);
    if let Some(table) =
        at(section, &["containerd", "default_runtime"]).filter(|table| is_in_use(table))
    {
        handlers.all.insert("default".to_owned(), table.clone());
        handlers.default = Some("default".to_owned());
    }
    handlers
}

/// Whether a `default_runtime` table counts. Generated configs have an unused one.
pub(super) fn is_in_use(table: &Value) -> bool {
    table.get("runtime_type").is_some_and(|shim| shim != "")
}
