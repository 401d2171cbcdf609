//! What must hold for each parser, whatever its input. `cargo xtask fuzz` searches for inputs that
//! break it, and `cargo test` checks it on the seeds.
// The unit tests of the two included files run in their own crates.
#![cfg(not(test))]
#![allow(
    clippy::unwrap_used,
    clippy::panic,
    reason = "a panic is how a target reports a fault"
)]

mod arguments;
mod configs;
mod engines;
mod host;
mod loader;
mod monitoring;
mod oci;
mod requests;
mod sharing;
mod sockets;

// The two scanners are private to their programs.
#[path = "../../../crates/inject/src/hook/args.rs"]
mod hook_args;
#[path = "../../../crates/runtime/src/args.rs"]
mod runc_args;

use std::fs;
use std::path::{Path, PathBuf};

use gpukit_inject::log;
use gpukit_model::Problem;
use tempfile::TempDir;

pub struct Target {
    pub name: &'static str,
    /// Panics on a fault. Returns whether the input got as far as the properties.
    pub check: fn(&[u8]) -> bool,
    /// Each seed must get as far as the properties.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub fn targets() -> impl Iterator<Item = &'static Target> {
    [
        loader::TARGETS,
        oci::TARGETS,
        requests::TARGETS,
        host::TARGETS,
        arguments::TARGETS,
        configs::TARGETS,
        engines::TARGETS,
        sockets::TARGETS,
        monitoring::TARGETS,
        sharing::TARGETS,
    ]
    .into_iter()
    .flatten()
}

fn texts(seeds: &[&str]) -> Vec<Vec<u8>> {
    seeds.iter().map(|seed| seed.as_bytes().to_vec()).collect()
}

/// An input of several texts has NULs between them. Those that it lacks are empty.
fn parts<const N: usize>(input: &[u8]) -> [String; N] {
    let mut parts = input.splitn(N, |byte| *byte == 0);
    [(); N].map(|()| String::from_utf8_lossy(parts.next().unwrap_or_default()).into_owned())
}

/// As an editor on Windows would save it, if it is not so already.
fn with_bom_and_crlf(text: &str) -> Option<String> {
    let is_plain = !text.contains(['\r', '\u{feff}']);
    is_plain.then(|| format!("\u{feff}{}", text.replace('\n', "\r\n")))
}

/// The value, or a check that the refusal tells the user something.
#[track_caller]
fn accepted<T>(result: Result<T, Problem>) -> Option<T> {
    result
        .inspect_err(|problem| assert!(!problem.cause.is_empty() && !problem.remedy.is_empty()))
        .ok()
}

/// A directory for one input's files, in memory where that can be had.
struct Scratch(TempDir);

impl Scratch {
    fn new() -> Self {
        let directory = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir());
        Self(directory.unwrap())
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        path
    }
}
