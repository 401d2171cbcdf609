//! Runs this program in a container under runc, with a GPU from one of the routes.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Output};

use gpukit_doctor::own_files;
use gpukit_linux::program;
use serde_json::{Value, json};

use crate::Result;
use crate::checks::TIMEOUT;
use crate::isolation::PROGRAMS;

const BUNDLE: &str = "/run/gpukit-hardware";

#[derive(Clone, Copy)]
pub(crate) enum Route {
    /// The container gets no GPU.
    None,
    Shim,
    Legacy,
    Hook,
    Cdi,
    Cli,
}

/// Each run has a fresh root, as it would from an image.
pub(crate) fn run(route: Route, device: &str, argument: &str) -> Result<Output> {
    let (bundle, mut config) = (Path::new(BUNDLE), config(device, argument)?);
    let rootfs = bundle.join("rootfs");
    let prestart = |args: Value| {
        let env = [format!("PATH={PROGRAMS}")];
        json!({"prestart": [{"path": args[0], "args": args, "env": env}]})
    };
    let runtime = match route {
        Route::None => "runc",
        Route::Shim => "nvidia-container-runtime",
        Route::Legacy => "nvidia-container-runtime.legacy",
        Route::Cdi => "nvidia-container-runtime.cdi",
        Route::Hook => {
            let hook = format!("{PROGRAMS}/nvidia-container-runtime-hook");
            config["hooks"] = prestart(json!([hook, "prestart"]));
            "runc"
        }
        Route::Cli => {
            config["hooks"] = prestart(json!([
                std::env::current_exe()?,
                "--configure",
                device,
                rootfs
            ]));
            "runc"
        }
    };
    fs::create_dir_all(rootfs.join("etc"))?;
    fs::write(bundle.join("config.json"), config.to_string())?;
    let id = format!("gpukit-hardware-{}", std::process::id());
    let output = program::output(
        Command::new(runtime).args(["run", "--bundle", BUNDLE, &id]),
        TIMEOUT,
    );
    if output.is_err() {
        program::run(
            Command::new("runc").args(["delete", "--force", &id]),
            TIMEOUT,
        )?;
    }
    fs::remove_dir_all(bundle)?;
    Ok(output?)
}

/// A prestart hook that calls `nvidia-container-cli`, as `ctr run --gpus` has one.
pub(crate) fn configure(device: &str, rootfs: &str) -> Result {
    let state: Value = serde_json::from_reader(std::io::stdin())?;
    let (device, pid) = (
        format!("--device={device}"),
        format!("--pid={}", state["pid"]),
    );
    let arguments = ["configure", "--compute", "--utility", &device, &pid, rootfs];
    Err(Command::new("nvidia-container-cli")
        .args(arguments)
        .exec()
        .into())
}

fn config(device: &str, argument: &str) -> Result<Value> {
    let mut mounts = vec![
        json!({"destination": "/proc", "type": "proc", "source": "proc"}),
        json!({"destination": "/dev", "type": "tmpfs", "source": "tmpfs"}),
        json!({"destination": "/dev/shm", "type": "tmpfs", "source": "tmpfs"}),
        json!({"destination": "/sys", "type": "sysfs", "source": "sysfs", "options": ["ro"]}),
    ];
    for (destination, source) in own_files::list()? {
        mounts
            .push(json!({"destination": destination, "source": source, "options": ["bind", "ro"]}));
    }
    let env = [
        format!("LD_LIBRARY_PATH={}", own_files::LIBRARIES),
        format!("NVIDIA_VISIBLE_DEVICES={device}"),
    ];
    Ok(json!({
        "ociVersion": "1.0.2",
        "root": {"path": "rootfs"},
        "process": {"args": [own_files::PROGRAM, argument], "env": env, "cwd": "/", "capabilities": {}},
        "mounts": mounts,
        "linux": {
            "resources": {"devices": [{"allow": false, "access": "rwm"}]},
            "namespaces": (["pid", "ipc", "mount"].map(|kind| json!({"type": kind}))),
        },
    }))
}
