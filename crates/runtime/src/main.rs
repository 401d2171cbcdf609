//! `gpukit-runtime`: the shim that every container passes through, and the hooks.

#![cfg_attr(not(test), no_main)]

mod args;
mod prestart;
mod shim;

use std::path::Path;
use std::process::ExitCode;

use gpukit_config::Mode;
use gpukit_model::programs::PRESTART_HOOKS;
use gpukit_model::rootfs::HOOK_NAME;

#[cfg(not(target_env = "gnu"))]
compile_error!("only glibc gives this `main` its arguments; for a static build, use `+crt-static`");

/// C's, for the reason in [`gpukit_linux::startup`]. The standard library gets the arguments from
/// glibc.
#[cfg_attr(not(test), expect(unsafe_code), unsafe(no_mangle))]
extern "C" fn main() -> std::ffi::c_int {
    gpukit_linux::startup::prepare();
    let outcome = run();
    // An `ExitCode` does not tell its number. Unlike a return, `exit` flushes the output.
    let status = (0..=u8::MAX).find(|status| ExitCode::from(*status) == outcome);
    std::process::exit(status.unwrap_or(1).into())
}

fn run() -> ExitCode {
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
        // A hook's config may give it any argv[0], and no runtime has this command.
        _ if args == ["prestart"] => prestart::main(args),
        _ => shim::main(&args, None),
    }
}
