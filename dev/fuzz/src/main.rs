//! libFuzzer's side of `cargo xtask fuzz`.
//!
//! `FUZZ_TARGET` names the target, whose seeds are first written to the directory `FUZZ_CORPUS`.
//! Without it, the program lists the targets.
#![no_main]

use std::path::PathBuf;
use std::sync::LazyLock;
use std::{env, fs, process};

use gpukit_fuzz::{Target, targets};
use libfuzzer_sys::fuzz_target;

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = env::var("FUZZ_TARGET").unwrap_or_default();
    let target = targets().find(|target| target.name == name);
    target.unwrap_or_else(|| {
        targets().for_each(|target| println!("{}", target.name));
        process::exit(i32::from(!name.is_empty()))
    })
});

fn write_seeds() {
    let seeds = (TARGET.seeds)();
    let Some(directory) = env::var_os("FUZZ_CORPUS").map(PathBuf::from) else {
        return;
    };
    for (number, seed) in seeds.iter().enumerate() {
        if let Err(error) = fs::write(directory.join(format!("seed-{number}")), seed) {
            eprintln!("cannot write to {}: {error}", directory.display());
            process::exit(1);
        }
    }
}

fuzz_target!(init: write_seeds(), |input: &[u8]| {
    (TARGET.check)(input);
});
