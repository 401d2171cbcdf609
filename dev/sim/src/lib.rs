//! A simulated GPU node: a driver's files, its kernel files and device nodes, and a stand-in for
//! NVML. Describe a [`Node`], install it inside `testbed/sandbox`, and change it through the
//! [`Simulation`] that comes back. `docs/testing.md` has examples.
#![allow(clippy::panic, reason = "a test cannot go on without its node")]

mod changes;
mod cuda;
mod driver;
mod gpu;
mod jetson;
mod kernel;
mod layout;
mod library;
mod node;
mod nvml;
mod packaged;
mod sensors;
mod simulation;
mod tree;
mod usage;
mod wsl2;

pub use cuda::{Cuda, CudaFault};
pub use driver::{Driver, Files};
pub use gpu::{Brand, Gpu, Link, MigDevice};
pub use jetson::{CSV_DIRECTORY, VIDEO_GROUP};
pub use layout::Layout;
pub use library::Library;
pub use node::{Mishap, Module, Node, Nvml, Platform};
pub use sensors::{Fabric, Sensors};
pub use simulation::Simulation;
pub use usage::{GpuProcess, ProcessList, Work};
pub use wsl2::driver_store;

/// The multiarch directory name, such as `x86_64-linux-gnu`.
pub const TRIPLET: &str = if cfg!(target_arch = "aarch64") {
    "aarch64-linux-gnu"
} else {
    "x86_64-linux-gnu"
};

/// The executable of `gpukit-sim-probe`, linked against this machine's glibc.
pub const PROBE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/probe"));

/// Where the simulator keeps its own files. The stand-in NVML and `modprobe` know this path too.
const STATE: &str = "/.testbed/sim";

/// Whether this process runs inside `testbed/sandbox`, where the system's directories may be changed.
pub fn in_sandbox() -> bool {
    std::path::Path::new("/.testbed/proc/self").exists()
}

/// Returns `bytes` with the first `old` overwritten by `new` and padded with NULs.
pub fn patched(bytes: &[u8], old: &str, new: &str) -> Vec<u8> {
    assert!(
        new.len() <= old.len(),
        "{new:?} does not fit in place of {old:?}"
    );
    let old = old.as_bytes();
    let Some(at) = (0..bytes.len()).find(|&at| bytes[at] == old[0] && bytes[at..].starts_with(old))
    else {
        panic!("found nothing to replace by {new:?}");
    };
    [
        &bytes[..at],
        new.as_bytes(),
        &vec![0; old.len() - new.len()],
        &bytes[at + old.len()..],
    ]
    .concat()
}

/// Unwraps the result of a file operation, naming the file if it failed.
#[track_caller]
pub fn must<T>(path: impl AsRef<std::path::Path>, result: Result<T, impl std::fmt::Display>) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("{}: {error}", path.as_ref().display()),
    }
}
