//! Turns the two executables into what is handed out. It compiles and downloads nothing:
//! `cargo xtask dist` does that, and the tests install what the same code has packed.

mod arch;
pub mod archives;
mod deb;
mod files;
pub mod hardware;
pub mod image;
pub mod licences;
pub mod limits;
mod oci_archive;
mod package;
mod relations;
mod rpm;
mod tools;

use std::path::Path;

pub use arch::Arch;
pub use package::Package;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The executables, each with its other names.
pub const PROGRAMS: [(&str, &[&str]); 2] = [
    (
        "gpukit",
        &[
            "nvidia-ctk",
            "nvidia-ctk-installer",
            "nvidia-toolkit",
            "nvidia-container-cli",
            "nvidia-device-plugin",
        ],
    ),
    (
        "gpukit-runtime",
        &[
            "nvidia-container-runtime",
            "nvidia-container-runtime.cdi",
            "nvidia-container-runtime.legacy",
            "nvidia-container-runtime-hook",
            "nvidia-container-toolkit",
            "nvidia-cdi-hook",
        ],
    ),
];

pub fn repository() -> &'static Path {
    let manifest = Path::new(env!("CARGO_MANIFEST_DIR"));
    manifest.ancestors().nth(2).unwrap_or(Path::new("/"))
}
