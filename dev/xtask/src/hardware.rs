//! `cargo xtask hardware`.

use std::fs;

use gpukit_dist::{Arch, hardware, licences};
use gpukit_e2e::{Part, cache};

use crate::steps::{built, step};
use crate::{Result, cross};

/// Builds as for a release, so that the programs run on any distribution.
pub(crate) fn run() -> Result {
    Part::Conda.get()?;
    let programs = cross::release(&[Arch::HOST])?;
    let mut runner = cross::cargo(Arch::HOST, "build --release -p gpukit-hardware")?;
    step(hardware::NAME, &mut runner)?;
    let versions = fs::read_to_string(cache().join(Part::Shipped.name()).join("versions"))?;
    let sources = hardware::Sources {
        programs: &programs[0],
        runner: &cross::results(Arch::HOST, "release").join(hardware::NAME),
        runc: &cache().join(Part::Conda.name()),
        licences: &licences::third_party(&cross::debian_root(Arch::HOST), &versions)?,
    };
    let archive = hardware::archive(&sources, &built(""))?;
    println!(
        "{} bytes in {}",
        archive.metadata()?.len(),
        archive.display()
    );
    Ok(())
}
