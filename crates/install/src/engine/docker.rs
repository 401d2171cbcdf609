//! Docker's `daemon.json`.

use gpukit_edit::json;
use gpukit_model::{Problem, Result};
use serde_json::json;

use super::docker_flags::DockerFlags;
use super::file::EngineFile;
use super::handlers::Layout;
use super::{Engine, Plan, Replaced, Request, State};
use gpukit_edit::document::{Document, is_hollow, join};

fn layout() -> Layout {
    Layout {
        table: Vec::new(),
        default: "default-runtime",
        program: &["path"],
    }
}

fn open(engine: &Engine, undo: &Replaced) -> Result<EngineFile<json::Editor>> {
    EngineFile::open(engine, &engine.config, undo)
}

/// A rootless or a second daemon has another config, and other flags.
fn flags(engine: &Engine) -> DockerFlags {
    let flags = DockerFlags::of(&engine.host);
    match engine.host.seen(flags.config()) == engine.config {
        true => flags,
        false => DockerFlags::default(),
    }
}

pub(super) fn inspect(engine: &Engine, undo: &Replaced) -> Result<State> {
    let file = open(engine, undo)?;
    let mut state = layout().read(file.document.values()).state(undo, false);
    if let Some(name) = flags(engine).value("--default-runtime") {
        state.default = Some(name.to_owned());
    }
    Ok(state)
}

fn conflict(flag: &str, wanted: &str) -> Problem {
    let cause =
        format!("dockerd is started with {flag}, and would not start with that in its config too");
    Problem::invalid(
        cause,
        format!("give dockerd {flag}={wanted} yourself, or take the flag out of its unit"),
    )
}

pub(super) fn configure(engine: &Engine, request: &Request, undo: &Replaced) -> Result<Plan> {
    let (layout, mut file) = (layout(), open(engine, undo)?);
    let mut undo = undo.without_files();
    layout.remember(
        &file,
        &layout.read(file.document.values()),
        request,
        &mut undo,
    );
    for handler in &request.handlers {
        let key = layout.handler_key(&handler.name);
        refuse_a_shim(&file, &key, &handler.name)?;
        let is_new = file.get(&key).is_none();
        file.set(&layout.program_key(&handler.name), &*handler.program)?;
        if is_new {
            // Docker ignores this key (its own is `runtimeArgs`), but scripts compare whole entries.
            file.set(&join(&key, &["args"]), json!([]))?;
        }
    }
    let flags = flags(engine);
    match (flags.value("--default-runtime"), &request.default) {
        (Some(given), Some(wanted)) if given != wanted => {
            return Err(conflict("--default-runtime", wanted));
        }
        (Some(_), Some(_)) => {}
        _ => layout.set_default(&mut file, request)?,
    }
    match flags.value("--feature").filter(|_| request.enable_cdi) {
        Some("cdi" | "cdi=true") => {}
        Some(_) => return Err(conflict("--feature", "cdi")),
        None if request.enable_cdi => file.set(&["features", "cdi"], true)?,
        None => {}
    }
    Ok(Plan {
        changes: file.finish(&mut undo).into_iter().collect(),
        notes: Vec::new(),
        undo,
    })
}

/// Docker does not start if a runtime has a path beside either of these keys.
fn refuse_a_shim(file: &EngineFile<json::Editor>, handler: &[&str], name: &str) -> Result<()> {
    for key in ["runtimeType", "options"] {
        let value = file.get(&join(handler, &[key]));
        if value.is_some_and(|value| !is_hollow(value) && value != "") {
            return Err(file.blame(Problem::new(
                format!("the runtime {name:?} has {key:?}, which Docker refuses beside a path"),
                "remove that runtime from the file, or add ours under another name",
            )));
        }
    }
    Ok(())
}

pub(super) fn revert(
    engine: &Engine,
    request: &Request,
    undo: &Replaced,
    kept: &[&str],
) -> Result<Plan> {
    let (layout, mut file) = (layout(), open(engine, undo)?);
    let mut going = request.clone();
    going
        .handlers
        .retain(|handler| !kept.contains(&&*handler.name));
    layout.remove(&mut file, &going, undo)?;
    let default = layout.default_key();
    if (file.get(&default)).is_some_and(|name| kept.iter().any(|kept| name == kept)) {
        file.remove(&default)?;
    }
    file.restore_all(|_, key| matches!(key, ["runtimes", name, ..] if kept.contains(name)))?;
    // The handlers that stay are taken out later, which needs their record.
    let mut rest = undo.without_files();
    rest.borrowed.retain(|name| kept.contains(&&**name));
    Ok(Plan {
        changes: file.finish(&mut rest).into_iter().collect(),
        undo: if kept.is_empty() {
            Replaced::default()
        } else {
            rest
        },
        notes: Vec::new(),
    })
}
