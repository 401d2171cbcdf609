//! `cargo xtask dist`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use gpukit_dist::{Arch, PROGRAMS, Package, VERSION, archives, image, licences, limits};
use gpukit_e2e::{Outcome, Part, build_product, cache};

use crate::steps::built;
use crate::{Result, cross};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Only for amd64 or for arm64 [default: both, or with --programs this machine's]
    #[arg(long)]
    arch: Option<Arch>,
    /// Take gpukit and gpukit-runtime from this directory [default: make release builds]
    #[arg(long, value_name = "DIR")]
    programs: Option<PathBuf>,
    /// Accept programs that are unfit for a release, and fill target/dist-trial instead
    #[arg(long)]
    trial: bool,
}

pub(crate) fn run(options: &Options) -> Result {
    let ready_made = options.programs.as_ref();
    let only = options.arch.or(ready_made.map(|_| Arch::HOST));
    Part::Rpm.get()?;
    Part::Shipped.get()?;
    let arches = only.map_or(Arch::ALL.to_vec(), |arch| vec![arch]);
    let directories = match ready_made {
        Some(directory) => vec![directory.clone()],
        None => cross::release(&arches)?,
    };
    let builds: Vec<_> = arches.into_iter().zip(directories).collect();
    for (arch, programs) in &builds {
        check(*arch, programs, options.trial)?;
    }
    let native = builds.iter().find(|(arch, _)| *arch == Arch::HOST);
    let describer = match native {
        Some((_, programs)) => programs.join("gpukit"),
        None => build_product().join("gpukit"),
    };

    // A run that fails leaves the last one's files as they were.
    let directory = built(if options.trial { "dist-trial" } else { "dist" });
    let staged = directory.with_extension("partial");
    remove(&staged)?;
    fs::create_dir_all(&staged)?;
    let shipped = cache().join(Part::Shipped.name());
    let versions = fs::read_to_string(shipped.join("versions"))?;
    let licences = &licences::third_party(&cross::debian_root(Arch::HOST), &versions)?;
    for (arch, programs) in &builds {
        let package = Package {
            arch: *arch,
            version: VERSION,
            programs,
            describer: &describer,
            licences,
            gzip_level: if options.trial { 1 } else { 9 },
        };
        pack(&package, &staged)?;
    }
    archives::chart(&staged)?;
    archives::sources(&shipped.join("sources"), &staged)?;
    fs::write(staged.join(licences::FILE), licences)?;
    archives::checksums(&staged)?;
    remove(&directory)?;
    fs::rename(&staged, &directory)?;

    println!("== {}", directory.display());
    for line in fs::read_to_string(directory.join(archives::CHECKSUMS))?.lines() {
        let name = line.rsplit(' ').next().unwrap_or_default();
        println!("{:>10}  {name}", directory.join(name).metadata()?.len());
    }
    Ok(())
}

fn remove(directory: &Path) -> Result {
    if directory.exists() {
        fs::remove_dir_all(directory)?;
    }
    Ok(())
}

fn check(arch: Arch, directory: &Path, is_trial: bool) -> Result {
    let programs = limits::read_both(directory, arch)?;
    for ((name, _), program) in PROGRAMS.iter().zip(&programs) {
        let needs = (program.glibc.as_ref()).map_or("no".to_owned(), ToString::to_string);
        println!(
            "== {name} for {}: {} bytes, needs glibc: {needs}",
            arch.name(),
            program.size
        );
    }
    let breaches = limits::breaches(&programs).join("; ");
    if !breaches.is_empty() && !is_trial {
        return Err(format!("{breaches}. To pack them for a test anyway, add --trial").into());
    }
    // A static program can link and yet crash before its first line.
    for ((name, _), alias) in PROGRAMS.iter().zip(["gpukit", "nvidia-cdi-hook"]) {
        let mut command = Command::new(directory.join(name));
        if arch == Arch::HOST {
            std::os::unix::process::CommandExt::arg0(&mut command, alias);
        } else {
            let [qemu, words @ ..] = cross::emulator(arch)?;
            command = Command::new(qemu);
            command
                .args(words)
                .args(["-0", alias])
                .arg(directory.join(name));
        }
        let outcome = Outcome::of(command.arg("--version"));
        if !outcome.stdout.contains(VERSION) {
            return Err(format!("{name} does not run, or is not {VERSION}: {outcome:?}").into());
        }
    }
    Ok(())
}

fn pack(package: &Package<'_>, directory: &Path) -> Result {
    package.deb(directory)?;
    package.rpm(directory)?;
    package.archive(directory)?;
    let root = &cross::debian_root(package.arch);
    let sources = image::Sources {
        arch: package.arch,
        programs: package.programs,
        libraries: root,
        busybox: root,
        licences: package.licences,
    };
    let name = format!("gpukit-{VERSION}-image-{}.tar", package.arch.name());
    Ok(fs::write(
        directory.join(name),
        image::build(&sources, image::NAME)?,
    )?)
}
