//! Runs the container with no engine, from an OCI config like the one that an engine would write.

use std::fs;
use std::io;
use std::path::Path;
use std::process::Command;

use gpukit_cdi::specs::Specs;
use gpukit_config::Config;
use gpukit_inject::oci::Bundle;
use gpukit_linux::{Context, program};
use gpukit_model::Result;
use gpukit_model::cdi::GPU_KIND;
use gpukit_node::devices;
use serde_json::{Value, json};

use super::container::{Container, directory_of};
use super::{CLEANUP_TIMEOUT, output_of};
use crate::routes::Way;

/// `runtime` is the GPU runtime if `way` is one, and else a low-level runtime.
pub(super) fn run(
    container: &Container,
    runtime: &Path,
    way: &Way,
    device: &str,
) -> io::Result<String> {
    let mut config = config(container);
    let prestart =
        |path: &Path, args: Value| json!({"prestart": [{"path": path, "args": args, "env": []}]});
    match way {
        Way::Hook(path) => config["hooks"] = prestart(path, json!([path, "prestart"])),
        Way::Cli(path) => {
            // The hook's standard input has the container's state, with its process id.
            let script = r#"pid=$(sed 's/.*"pid": *\([0-9]*\).*/\1/;t;d')
                exec "$0" configure --compute --utility --device="$1" --pid="$pid" "$2""#;
            let args = json!(["sh", "-c", script, path, device, container.rootfs()]);
            config["hooks"] = prestart(Path::new("/bin/sh"), args);
        }
        Way::Runtime { .. } | Way::Cdi { .. } => {}
    }
    let (directory, id) = (container.directory(), &container.id);
    let file = directory.join("config.json");
    fs::write(&file, config.to_string()).cannot("write", &file)?;
    if let Way::Cdi { .. } = way {
        add_cdi_device(&directory, device).map_err(io::Error::other)?;
    }
    let output = output_of(
        command(runtime, id)
            .args(["run", "--bundle"])
            .arg(directory)
            .arg(id),
    );
    remove(runtime, id);
    output
}

pub(super) fn remove(runtime: &Path, id: &str) {
    // A container that ended by itself is gone already, and then this fails.
    let _ = program::output(
        command(runtime, id).args(["delete", "--force", id]),
        CLEANUP_TIMEOUT,
    );
}

/// The runtime keeps its state in the directory too, so that nothing is left elsewhere.
fn command(runtime: &Path, id: &str) -> Command {
    let mut command = Command::new(runtime);
    command.arg("--root").arg(directory_of(id).join("state"));
    command
}

/// Like an engine, and unlike the GPU runtime, this takes the spec as it is.
fn add_cdi_device(bundle: &Path, device: &str) -> Result<()> {
    let specs = Specs::load(&Config::default().spec_dirs, &[GPU_KIND]);
    let (file, device) = specs.find(&format!("{GPU_KIND}={device}"))?;
    let mut edits = file.spec.container_edits.clone();
    edits.append(device.container_edits.clone());
    edits
        .device_nodes
        .iter_mut()
        .try_for_each(devices::complete)?;
    edits.tidy();
    Bundle::read(bundle)?.apply(&edits)
}

fn config(container: &Container) -> Value {
    let mut mounts = vec![
        json!({"destination": "/proc", "type": "proc", "source": "proc"}),
        json!({"destination": "/dev", "type": "tmpfs", "source": "tmpfs", "options": ["nosuid", "mode=755"]}),
        json!({"destination": "/sys", "type": "sysfs", "source": "sysfs", "options": ["nosuid", "noexec", "nodev", "ro"]}),
    ];
    mounts.extend(container.files.iter().map(|(destination, source)| {
        let (destination, source) = (destination.to_string_lossy(), source.to_string_lossy());
        json!({"destination": destination, "type": "bind", "source": source, "options": ["bind", "ro"]})
    }));
    let capabilities = ["CAP_MKNOD"];
    let mut bounding = capabilities.to_vec();
    bounding.extend(container.needs_sys_admin.then_some("CAP_SYS_ADMIN"));
    let namespaces = ["pid", "network", "ipc", "uts", "mount"].map(|kind| json!({"type": kind}));
    json!({
        "ociVersion": "1.0.2",
        "root": {"path": "rootfs"},
        "process": {
            "user": {"uid": 0, "gid": 0},
            "args": container.command,
            "env": container.env,
            "cwd": "/",
            "noNewPrivileges": true,
            "capabilities": {"bounding": bounding, "effective": capabilities, "permitted": capabilities},
        },
        "mounts": mounts,
        "linux": {
            "resources": {"devices": [{"allow": false, "access": "rwm"}]},
            "namespaces": namespaces,
        },
    })
}
