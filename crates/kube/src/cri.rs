//! Asks an engine over the CRI whether it runs, whether it would apply CDI devices, and which pods
//! it has.

use std::io;
use std::path::{Path, PathBuf};

use gpukit_linux::host::Host;
use gpukit_model::programs::is_gpu_runtime;
use gpukit_model::{ErrorKind, Problem, Remedy, Result};
use serde_json::Value;

use crate::proto::call;
use crate::proto::cri::runtime_service_client::RuntimeServiceClient as Client;
use crate::proto::cri::{
    ListPodSandboxRequest, PodSandboxMetadata, PodSandboxState, StatusRequest,
    StopContainerRequest, VersionRequest, VersionResponse,
};
use crate::sockets;

const START_ENGINE: &str = "start the engine, or name its socket with --cri-socket";

/// Whether the engine serves the CRI. containerd keeps running when its CRI plugin rejects the
/// config, and then no pod starts. This blocks, so async code must not call it.
pub fn answers(socket: &Path) -> io::Result<bool> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_all().build()?;
    Ok(runtime.block_on(version(socket)).is_ok())
}

async fn version(socket: &Path) -> io::Result<VersionResponse> {
    let send = |channel| async { Client::new(channel).version(VersionRequest {}).await };
    call(socket, send).await
}

/// Where to find the engine that runs the node's pods.
#[derive(Debug, Clone)]
pub struct Cri {
    pub host: Option<Host>,
    /// A path on the host. Without it, the usual sockets are tried.
    pub socket: Option<PathBuf>,
}

impl Cri {
    /// The pods that have not ended.
    pub(crate) async fn pods(&self) -> Result<Vec<PodSandboxMetadata>> {
        let request = ListPodSandboxRequest {};
        let send = |channel| async { Client::new(channel).list_pod_sandbox(request).await };
        let listed = call(&self.find().await?, send).await.remedy(START_ENGINE)?;
        let pods = listed.items.into_iter();
        let ready = pods.filter(|pod| pod.state() == PodSandboxState::SandboxReady);
        Ok(ready.filter_map(|pod| pod.metadata).collect())
    }

    /// Does nothing to a container that does not run.
    pub(crate) async fn kill(&self, container_id: String) -> Result<()> {
        let request = StopContainerRequest { container_id };
        let send = |channel| async { Client::new(channel).stop_container(request).await };
        (call(&self.find().await?, send).await.map(drop)).remedy(START_ENGINE)
    }

    async fn find(&self) -> Result<PathBuf> {
        for socket in sockets::cri(self.host.as_ref(), self.socket.as_deref()) {
            if version(&socket).await.is_ok() {
                return Ok(socket);
            }
        }
        Err(Problem::new(
            "no engine answers on a CRI socket",
            START_ENGINE,
        ))
    }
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
    pub(crate) async fn ask(socket: &Path) -> io::Result<Self> {
        let version = version(socket).await?;
        let request = StatusRequest { verbose: true };
        let send = |channel| async { Client::new(channel).status(request).await };
        let status = call(socket, send).await?;
        let config = status
            .info
            .get("config")
            .and_then(|text| serde_json::from_str::<Value>(text).ok());
        let config = config.unwrap_or_default();
        let handlers = &config["containerd"];
        let default = handlers["defaultRuntimeName"].as_str().unwrap_or_default();
        let program = handlers["runtimes"][default]["options"]["BinaryName"].as_str();
        Ok(Self {
            name: version.runtime_name,
            version: version.runtime_version,
            enable_cdi: config["enableCDI"].as_bool(),
            default_gpu_runtime: program
                .filter(|name| is_gpu_runtime(name))
                .map(PathBuf::from),
        })
    }

    /// Fails if the engine would ignore the CDI devices in the CRI's own field, or in annotations.
    pub(crate) fn check_cdi(&self, by_annotation: bool) -> Result<()> {
        let first = if by_annotation { [1, 7, 0] } else { [1, 7, 2] };
        if self.is_containerd_in([0, 0, 0]..first) {
            return self.unsupported(
                "ignores CDI devices",
                "upgrade to containerd 1.7.2 or later, or use the list strategy volume-mounts with gpukit's runtime",
            );
        }
        if self.enable_cdi == Some(false) {
            return self.unsupported(
                "has enable_cdi off and ignores CDI devices",
                "run `nvidia-ctk runtime configure --runtime=containerd --cdi.enabled` and restart containerd",
            );
        }
        Ok(())
    }

    pub(crate) fn check_cdi_from_nri(&self) -> Result<()> {
        if self.is_containerd_in([0, 0, 0]..[1, 7, 30])
            || self.is_containerd_in([2, 0, 0]..[2, 1, 0])
        {
            return self.unsupported(
                "ignores the CDI devices that an NRI plugin adds",
                "upgrade to containerd 1.7.30, or to 2.1 or later",
            );
        }
        Ok(())
    }

    fn unsupported(&self, why: &str, remedy: &str) -> Result<()> {
        let cause = format!("{} {} {why}", self.name, self.version);
        Err(Problem::new(cause, remedy).with_kind(ErrorKind::Unsupported))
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
