//! CRI-O's `crio.conf` and the drop-ins that it reads after it.

use std::path::{Path, PathBuf};

use gpukit_linux::{Context, file};
use gpukit_model::{Remedy, Result};
use serde_json::Value;

use super::file::EngineFile;
use super::handlers::{Handlers, Layout};
use super::{Engine, Plan, Replaced, Request, State};
use gpukit_edit::document::{Document, at, join, leaves};

/// Keys that are about the default handler's own program, and so not inherited.
const NOT_INHERITED: [&str; 4] = [
    "runtime_path",
    "runtime_type",
    "runtime_config_path",
    "inherit_default_runtime",
];

fn layout() -> Layout {
    Layout {
        table: vec!["crio", "runtime"],
        default: "default_runtime",
        program: &["runtime_path"],
    }
}

pub(super) fn inspect(engine: &Engine, undo: &Replaced) -> Result<State> {
    Ok(known_handlers(engine, &load(engine, undo)?)?.state(undo, true))
}

pub(super) fn configure(engine: &Engine, request: &Request, undo: &Replaced) -> Result<Plan> {
    let (layout, mut files) = (layout(), load(engine, undo)?);
    let mut undo = undo.without_files();
    let now = known_handlers(engine, &files)?;
    let home = files.iter().position(|file| file.is_drop_in()).unwrap_or(0);
    let elsewhere = handlers(files.iter().filter(|file| file.path != files[home].path));
    let file = &mut files[home];
    layout.remember(file, &now, request, &mut undo);
    for handler in &request.handlers {
        let table = layout.handler_key(&handler.name);
        // A file replaces a handler whole, so what another file says of it must be repeated.
        let repeated = elsewhere.all.get(&handler.name).unwrap_or(&Value::Null);
        let mut settings = now.inheritance(&handler.name, request, &undo);
        settings.retain(|(name, _)| at(repeated, name).is_none());
        for (name, value) in settings.into_iter().chain(leaves(repeated)) {
            let key = join(&table, &name);
            let free = file.get(&key).is_none() || file.is_rewritable(&key);
            if free && !NOT_INHERITED.contains(&name[0]) {
                file.set(&key, value.clone())?;
            }
        }
        file.set(&layout.program_key(&handler.name), &*handler.program)?;
        file.set(&join(&table, &["runtime_type"]), "oci")?;
    }
    layout.set_default(file, request)?;
    let notes = handlers(&files).overridden(request).into_iter().collect();
    let changes = files
        .into_iter()
        .filter_map(|file| file.finish(&mut undo))
        .collect();
    Ok(Plan {
        changes,
        notes,
        undo,
    })
}

pub(super) fn revert(engine: &Engine, request: &Request, undo: &Replaced) -> Result<Plan> {
    let (layout, mut files) = (layout(), load(engine, undo)?);
    // CRI-O does not start if the default names no handler, so the files that set one go first.
    files.sort_by_key(|file| layout.defines(file, request));
    for file in &mut files {
        layout.remove(file, request, undo)?;
        file.restore_all(|_, _| false)?;
        if file.is_drop_in() && leaves(file.document.values()).is_empty() {
            file.delete();
        }
    }
    let changes = files
        .into_iter()
        .filter_map(|file| file.finish(&mut Replaced::default()))
        .collect();
    Ok(Plan {
        changes,
        ..Plan::default()
    })
}

fn known_handlers(engine: &Engine, files: &[EngineFile]) -> Result<Handlers> {
    let mut handlers = handlers(files);
    handlers.fill_from(layout().read(&engine.source()?));
    Ok(handlers)
}

fn handlers<'a>(files: impl IntoIterator<Item = &'a EngineFile>) -> Handlers {
    let mut all = layout().read(&Value::Null);
    for later in files
        .into_iter()
        .map(|file| layout().read(file.document.values()))
    {
        all.default = later.default.or(all.default);
        all.all.extend(later.all);
    }
    all
}

/// The main file, then the drop-ins, ours among them, in CRI-O's order.
fn load(engine: &Engine, undo: &Replaced) -> Result<Vec<EngineFile>> {
    let directory = engine.drop_in.as_deref().and_then(Path::parent);
    let directory = directory.map_or_else(
        || engine.config.with_file_name("crio.conf.d"),
        Path::to_owned,
    );
    let mut paths = Vec::from_iter(engine.drop_in.clone());
    walk(&directory, &mut paths).remedy("check that CRI-O's drop-in directory can be read")?;
    paths.sort();
    paths.dedup();
    paths.retain(|path| *path != engine.config);
    let open =
        |path: &PathBuf| match Some(path) == engine.drop_in.as_ref() && *path != engine.config {
            true => EngineFile::open_drop_in(path, undo),
            false => EngineFile::open(engine, path, undo),
        };
    std::iter::once(&engine.config)
        .chain(&paths)
        .map(open)
        .collect()
}

/// CRI-O reads every file under the directory, whatever its name.
fn walk(directory: &Path, paths: &mut Vec<PathBuf>) -> std::io::Result<()> {
    for entry in file::optional(directory.read_dir().cannot("list", directory))?
        .into_iter()
        .flatten()
    {
        let entry = entry.cannot("list", directory)?;
        if entry.file_type().cannot("list", directory)?.is_dir() {
            walk(&entry.path(), paths)?;
        } else {
            paths.push(entry.path());
        }
    }
    Ok(())
}
