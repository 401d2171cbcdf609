//! Finds the files that containerd loads, in its order.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};
use gpukit_linux::program;
use gpukit_model::{Problem, Remedy, Result};
use serde_json::Value;

use crate::engine::file::EngineFile;
use crate::engine::{Engine, Replaced};

const MAX_FILES: usize = 1000;

/// As Go's `filepath.Glob` matches.
const GLOB: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: false,
};

pub(super) struct Files {
    /// The main file, which may not exist, and then the administrator's imports.
    pub configs: Vec<EngineFile>,
    pub drop_in: Option<EngineFile>,
    /// How many of `configs` are loaded before the drop-in; `None` if nothing imports it.
    pub drop_in_position: Option<usize>,
    /// The drop-in is imported by its name, so containerd does not start without it.
    pub drop_in_required: bool,
}

impl Files {
    pub(super) fn load(engine: &Engine, undo: &Replaced) -> Result<Self> {
        let drop_in = drop_in(engine);
        let mut files = Self {
            configs: Vec::new(),
            drop_in: drop_in
                .map(|path| EngineFile::open_drop_in(path, undo))
                .transpose()?,
            drop_in_position: None,
            drop_in_required: false,
        };
        let mut pending = VecDeque::from([engine.config.clone()]);
        while let Some(path) = pending.pop_front() {
            if Some(&*path) == drop_in {
                files.drop_in_position.get_or_insert(files.configs.len());
                continue;
            }
            if files
                .configs
                .iter()
                .any(|file| file.path == path || program::is_same(&file.path, &path))
            {
                continue;
            }
            let file = EngineFile::open(engine, &path, undo)?;
            if files.configs.len() == MAX_FILES {
                let cause = format!("it imports more than {MAX_FILES} files");
                return Err(
                    files.configs[0].blame(Problem::new(cause, "narrow the patterns in imports"))
                );
            }
            if !file.exists() && !files.configs.is_empty() {
                let cause = format!("it imports {}, which is not there", path.display());
                return Err(files.configs[0].blame(Problem::new(
                    cause,
                    "create that file, or take it out of imports",
                )));
            }
            for import in imports(&file)? {
                let matches = resolve(engine, &path, import)?;
                files.drop_in_required |=
                    !import.contains('*') && matches.first().map(PathBuf::as_path) == drop_in;
                pending.extend(matches);
            }
            files.configs.push(file);
        }
        Ok(files)
    }

    /// All that containerd loads.
    pub(super) fn loaded(&self) -> Vec<&EngineFile> {
        let mut files: Vec<_> = self.configs.iter().collect();
        if let (Some(drop_in), Some(position)) = (&self.drop_in, self.drop_in_position) {
            files.insert(position, drop_in);
        }
        files
    }
}

/// The import that brings in the drop-in and no other file that is unused so far.
///
/// It is always a pattern: containerd does not start if a file imported by name is missing.
pub(super) fn import_of(engine: &Engine, drop_in: &Path) -> Result<String> {
    let on_host = engine.drop_in_host_path.as_deref().unwrap_or(drop_in);
    let directory = on_host.parent().unwrap_or(on_host);
    let usual = directory.join("*.toml").to_string_lossy().into_owned();
    if resolve(engine, &engine.config, &usual)? == [drop_in] {
        return Ok(usual);
    }
    Ok(format!(
        "{}/*{}",
        directory.display(),
        on_host.file_name().unwrap_or_default().display()
    ))
}

/// The files that an import in the file `parent` names, as we see them. The drop-in is among them
/// if it would be once written.
pub(super) fn resolve(engine: &Engine, parent: &Path, import: &str) -> Result<Vec<PathBuf>> {
    let path = match Path::new(import) {
        path if path.is_absolute() => from_host(engine, path),
        path => parent.with_file_name(path),
    };
    let path: PathBuf = through_own_directories(engine, &path)
        .components()
        .collect();
    if !import.contains('*') {
        return Ok(vec![path]);
    }
    let pattern = path
        .to_string_lossy()
        .replace("**", "*")
        .replace("[^", "[!");
    let found = glob::glob_with(&pattern, GLOB).into_iter().flatten();
    let mut matches = (found.collect::<Result<Vec<_>, _>>())
        .remedy("check that the directories in containerd's imports can be read")?;
    let covers = |path: &&Path| {
        Pattern::new(&pattern).is_ok_and(|pattern| pattern.matches_path_with(path, GLOB))
    };
    matches.extend(drop_in(engine).filter(covers).map(Path::to_owned));
    matches.sort();
    matches.dedup();
    Ok(matches)
}

pub(super) fn imports(file: &EngineFile) -> Result<Vec<&str>> {
    let Some(imports) = file.get(&["imports"]) else {
        return Ok(Vec::new());
    };
    let names = imports
        .as_array()
        .and_then(|list| list.iter().map(Value::as_str).collect());
    names.ok_or_else(|| {
        file.blame(Problem::new(
            "imports is not a list of strings",
            "write it as imports = [\"PATH\"]",
        ))
    })
}

fn drop_in(engine: &Engine) -> Option<&Path> {
    engine
        .drop_in
        .as_deref()
        .filter(|path| *path != engine.config && !program::is_same(path, &engine.config))
}

fn from_host(engine: &Engine, path: &Path) -> PathBuf {
    if let Some(seen) = drop_in(engine) {
        let on_host = engine.drop_in_host_path.as_deref().unwrap_or(seen);
        if let Some(rest) = on_host
            .parent()
            .and_then(|directory| path.strip_prefix(directory).ok())
        {
            return seen.with_file_name(rest);
        }
    }
    engine.host.seen(path)
}

/// A pod sees the host's root read-only, and the config directories a second time, writable.
fn through_own_directories(engine: &Engine, path: &Path) -> PathBuf {
    let own: Vec<_> = drop_in(engine)
        .into_iter()
        .chain([&*engine.config])
        .filter_map(Path::parent)
        .collect();
    let rebased = path.ancestors().skip(1).find_map(|directory| {
        let own = own.iter().find(|own| program::is_same(own, directory))?;
        Some(own.join(path.strip_prefix(directory).ok()?))
    });
    rebased.unwrap_or_else(|| path.to_owned())
}
