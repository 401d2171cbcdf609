//! Links the unwinder in, so that no start has to find, map and relocate libgcc_s.

fn main() {
    let is = |name, part| std::env::var(name).is_ok_and(|value| value.contains(part));
    if is("CARGO_CFG_TARGET_ENV", "gnu") && !is("CARGO_CFG_TARGET_FEATURE", "crt-static") {
        println!("cargo::rustc-link-lib=static:-bundle,+whole-archive=gcc_eh");
    }
    println!("cargo::rerun-if-changed=build.rs");
    // `cargo xtask` hands it to the linker, which cargo does not notice.
    println!("cargo::rerun-if-changed=layout.ld");
}
