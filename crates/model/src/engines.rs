//! Container engines, and where each keeps its config and listens.

use std::fmt::{self, Display};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{ErrorKind, Problem, Result};

/// The format of an engine's config. k3s and its like bundle a containerd.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Containerd,
    Crio,
    Docker,
}

/// An engine's usual paths on the host.
#[derive(Debug)]
pub struct EnginePaths {
    pub name: &'static str,
    pub kind: Kind,
    /// The main config is the first of these that exists. Empty if `gpukit install` does not edit it.
    pub configs: &'static [&'static str],
    /// The file that the engine renders from its config, if that is a template.
    pub rendered: Option<&'static str>,
    /// Where gpukit's drop-in goes, if the engine reads any.
    pub drop_in: Option<&'static str>,
    pub socket: &'static str,
    /// Where the kubelet reaches it, if that is not `socket`.
    pub cri_socket: Option<&'static str>,
    /// A node runs one of these systemd units.
    pub units: &'static [&'static str],
    /// The directory in which its containerd keeps the bundles of running containers.
    pub tasks: Option<&'static str>,
}

pub const DOCKER: EnginePaths = EnginePaths {
    name: "docker",
    kind: Kind::Docker,
    configs: &["/etc/docker/daemon.json"],
    rendered: None,
    drop_in: None,
    socket: "/run/docker.sock",
    cri_socket: Some("/run/cri-dockerd.sock"),
    units: &["docker"],
    tasks: Some("/run/docker/containerd/daemon/io.containerd.runtime.v2.task"),
};

pub const CONTAINERD: EnginePaths = EnginePaths {
    name: "containerd",
    kind: Kind::Containerd,
    configs: &["/etc/containerd/config.toml"],
    rendered: None,
    drop_in: Some("/etc/containerd/conf.d/99-nvidia.toml"),
    socket: "/run/containerd/containerd.sock",
    cri_socket: None,
    units: &["containerd"],
    tasks: Some("/run/containerd/io.containerd.runtime.v2.task"),
};

pub const CRIO: EnginePaths = EnginePaths {
    name: "crio",
    kind: Kind::Crio,
    configs: &["/etc/crio/crio.conf"],
    drop_in: Some("/etc/crio/crio.conf.d/99-nvidia.toml"),
    socket: "/run/crio/crio.sock",
    units: &["crio"],
    tasks: None,
    ..CONTAINERD
};

pub const K3S: EnginePaths = EnginePaths {
    name: "k3s",
    configs: &[
        "/var/lib/rancher/k3s/agent/etc/containerd/config-v3.toml.tmpl",
        "/var/lib/rancher/k3s/agent/etc/containerd/config.toml.tmpl",
        "/var/lib/rancher/k3s/agent/etc/containerd/config.toml",
    ],
    drop_in: None,
    socket: "/run/k3s/containerd/containerd.sock",
    units: &["k3s", "k3s-agent"],
    tasks: Some("/run/k3s/containerd/io.containerd.runtime.v2.task"),
    ..CONTAINERD
};

pub const RKE2: EnginePaths = EnginePaths {
    name: "rke2",
    configs: &[
        "/var/lib/rancher/rke2/agent/etc/containerd/config-v3.toml.tmpl",
        "/var/lib/rancher/rke2/agent/etc/containerd/config.toml.tmpl",
        "/var/lib/rancher/rke2/agent/etc/containerd/config.toml",
    ],
    units: &["rke2-server", "rke2-agent"],
    ..K3S
};

const MICROK8S: EnginePaths = EnginePaths {
    name: "microk8s",
    configs: &["/var/snap/microk8s/current/args/containerd-template.toml"],
    rendered: Some("/var/snap/microk8s/current/args/containerd.toml"),
    socket: "/var/snap/microk8s/common/run/containerd.sock",
    units: &["snap.microk8s.daemon-containerd"],
    tasks: Some("/var/snap/microk8s/common/run/containerd/io.containerd.runtime.v2.task"),
    ..K3S
};

const K0S: EnginePaths = EnginePaths {
    name: "k0s",
    configs: &[],
    socket: "/run/k0s/containerd.sock",
    units: &[],
    tasks: Some("/run/k0s/containerd/io.containerd.runtime.v2.task"),
    ..K3S
};

/// On a node with several engines, the first decides the low-level runtime.
pub const ENGINES: [EnginePaths; 7] = [DOCKER, CONTAINERD, CRIO, K3S, RKE2, MICROK8S, K0S];

/// The sockets that a kubelet may use, likeliest first. A plain containerd comes last, because
/// Docker brings one to any node.
pub fn cri_sockets() -> [&'static str; 6] {
    [K3S, K0S, MICROK8S, CRIO, DOCKER, CONTAINERD].map(|one| one.cri_socket.unwrap_or(one.socket))
}

impl Kind {
    /// The paths of the engine when no distribution bundles it.
    pub const fn paths(self) -> &'static EnginePaths {
        match self {
            Self::Containerd => &CONTAINERD,
            Self::Crio => &CRIO,
            Self::Docker => &DOCKER,
        }
    }

    pub const fn program(self) -> &'static str {
        match self {
            Self::Docker => "dockerd",
            _ => self.paths().name,
        }
    }
}

impl Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.paths().name)
    }
}

impl FromStr for Kind {
    type Err = Problem;

    fn from_str(name: &str) -> Result<Self> {
        let mut kinds = [Self::Containerd, Self::Crio, Self::Docker].into_iter();
        kinds.find(|kind| kind.paths().name == name).ok_or_else(|| {
            Problem::new(
                format!("{name:?} is not an engine that can be configured"),
                "name containerd, crio or docker (podman uses CDI specs and needs no config)",
            )
            .with_kind(ErrorKind::InvalidInput)
        })
    }
}
