//! The images, toolkits and single container starts that the measurements are made of.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use gpukit_e2e::{
    Bundle, Image, Library, Outcome, TRIPLET, Value, json, read, run, scratch, sh, write,
};

use super::race::time;

/// Ten times the usual.
pub(super) const MANY_LIBRARIES: usize = 5000;

/// gpukit, or the toolkit that it is compared with.
pub(super) struct Toolkit {
    pub(super) name: &'static str,
    pub(super) directory: PathBuf,
    /// Holds its CDI spec of the node.
    pub(super) specs: PathBuf,
}

impl Toolkit {
    pub(super) fn new(name: &'static str, directory: impl Into<PathBuf>) -> Self {
        let toolkit = Self {
            name,
            directory: directory.into(),
            specs: scratch("cdi"),
        };
        Outcome::of(
            toolkit
                .generate()
                .arg("--output")
                .arg(toolkit.specs.join("gpus.yaml")),
        )
        .ok();
        toolkit
    }

    pub(super) fn command(&self, program: &str) -> Command {
        let mut command = Command::new(self.directory.join(program));
        // The test bed's runc comes first, so that every contender has the same.
        command.env(
            "PATH",
            format!(
                "/usr/local/bin:{}:/usr/sbin:/usr/bin",
                self.directory.display()
            ),
        );
        command
    }

    pub(super) fn generate(&self) -> Command {
        let mut command = self.command("nvidia-ctk");
        command.args(["cdi", "generate"]);
        command
    }

    pub(super) fn shim(&self) -> Command {
        self.command("nvidia-container-runtime")
    }

    /// The config under which the shim reads `specs` and hands over to /bin/true.
    pub(super) fn config_without_runtime(specs: &Path) -> PathBuf {
        let path = scratch("config").join("config.toml");
        write(
            &path,
            format!(
                "[nvidia-container-runtime]\nruntimes = [\"/bin/true\"]\n\
            [nvidia-container-runtime.modes.cdi]\nspec-dirs = [{specs:?}]\n"
            ),
        );
        path
    }

    /// The shim alone, on a bundle that is written afresh. Returns the command, not yet run.
    pub(super) fn shim_alone(&self, config_toml: &Path, bundle: &Path, config: &Value) -> Command {
        write(bundle.join("config.json"), config.to_string());
        let mut command = self.shim();
        command
            .env("NVIDIA_CTK_CONFIG_FILE_PATH", config_toml)
            .args(["create", "--bundle"])
            .arg(bundle)
            .arg("id");
        command
    }

    /// `config` as this toolkit's shim leaves it.
    pub(super) fn edited(&self, config: &Value) -> Value {
        let bundle = scratch("edit");
        Outcome::of(&mut self.shim_alone(
            &Self::config_without_runtime(&self.specs),
            &bundle,
            config,
        ))
        .ok();
        read(bundle.join("config.json")).parse().unwrap_or_default()
    }
}

/// What a container must have for its start to count. A hook that fails only warns, and is quick.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Gets {
    Nothing,
    /// The GPUs' nodes, but not the hook's work.
    Devices,
    /// Also a linker cache that names the driver.
    Driver,
}

impl Gets {
    /// Prints the name of what the container with the root `$0` has.
    pub(super) const SCRIPT: &str = "if ! test -c $0/dev/nvidiactl; then echo Nothing
        elif grep -q libcuda.so.1 $0/etc/ld.so.cache; then echo Driver; else echo Devices; fi";

    pub(super) fn check(self, printed: &Outcome) {
        assert_eq!(printed.ok(), format!("{self:?}"), "what the container got");
    }
}

/// An image, from which each start gets a fresh overlay on a real disk, as from an engine.
pub(super) struct Stage {
    pub(super) image: Image,
    pub(super) directory: PathBuf,
    config: Value,
}

impl Stage {
    pub(super) fn new(libraries: usize) -> Self {
        let add = |image: Image, number| {
            image.library(
                &format!("/usr/lib/{TRIPLET}"),
                Library::new(format!("libfill{number}.so.1.0")),
            )
        };
        let image = (0..libraries).fold(Image::debian(), add).run_ldconfig();
        // The sandbox's own root is an overlay in memory; /tmp is the machine's.
        let directory = PathBuf::from(sh("mktemp -d /tmp/gpukit-bench.XXXXXX").ok());
        sh(&format!(
            "chmod 755 {0}; cp -a {1} {0}/lower; sync",
            directory.display(),
            image.root().display()
        ))
        .ok();
        let config = Bundle::new(&Image::distroless()).config;
        Self {
            image,
            directory,
            config,
        }
    }

    pub(super) fn config(&self, devices: &str) -> Value {
        let mut config = self.config.clone();
        config["process"]["args"] = json!(["/bin/true"]);
        config["process"]["env"] =
            json!(["PATH=/usr/bin", format!("NVIDIA_VISIBLE_DEVICES={devices}")]);
        config
    }

    /// As Docker's `--gpus` makes it.
    pub(super) fn config_with_prestart_hook(&self, devices: &str) -> Value {
        let hook = json!({"path": "/usr/bin/nvidia-container-runtime-hook", "args": ["nvidia-container-runtime-hook", "prestart"], "env": ["PATH=/usr/bin"]});
        let mut config = with_hooks(&self.config(devices), json!({"prestart": [hook]}));
        config["process"]["env"][0] = json!("NVIDIA_DRIVER_CAPABILITIES=all");
        config
    }

    /// The milliseconds of `create`.
    pub(super) fn create(&self, mut runtime: Command, config: &Value, gets: Gets) -> f64 {
        let id = scratch("start")
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned();
        let bundle = self.directory.join(&id);
        let (directory, lower) = (bundle.display(), self.directory.join("lower"));
        write(bundle.join("config.json"), config.to_string());
        sh(&format!(
            "cd {directory}; mkdir upper work rootfs
            mount -t overlay -o volatile,lowerdir={},upperdir={directory}/upper,workdir={directory}/work overlay rootfs",
            lower.display()
        ))
        .ok();
        let elapsed = time(runtime.args(["create", "--bundle"]).arg(&bundle).arg(&id));
        let root = format!("/proc/{}/root", run("runc", &["state", &id]).json()["pid"]);
        gets.check(&run("sh", &["-c", Gets::SCRIPT, &root]));
        // `delete --force` would sleep for a tenth of a second.
        sh(&format!(
            "runc start {id}; until runc delete {id} 2>/dev/null; do :; done
            umount -R {directory}/rootfs; rm -rf {directory}"
        ))
        .ok();
        elapsed
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.directory);
    }
}

/// `command` with its arguments and variables, but with the words of `line` for its program.
pub(super) fn in_place_of(command: &Command, line: &[impl AsRef<OsStr>]) -> Command {
    let mut new = Command::new(&line[0]);
    new.args(&line[1..]).args(command.get_args());
    new.envs(
        command
            .get_envs()
            .filter_map(|(name, value)| Some((name, value?))),
    );
    new
}

pub(super) fn runc() -> Command {
    Command::new("runc")
}

/// The devices and one mount for each driver file, and no hook.
pub(super) fn floor(edited: &Value) -> Value {
    with_hooks(edited, json!({}))
}

pub(super) fn with_hooks(config: &Value, hooks: Value) -> Value {
    let mut config = config.clone();
    config["hooks"] = hooks;
    config
}

pub(super) fn runc_version() -> String {
    run("runc", &["--version"])
        .ok()
        .lines()
        .next()
        .unwrap_or_default()
        .to_owned()
}
