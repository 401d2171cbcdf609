//! The devices of every pod that has not ended, for those who would change a device.
//!
//! The pod-resources API is not enough for that. It leaves out init containers, and lists nothing
//! while the kubelet restarts. The checkpoint has all of those, and also pods that have ended, so an
//! entry of its counts while its pod has a process.

use std::io;
use std::path::Path;

use gpukit_grant::kubelet::{Checkpoint, PodDevicesEntry};
use gpukit_linux::host::Host;
use gpukit_linux::process::Proc;
use gpukit_model::{ErrorKind, Remedy, Result};

use crate::pod_resources::{self, PodDevice};
use crate::proto::device_plugin::DIRECTORY;
use crate::resources::replicated;

#[derive(Debug)]
pub struct LiveDevice {
    pub device: PodDevice,
    /// It came with an MPS daemon.
    pub has_mps: bool,
}

impl LiveDevice {
    pub fn is_of(&self, uuid: &str) -> bool {
        replicated(&self.device.id) == uuid
    }
}

/// Fails if the checkpoint cannot be read, unless it is damaged and the API answers. This blocks.
pub fn devices(host: Option<&Host>) -> Result<Vec<LiveDevice>> {
    let (listed, recorded) = match (
        pod_resources::list(host, None),
        Checkpoint::read(Path::new(DIRECTORY)),
    ) {
        (listed, Err(problem)) if listed.is_err() || problem.kind != ErrorKind::Damaged => {
            return Err(problem);
        }
        (listed, recorded) => (
            listed.unwrap_or_default(),
            recorded.ok().flatten().unwrap_or_default().entries,
        ),
    };
    let has_mps = |entry: &PodDevicesEntry| {
        (entry.response()).is_ok_and(|it| it.envs.contains_key(gpukit_mps::PIPE_VARIABLE))
    };
    let mut live = Vec::from_iter(listed.into_iter().map(|device| {
        let entry = recorded
            .iter()
            .find(|it| it.device_ids().contains(&&*device.id));
        let has_mps = entry.map_or(device.id.contains("::"), has_mps);
        LiveDevice { device, has_mps }
    }));
    let is_listed = |id: &str| live.iter().any(|it| it.device.id == id);
    let all = recorded
        .iter()
        .flat_map(|entry| entry.device_ids().into_iter().map(move |id| (entry, id)));
    let unlisted = Vec::from_iter(all.filter(|(_, id)| !is_listed(id)));
    if !unlisted.is_empty() {
        let cgroups = cgroups(host).remedy("check that /proc is mounted")?;
        let running = unlisted
            .into_iter()
            .filter(|(entry, _)| cgroups.contains(&format!("pod{}", entry.pod_uid)));
        live.extend(running.map(|(entry, id)| LiveDevice {
            device: PodDevice {
                namespace: "pod".to_owned(),
                pod: entry.pod_uid.clone(),
                container: entry.container_name.clone(),
                resource: entry.resource_name.clone(),
                id: id.to_owned(),
            },
            has_mps: has_mps(entry),
        }));
    }
    Ok(live)
}

/// Those of all processes. Under systemd, a pod's has underscores for the dashes of its UID.
fn cgroups(host: Option<&Host>) -> io::Result<String> {
    let proc = host.map_or_else(Proc::here, |host| Proc::at(host.seen("/proc")));
    let mut all = String::new();
    for pid in proc.pids()? {
        let text = proc.read(pid, "cgroup")?.unwrap_or_default();
        all.extend(text.lines().rfind(|line| line.contains("pod")));
    }
    Ok(all.replace('_', "-"))
}
