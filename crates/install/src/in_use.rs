//! The running containers, and the runtime that started each. An engine stops and deletes a
//! container with that program, and restarts a pod's containers by the handler that the pod names.

use std::path::{Path, PathBuf};

use gpukit_model::{Remedy, Result};
use serde_json::Value;

use crate::engine::Kind;
use crate::processes;
use crate::toolkit::Toolkit;
use crate::uninstall::{UNREADABLE, files, text_of};

/// Where containerd notes the runtime of each running container, in its bundle.
const RUNTIME_FILES: [&str; 5] = [
    "/run/k0s/containerd/io.containerd.runtime.v2.task/*/*/runtime",
    "/run/containerd/io.containerd.runtime.v2.task/*/*/runtime",
    "/run/docker/containerd/daemon/io.containerd.runtime.v2.task/*/*/runtime",
    "/run/k3s/containerd/io.containerd.runtime.v2.task/*/*/runtime",
    "/var/snap/microk8s/common/run/containerd/io.containerd.runtime.v2.task/*/*/runtime",
];

struct Running {
    runtime: String,
    bundle: Option<PathBuf>,
}

fn running() -> Result<Vec<Running>> {
    let mut running = Vec::new();
    for path in files(&RUNTIME_FILES)? {
        running.push(Running {
            runtime: text_of(&path)?.trim().to_owned(),
            bundle: path.parent().map(Path::to_owned),
        });
    }
    let processes = processes::list(Path::new("/")).remedy(UNREADABLE)?;
    let monitors = processes.iter().filter(|one| one.program() == "conmon");
    running.extend(monitors.filter_map(|conmon| {
        Some(Running {
            runtime: conmon.option(&["-r", "--runtime"])?.to_owned(),
            bundle: conmon.option(&["-b", "--bundle"]).map(PathBuf::from),
        })
    }));
    Ok(running)
}

/// The program of each running container.
pub(crate) fn runtimes() -> Result<Vec<String>> {
    Ok(running()?.into_iter().map(|one| one.runtime).collect())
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
        // The text is empty if the container has ended meanwhile.
        if let Ok(config) = serde_json::from_str::<Value>(&text_of(&bundle.join("config.json"))?)
            && let [Some(namespace), Some(name)] =
                keys.map(|key| config["annotations"][key].as_str())
        {
            pods.push(format!("{namespace}/{name}"));
        }
    }
    pods.sort();
    pods.dedup();
    Ok(pods)
}
