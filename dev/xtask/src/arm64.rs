//! `cargo xtask arm64`: what can be run of the arm64 build without such a machine.

use std::process::Command;

use gpukit_dist::Arch::Arm64;
use gpukit_e2e::{Sandbox, json};

use crate::steps::step;
use crate::{Result, cross};

/// Their tests start containers or host programs, or are not of the product.
const LEFT_OUT: [&str; 7] = [
    "gpukit-dist",
    "gpukit-e2e",
    "gpukit-sim",
    "gpukit-sim-nvml",
    "gpukit-sim-probe",
    "gpukit-sim-wsl",
    "xtask",
];

/// Runs `script` in a sandbox, with the emulator's three words as its first arguments.
fn in_sandbox(script: &str) -> Result<Command> {
    let mut command = Sandbox::plain().without_product().command()?;
    command.args(["sh", "-ec", script, "sh"]);
    command.args(cross::emulator(Arm64)?);
    Ok(command)
}

fn unit_tests() -> Result {
    // Some tests compare with ldconfig, which knows only the libraries of its own machine.
    let runner = in_sandbox(
        r#"printf '#!/bin/sh\nexec "%s" "%s/sbin/ldconfig" "$@"\n' "$1" "$3" >/sbin/ldconfig
        exec "$@""#,
    )?;
    let words = std::iter::once(runner.get_program()).chain(runner.get_args());
    let words: Vec<_> = words.map(|word| word.to_string_lossy()).collect();
    let mut tests = cross::cargo(Arm64, "test --workspace --tests --no-fail-fast")?;
    let runner = format!(
        "--config=target.{}.runner={}",
        Arm64.rust_target(),
        json!(words)
    );
    tests
        .arg(runner)
        .args(LEFT_OUT.map(|name| format!("--exclude={name}")));
    // qemu-user forks where a program asks for vfork, so a failed exec looks like exit status 127.
    tests.args([
        "--",
        "--skip=the_first_source_that_works_fills_in_for_the_config",
    ]);
    step("unit tests", &mut tests)
}

fn linker_cache() -> Result {
    let mut check = in_sandbox(include_str!("arm64_cache.sh"))?;
    step("linker cache", check.args(cross::release(&[Arm64])?))
}

pub(crate) fn run() -> Result {
    unit_tests()?;
    linker_cache()
}
