//! The names by which engines and configs know the small executable.

pub const OUR_RUNTIME: &str = "gpukit-runtime";
/// The shim's other names start with this.
pub const RUNTIME: &str = "nvidia-container-runtime";
/// Docker adds one of these to a container for `--gpus`.
pub const PRESTART_HOOKS: [&str; 2] = ["nvidia-container-runtime-hook", "nvidia-container-toolkit"];

/// What enroot, LXC, Apptainer and ctr before 2.3 call.
pub const CONTAINER_CLI: &str = "nvidia-container-cli";

/// Whether a name or a path is that of our shim, or of NVIDIA's.
pub fn is_gpu_runtime(program: &str) -> bool {
    let name = program.rsplit('/').next().unwrap_or_default();
    name.starts_with(RUNTIME) || name == OUR_RUNTIME
}
