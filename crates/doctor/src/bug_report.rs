//! One archive with what a maintainer needs to know about a node.
//!
//! Nothing is copied whole. Each file is made from named fields, because engines' configs, other
//! vendors' specs and containers' bundles hold passwords.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use flate2::Compression;
use flate2::write::GzEncoder;
use gpukit_cdi::Format;
use gpukit_config::keys;
use gpukit_grant::OUR_KINDS;
use gpukit_linux::{Context, atomic, file, program};
use gpukit_model::programs::is_gpu_runtime;
use gpukit_model::{Problem, Remedy, Result};
use gpukit_node::platform::TEGRA_RELEASE;
use gpukit_node::{kernel, recent, storage};
use serde_json::{Value, json};

use crate::checks::cdi;
use crate::secrets::{self, HIDDEN};
use crate::setup::Setup;

/// Longer than the deadlines that those commands have for NVML by default.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);

/// The archive is for its owner alone. The calling process must be `gpukit`.
pub fn write(output: &Path) -> Result<()> {
    let archive = pack(&collect()).remedy("try again")?;
    let is_file = output.symlink_metadata().map(|file| file.is_file());
    let written = match is_file {
        // A pipe or a link, such as /dev/stdout, must stay what it is.
        Ok(false) => (File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(output))
        .and_then(|mut file| file.write_all(&archive))
        .cannot("write", output),
        // An existing file would pass its mode on.
        _ => atomic::remove(output).and_then(|_| atomic::write(output, &archive, 0o600).map(drop)),
    };
    written.remedy("name a file in a writable directory with --output")
}

fn collect() -> Vec<(String, String)> {
    let (doctor, setup) = (crate::examine(false), Setup::read());
    let release = rustix::system::uname()
        .release()
        .to_string_lossy()
        .into_owned();
    let about = json!({"format": 1, "gpukit": env!("CARGO_PKG_VERSION"), "kernel": release});
    let params = kernel::read(kernel::PROC_PARAMS).map(Option::unwrap_or_default);
    let log = recent::read(setup.host.reach(storage::LOGS));
    let files = [
        ("about.json", format!("{about:#}\n")),
        ("doctor.txt", doctor.to_string()),
        ("doctor.json", format!("{:#}\n", doctor.to_json())),
        ("inventory.json", or_why_not(own_output("info"))),
        ("health.json", or_why_not(own_output("health"))),
        ("install.json", or_why_not(own_output("status"))),
        ("settings.json", or_why_not(own_output("settings"))),
        ("config.json", format!("{:#}\n", config(&setup))),
        ("engines.json", format!("{:#}\n", engines(&setup))),
        ("recent.log", or_why_not(log)),
        (
            "kernel.log",
            or_why_not(gpukit_health::kernel_log::driver_lines()),
        ),
        ("driver-params.txt", or_why_not(params)),
    ];
    let files = files.map(|(name, text)| (name.to_owned(), text));
    (files.into_iter().chain(specs(&setup)).chain(jetson(&setup))).collect()
}

/// JetPack's release, and the CSV files that list its driver.
fn jetson(setup: &Setup) -> Vec<(String, String)> {
    let directory = setup.host.reach(&setup.config.config.driver.csv.directory);
    let mut paths = file::list(directory).unwrap_or_default();
    paths.retain(|path| path.extension().is_some_and(|it| it == "csv"));
    paths.extend(setup.host.find(TEGRA_RELEASE.as_ref()));
    let entry = |path: &PathBuf| {
        let name = format!("jetson/{}", path.file_name()?.display());
        Some((name, or_why_not(file::read_text(path, file::MIB))))
    };
    paths.iter().filter_map(entry).collect()
}

fn or_why_not(text: Result<String, impl ToString>) -> String {
    text.unwrap_or_else(|why| format!("{}\n", json!({"error": why.to_string()})))
}

/// A command that hangs in the driver, or fails, costs the report only its own file.
fn own_output(subcommand: &str) -> io::Result<String> {
    let mut command = Command::new(program::this_one()?);
    let output = program::output(command.args([subcommand, "--json"]), COMMAND_TIMEOUT)?;
    match output.stdout.is_empty() {
        true => Err(io::Error::new(
            ErrorKind::InvalidData,
            file::decode(&output.stderr).trim(),
        )),
        false => Ok(file::decode(&output.stdout).into_owned()),
    }
}

fn config(setup: &Setup) -> Value {
    let mut config = gpukit_settings::describe::effective_json(&setup.config);
    // Administrators pass proxies to NVIDIA's hook by this key.
    if let Some(at) =
        keys::of(gpukit_config::File::Toml).position(|key| key == keys::CLI_ENVIRONMENT)
    {
        config["keys"][at]["value"] = json!(HIDDEN);
    }
    config
}

fn engines(setup: &Setup) -> Value {
    let engines = setup.engines.iter().map(|(target, state)| {
        let mut engine = json!({
            "name": target.name,
            "config": target.engine.config.to_string_lossy(),
            "release": target.installed_release().map(|(major, minor)| format!("{major}.{minor}")),
        });
        match state {
            Ok(state) => {
                let mut handlers = state.handlers.clone();
                handlers.retain(|_, program| program.as_deref().is_some_and(is_gpu_runtime));
                engine["gpu_handlers"] = json!(handlers);
                engine["default"] = json!(state.default);
                engine["low_level_runtimes"] = json!(state.low_level_runtimes);
            }
            Err(problem) => engine["error"] = json!(problem.cause),
        }
        engine
    });
    engines.collect()
}

/// Those of NVIDIA GPUs, under their paths. Doctor's findings name the broken ones.
fn specs(setup: &Setup) -> Vec<(String, String)> {
    let mut files = cdi::load(setup).files;
    files.retain(|file| OUR_KINDS.contains(&&*file.spec.kind));
    let entries = files.into_iter().map(|file| {
        let name = format!("specs{}", setup.host.on_host(&file.path).display());
        let format = Format::of(&file.path).unwrap_or(Format::Yaml);
        let text: Result<_, Problem> = format.render(&secrets::hide_in_spec(file.spec));
        (name, or_why_not(text))
    });
    entries.collect()
}

fn pack(files: &[(String, String)]) -> io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    for (name, text) in files {
        let (mut header, text) = (tar::Header::new_gnu(), secrets::hide_in_text(text));
        header.set_size(text.len() as u64);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(now.as_secs());
        archive.append_data(
            &mut header,
            format!("gpukit-report/{name}"),
            text.as_bytes(),
        )?;
    }
    archive.into_inner()?.finish()
}
