//! What the installer's tests share.

use std::path::Path;
use std::process::{Child, Command, Stdio};

use gpukit_e2e::{
    Bundle, Outcome, Value, eventually, read, run, scratch, sh, symlink, write, write_program,
};

pub(crate) const TOOLKIT: &str = "/usr/local/nvidia/toolkit";
pub(crate) const CONFIG: &str = ".config/nvidia-container-runtime/config.toml";
pub(crate) const CONTAINERD_CONFIG: &str = "/etc/containerd/config.toml";
pub(crate) const DAEMON_JSON: &str = "/etc/docker/daemon.json";
pub(crate) const PID_FILE: &str = "/run/nvidia/toolkit/toolkit.pid";

/// Moves the product out of `PATH`, without its symbols, as two releases that differ in their bytes.
pub(crate) fn unpack_releases() {
    sh("mkdir -p /srv/old /srv/new; cd /usr/bin
        for name in gpukit gpukit-runtime; do
            strip -o /srv/old/$name $name
            cp /srv/old/$name /srv/new; echo new >>/srv/new/$name
        done
        for release in old new; do
            ln -s gpukit /srv/$release/nvidia-ctk-installer; ln -s gpukit /srv/$release/nvidia-toolkit
        done
        rm gpukit* nvidia-ct[k]* nvidia-container-* nvidia-cdi-hook nvidia-toolkit")
    .ok();
}

/// `line` is `NAME=VALUE` words, then a program of the release and its arguments. The sandbox's own
/// variables are left out, since the installer would read `DOCKER_CONFIG`.
pub(crate) fn command(release: &str, line: &str) -> Command {
    let mut words = line.split_whitespace().peekable();
    let mut variables = vec![("PATH", "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin")];
    variables.extend(std::iter::from_fn(|| {
        words.next_if(|word| word.contains('='))?.split_once('=')
    }));
    let mut command = Command::new(format!("/srv/{release}/{}", words.next().unwrap()));
    command.env_clear().envs(variables).args(words);
    command
}

pub(crate) fn call(release: &str, line: &str) -> Outcome {
    Outcome::of(&mut command(release, line))
}

pub(crate) fn pid_of(unit: &str) -> String {
    run("systemctl", &["show", "--value", "-p", "MainPID", unit]).ok()
}

/// The release whose runtime is in the toolkit.
pub(crate) fn release_in(toolkit: &str) -> Option<&'static str> {
    let size = |directory: &str| {
        Some(
            Path::new(directory)
                .join("gpukit-runtime")
                .metadata()
                .ok()?
                .len(),
        )
    };
    ["old", "new"]
        .into_iter()
        .find(|release| size(&format!("/srv/{release}")) == size(toolkit))
}

/// Names, inodes and times: equal only if nothing was written.
pub(crate) fn stamps(directories: &str) -> String {
    sh(&format!("find {directories} -printf '%p %i %C@\\n'")).ok()
}

pub(crate) fn toml(path: impl AsRef<Path>) -> Value {
    let file = gpukit_edit::toml::Editor::parse(&read(path)).unwrap();
    file.values().clone()
}

pub(crate) fn run_through(bundle: Bundle, runtime: &str) -> Bundle {
    let bundle = bundle.runtime(runtime);
    assert_eq!(bundle.probe(&[]).gpu_minors(), [0u32; 0]);
    bundle
}

/// A stand-in for what NVIDIA's installer leaves: a directory of shell wrappers, each of which runs its
/// `.real` program, and those fail without their config.
pub(crate) fn lay_out_nvidias_toolkit(toolkit: &str) {
    let config = format!("{toolkit}/{CONFIG}");
    let wait = r#"[ -z "$GATE" ] || { touch "$GATE"; while [ -e "$GATE" ]; do sleep 0.1; done; }"#;
    for name in ["runtime", "runtime.cdi", "runtime.legacy", "runtime-hook"] {
        let path = format!("{toolkit}/nvidia-container-{name}");
        write_program(&path, format!("#!/bin/sh\n{wait}\n{path}.real \"$@\"\n"));
        write_program(
            format!("{path}.real"),
            format!("#!/bin/sh\ntest -s {config} && exec runc \"$@\"\n"),
        );
    }
    write(
        format!("{toolkit}/libnvidia-container.so.1.20.0"),
        "library",
    );
    symlink(
        "libnvidia-container.so.1.20.0",
        format!("{toolkit}/libnvidia-container.so.1"),
    );
    write(
        config,
        "[nvidia-container-runtime]\nruntimes = [\"runc\"]\n",
    );
}

pub(crate) struct Daemon {
    pub child: Child,
    log: std::path::PathBuf,
}

impl Daemon {
    /// Returns once the install is done, but for a restart that is held back.
    pub(crate) fn start(mut command: Command) -> Self {
        let log = scratch("daemon").join("log");
        let file = std::fs::File::create(&log).unwrap();
        let child = command.stdout(Stdio::null()).stderr(file).spawn().unwrap();
        let mut daemon = Self { child, log };
        eventually("the installer is ready", || {
            assert!(
                daemon.child.try_wait().unwrap().is_none(),
                "{}",
                daemon.log()
            );
            daemon.log().contains("Watching") || daemon.log().contains("is not serving")
        });
        daemon
    }

    pub(crate) fn log(&self) -> String {
        read(&self.log)
    }

    /// Returns its log.
    pub(crate) fn stop(mut self) -> String {
        run("kill", &[&self.child.id().to_string()]).ok();
        assert!(self.child.wait().unwrap().success(), "{}", self.log());
        self.log()
    }
}
