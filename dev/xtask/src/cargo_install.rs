//! `cargo xtask cargo-install`.

use std::process::{Command, ExitCode};
use std::{env, fs};

use gpukit_dist::archives::source_files;
use gpukit_e2e::{Part, Sandbox, in_sandbox, install_from, repository};

use crate::Result;
use crate::steps::{built, cargo, cargo_home, step};

/// Tells the copy of this task in the sandbox where cargo has installed.
const DIRECTORY_VARIABLE: &str = "GPUKIT_CARGO_INSTALLED";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Do not optimise, and reuse the dependencies that are built already
    #[arg(long)]
    debug: bool,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    if let Some(directory) = env::var(DIRECTORY_VARIABLE).ok().filter(|_| in_sandbox()) {
        install_from(&directory);
        println!("GPU containers ran on the simulated node, with the checkout gone.");
        return Ok(ExitCode::SUCCESS);
    }
    // A sandbox sees /tmp. The name is also that of cargo's own clones.
    let checkout = tempfile::Builder::new()
        .prefix("gpukit-checkout")
        .tempdir_in("/tmp")?;
    let name = checkout
        .path()
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned();
    let root = tempfile::tempdir_in("/tmp")?;
    let list = root.path().join("files");
    fs::write(&list, source_files()?.join("\n"))?;
    let commit = r#"tar -c -T "$1" | tar -x -C "$0"; cd "$0"; git init -q; git add .
        git -c user.name=test -c user.email=test@localhost commit -q -m 'The working tree'"#;
    step(
        "checkout",
        Command::new("sh")
            .args(["-ec", commit])
            .args([checkout.path(), &list]),
    )?;

    let url = format!("file://{}", checkout.path().display());
    let mut install = cargo(&[
        "install",
        "--locked",
        "--git",
        &url,
        "gpukit",
        "gpukit-runtime",
    ]);
    if options.debug {
        forget_own_crates()?;
        install.args(["--debug", "--target-dir"]).arg(built(""));
    }
    let installed = step("cargo install", install.arg("--root").arg(root.path()));
    checkout.close()?;
    for directory in ["git/db", "git/checkouts"] {
        for clone in cargo_home()
            .join(directory)
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
        {
            if clone.file_name().to_string_lossy().starts_with(&name) {
                fs::remove_dir_all(clone.path())?;
            }
        }
    }
    installed?;

    let sandbox = Sandbox::plain().suite(Part::Forky).systemd();
    let mut inside = sandbox.without_product().command()?;
    inside.arg(format!("{DIRECTORY_VARIABLE}={}", root.path().display()));
    step(
        "gpukit install",
        inside.arg(env::current_exe()?).arg("cargo-install"),
    )?;
    Ok(ExitCode::SUCCESS)
}

/// Cargo takes the files of its own clones for unchanging, so it would reuse an earlier run's builds.
fn forget_own_crates() -> Result {
    let mut clean = cargo(&["clean", "--quiet", "--package=gpukit"]);
    for entry in repository().join("crates").read_dir()? {
        let name = entry?.file_name();
        if name != "gpukit" {
            clean.arg(format!("--package=gpukit-{}", name.display()));
        }
    }
    step("clean", &mut clean)
}
