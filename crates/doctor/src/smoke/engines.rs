//! Runs the container through a real engine, asking for the GPU as a user would.
//!
//! SELinux labelling is off for it, because its files are the host's own and carry the host's labels.

use std::io;
use std::path::Path;
use std::process::Command;

use gpukit_install::running::{remove_container, run_container};
use gpukit_linux::host::Host;
use gpukit_linux::program;
use gpukit_model::cdi::GPU_KIND;
use serde_json::json;

use super::container::Container;
use super::{CLEANUP_TIMEOUT, TIMEOUT, output_of};
use crate::routes::{Client, Way};

pub(super) fn docker(
    container: &Container,
    socket: &Path,
    by_gpus_flag: bool,
    way: &Way,
    device: &str,
) -> io::Result<String> {
    let mounts = container.files.iter().map(|(target, source)| {
        let (target, source) = (target.to_string_lossy(), source.to_string_lossy());
        json!({"Type": "bind", "Source": source, "Target": target, "ReadOnly": true})
    });
    let mut host = json!({
        "NetworkMode": "none",
        "Mounts": Vec::from_iter(mounts),
        "SecurityOpt": ["label=disable"],
        "LogConfig": {"Type": "json-file"},
        "CapAdd": Vec::from_iter(container.needs_sys_admin.then_some("SYS_ADMIN")),
    });
    match way {
        _ if by_gpus_flag => {
            host["DeviceRequests"] = json!([{"DeviceIDs": [device], "Capabilities": [["gpu"]]}]);
        }
        Way::Runtime { handler, .. } => host["Runtime"] = json!(handler),
        _ => {
            let name = format!("{GPU_KIND}={device}");
            host["DeviceRequests"] = json!([{"Driver": "cdi", "DeviceIDs": [name]}]);
        }
    }
    // With no `Image`, Docker gives the container an empty root.
    let config = json!({
        "Cmd": container.command,
        "Env": container.env,
        "Tty": true,
        "NetworkDisabled": true,
        "HostConfig": host,
    });
    run_container(socket, &container.id, &config, TIMEOUT)
}

pub(super) fn podman(container: &Container, device: &str) -> io::Result<String> {
    let mut command = Host::here().command("podman");
    command.args(["run", "--rm", "--name", &container.id, "--network=none"]);
    command.args(["--cap-add=MKNOD", "--security-opt=label=disable"]);
    command.arg(format!("--device={GPU_KIND}={device}"));
    for (target, source) in &container.files {
        command.arg(format!(
            "--volume={}:{}:ro",
            source.display(),
            target.display()
        ));
    }
    let output = finish(&mut command, container, &[]);
    output.inspect_err(|_| remove(&Client::Podman, &container.id))
}

pub(super) fn ctr(
    container: &Container,
    socket: &Path,
    way: &Way,
    device: &str,
) -> io::Result<String> {
    let mut command = ctr_command(socket);
    // A cgroup v2 without the cpu controller would refuse the default shares.
    command.args([
        "run",
        "--rm",
        "--cpu-shares=0",
        &format!("--cgroup=/{}", container.id),
    ]);
    match way {
        Way::Runtime { program, .. } => command.arg("--runc-binary").arg(program),
        _ => command.args(["--gpus", device]),
    };
    command.args(
        container
            .needs_sys_admin
            .then_some("--cap-add=CAP_SYS_ADMIN"),
    );
    for (target, source) in &container.files {
        let (target, source) = (target.display(), source.display());
        command.arg(format!(
            "--mount=type=bind,src={source},dst={target},options=bind:ro"
        ));
    }
    let output = finish(&mut command, container, &[&container.id]);
    let socket = socket.to_owned();
    output.inspect_err(|_| remove(&Client::Ctr { socket }, &container.id))
}

/// Adds what podman and ctr spell alike, and runs the command.
fn finish(command: &mut Command, container: &Container, id: &[&str]) -> io::Result<String> {
    command.args(container.env.iter().map(|entry| format!("--env={entry}")));
    command.arg("--rootfs").arg(container.rootfs());
    output_of(command.args(id).args(&container.command))
}

fn ctr_command(socket: &Path) -> Command {
    let mut command = Host::here().command("ctr");
    command
        .arg("--address")
        .arg(socket)
        .arg("--namespace=default");
    command
}

/// Removes a container, if the engine has it.
pub(super) fn remove(client: &Client, id: &str) {
    let try_to = |command: &mut Command| drop(program::output(command.arg(id), CLEANUP_TIMEOUT));
    match client {
        Client::None => {}
        Client::Docker { socket, .. } => drop(remove_container(socket, id)),
        Client::Podman => try_to(Host::here().command("podman").args(["rm", "--force"])),
        Client::Ctr { socket } => {
            try_to(ctr_command(socket).args(["tasks", "delete", "--force"]));
            try_to(ctr_command(socket).args(["containers", "delete"]));
        }
    }
}
