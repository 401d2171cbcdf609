//! Real container engines, at their default paths inside the sandbox.

use std::process::Command;

use crate::testbed::script;
use crate::{Image, Outcome, PROBE, Part, Report, run, scratch};

/// Docker and containerd need [`Sandbox::suite`](crate::Sandbox::suite), and podman needs
/// [`Sandbox::podman`](crate::Sandbox::podman).
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Engine {
    Docker,
    Containerd,
    Podman,
}

impl Engine {
    /// Starts the engine, or restarts it. Where it has no config file, it gets one that works in
    /// the sandbox. `localhost/busybox:test` is loaded.
    #[track_caller]
    pub fn start(self) -> Self {
        self.start_after("")
    }

    /// Like `start`, but first runs shell code, once the config file is there.
    #[track_caller]
    pub fn start_after(self, setup: &str) -> Self {
        if self == Self::Podman {
            Part::Conda.directory();
        }
        let script = script(&format!("with-{self:?}").to_lowercase());
        Outcome::of(Command::new(script).arg("true").env("TESTBED_SETUP", setup)).ok();
        self
    }

    /// The engine's client: `docker`, `ctr` or `podman`.
    pub fn command(self) -> Command {
        Command::new(match self {
            Self::Docker => "docker",
            Self::Containerd => "ctr",
            Self::Podman => "podman",
        })
    }

    pub fn call(self, arguments: &[&str]) -> Outcome {
        Outcome::of(self.command().args(arguments))
    }

    /// Loads an image with these `NAME=VALUE` variables baked in, and returns its name.
    #[track_caller]
    pub fn load(self, image: &Image, env: &[&str]) -> String {
        let directory = scratch("archive");
        let name = format!(
            "localhost/{}:test",
            directory.file_name().unwrap_or_default().display()
        );
        let archive = format!("{}/image.tar", directory.display());
        let env =
            serde_json::json!([&["PATH=/usr/sbin:/usr/bin:/sbin:/bin"], env].concat()).to_string();
        let (make, root) = (script("make-image"), image.root().to_string_lossy());
        let command = format!(r#"["{PROBE}"]"#);
        run(
            "sh",
            &[
                "-c",
                r#""$@" >"$0""#,
                &archive,
                &make.to_string_lossy(),
                &root,
                &name,
                &command,
                &env,
            ],
        )
        .ok();
        match self {
            Self::Containerd => self.call(&["images", "import", &archive]).ok(),
            Self::Docker | Self::Podman => self.call(&["load", "-i", &archive]).ok(),
        };
        name
    }

    /// Runs a container to its end and removes it. `flags` are those of the client's `run`.
    pub fn run(self, flags: &[&str], image: &str, command: &[&str]) -> Outcome {
        let run = || Outcome::of(&mut self.run_command(flags, image, command));
        let outcome = run();
        // On a busy machine, ctr can lose the output of a container that ends at once.
        let is_probe = self == Self::Containerd && command.first() == Some(&PROBE);
        if is_probe && outcome.succeeded() && outcome.stdout.is_empty() {
            return run();
        }
        outcome
    }

    /// The command of [`Self::run`], not yet started.
    pub fn run_command(self, flags: &[&str], image: &str, command: &[&str]) -> Command {
        let mut client = self.command();
        client.args(["run", "--rm"]).args(flags);
        match self {
            // cgroup2 has no cpu controller while cgroup v1 holds it.
            Self::Containerd => client
                .args(["--cpu-shares", "0", image])
                .args(scratch("ctr").file_name()),
            Self::Docker => client.args(["--network", "none", image]),
            // Its default capabilities lack what the probe needs to try other devices.
            Self::Podman => client.args(["--cap-add", "MKNOD", image]),
        };
        client.args(command);
        client
    }

    /// Runs the probe, and asserts that the container started. See [`PROBE`] for the arguments.
    #[track_caller]
    pub fn probe(self, flags: &[&str], image: &str, arguments: &[&str]) -> Report {
        self.run(flags, image, &[&[PROBE], arguments].concat())
            .report()
    }
}
