//! What a new user does with executables that came without a package.

use crate::{Engine, Image, Node, read, sh};

const DAEMON_JSON: &str = "/etc/docker/daemon.json";

/// Installs from `directory/bin`, deletes that, runs GPU containers, and goes back. It needs a sandbox
/// with Docker and systemd, and without the product.
pub fn install_from(directory: &str) {
    let node = Node::default().with(|node| node.modify_device_files = false);
    let node = node.install();
    // Where the test bed has fetched podman, it is in `PATH` without a config.
    sh("rm -f /usr/local/bin/podman").ok();
    let docker = Engine::Docker.start();
    let (before, image) = (read(DAEMON_JSON), docker.load(&Image::debian(), &[]));
    sh(&format!(
        "{directory}/bin/gpukit install; rm -r {directory}"
    ))
    .ok();
    for flags in [
        ["--gpus", "device=2"],
        ["--runtime=nvidia", "-eNVIDIA_VISIBLE_DEVICES=2"],
    ] {
        let report = docker.probe(&flags, &image, &["libcuda.so.1"]);
        assert_eq!(report.gpu_minors(), [node.gpus[2].minor]);
        assert!(report.loads("libcuda.so.1"));
    }
    sh("gpukit status; gpukit doctor --smoke; gpukit uninstall").ok();
    assert_eq!(read(DAEMON_JSON), before);
    assert_eq!(
        sh("find /usr/local -name '*nvidia*' -o -name gpukit").ok(),
        ""
    );
}
