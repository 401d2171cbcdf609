//! The running containers, and the runtime that started each. An engine needs that same program to
//! stop and delete a container, and restarts a pod's containers by the handler that the pod names.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use gpukit_linux::host::Host;
use gpukit_linux::program;
use gpukit_model::engines::ENGINES;
use gpukit_model::programs::OUR_RUNTIME;
use gpukit_model::{Remedy, Result};
use serde_json::Value;

use crate::UNREADABLE;
use crate::engine::Kind;
use crate::processes;
use crate::search::{files, text_of};
use crate::service::SHORT_ID;
use crate::toolkit::Toolkit;

struct Running {
    runtime: String,
    bundle: Option<PathBuf>,
}

fn running() -> Result<Vec<Running>> {
    let mut running = Vec::new();
    // containerd notes the runtime of each running container in its bundle.
    let tasks = ENGINES.iter().filter_map(|engine| engine.tasks);
    let patterns: BTreeSet<_> = tasks.map(|tasks| format!("{tasks}/*/*/runtime")).collect();
    for path in files(patterns)? {
        running.push(Running {
            runtime: text_of(&path)?.trim().to_owned(),
            bundle: path.parent().map(Path::to_owned),
        });
    }
    let processes = processes::list(&Host::here()).remedy(UNREADABLE)?;
    let monitors = processes
        .iter()
        .filter(|one| one.command.program() == "conmon");
    running.extend(monitors.filter_map(|conmon| {
        Some(Running {
            runtime: conmon.command.option(&["-r", "--runtime"])?.to_owned(),
            bundle: conmon
                .command
                .option(&["-b", "--bundle"])
                .map(PathBuf::from),
        })
    }));
    Ok(running)
}

/// The program of each running container.
pub(crate) fn runtimes() -> Result<Vec<String>> {
    Ok(running()?.into_iter().map(|one| one.runtime).collect())
}

/// The short ids of the running containers that got the toolkit's hook from a CDI spec.
pub(crate) fn users_of_the_cdi_hook(toolkit: &Toolkit) -> Result<Vec<String>> {
    with_hook(toolkit, &["createContainer"], |path| {
        is_hook_of(toolkit, path)
    })
}

/// Those that got their GPUs from NVIDIA's toolkit, which may not have told systemd of them.
pub(crate) fn users_of_nvidias_hooks(toolkit: &Toolkit) -> Result<Vec<String>> {
    let is_nvidias = |path: &str| {
        let name = path.rsplit('/').next().unwrap_or(path);
        name.starts_with("nvidia-") && !is_hook_of(toolkit, path)
    };
    with_hook(
        toolkit,
        &["prestart", "createRuntime", "createContainer"],
        is_nvidias,
    )
}

/// Leaves out the containers that the toolkit's runtime started.
fn with_hook(
    toolkit: &Toolkit,
    stages: &[&str],
    is_it: impl Fn(&str) -> bool,
) -> Result<Vec<String>> {
    let others = running()?
        .into_iter()
        .filter(|one| !toolkit.holds(&one.runtime));
    let mut ids = Vec::new();
    for bundle in others.filter_map(|one| one.bundle) {
        let config = config_of(&bundle)?;
        let hooks = stages
            .iter()
            .filter_map(|stage| config["hooks"][stage].as_array());
        if (hooks.flatten()).any(|hook| hook["path"].as_str().is_some_and(&is_it)) {
            // podman's and CRI-O's bundle is the directory `userdata` beneath the id.
            let name = bundle
                .iter()
                .rfind(|name| *name != "userdata")
                .unwrap_or_default();
            ids.push(name.to_string_lossy().chars().take(SHORT_ID).collect());
        }
    }
    Ok(ids)
}

fn is_hook_of(toolkit: &Toolkit, path: &str) -> bool {
    let programs = [OUR_RUNTIME, "gpukit"].map(|name| toolkit.path().join(name));
    programs
        .iter()
        .any(|ours| program::is_same(ours, Path::new(path)))
}

/// Null if the container has ended meanwhile.
fn config_of(bundle: &Path) -> Result<Value> {
    let text = text_of(&bundle.join("config.json"))?;
    Ok(serde_json::from_str(&text).unwrap_or(Value::Null))
}

/// The pods that this kind of engine runs through the toolkit, as `namespace/name`.
pub(crate) fn pods(toolkit: &Toolkit, engine: Kind) -> Result<Vec<String>> {
    let keys = match engine {
        Kind::Containerd => [
            "io.kubernetes.cri.sandbox-namespace",
            "io.kubernetes.cri.sandbox-name",
        ],
        Kind::Crio => ["io.kubernetes.pod.namespace", "io.kubernetes.pod.name"],
        Kind::Docker => return Ok(Vec::new()),
    };
    let ours = running()?
        .into_iter()
        .filter(|one| toolkit.holds(&one.runtime));
    let mut pods = Vec::new();
    for bundle in ours.filter_map(|one| one.bundle) {
        let config = config_of(&bundle)?;
        if let [Some(namespace), Some(name)] = keys.map(|key| config["annotations"][key].as_str()) {
            pods.push(format!("{namespace}/{name}"));
        }
    }
    pods.sort();
    pods.dedup();
    Ok(pods)
}
