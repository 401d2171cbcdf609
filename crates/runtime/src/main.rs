//! `gpukit-runtime`: the shim that every container passes through, and the hooks.

mod args;
mod prestart;
mod shim;

use std::path::Path;
use std::process::ExitCode;

use gpukit_config::Mode;
use gpukit_model::programs::PRESTART_HOOKS;
use gpukit_model::rootfs::HOOK_NAME;

fn main() -> ExitCode {
    gpukit_linux::program::keep_exit_statuses();
    let mut args = std::env::args_os();
    let called_as = args.next().unwrap_or_default();
    let args: Vec<_> = args.collect();
    match Path::new(&called_as)
        .file_name()
        .and_then(|name| name.to_str())
        // NVIDIA's wrapper scripts add the suffix.
        .map(|name| name.trim_end_matches(".real"))
    {
        Some(HOOK_NAME) => gpukit_inject::hook::main(args),
        Some(name) if PRESTART_HOOKS.contains(&name) => prestart::main(args),
        Some("nvidia-container-runtime.cdi") => shim::main(&args, Some(Mode::Cdi)),
        Some("nvidia-container-runtime.legacy") => shim::main(&args, Some(Mode::Legacy)),
        // An OCI config may give a hook any argv[0]. No low-level runtime has this command, so it
        // is ours.
        _ if args == ["prestart"] => prestart::main(args),
        _ => shim::main(&args, None),
    }
}
