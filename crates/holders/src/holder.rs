//! Who holds each device, as plain values.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use gpukit_health::Time;
use gpukit_linux::file::MIB;
use gpukit_model::Problem;
use gpukit_nvml::Usage;

use crate::identity::Identity;

/// An idle GPU can show some hundred MiB in use, on older drivers or with a display.
pub(crate) const MAX_IDLE_MEMORY: u64 = 1024 * MIB;
/// The length at which `docker ps` cuts an id.
const SHORT_ID: usize = 12;

#[derive(Debug, Clone, Default)]
pub struct Holders {
    /// By UUID. A GPU in MIG mode has no entry, but its MIG devices do.
    pub devices: BTreeMap<String, DeviceHolders>,
    /// The containers that were given `all` and have no process on any GPU.
    pub idle_with_all: Vec<Holder>,
    /// How many containers may hold GPUs that we may not see.
    pub opaque: usize,
    /// What could not be seen.
    pub warnings: Vec<Problem>,
}

#[derive(Debug, Clone, Default)]
pub struct DeviceHolders {
    /// Oldest first.
    pub holders: Vec<Holder>,
    pub unattributed: Unattributed,
    /// `None` if NVML gave no answer for it.
    pub usage: Option<Usage>,
}

/// What is in use on a device, by nobody that we can name.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Unattributed {
    /// As NVML gives them. They may be of another PID namespace, or have ended.
    pub pids: Vec<u32>,
    pub memory_bytes: u64,
    pub(crate) computes: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HolderKind {
    /// Also a pod's container that has its GPU from the kubelet, and does not run now.
    Container,
    /// A process on the host.
    Process,
    /// One that only draws, such as Xorg. It keeps nobody from the GPU.
    Display,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Holder {
    pub kind: HolderKind,
    pub identity: Identity,
    pub since: Option<Time>,
    /// Its processes on this device.
    pub pids: Vec<u32>,
    /// `None` where NVML does not tell.
    pub memory_bytes: Option<u64>,
    pub utilization_percent: Option<u32>,
    /// The first process of a container that runs.
    pub leader: Option<u32>,
}

impl DeviceHolders {
    /// Those who keep others from the device.
    pub fn blocking(&self) -> impl Iterator<Item = &Holder> {
        (self.holders.iter()).filter(|holder| holder.kind != HolderKind::Display)
    }

    /// Whether NVML has listed its processes. If not, anyone may be at work on it.
    pub fn is_known(&self) -> bool {
        self.usage
            .as_ref()
            .is_some_and(|usage| usage.processes.is_some())
    }

    pub fn is_held(&self) -> bool {
        self.blocking().next().is_some() || self.unattributed.is_work()
    }
}

impl Unattributed {
    /// Whether somebody is at work on the device.
    pub fn is_work(&self) -> bool {
        self.computes || self.memory_bytes >= MAX_IDLE_MEMORY
    }
}

impl Holder {
    pub fn short_id(&self) -> Option<&str> {
        let id = self.identity.container_id.as_deref()?;
        let is_digest = id.len() == 64 && id.is_ascii();
        Some(if is_digest { &id[..SHORT_ID] } else { id })
    }
}

/// How people know it. Its owner chooses the text, so control characters are escaped.
impl Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Identity {
            pod,
            namespace,
            name,
            ..
        } = &self.identity;
        let name = name.as_deref().or(self.short_id()).unwrap_or("?");
        let text = match (self.kind, namespace, pod, self.pids.first()) {
            (HolderKind::Container, Some(namespace), Some(pod), _) => {
                format!("{namespace}/{pod}/{name}")
            }
            (HolderKind::Process | HolderKind::Display, .., Some(pid)) => {
                format!("{name} (pid {pid})")
            }
            _ => name.to_owned(),
        };
        f.write_str(&gpukit_model::text::printable(&text))
    }
}
