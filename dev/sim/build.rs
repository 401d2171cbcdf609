//! Compiles the stand-ins and the probe, which this crate embeds. Cargo cannot yet depend on
//! another crate's executable or shared library.

use std::env;
use std::process::Command;

fn compile(source: &str, output: &str, flags: &[&str]) -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={source}");
    let status = Command::new(env::var("RUSTC")?)
        .arg(format!("{source}/lib.rs"))
        .args(["--edition=2024", "--target", &env::var("TARGET")?])
        .args(["-Cpanic=abort", "-Cstrip=symbols"])
        .args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")))
        .args(flags)
        .args(["-o", &format!("{}/{output}", env::var("OUT_DIR")?)])
        .status()?;
    status
        .success()
        .then_some(())
        .ok_or_else(|| format!("could not compile {source}").into())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    compile(
        "../sim-probe/src",
        "probe",
        &["--crate-type=bin", "-Copt-level=s"],
    )?;
    // Like the real ones, these must load in an image that has no libgcc_s.
    compile(
        "../sim-mps/src",
        "mps-control",
        &[
            "--crate-type=bin",
            "-Copt-level=s",
            "-lstatic:-bundle=gcc_eh",
        ],
    )?;
    compile(
        "../sim-cuda/src",
        "cuda.so",
        &[
            "--crate-type=cdylib",
            "-Copt-level=3",
            "-Clink-arg=-Wl,-soname,libcuda.so.1",
            "-lstatic:-bundle=gcc_eh",
        ],
    )?;
    for (output, soname) in [("dxcore.so", "libdxcore.so"), ("loader.so", "libcuda.so.1")] {
        let soname = format!("-Clink-arg=-Wl,-soname,{soname}");
        let flags = [
            "--crate-type=cdylib",
            "-Copt-level=s",
            &soname,
            "-lstatic:-bundle=gcc_eh",
        ];
        compile("../sim-wsl/src", output, &flags)?;
    }
    compile(
        "../sim-nvml/src",
        "nvml.so",
        &[
            "--crate-type=cdylib",
            "-Copt-level=2",
            "-Clink-arg=-Wl,-soname,libnvidia-ml.so.1",
            "-lstatic:-bundle=gcc_eh",
        ],
    )
}
