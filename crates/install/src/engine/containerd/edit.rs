//! Adds our handlers to one of containerd's files, and takes them out.

use gpukit_edit::draft::Draft;
use gpukit_edit::toml;
use gpukit_model::Result;
use serde_json::Value;

use super::schema::{self, Version};
use crate::engine::caseless::Caseless;
use crate::engine::file::EngineFile;
use crate::engine::handlers::Handlers;
use crate::engine::{Handler, Replaced, Request};
use gpukit_edit::document::{Document, at, join, leaves, text_at};

const RUNC_SHIM: &str = "io.containerd.runc.v2";
/// It reads the program from `Runtime`, not from `BinaryName`.
const OLDEST_SHIM: &str = "io.containerd.runtime.v1.linux";
const SHIM: &str = "runtime_type";
const ANNOTATIONS: &str = "container_annotations";
/// The default handler itself, in configs that predate `default_runtime_name`.
const OLD_DEFAULT: [&str; 2] = ["containerd", "default_runtime"];

/// containerd 1 drops its built-in `runc` handler once a file names any other, and its CRI plugin
/// then fails to load.
pub(super) fn keep_built_in_runc(
    file: &mut EngineFile,
    version: Version,
    now: &Handlers,
    request: &Request,
) -> Result<()> {
    let layout = version.layout();
    let own = layout.read(file.document.values());

    let is_built_in = own.all.keys().all(|name| own.is_ours(name, request));
    if is_built_in && !own.all.contains_key("runc") {
        let shim = now.all.get("runc").and_then(|runc| text_at(runc, &[SHIM]));
        file.set(
            &join(&layout.handler_key("runc"), &[SHIM]),
            shim.unwrap_or(RUNC_SHIM),
        )?;
    }
    Ok(())
}

/// A value that the administrator gave the handler stays. Returns a note for the user, if there is
/// one.
pub(super) fn add_handler(
    file: &mut EngineFile,
    version: Version,
    now: &Handlers,
    handler: &Handler,
    request: &Request,
    undo: &Replaced,
) -> Result<Option<String>> {
    let table = version.layout().handler_key(&handler.name);
    let existing = now.all.get(&handler.name).unwrap_or(&Value::Null);
    let inherited = now.inheritance(&handler.name, request, undo);
    let base_shim = inherited
        .iter()
        .find(|(key, _)| key == &[SHIM])
        .and_then(|(_, shim)| text_at(shim, &[]));
    let shim = text_at(existing, &[SHIM])
        .or(base_shim)
        .or(request.runtime_type.as_deref());
    file.set(&join(&table, &[SHIM]), shim.unwrap_or(RUNC_SHIM))?;

    let mut note = None;
    for (name, value) in inherited {
        let key = join(&table, &name);
        let own = file.get(&key).or(at(existing, &name));
        match (&name[..], own) {
            ([SHIM] | ["options", "Runtime"], _) | ([ANNOTATIONS], Some(_)) => {}
            (_, None) => file.set(&key, value.clone())?,
            _ if file.is_rewritable(&key) => file.set(&key, value.clone())?,
            // Pods die under a handler without systemd cgroups when the kubelet uses them.
            (["options", "SystemdCgroup"], _) if *value == true => file.set(&key, true)?,
            (["options", "SystemdCgroup"], Some(own)) if own != value => {
                note = Some(format!(
                    "SystemdCgroup is on for {} and off for the runtime that it inherits from; it must match the kubelet's cgroup driver",
                    handler.name
                ));
            }
            _ => {}
        }
    }

    let key = join(&table, &[ANNOTATIONS]);
    let listed = file
        .get(&key)
        .or(existing.get(ANNOTATIONS))
        .and_then(Value::as_array);
    let mut listed = listed.cloned().unwrap_or_default();
    for pattern in &request.container_annotations {
        if !listed.iter().any(|listed| listed == pattern) {
            listed.push(pattern.as_str().into());
            file.set(&key, listed.clone())?;
        }
    }
    set_program(file, version, &table, &handler.program)?;
    Ok(note)
}

pub(super) fn set_default(
    file: &mut EngineFile,
    version: Version,
    request: &Request,
) -> Result<()> {
    let (layout, old_default) = (version.layout(), version.key(&OLD_DEFAULT));
    let legacy = request.legacy && version == Version(1);
    match request
        .handlers
        .iter()
        .find(|handler| Some(&handler.name) == request.default.as_ref())
    {
        // containerd 1 prefers this table to the name.
        Some(handler) if file.get(&old_default).is_some_and(schema::is_in_use) => {
            set_program(file, version, &old_default, &handler.program)?
        }
        Some(handler) if legacy => {
            let settings = file
                .get(&layout.handler_key(&handler.name))
                .cloned()
                .unwrap_or_default();
            for (key, value) in leaves(&settings) {
                file.set(&join(&old_default, &key), value.clone())?;
            }
        }
        Some(_) => {}
        None => {
            let settings = file.get(&old_default).cloned().unwrap_or_default();
            for (key, _) in leaves(&settings) {
                file.restore(&join(&old_default, &key))?;
            }
        }
    }
    if legacy && request.default.is_some() {
        return Ok(());
    }
    layout.set_default(file, request)
}

pub(super) fn remove_handlers(
    file: &mut EngineFile,
    request: &Request,
    undo: &Replaced,
) -> Result<()> {
    for version in Version::SECTIONS {
        version.layout().remove(file, request, undo)?;
        let table = version.key(&OLD_DEFAULT);
        let key = join(&table, &["options", "BinaryName"]);
        let runs_ours = |program: &Value| {
            request
                .handlers
                .iter()
                .any(|handler| *program == *handler.program)
        };
        if !file.is_ours(&key) && file.get(&key).is_some_and(runs_ours) {
            file.remove(&table)?;
        }
    }
    Ok(())
}

/// Whether the administrator has since built on a value that we added.
pub(super) fn is_needed(
    file: &Draft<Caseless<toml::Editor>>,
    key: &[&str],
    request: &Request,
) -> bool {
    let holds_theirs = |table: &[&str]| {
        let all = file.get(table).map(leaves).unwrap_or_default();
        all.iter()
            .any(|(rest, _)| !request.has(rest[0]) && !file.is_ours(&join(table, rest)))
    };
    match key {
        ["version"] => holds_theirs(&["plugins"]),
        [.., "runtimes", "runc", SHIM] => holds_theirs(&key[..key.len() - 2]),
        _ => false,
    }
}

fn set_program(
    file: &mut EngineFile,
    version: Version,
    handler: &[&str],
    program: &str,
) -> Result<()> {
    file.set(&join(handler, &["options", "BinaryName"]), program)?;
    if version == Version(1)
        || file
            .get(&join(handler, &[SHIM]))
            .is_some_and(|shim| shim == OLDEST_SHIM)
    {
        file.set(&join(handler, &["options", "Runtime"]), program)?;
    }
    Ok(())
}
