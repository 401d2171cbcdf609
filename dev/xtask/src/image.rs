//! `cargo xtask image`.

use std::fs;
use std::path::PathBuf;

use gpukit_e2e::{PRODUCT_IMAGE, Part, product_image};

use crate::Result;
use crate::steps::{build_release, built};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Take gpukit and gpukit-runtime from this directory [default: make a release build]
    #[arg(long, value_name = "DIR")]
    programs: Option<PathBuf>,
    /// The image's full name
    #[arg(long, value_name = "REPOSITORY:TAG", default_value = PRODUCT_IMAGE, value_parser = tagged)]
    name: String,
    /// The archive to write [default: target/gpukit-image.tar]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
}

/// Engines disagree on how to complete a shorter name.
fn tagged(name: &str) -> std::result::Result<String, &'static str> {
    let last = name
        .rsplit_once('/')
        .and_then(|(_, last)| last.split_once(':'));
    let plain = |c: char| c.is_ascii_alphanumeric() || "./:-_".contains(c);
    match last {
        Some((image, tag)) if !image.is_empty() && !tag.is_empty() && name.chars().all(plain) => {
            Ok(name.to_owned())
        }
        _ => Err("give a name of the form HOST/NAME:TAG"),
    }
}

/// The runtime is the static one: it is copied to hosts, whose C library may be any.
fn release_programs() -> Result<PathBuf> {
    build_release()?;
    let directory = built("image");
    fs::create_dir_all(&directory)?;
    for (profile, name) in [("release", "gpukit"), ("static", "gpukit-runtime")] {
        fs::copy(built(profile).join(name), directory.join(name))?;
    }
    Ok(directory)
}

pub(crate) fn run(options: Options) -> Result {
    Part::Base.get()?;
    let programs = options.programs.map_or_else(release_programs, Ok)?;
    let output = options.output.unwrap_or_else(|| built("gpukit-image.tar"));
    let archive = product_image(&programs, &options.name)?;
    fs::write(&output, archive)
        .map_err(|error| format!("cannot write {}: {error}", output.display()))?;
    println!("wrote {} to {}", options.name, output.display());
    Ok(())
}
