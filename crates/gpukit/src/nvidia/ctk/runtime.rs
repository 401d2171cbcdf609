//! `nvidia-ctk runtime`: registers the GPU runtime with a container engine.

use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use gpukit_install::engine::{Engine, Handler, Kind, Plan, Replaced, Request, hook};
use gpukit_model::programs::RUNTIME;
use gpukit_model::{Problem, Remedy, Result};
use tracing::{info, warn};

use crate::nvidia::switch;
use crate::output;

#[derive(Subcommand)]
pub(super) enum Command {
    /// Add the GPU runtime to the config of Docker, containerd or CRI-O
    Configure(Configure),
}

#[derive(Args)]
#[command(args_override_self = true, mut_args = switch::with_value)]
pub(super) struct Configure {
    /// Show the changes as a diff, and write nothing
    #[arg(long)]
    dry_run: bool,
    /// The engine: containerd, crio or docker
    #[arg(long, default_value = "docker", value_name = "ENGINE")]
    runtime: String,
    /// The engine's config file [default: its usual one]
    #[arg(long = "config", value_name = "FILE")]
    engine_config: Option<String>,
    /// The drop-in for containerd 2 and CRI-O, or "" to edit the config file itself
    #[arg(long, value_name = "FILE")]
    drop_in_config: Option<String>,
    /// The engine's program [default: its name, in PATH]
    #[arg(long, value_name = "FILE")]
    executable_path: Option<String>,
    /// Where to learn the default runtime's options: file, file=PATH or command
    #[arg(long, default_value = "file", value_name = "SOURCE")]
    config_source: String,
    /// The name under which to add the runtime
    #[arg(long, default_value = "nvidia", value_name = "NAME")]
    nvidia_runtime_name: String,
    /// The runtime's program
    #[arg(long, visible_alias = "runtime-path", default_value = RUNTIME, value_name = "FILE")]
    nvidia_runtime_path: String,
    /// Make it the engine's default runtime
    #[arg(long, visible_alias = "set-as-default")]
    nvidia_set_as_default: bool,
    /// Turn on CDI in Docker or containerd
    #[arg(long = "cdi.enabled", visible_aliases = ["cdi.enable", "enable-cdi"])]
    enable_cdi: bool,
    /// config-file, or oci-hook to write a hook file for CRI-O or podman instead
    #[arg(long, value_name = "MODE")]
    config_mode: Option<String>,
    /// The hook file to write [default: standard output]
    #[arg(long, value_name = "FILE")]
    oci_hook_path: Option<String>,
    /// The program that the hook file runs
    #[arg(
        long,
        default_value = "/usr/bin/nvidia-container-runtime-hook",
        value_name = "FILE"
    )]
    nvidia_runtime_hook_path: String,
}

impl Command {
    pub(super) fn run(self) -> Result<()> {
        let Self::Configure(flags) = self;
        match flags.config_mode.as_deref() {
            None | Some("" | "config" | "config-file") => flags.configure_engine(),
            Some("hook" | "oci-hook") => flags.configure_hook(),
            Some(mode) => Err(Problem::invalid(
                format!("{mode:?} is not a config mode"),
                "use config-file or oci-hook",
            )),
        }
    }
}

impl Configure {
    fn configure_hook(&self) -> Result<()> {
        let program = &self.nvidia_runtime_hook_path;
        match given(&self.oci_hook_path) {
            Some(file) => self.carry_out(&hook::configure(file, program)?),
            None => output::print(hook::text(program)?),
        }
    }

    fn configure_engine(&self) -> Result<()> {
        let engine = self.engine()?;
        let program = match &*self.nvidia_runtime_path {
            // Only Docker searches PATH.
            RUNTIME if engine.kind != Kind::Docker => format!("/usr/bin/{RUNTIME}"),
            program => program.to_owned(),
        };
        let name = self.nvidia_runtime_name.clone();
        let request = Request {
            default: self.nvidia_set_as_default.then(|| name.clone()),
            handlers: vec![Handler { name, program }],
            enable_cdi: self.enable_cdi,
            ..Request::default()
        };
        let plan = engine.configure(&request, &Replaced::default())?;
        self.carry_out(&plan)?;
        if !self.dry_run && !plan.changes.is_empty() {
            let is_rootless = !rustix::process::geteuid().is_root();
            let whose = if is_rootless { " --user" } else { "" };
            info!(
                "Restart the engine to use it: systemctl{whose} restart {}",
                engine.kind
            );
        }
        Ok(())
    }

    fn engine(&self) -> Result<Engine> {
        let mut engine = Engine::new(self.runtime.parse()?);
        if let Some(config) = given(&self.engine_config) {
            engine.config =
                std::path::absolute(config).remedy("give --config as an absolute path")?;
        }
        match given(&self.drop_in_config) {
            Some(_) if engine.kind == Kind::Docker => {
                return Err(Problem::invalid(
                    "Docker reads no drop-in files",
                    "leave out --drop-in-config",
                ));
            }
            Some(path) if path.is_relative() => {
                let cause = format!("the drop-in's path {} is not absolute", path.display());
                return Err(Problem::invalid(
                    cause,
                    "give --drop-in-config the full path",
                ));
            }
            path if self.drop_in_config.is_some() => engine.drop_in = path.map(PathBuf::from),
            _ => {}
        }
        engine.executable = given(&self.executable_path).map(PathBuf::from);
        engine.sources = vec![self.config_source.parse()?];
        if engine.kind == Kind::Docker
            && (engine.executable.is_some() || self.config_source != "file")
        {
            warn!(
                "--executable-path and --config-source have no effect for Docker, which cannot print its config",
            );
        }
        Ok(engine)
    }

    fn carry_out(&self, plan: &Plan) -> Result<()> {
        for note in &plan.notes {
            info!("note: {note}");
        }
        if plan.changes.is_empty() {
            info!("Already configured; nothing to change.");
        }
        if self.dry_run {
            return output::print(plan.diff());
        }
        for change in &plan.changes {
            change.apply()?;
            let done = if change.new.is_some() {
                "Wrote"
            } else {
                "Removed"
            };
            info!("{done} {}", change.path.display());
        }
        Ok(())
    }
}

/// Scripts pass an empty value to mean none.
pub(super) fn given(path: &Option<String>) -> Option<&Path> {
    path.as_deref()
        .filter(|path| !path.is_empty())
        .map(Path::new)
}
