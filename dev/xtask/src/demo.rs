//! `cargo xtask demo`.

use std::process::ExitCode;

use gpukit_e2e::{Bundle, Image, Node, Sandbox, in_sandbox, install_product};

use crate::{Result, enter};

const GRANTED: [usize; 2] = [1, 4];
const LIBRARIES: [&str; 2] = ["libcuda.so.1", "libnvidia-ml.so.1"];

pub(crate) fn run() -> Result<ExitCode> {
    if !in_sandbox() {
        println!("Building gpukit, and fetching runc and busybox if this is the first run...");
        return enter(&Sandbox::plain());
    }
    install_product("/usr/bin");
    let node = Node::default().install();
    println!(
        "\nThese {} GPUs and their driver are SIMULATED, in private namespaces that end with the demo.\n\
         runc, the device cgroup and the container's loader are real.\n",
        node.gpus.len()
    );
    println!(
        "$ gpukit info\n{}\n",
        gpukit_e2e::run("gpukit", &["info"]).ok()
    );

    let request = GRANTED.map(|index| index.to_string()).join(",");
    println!(
        "Through nvidia-container-runtime, a container with NVIDIA_VISIBLE_DEVICES={request} sees:\n"
    );
    let report = Bundle::new(&Image::debian())
        .gpus(&request)
        .probe(&LIBRARIES);
    let minors = report.gpu_minors();
    for (index, gpu) in node.gpus.iter().enumerate() {
        let granted = minors.contains(&gpu.minor);
        let seen = if granted {
            "opens"
        } else {
            "absent, and denied if the container makes the node itself"
        };
        println!("  GPU {index}  {}  {seen}", gpu.node());
        if granted != GRANTED.contains(&index) {
            return Err(
                format!("the container's access to GPU {index} is not what it asked for").into(),
            );
        }
    }
    println!();
    for name in LIBRARIES {
        println!("  {name:<18} loads from {}", report.library(name).path);
    }
    println!("\nFor a shell on such a node: cargo xtask sim");
    Ok(ExitCode::SUCCESS)
}
