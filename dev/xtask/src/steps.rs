//! The commands and builds that the tasks are made of.

use std::env;
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

use gpukit_e2e::repository;

use crate::Result;

pub(crate) fn step(name: &str, command: &mut Command) -> Result {
    println!("== {name}");
    let start = Instant::now();
    let status = command
        .current_dir(repository())
        .status()
        .map_err(|error| format!("cannot run {command:?}: {error}"))?;
    if !status.success() {
        return Err(format!("{name} failed: {command:?}").into());
    }
    println!("== {name}: passed in {} s", start.elapsed().as_secs());
    Ok(())
}

pub(crate) fn cargo(arguments: &[&str]) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    command.args(arguments);
    command
}

pub(crate) fn cargo_home() -> PathBuf {
    let usual = || env::home_dir().unwrap_or_default().join(".cargo");
    env::var_os("CARGO_HOME").map_or_else(usual, PathBuf::from)
}

pub(crate) fn built(profile: &str) -> PathBuf {
    let target = env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into());
    repository().join(target).join(profile)
}

/// What rustc is told for the static runtime, with any toolchain.
pub(crate) const STATIC_FLAG: &str = "-Ctarget-feature=+crt-static";

/// Returns the executable.
pub(crate) fn build_static_runtime() -> Result<PathBuf> {
    let mut command = cargo(&[
        "rustc",
        "--locked",
        "--profile=static",
        "-pgpukit-runtime",
        "--",
    ]);
    step("static runtime", command.arg(STATIC_FLAG))?;
    Ok(built("static").join("gpukit-runtime"))
}

pub(crate) fn build_release() -> Result {
    step("release", &mut cargo(&["build", "--locked", "--release"]))?;
    build_static_runtime().map(drop)
}
