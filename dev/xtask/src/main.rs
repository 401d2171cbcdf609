//! Development tasks, run as `cargo xtask TASK`.

mod arm64;
mod bench;
mod cargo_install;
mod ci;
mod cross;
mod demo;
mod dist;
mod fuzz;
mod hardware;
mod image;
mod sim;
mod soak;
mod steps;

use std::process::ExitCode;

use clap::Parser;
use gpukit_e2e::Sandbox;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Development tasks. Each fetches what it needs, and uses sudo where it must be root.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run the unit tests and the linker-cache writer of the arm64 build under qemu-user
    Arm64,
    /// Time container starts on a simulated node, on release builds
    Bench(bench::Options),
    /// Install with `cargo install --git`, delete the checkout, and run a GPU container
    CargoInstall(cargo_install::Options),
    /// Check format, lints and dependency policy, and run all tests
    Ci,
    /// Start a container with two GPUs on a simulated node, and show what it sees
    Demo,
    /// Make the packages, archives, images and chart of a release, in target/dist
    Dist(dist::Options),
    /// Fuzz the parsers with libFuzzer; needs a C++ compiler
    Fuzz(fuzz::Options),
    /// Pack an archive that tries gpukit on a machine with a real GPU and no network
    Hardware,
    /// Make the container image as an OCI archive, without Docker or a registry
    Image(image::Options),
    /// Run a command, or a shell, on a simulated node that ends with it
    Sim(sim::Options),
    /// Start many containers while the driver, the settings and the toolkit change
    Soak(soak::Options),
}

/// Starts this same command line again inside a sandbox.
fn enter(sandbox: &Sandbox) -> Result<ExitCode> {
    let status = sandbox
        .command()?
        // Cargo's would send the loader of every program there through its directories first.
        .env_remove("LD_LIBRARY_PATH")
        .arg(std::env::current_exe()?)
        .args(std::env::args_os().skip(1))
        .status()?;
    Ok(status
        .code()
        .and_then(|code| u8::try_from(code).ok())
        .map_or(ExitCode::FAILURE, ExitCode::from))
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Arm64 => arm64::run().map(|()| ExitCode::SUCCESS),
        Task::Bench(options) => bench::run(&options),
        Task::CargoInstall(options) => cargo_install::run(&options),
        Task::Ci => ci::run().map(|()| ExitCode::SUCCESS),
        Task::Demo => demo::run(),
        Task::Fuzz(options) => fuzz::run(&options).map(|()| ExitCode::SUCCESS),
        Task::Dist(options) => dist::run(&options).map(|()| ExitCode::SUCCESS),
        Task::Hardware => hardware::run().map(|()| ExitCode::SUCCESS),
        Task::Image(options) => image::run(options).map(|()| ExitCode::SUCCESS),
        Task::Sim(options) => sim::run(options),
        Task::Soak(options) => soak::run(&options),
    };
    result.unwrap_or_else(|error| {
        eprintln!("xtask: {error}");
        ExitCode::FAILURE
    })
}
