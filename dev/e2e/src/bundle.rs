//! OCI bundles, and running them without an engine.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use gpukit_sim::must;
use serde_json::{Value, json};

use crate::{Image, Outcome, PROBE, Report, read, run, scratch, write};

/// A private copy of an image, and a config that denies every device, as an engine's does.
///
/// It can be run many times; what hooks wrote into its root stays there.
pub struct Bundle {
    /// Written to `config.json` at each start.
    pub config: Value,
    directory: PathBuf,
    runtime: Vec<String>,
}

/// The first id on the node of a container in a user namespace.
const MAPPED_ROOT: u32 = 100_000;

fn default_config() -> Value {
    let capabilities = [
        "CAP_CHOWN",
        "CAP_DAC_OVERRIDE",
        "CAP_FOWNER",
        "CAP_KILL",
        "CAP_MKNOD",
        "CAP_SETGID",
        "CAP_SETUID",
    ];
    json!({
        "ociVersion": "1.0.2",
        "process": {
            "user": {"uid": 0, "gid": 0},
            "args": [PROBE],
            "env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"],
            "cwd": "/",
            "capabilities": {"bounding": capabilities, "effective": capabilities, "permitted": capabilities},
        },
        "root": {"path": "rootfs"},
        "mounts": [
            {"destination": "/proc", "type": "proc", "source": "proc"},
            {"destination": "/dev", "type": "tmpfs", "source": "tmpfs", "options": ["nosuid", "mode=755"]},
            {"destination": "/dev/pts", "type": "devpts", "source": "devpts", "options": ["newinstance", "ptmxmode=0666"]},
            {"destination": "/sys", "type": "sysfs", "source": "sysfs", "options": ["nosuid", "noexec", "nodev", "ro"]},
        ],
        "linux": {
            "resources": {"devices": [{"allow": false, "access": "rwm"}]},
            "namespaces": [{"type": "pid"}, {"type": "network"}, {"type": "ipc"}, {"type": "uts"}, {"type": "mount"}],
        },
    })
}

fn push(list: &mut Value, item: Value) {
    match list.as_array_mut() {
        Some(items) => items.push(item),
        None => *list = json!([item]),
    }
}

impl Bundle {
    /// A bundle that runs through `nvidia-container-runtime`.
    pub fn new(image: &Image) -> Self {
        let directory = scratch("bundle");
        Outcome::of(
            Command::new("cp")
                .arg("-a")
                .arg(image.root())
                .arg(directory.join("rootfs")),
        )
        .ok();
        Self {
            config: default_config(),
            directory,
            runtime: vec!["nvidia-container-runtime".into()],
        }
    }

    /// Runs through another runtime, such as `runc` or `crun`.
    pub fn runtime(self, program: &str) -> Self {
        Self {
            runtime: vec![program.into()],
            ..self
        }
    }

    /// Adds flags that go before the runtime's command, such as `--log`.
    pub fn runtime_flags(mut self, flags: &[&str]) -> Self {
        self.runtime
            .extend(flags.iter().map(|flag| flag.to_string()));
        self
    }

