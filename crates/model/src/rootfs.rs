//! The work that one hook process does inside a container's root.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::Version;
use crate::edits::Hook;

/// The `argv[0]` under which `gpukit-runtime` is a hook, whatever its file is called.
pub const HOOK_NAME: &str = "nvidia-cdi-hook";
/// The hook's subcommand that does all of [`RootfsEdits`].
pub const HOOK_COMMAND: &str = "prepare-rootfs";
/// Where NVIDIA's images keep the forward-compatible `libcuda`.
pub const CUDA_COMPAT_DIRECTORY: &str = "/usr/local/cuda/compat";

/// The hook's subcommand that passes the shim's claim of GPUs on to the container.
pub const CLAIM_HOOK: &str = "claim-gpus";
/// A variable of our hooks, with the record that the shim wants written for the container. It is
/// no flag, because the release that a rollback returns to refuses a flag that it does not know.
pub const GRANT_VARIABLE: &str = "GPUKIT_GRANT";
/// The value of [`GRANT_VARIABLE`] in a CDI spec. It says that the spec's `all` has a hook of its
/// own, so a container without that hook has named its GPUs.
pub const GRANT_BY_CDI_NAME: &str = "by-cdi-name";

/// The hooks by which a CDI device says what to do with a GPU that has a fatal fault or is
/// cordoned. A container that has such a GPU and neither hook is refused. Both also record that the
/// container was given `all`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FaultyGpus {
    /// For `all`.
    LeaveOut,
    /// For monitoring. The hook is a marker, which an image cannot forge as it could a variable.
    Keep,
}

impl FaultyGpus {
    pub const fn command(self) -> &'static str {
        match self {
            Self::LeaveOut => "leave-out-faulty-gpus",
            Self::Keep => "keep-faulty-gpus",
        }
    }

    /// `program` is `gpukit-runtime` under any name.
    pub fn hook(self, program: PathBuf) -> Hook {
        host_hook(program, self.command())
    }
}

/// A hook that runs on the host, once the container's process exists.
pub fn host_hook(program: PathBuf, command: &str) -> Hook {
    let args = [HOOK_NAME, command].map(str::to_owned);
    own_hook("createRuntime", program, args.into())
}

pub(crate) fn own_hook(stage: &str, path: PathBuf, args: Vec<String>) -> Hook {
    Hook {
        hook_name: stage.to_owned(),
        path,
        args,
        // With no `env`, runc would pass the container's, LD_PRELOAD included.
        env: vec!["NVIDIA_CTK_DEBUG=false".to_owned()],
        timeout: None,
    }
}

/// All paths are as the container sees them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RootfsEdits {
    /// The mounted libraries end in `.so.<this>`. Other versions in the image must lose to them.
    pub driver_version: Option<Version>,
    /// Includes the SONAME link of each mounted library.
    pub links: Vec<Link>,
    /// Directories with mounted libraries, which the loader must search.
    pub library_directories: Vec<PathBuf>,
    /// Absent where it is switched off, or the GPUs do not support forward compatibility.
    pub cuda_compat: Option<CudaCompat>,
    /// Show the container `ModifyDeviceFiles: 0`, so that its libraries make no device nodes.
    pub freeze_device_nodes: bool,
    /// Limit EGL to the GPUs whose nodes the container has.
    pub application_profile: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Link {
    pub path: PathBuf,
    pub target: PathBuf,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CudaCompat {
    pub directory: PathBuf,
    pub host_cuda_version: Option<Version>,
}

impl RootfsEdits {
    /// The hook's whole `argv`.
    pub fn hook_args(&self) -> Vec<String> {
        let mut args = vec![HOOK_NAME.to_owned(), HOOK_COMMAND.to_owned()];
        if let Some(version) = &self.driver_version {
            args.push(format!("--host-driver-version={version}"));
        }
        for Link { path, target } in &self.links {
            args.push(format!("--link={}::{}", target.display(), path.display()));
        }
        for directory in &self.library_directories {
            args.push(format!("--folder={}", directory.display()));
        }
        if let Some(compat) = &self.cuda_compat {
            let directory = compat.directory.display();
            args.push(format!("--cuda-compat-container-root={directory}"));
            if let Some(version) = &compat.host_cuda_version {
                args.push(format!("--host-cuda-version={version}"));
            }
        }
        if self.freeze_device_nodes {
            args.push("--disable-device-node-modification".to_owned());
        }
        if self.application_profile {
            args.push("--update-application-profile".to_owned());
        }
        args
    }
}
