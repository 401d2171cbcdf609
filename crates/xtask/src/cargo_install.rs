//! `cargo xtask cargo-install`.

use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::{env, fs};

use gpukit_dist::archives::source_files;
use gpukit_e2e::{Part, Sandbox, in_sandbox, install_from};

use crate::Result;
use crate::bench::built;
use crate::ci::{cargo, step};
use crate::cross::cargo_home;

/// Tells the copy of this task in the sandbox where cargo has installed.
const FOLDER_VARIABLE: &str = "GPUKIT_CARGO_INSTALLED";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Do not optimise, and reuse the dependencies that are built already
    #[arg(long)]
    debug: bool,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    if let Some(folder) = env::var(FOLDER_VARIABLE).ok().filter(|_| in_sandbox()) {
        install_from(&folder);
        println!("GPU containers ran on the simulated node, with the checkout gone.");
        return Ok(ExitCode::SUCCESS);
    }
    // A sandbox sees /tmp.
    let scratch = tempfile::tempdir_in("/tmp")?;
    let [checkout, home, list]: [PathBuf; 3] =
        ["checkout", "cargo", "files"].map(|name| scratch.path().join(name));
    fs::write(&list, source_files()?.join("\n"))?;
    let commit = r#"mkdir "$0"; tar -c -T "$1" | tar -x -C "$0"; cd "$0"; git init -q; git add .
        git -c user.name=test -c user.email=test@localhost commit -q -m 'The working tree'"#;
    step(
        "checkout",
        Command::new("sh")
            .args(["-ec", commit])
            .args([&checkout, &list]),
    )?;

    // cargo's own clone must go too, so it gets a home that shares only the user's downloads.
    fs::create_dir(&home)?;
    for name in ["registry", "config.toml"] {
        symlink(cargo_home().join(name), home.join(name))?;
    }
    let url = format!("file://{}", checkout.display());
    let mut install = cargo(&[
        "install",
        "--locked",
        "--git",
        &url,
        "gpukit",
        "gpukit-runtime",
    ]);
    if options.debug {
        install.args(["--debug", "--target-dir"]).arg(built(""));
    }
    step(
        "cargo install",
        install
            .env("CARGO_HOME", &home)
            .env_remove("CARGO_INSTALL_ROOT"),
    )?;
    fs::remove_dir_all(checkout)?;
    fs::remove_dir_all(home.join("git"))?;

    let sandbox = Sandbox::plain().suite(Part::Forky).systemd();
    let mut inside = sandbox.without_product().command()?;
    inside.arg(format!("{FOLDER_VARIABLE}={}", home.display()));
    step(
        "gpukit install",
        inside.arg(env::current_exe()?).arg("cargo-install"),
    )?;
    Ok(ExitCode::SUCCESS)
}
