//! Asks the kubelet's engine, over the CRI, whether it would act on CDI devices.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gpukit_model::Problem;
use gpukit_model::programs::is_gpu_runtime;
use prost::Message;
use serde_json::Value;

use crate::grpc;

/// Where engines listen. A plain containerd comes last, since Docker brings one to any node.
pub(crate) const SOCKETS: [&str; 6] = [
    "/run/k3s/containerd/containerd.sock",
    "/run/k0s/containerd.sock",
    "/var/snap/microk8s/common/run/containerd.sock",
    "/run/crio/crio.sock",
    "/run/cri-dockerd.sock",
    "/run/containerd/containerd.sock",
];

/// Whether this may be the socket of an engine that listens in an unusual place.
pub(crate) fn is_socket(path: &Path) -> bool {
    (SOCKETS.iter()).any(|usual| Path::new(usual).file_name() == path.file_name())
}

#[derive(Clone, PartialEq, Message)]
struct VersionAnswer {
    #[prost(string, tag = "2")]
    name: String,
    #[prost(string, tag = "3")]
    version: String,
}

#[derive(Clone, PartialEq, Message)]
struct StatusRequest {
    #[prost(bool, tag = "1")]
    verbose: bool,
}

#[derive(Clone, PartialEq, Message)]
struct StatusAnswer {
    #[prost(btree_map = "string, string", tag = "2")]
    info: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Engine {
    pub(crate) name: String,
    pub(crate) version: String,
    /// containerd's `enable_cdi`, as the running process has it.
    pub(crate) enable_cdi: Option<bool>,
    /// Our runtime or NVIDIA's, if containerd starts every pod through it.
    pub(crate) default_gpu_runtime: Option<PathBuf>,
}

impl Engine {
    pub(crate) async fn ask(socket: &Path) -> std::io::Result<Self> {
        let VersionAnswer { name, version } =
            grpc::call(socket, "/runtime.v1.RuntimeService/Version", &()).await?;
        let verbose = StatusRequest { verbose: true };
        let status: StatusAnswer =
            grpc::call(socket, "/runtime.v1.RuntimeService/Status", &verbose).await?;
        let config = status
            .info
            .get("config")
            .and_then(|text| serde_json::from_str::<Value>(text).ok());
        let config = config.unwrap_or_default();
        let handlers = &config["containerd"];
        let default = handlers["defaultRuntimeName"].as_str().unwrap_or_default();
        let program = handlers["runtimes"][default]["options"]["BinaryName"].as_str();
        Ok(Self {
            name,
            version,
            enable_cdi: config["enableCDI"].as_bool(),
            default_gpu_runtime: program
                .filter(|name| is_gpu_runtime(name))
                .map(PathBuf::from),
        })
    }

    /// Why it would start a container without the devices named in the CRI's own field, or else in
    /// annotations.
    pub(crate) fn ignores_cdi(&self, by_annotation: bool) -> Option<Problem> {
        let first = if by_annotation { [1, 7, 0] } else { [1, 7, 2] };
        let (why, remedy) = if self.is_containerd_in([0, 0, 0]..first) {
            (
                "ignores CDI devices",
                "upgrade to containerd 1.7.2 or later, or use the list strategy volume-mounts with gpukit's runtime",
            )
        } else if self.enable_cdi == Some(false) {
            (
                "has enable_cdi off and ignores CDI devices",
                "run `nvidia-ctk runtime configure --runtime=containerd --cdi.enabled` and restart containerd",
            )
        } else {
            return None;
        };
        Some(Problem::new(
            format!("{} {} {why}", self.name, self.version),
            remedy,
        ))
    }

    /// Why it would start a container without the CDI devices that an NRI plugin adds.
    pub(crate) fn ignores_cdi_from_nri(&self) -> Option<Problem> {
        let ignores = self.is_containerd_in([0, 0, 0]..[1, 7, 30])
            || self.is_containerd_in([2, 0, 0]..[2, 1, 0]);
        ignores.then(|| {
            Problem::new(
                format!(
                    "{} {} ignores the CDI devices that an NRI plugin adds",
                    self.name, self.version
                ),
                "upgrade to containerd 1.7.30, or to 2.1 or later",
            )
        })
    }

    fn is_containerd_in(&self, versions: std::ops::Range<[u32; 3]>) -> bool {
        // As in v1.7.24, 1.6.20~ds1 and v2.0.4-k3s2.
        let parts = self
            .version
            .trim_start_matches('v')
            .split(|c: char| !c.is_ascii_digit());
        let numbers: Vec<u32> = parts.map_while(|part| part.parse().ok()).collect();
        self.name == "containerd"
            && numbers
                .first_chunk()
                .is_some_and(|version| versions.contains(version))
    }
}
