//! The programs of the deb or the rpm. The package manager owns them, so they have no generations.

use std::path::Path;

use gpukit_linux::file::{self, KIB};
use gpukit_linux::program;
use gpukit_model::programs::{OUR_RUNTIME, PRESTART_HOOKS, RUNTIME};
use gpukit_model::rootfs::HOOK_NAME;

pub(crate) const PROGRAMS: &str = "/usr/bin";
pub(super) const STATE: &str = "/var/lib/gpukit/package";
/// Holds the package's version.
const MARKER: &str = "/usr/lib/gpukit/package";
pub(crate) const RUNTIMES: [&str; 4] = [
    RUNTIME,
    "nvidia-container-runtime.cdi",
    "nvidia-container-runtime.legacy",
    OUR_RUNTIME,
];

/// The version of the installed package, if there is one.
pub fn version() -> Option<String> {
    Some(file::read_text(MARKER, KIB).ok()?.trim().to_owned())
}

/// Whether the running program is the package's.
pub(super) fn is_running() -> bool {
    let gpukit = Path::new(PROGRAMS).join("gpukit");
    program::this_one().is_ok_and(|this| this == gpukit) && Path::new(MARKER).exists()
}

/// Whether `program` is one of its runtimes. Docker also accepts a bare name.
pub(crate) fn holds(program: &str) -> bool {
    let (directory, name) = program.rsplit_once('/').unwrap_or((PROGRAMS, program));
    RUNTIMES.contains(&name) && program::is_same(Path::new(directory), Path::new(PROGRAMS))
}

pub(super) fn missing_programs() -> impl Iterator<Item = &'static str> {
    let names = RUNTIMES
        .into_iter()
        .chain(PRESTART_HOOKS)
        .chain([HOOK_NAME]);
    names.filter(|name| !program::is_executable(&Path::new(PROGRAMS).join(name)))
}
