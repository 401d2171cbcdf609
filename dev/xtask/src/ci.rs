//! `cargo xtask ci`.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::process::Command;
use std::{env, thread};

use gpukit_dist::limits::RUNTIME_SIZE;
use gpukit_e2e::{Outcome, PROGRAMS_VARIABLE, Part, build_product, cache, repository};

use crate::Result;
use crate::steps::{build_static_runtime, cargo, step};

/// A toolchain made with rustup's minimal profile has neither rustfmt nor clippy.
fn add_missing_components() -> Result {
    for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if !Outcome::of(&mut cargo(&[subcommand, "--version"])).succeeded() {
            step(
                component,
                Command::new("rustup").args(["component", "add", component]),
            )?;
        }
    }
    Ok(())
}

/// The repository's files that end in `.sh` or start with a shell's `#!` line.
fn shell_scripts() -> Vec<String> {
    let is_script = |name: &&str| {
        let Ok(file) = File::open(repository().join(name)) else {
            return false;
        };
        let first = BufReader::new(file.take(80))
            .lines()
            .next()
            .and_then(|line| line.ok())
            .unwrap_or_default();
        name.ends_with(".sh")
            || (first.starts_with("#!")
                && first
                    .split(['/', ' '])
                    .any(|word| word == "sh" || word == "bash"))
    };
    let find = [
        ".", "(", "-name", "target", "-o", "-name", ".git", ")", "-prune", "-o", "-type", "f",
        "-print",
    ];
    let files = Outcome::of(Command::new("find").args(find).current_dir(repository())).ok();
    files.lines().filter(is_script).map(String::from).collect()
}

fn check_sources() -> Result {
    step("format", &mut cargo(&["fmt", "--all", "--check"]))?;
    step(
        "shellcheck",
        Command::new("shellcheck")
            .args(["--external-sources", "--source-path=SCRIPTDIR"])
            .args(shell_scripts()),
    )?;
    // Advisories are left out: their database changes under a commit, and needs the network.
    let deny = cache().join("lint/bin/cargo-deny");
    step(
        "dependency policy",
        Command::new(deny).args([
            "--locked",
            "--workspace",
            "check",
            "licenses",
            "bans",
            "sources",
        ]),
    )?;
    step(
        "clippy",
        &mut cargo(&[
            "clippy",
            "--locked",
            "--workspace",
            "--all-targets",
            "--features=gpukit-fuzz/driver",
            "--",
            "-D",
            "warnings",
        ]),
    )
}

fn test() -> Result {
    let mut command = cargo(&["test", "--locked", "--workspace", "--no-fail-fast"]);
    // With the product built beforehand, no test runs cargo, and root writes nothing in target/.
    command
        .env(PROGRAMS_VARIABLE, build_product())
        .env("TESTBED_CACHE", cache());
    // The tests that take longest mostly wait for a kubelet or an engine.
    let cores = thread::available_parallelism().map_or(1, usize::from);
    command.env("RUST_TEST_THREADS", (cores + 1).to_string());
    if !rustix::process::geteuid().is_root() {
        command.args([
            "--config",
            "target.'cfg(unix)'.runner = ['sudo', '--preserve-env']",
        ]);
    }
    step("tests", &mut command)
}

/// Every container start pays for the runtime's size, and a new dependency can double it unseen.
fn check_runtime_size() -> Result {
    let size = build_static_runtime()?.metadata()?.len();
    if size >= RUNTIME_SIZE as u64 {
        return Err(format!(
            "the static gpukit-runtime has {size} bytes, and must stay under {RUNTIME_SIZE}"
        )
        .into());
    }
    Ok(())
}

pub(crate) fn run() -> Result {
    add_missing_components()?;
    step(
        "tools",
        Command::new(repository().join("testbed/get")).args(["base", "tools", "lint"]),
    )?;
    // Downloads go on while the compiler works. Tests that need a missing part say so themselves.
    thread::scope(|scope| {
        scope.spawn(|| {
            Part::FOR_TESTS
                .into_iter()
                .filter_map(|part| part.get().err())
                .for_each(|error| eprintln!("{error}"))
        });
        check_sources()
    })?;
    test()?;
    check_runtime_size()?;
    let programs = format!("--programs={}", build_product().display());
    for task in [
        &["demo"][..],
        &["soak", "--starts=200"],
        &["dist", "--trial", &programs],
        &["cargo-install", "--debug"],
    ] {
        step(
            task[0],
            Command::new(env::current_exe()?)
                .args(task)
                .env(PROGRAMS_VARIABLE, build_product()),
        )?;
    }
    Ok(())
}
