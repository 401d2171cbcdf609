//! Has the large executable do what needs NVML, in a process that is killed at a deadline.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use gpukit_linux::program;
use gpukit_model::{ErrorKind, Problem, Remedy, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Runs a hidden subcommand of `gpukit`, which takes JSON as its argument and prints JSON. `remedy`
/// is for a command that fails or hangs.
pub(crate) fn ask<T: DeserializeOwned>(
    subcommand: &str,
    question: &impl Serialize,
    timeout: Duration,
    remedy: &str,
) -> Result<T> {
    let argument = serde_json::to_string(question).remedy("use paths that are UTF-8")?;
    let mut command = Command::new(gpukit_program()?);
    command.args([subcommand, &argument]).current_dir("/");
    let output = program::run(&mut command, timeout).remedy(remedy)?;
    last_line(&output).remedy("install gpukit and gpukit-runtime of the same release side by side")
}

/// A driver library may have printed something before the reply.
fn last_line<T: DeserializeOwned>(output: &[u8]) -> Result<T, String> {
    let mut lines = output.trim_ascii_end().rsplit(|byte| *byte == b'\n');
    let line = lines.next().unwrap_or_default();
    serde_json::from_slice(line).map_err(|error| format!("cannot read gpukit's answer: {error}"))
}

fn gpukit_program() -> Result<PathBuf> {
    program::beside_this_one("gpukit")
        .or_else(|| program::find("gpukit"))
        .ok_or_else(|| {
            let cause = "cannot find the program gpukit, which asks the driver for its GPUs";
            Problem::new(cause, "put it in the same directory as gpukit-runtime")
                .with_kind(ErrorKind::NotFound)
        })
}