    /// Sets a variable, in place of any of that name.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        let (list, prefix) = (&mut self.config["process"]["env"], format!("{name}="));
        if let Some(variables) = list.as_array_mut() {
            variables.retain(|variable| {
                !variable
                    .as_str()
                    .is_some_and(|text| text.starts_with(&prefix))
            });
        }
        push(list, json!(prefix + value));
        self
    }

    /// Sets `NVIDIA_VISIBLE_DEVICES`.
    pub fn gpus(self, devices: &str) -> Self {
        self.env("NVIDIA_VISIBLE_DEVICES", devices)
    }

    pub fn annotation(mut self, key: &str, value: &str) -> Self {
        self.config["annotations"][key] = json!(value);
        self
    }

    pub fn user(mut self, uid: u32, gid: u32) -> Self {
        self.config["process"]["user"] = json!({"uid": uid, "gid": gid});
        self
    }

    /// Maps the container's ids to unprivileged ones, which get its root file system.
    pub fn user_namespace(mut self) -> Self {
        let linux = &mut self.config["linux"];
        push(&mut linux["namespaces"], json!({"type": "user"}));
        for key in ["uidMappings", "gidMappings"] {
            linux[key] = json!([{"containerID": 0, "hostID": MAPPED_ROOT, "size": 65536}]);
        }
        run(
            "chown",
            &[
                "-Rh",
                &format!("{MAPPED_ROOT}:{MAPPED_ROOT}"),
                &self.rootfs().to_string_lossy(),
            ],
        )
        .ok();
        self
    }

    pub fn read_only(mut self) -> Self {
        self.config["root"]["readonly"] = json!(true);
        self
    }

    /// Binds a path of the node, with options besides `rbind`.
    pub fn bind(mut self, source: impl AsRef<Path>, destination: &str, options: &[&str]) -> Self {
        let options = [&["rbind"], options].concat();
        let mount = json!({"destination": destination, "type": "bind", "source": source.as_ref(), "options": options});
        push(&mut self.config["mounts"], mount);
        self
    }

    /// Shows the simulated `/proc/driver`, which a fresh `/proc` lacks. Since runtimes refuse
    /// mounts inside `/proc`, the container shares the node's, and so its PID namespace.
    pub fn node_proc(mut self) -> Self {
        self.config["mounts"][0] = json!({"destination": "/proc", "type": "bind", "source": "/proc", "options": ["rbind"]});
        if let Some(namespaces) = self.config["linux"]["namespaces"].as_array_mut() {
            namespaces.retain(|namespace| namespace["type"] != "pid");
        }
        self
    }

    /// Adds a node, and the rule that allows it.
    pub fn device(mut self, path: &str, major: u32, minor: u32) -> Self {
        let linux = &mut self.config["linux"];
        push(
            &mut linux["devices"],
            json!({"path": path, "type": "c", "major": major, "minor": minor, "fileMode": 0o666}),
        );
        push(
            &mut linux["resources"]["devices"],
            json!({"allow": true, "type": "c", "major": major, "minor": minor, "access": "rwm"}),
        );
        self
    }

    /// Adds a hook at a stage such as `createContainer`. `command[0]` is an absolute path.
    pub fn hook(mut self, stage: &str, command: &[&str]) -> Self {
        push(
            &mut self.config["hooks"][stage],
            json!({"path": command[0], "args": command, "env": []}),
        );
        self
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    pub fn rootfs(&self) -> PathBuf {
        self.directory.join("rootfs")
    }

    pub fn config_path(&self) -> PathBuf {
        self.directory.join("config.json")
    }

    /// `config.json` as it is now, with the runtime's edits.
    pub fn saved_config(&self) -> Value {
        must(
            self.config_path(),
            serde_json::from_str(&read(self.config_path())),
        )
    }

    /// Writes `config.json`, with `command` as the container's process.
    pub fn save(&self, command: &[&str]) {
        let mut config = self.config.clone();
        config["process"]["args"] = json!(command);
        write(self.config_path(), config.to_string());
    }

    /// The runtime with its flags, for a command line of the test's own.
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.runtime[0]);
        command.args(&self.runtime[1..]);
        command
    }

    /// The id of this bundle's container.
    pub fn id(&self) -> &OsStr {
        self.directory.file_name().unwrap_or_default()
    }

    fn launch(&self, verb: &str) -> Outcome {
        Outcome::of(
            self.command()
                .args([verb, "--bundle"])
                .arg(&self.directory)
                .arg(self.id()),
        )
    }

    /// Runs `config.json` as it is on disk.
    pub fn run_saved(&self) -> Outcome {
        self.launch("run")
    }

    /// Runs a container to its end, by the runtime's `run`.
    pub fn run(&self, command: &[&str]) -> Outcome {
        self.save(command);
        self.run_saved()
    }

    pub fn sh(&self, script: &str) -> Outcome {
        self.run(&["/bin/sh", "-ec", script])
    }

    /// Runs the probe, and asserts that the container started. See [`PROBE`] for the arguments.
    #[track_caller]
    pub fn probe(&self, arguments: &[&str]) -> Report {
        self.run(&[&[PROBE], arguments].concat()).report()
    }

    /// Starts a container that sleeps, by `create` and `start` as an engine does.
    #[track_caller]
    pub fn start(&self) -> Container<'_> {
        self.save(&["/bin/sleep", "3600"]);
        self.launch("create").ok();
        let container = Container(self);
        container.call(&["start"], &[]).ok();
        container
    }
}

/// A running container, which is deleted when this is dropped.
pub struct Container<'a>(&'a Bundle);

impl Container<'_> {
    /// Calls the runtime with the container's id between two lists of arguments.
    pub fn call(&self, before: &[&str], after: &[&str]) -> Outcome {
        Outcome::of(self.0.command().args(before).arg(self.0.id()).args(after))
    }

    pub fn exec(&self, command: &[&str]) -> Outcome {
        self.call(&["exec"], command)
    }

    #[track_caller]
    pub fn probe(&self, arguments: &[&str]) -> Report {
        self.exec(&[&[PROBE], arguments].concat()).report()
    }

    /// The runtime's `state`, which has the `pid`.
    #[track_caller]
    pub fn state(&self) -> Value {
        self.call(&["state"], &[]).json()
    }
}

impl Drop for Container<'_> {
    fn drop(&mut self) {
        // If this fails, the container still ends with the sandbox.
        let _ = self.call(&["delete", "--force"], &[]);
    }
}
