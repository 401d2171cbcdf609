//! Reloading Docker, which stops no container.

use std::time::Duration;

use gpukit_model::{Problem, Result, without_bom};
use serde_json::{Map, Value, json};

use super::docker_api;
use super::process::{is_absent, retry};
use crate::engine::{Handler, Kind, Request};
use crate::target::{Restart, Target};
use gpukit_edit::change::{self, FileChange};

const RELOAD_TIME: Duration = Duration::from_secs(30);

/// What its config file says.
pub(crate) fn settings(target: &Target) -> Result<Map<String, Value>> {
    parse(target, change::read(&target.engine.config)?.as_deref())
}

pub(crate) fn parse(target: &Target, text: Option<&str>) -> Result<Map<String, Value>> {
    let text = without_bom(text.unwrap_or_default()).trim();
    serde_json::from_str(if text.is_empty() { "{}" } else { text }).map_err(|error| {
        Problem::new(error, "correct the file").within(target.engine.config.display())
    })
}

/// Docker reloads in the background, and only logs it if it rejects the file.
pub(super) fn await_reload(target: &Target) -> Result<()> {
    let wanted = target.state()?;
    let taken_up = || {
        let info = docker_api::info(&target.service.socket).map_err(drop)?;
        let mut handlers = wanted.handlers.iter();
        let has = |name: &str, path: &str| info["Runtimes"][name]["path"] == path;
        let all = handlers.all(|(name, path)| path.as_ref().is_none_or(|path| has(name, path)));
        let default = wanted
            .default
            .as_ref()
            .is_none_or(|name| info["DefaultRuntime"] == **name);
        (all && default).then_some(()).ok_or(())
    };
    retry(RELOAD_TIME.min(target.service.timeout()), taken_up).map_err(|()| {
        Problem::new(
            "docker did not take up its new config",
            target.read_its_log(),
        )
    })
}

/// A reload does not reset a setting that was removed from the file. If the running Docker still has
/// one of ours, this returns a change that states Docker's default for it. The caller applies the
/// change for the duration of the reload.
pub(crate) fn explicit_defaults(target: &Target, request: &Request) -> Result<Option<FileChange>> {
    let reloads = matches!(target.service.restart, Restart::Signal | Restart::Auto);
    if target.engine.kind != Kind::Docker || !reloads {
        return Ok(None);
    }
    // The reload that follows reports a Docker that does not answer.
    let Ok(info) = docker_api::info(&target.service.socket) else {
        return Ok(None);
    };
    let old = change::read(&target.engine.config)?;
    let mut file = parse(target, old.as_deref())?;
    let length = file.len();
    for name in request.handlers.iter().map(|handler| &*handler.name) {
        if info["DefaultRuntime"] == name {
            file.entry("default-runtime").or_insert(json!("runc"));
        }
        if info["Runtimes"][name].is_object() {
            file.entry("runtimes").or_insert(json!({}));
        }
    }
    Ok((file.len() > length).then(|| FileChange {
        path: target.engine.config.clone(),
        old,
        new: Some(format!("{:#}\n", Value::Object(file))),
    }))
}

/// Waits until the running Docker has dropped the handlers, and tells whether it has.
pub(crate) fn has_dropped(target: &Target, handlers: &[Handler]) -> bool {
    let dropped = || {
        let info = match docker_api::info(&target.service.socket) {
            Err(error) if is_absent(&error) => return Ok(()),
            answer => answer.map_err(drop)?,
        };
        let has = |handler: &Handler| info["Runtimes"][&handler.name]["path"] == *handler.program;
        (!handlers.iter().any(has)).then_some(()).ok_or(())
    };
    retry(RELOAD_TIME.min(target.service.timeout()), dropped).is_ok()
}
