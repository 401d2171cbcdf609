//! Builds for either architecture, with a toolchain that is the same on every machine.

use std::path::PathBuf;
use std::process::Command;
use std::{fs, thread};

use gpukit_dist::Arch;
use gpukit_e2e::{Part, cache};

use crate::Result;
use crate::steps::{STATIC_FLAG, built, cargo_home, step};

/// Debian's glibc, libgcc and busybox for `arch`, unpacked.
pub(crate) fn debian_root(arch: Arch) -> PathBuf {
    cache().join(Part::Shipped.name()).join(arch.name())
}

/// The name of one of cargo's variables for a target.
fn variable(arch: Arch, key: &str) -> String {
    let target = arch.rust_target().to_uppercase().replace('-', "_");
    format!("CARGO_TARGET_{target}_{key}")
}

/// Where [`cargo`] leaves the results of a profile.
pub(crate) fn results(arch: Arch, profile: &str) -> PathBuf {
    built("cross").join(arch.rust_target()).join(profile)
}

/// `cargo LINE` for `arch`, linking against glibc 2.17.
pub(crate) fn cargo(arch: Arch, line: &str) -> Result<Command> {
    Part::Cross.get()?;
    let tools = cache().join(Part::Cross.name()).join("bin");
    let mut command = Command::new(tools.join("cargo"));
    command
        .args(line.split(' '))
        .args(["--locked", "--target", &arch.rust_target()])
        .env("CARGO_TARGET_DIR", built("cross"))
        .env("RUSTC", tools.join("rustc"))
        .env("RUSTDOC", tools.join("rustdoc"))
        // These would bring in another toolchain's libraries, or this machine's flags.
        .env_remove("LD_LIBRARY_PATH")
        .env_remove("RUSTFLAGS");
    for arch in Arch::ALL {
        let linker = format!("{}-conda-linux-gnu-gcc", arch.machine());
        command.env(variable(arch, "LINKER"), tools.join(&linker));
        // The crate ring has C and assembly.
        let target = arch.rust_target();
        command.env(format!("CC_{target}"), tools.join(&linker));
        command.env(
            format!("AR_{target}"),
            tools.join(linker.replace("-gcc", "-ar")),
        );
    }
    // Panic messages name the crates' files, and should not tell whose home those were in.
    let flag = format!("--remap-path-prefix={}=cargo", cargo_home().display());
    command.env("CARGO_ENCODED_RUSTFLAGS", flag);
    Ok(command)
}

/// The words that run a program for `arch` on this machine, with Debian's glibc.
pub(crate) fn emulator(arch: Arch) -> Result<[String; 3]> {
    Part::Qemu.get()?;
    Part::Shipped.get()?;
    let qemu = format!("usr/bin/qemu-{}-static", arch.machine());
    let qemu = cache().join(Part::Qemu.name()).join(qemu);
    Ok([qemu, "-L".into(), debian_root(arch)].map(|word| word.display().to_string()))
}

/// The glibc that is linked in is Debian's, which still gets fixes and whose source we have.
fn build_runtime(arch: Arch) -> Result {
    let root = debian_root(arch);
    let libraries = root.join("usr/lib").join(arch.triplet());
    let mut runtime = cargo(arch, "rustc --profile static -p gpukit-runtime")?;
    runtime.args(["--", STATIC_FLAG]).args([
        format!("-Clink-arg=--sysroot={}", root.display()),
        format!("-Clink-arg=-B{}", libraries.display()),
    ]);
    step(&format!("gpukit-runtime for {}", arch.name()), &mut runtime)
}

/// Builds both executables as they are released, and returns their directory for each architecture.
pub(crate) fn release(arches: &[Arch]) -> Result<Vec<PathBuf>> {
    Part::Shipped.get()?;
    let (first, others) = arches.split_first().ok_or("no architecture is named")?;
    let mut gpukit = cargo(*first, "build --release -p gpukit")?;
    gpukit.args(
        others
            .iter()
            .map(|arch| format!("--target={}", arch.rust_target())),
    );
    // Link-time optimisation keeps only one core busy, so the builds run side by side.
    thread::scope(|scope| -> Result {
        let gpukit = scope.spawn(|| step("gpukit", &mut gpukit).map_err(|error| error.to_string()));
        arches.iter().copied().try_for_each(build_runtime)?;
        Ok(gpukit
            .join()
            .map_err(|_| "the build of gpukit broke off")??)
    })?;
    let gather = |arch: &Arch| {
        let directory = built("cross").join(arch.name());
        fs::create_dir_all(&directory)?;
        for (profile, name) in [("release", "gpukit"), ("static", "gpukit-runtime")] {
            fs::copy(results(*arch, profile).join(name), directory.join(name))?;
        }
        Ok(directory)
    };
    arches.iter().map(gather).collect()
}
