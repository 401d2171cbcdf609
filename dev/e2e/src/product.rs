//! Building the two executables, and installing them in a sandbox.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs, io};

use gpukit_dist::{Arch, PROGRAMS, image, licences};
use gpukit_sim::must;
use serde_json::Value;

use crate::{Outcome, Part, cache, repository, symlink, write_program};

/// Names a directory that holds both executables. If it is set, nothing is built.
pub const PROGRAMS_VARIABLE: &str = "GPUKIT_E2E_PROGRAMS";

fn build() -> PathBuf {
    // The same packages as a plain `cargo build`, so that the two share their results.
    let outcome = Outcome::of(
        Command::new(env::var_os("CARGO").unwrap_or("cargo".into()))
            .args([
                "build",
                "--quiet",
                "--message-format=json-render-diagnostics",
            ])
            .current_dir(repository()),
    );
    assert!(
        outcome.succeeded(),
        "the product does not build:\n{}",
        outcome.stderr
    );
    let directory = outcome.stdout.lines().find_map(|line| {
        let message: Value = serde_json::from_str(line).ok()?;
        Some(
            Path::new(message["executable"].as_str()?)
                .parent()?
                .to_owned(),
        )
    });
    directory.unwrap_or_else(|| panic!("cargo named no executable"))
}

/// Builds the executables if they are stale, and returns their directory.
pub fn build_product() -> &'static Path {
    static DIRECTORY: OnceLock<PathBuf> = OnceLock::new();
    DIRECTORY.get_or_init(|| env::var_os(PROGRAMS_VARIABLE).map_or_else(build, PathBuf::from))
}

/// Copies the executables into `directory`, with their other names as links.
pub fn install_product(directory: impl AsRef<Path>) {
    for (name, aliases) in PROGRAMS {
        let source = build_product().join(name);
        write_program(
            directory.as_ref().join(name),
            must(&source, fs::read(&source)),
        );
        for alias in aliases {
            symlink(name, directory.as_ref().join(alias));
        }
    }
}

/// The product's image with this machine's glibc, which programs that were built here need, and the
/// busybox of [`Part::Base`], which must have been fetched.
pub fn product_image(programs: &Path, name: &str) -> io::Result<Vec<u8>> {
    let sources = image::Sources {
        arch: Arch::HOST,
        programs,
        libraries: Path::new("/"),
        busybox: &cache().join(Part::Base.name()),
        licences: licences::LEFT_OUT,
    };
    image::build(&sources, name)
}
