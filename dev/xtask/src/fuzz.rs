//! `cargo xtask fuzz`. The targets are in `dev/fuzz`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use gpukit_e2e::Outcome;

use crate::Result;
use crate::steps::{built, cargo, step};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The targets to run, one after another; by default all
    targets: Vec<String>,
    /// How long each runs
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// Name the targets, and run none
    #[arg(long)]
    list: bool,
}

/// The coverage that guides libFuzzer. Unlike the sanitizers, it is in the stable compiler.
const COVERAGE: &str = "-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=3 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares";

fn build() -> Result<PathBuf> {
    // With a target named, build scripts are not instrumented.
    let target = format!("{}-unknown-linux-gnu", std::env::consts::ARCH);
    let mut command = cargo(&["build", "--locked", "--profile=fuzz", "-pgpukit-fuzz"]);
    command.args(["--features=libfuzzer", "--target", &target]);
    step("the fuzzer", command.env("RUSTFLAGS", COVERAGE))?;
    Ok(built(&target).join("fuzz/fuzz_parsers"))
}

/// Returns whether the target held.
fn fuzz(program: &Path, name: &str, seconds: u32) -> Result<bool> {
    let [corpus, found] = ["corpus", "found"].map(|kind| built("fuzzing").join(kind).join(name));
    fs::create_dir_all(&corpus)?;
    fs::create_dir_all(&found)?;
    let mut command = Command::new(program);
    command
        .env("FUZZ_TARGET", name)
        .env("FUZZ_CORPUS", &corpus)
        .env("RUST_BACKTRACE", "0")
        .args(["-max_len=4096", "-timeout=20", "-rss_limit_mb=1024"])
        .arg(format!("-max_total_time={seconds}"))
        .arg(format!("-artifact_prefix={}/", found.display()))
        .arg(corpus);
    let outcome = Outcome::of(&mut command);
    let lines: Vec<_> = outcome.stderr.lines().collect();
    let progress = lines.iter().rposition(|line| line.contains(" cov: "));
    let (progress, after) = lines.split_at(progress.map_or(0, |line| line + 1));
    println!("{name:18} {}", progress.last().unwrap_or(&""));
    if !outcome.succeeded() {
        println!("{}\n", after[after.len().saturating_sub(40)..].join("\n"));
    }
    Ok(outcome.succeeded())
}

pub(crate) fn run(options: &Options) -> Result {
    let program = build()?;
    let listed = Outcome::of(Command::new(&program).env_remove("FUZZ_TARGET")).ok();
    let mut names: Vec<_> = listed.lines().collect();
    if options.list {
        println!("{listed}");
        return Ok(());
    }
    if let Some(unknown) = (options.targets.iter()).find(|name| !names.contains(&name.as_str())) {
        return Err(format!("there is no target {unknown}; --list names them").into());
    }
    names.retain(|name| options.targets.is_empty() || options.targets.iter().any(|t| t == name));
    let mut failed = Vec::new();
    for name in names {
        if !fuzz(&program, name, options.seconds)? {
            failed.push(name);
        }
    }
    let Some(first) = failed.first() else {
        return Ok(());
    };
    let again = format!("FUZZ_TARGET={first} {} FILE", program.display());
    Err(format!("faults in {}. To try one input: {again}", failed.join(", ")).into())
}
