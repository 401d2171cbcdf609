//! What Docker takes up in a reload, and what only in a restart.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use gpukit_linux::file::{self, MIB};
use gpukit_linux::program;
use gpukit_model::{Problem, Result, beneath, without_bom};
use rustix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};

use super::socket::docker_info;
use super::{Restart, retry};
use crate::change::{self, FileChange};
use crate::engine::{Kind, Request};
use crate::target::Target;
use crate::toolkit::HOOK;
use crate::{links, package};

const RELOAD_TIME: Duration = Duration::from_secs(30);

/// Docker offers `--gpus` only if the hook was in its `PATH` when it started. So this tells whether
/// the hook came later, or is yet to be linked there.
pub(crate) fn lacks_hook(target: &Target) -> bool {
    let is_ours_to_mend = matches!(target.service.restart, Restart::Auto | Restart::Later);
    if target.engine.kind != Kind::Docker || !is_ours_to_mend {
        return false;
    }
    let Ok(dockerd) = target.instance() else {
        return false;
    };
    let environment = file::read(format!("/proc/{}/environ", dockerd.pid), MIB).unwrap_or_default();
    let environment = String::from_utf8_lossy(&environment);
    let path = environment
        .split('\0')
        .find_map(|entry| entry.strip_prefix("PATH="));
    let folders = || std::env::split_paths(path.unwrap_or_default());
    let hooks = folders()
        .map(|folder| beneath(&target.engine.host_root, folder.join(HOOK)))
        .filter(|hook| program::is_executable(hook));
    let oldest = hooks.filter_map(|hook| arrival(&hook));

    let seconds = |clock| {
        let time = clock_gettime(clock);
        time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
    };
    let boot = seconds(ClockId::Realtime) - seconds(ClockId::Boottime);
    // The start is rounded down to a tick.
    let started = (dockerd.started + 1) as f64 / rustix::param::clock_ticks_per_second() as f64;
    match oldest.reduce(f64::min) {
        Some(made) => made > boot + started,
        None => folders().any(|folder| folder == Path::new(links::FOLDER)),
    }
}

/// When a hook came to the node, in seconds since 1970.
fn arrival(hook: &Path) -> Option<f64> {
    let changed = |path: &Path| {
        let file = path.symlink_metadata().ok()?;
        Some(file.ctime() as f64 + file.ctime_nsec() as f64 / 1e9)
    };
    if package::version().is_some() && program::is_same(hook.parent()?, package::PROGRAMS.as_ref())
    {
        return changed(package::HOOK_ARRIVED.as_ref()).or(Some(0.0));
    }
    changed(hook)
}

/// Docker reloads in the background, and only logs it if it rejects the file.
pub(super) fn await_reload(target: &Target) -> Result<()> {
    let wanted = target.state()?;
    let taken_up = || {
        let Some(info) = docker_info(&target.service.socket) else {
            return Ok(());
        };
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

/// A reload keeps a setting that the file no longer has. Where the running Docker has one of ours
/// and the file nothing in its place, this gives the change that spells out Docker's own value, to
/// be made for the length of the reload.
pub(crate) fn spelled_out(target: &Target, request: &Request) -> Result<Option<FileChange>> {
    let reloads = matches!(target.service.restart, Restart::Signal | Restart::Auto);
    let info = (target.engine.kind == Kind::Docker && reloads)
        .then(|| docker_info(&target.service.socket));
    let Some(info) = info.flatten() else {
        return Ok(None);
    };
    let old = change::read(&target.engine.config)?;
    let text = without_bom(old.as_deref().unwrap_or_default()).trim();
    let Ok(Value::Object(mut file)) =
        serde_json::from_str(if text.is_empty() { "{}" } else { text })
    else {
        return Ok(None);
    };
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
pub(crate) fn has_dropped(target: &Target, request: &Request) -> bool {
    let names_one = |info: &Value| {
        let mut handlers = request.handlers.iter();
        handlers.any(|handler| info["Runtimes"][&handler.name]["path"] == *handler.program)
    };
    let dropped = || {
        docker_info(&target.service.socket)
            .filter(names_one)
            .map_or(Ok(()), Err)
    };
    retry(RELOAD_TIME.min(target.service.timeout()), dropped).is_ok()
}
