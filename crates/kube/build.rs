//! Generates Rust from proto/. protox parses the files, so the build needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let names = [
        "cri",
        "device_plugin",
        "dra",
        "dra_health",
        "nri",
        "plugin_registration",
        "pod_resources",
        "ttrpc",
    ];
    let descriptors = protox::compile(names.map(|name| format!("{name}.proto")), ["proto"])?;
    tonic_prost_build::configure()
        .build_transport(false)
        .btree_map(".")
        .compile_fds(descriptors)?;
    Ok(())
}
