//! `nvidia-ctk system`: device nodes, and the links by which systemd knows them.

use std::io;
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use gpukit_discover::modules;
use gpukit_discover::nodes::Nodes;
use gpukit_linux::host::Host;
use gpukit_model::inventory::{Node, Roots};
use gpukit_model::{ErrorKind, Problem, Remedy, Result, beneath};
use gpukit_node::devices::{self, CHAR_LINKS};
use gpukit_node::extras::CAPS_DIRECTORY;
use gpukit_node::kernel::Majors;
use gpukit_node::lookup;
use tracing::{info, warn};

use crate::driver::any_path;
use crate::nvidia::switch;

#[derive(Subcommand)]
pub(super) enum Command {
    /// Link /dev/char/MAJOR:MINOR to each NVIDIA node, as systemd needs
    CreateDevCharSymlinks(Links),
    /// Make the driver's control nodes
    CreateDeviceNodes(ControlNodes),
}

#[derive(Args)]
#[command(args_override_self = true, mut_args = switch::with_value)]
pub(super) struct Links {
    /// Where to make the links
    #[arg(long, default_value = CHAR_LINKS, value_name = "DIR", env = "DEV_CHAR_PATH")]
    dev_char_path: PathBuf,
    /// The directory that holds the driver's `dev` [env: NVIDIA_DRIVER_ROOT, DRIVER_ROOT]
    #[arg(long, value_name = "DIR", value_parser = any_path)]
    driver_root: Option<PathBuf>,
    /// Also link the nodes that do not exist yet
    #[arg(long, env = "CREATE_ALL")]
    create_all: bool,
    /// Load the driver's modules first
    #[arg(long, env = "LOAD_KERNEL_MODULES")]
    load_kernel_modules: bool,
    /// Make the control nodes first
    #[arg(long, env = "CREATE_DEVICE_NODES")]
    create_device_nodes: bool,
    /// Say what would be done, and do nothing
    #[arg(long, env = "DRY_RUN")]
    dry_run: bool,
}

#[derive(Args)]
#[command(args_override_self = true, mut_args = switch::with_value)]
pub(super) struct ControlNodes {
    /// Make nvidiactl, nvidia-modeset, nvidia-uvm and nvidia-uvm-tools
    #[arg(long)]
    control_devices: bool,
    /// Load the driver's modules first
    #[arg(long)]
    load_kernel_modules: bool,
    /// Load them from this root [env: ROOT, NVIDIA_DRIVER_ROOT, DRIVER_ROOT]
    #[arg(long, visible_alias = "driver-root", value_name = "DIR", value_parser = any_path)]
    root: Option<PathBuf>,
    /// The directory that holds `dev` [default: the root] [env: NVIDIA_DEV_ROOT, DEV_ROOT]
    #[arg(long, value_name = "DIR", value_parser = any_path)]
    dev_root: Option<PathBuf>,
    /// Say what would be done, and do nothing
    #[arg(long, env = "DRY_RUN")]
    dry_run: bool,
}

impl Command {
    pub(super) fn run(self) -> Result<()> {
        match self {
            Self::CreateDevCharSymlinks(flags) => flags.run(),
            Self::CreateDeviceNodes(flags) => flags.run(),
        }
    }
}

/// The flag, else the first of `variables` that is set.
fn directory(flag: Option<PathBuf>, variables: &[&str]) -> Option<PathBuf> {
    let from_env = variables
        .iter()
        .filter_map(std::env::var_os)
        .map(PathBuf::from);
    flag.into_iter()
        .chain(from_env)
        .find_map(|path| std::path::absolute(path).ok())
}

impl ControlNodes {
    fn run(self) -> Result<()> {
        let root = directory(self.root, &["ROOT", "NVIDIA_DRIVER_ROOT", "DRIVER_ROOT"])
            .unwrap_or("/".into());
        let dev_root =
            directory(self.dev_root, &["NVIDIA_DEV_ROOT", "DEV_ROOT"]).unwrap_or(root.clone());
        if self.load_kernel_modules {
            load_modules(&root, self.dry_run)?;
        }
        if self.control_devices {
            make_control_nodes(&dev_root, self.dry_run)?;
        } else if !self.load_kernel_modules {
            warn!("nothing to do without --control-devices or --load-kernel-modules");
        }
        Ok(())
    }
}

impl Links {
    fn run(self) -> Result<()> {
        let root = directory(self.driver_root, &["NVIDIA_DRIVER_ROOT", "DRIVER_ROOT"])
            .unwrap_or("/".into());
        if self.load_kernel_modules {
            load_modules(&root, self.dry_run)?;
        }
        if self.create_device_nodes {
            make_control_nodes(&root, self.dry_run)?;
        }
        let mut nodes = Vec::new();
        for (directory, prefix) in [("/dev", "nvidia"), (CAPS_DIRECTORY, "nvidia-cap")] {
            nodes.extend(devices::matching(&root, directory, prefix).map_err(lookup::problem)?);
        }
        if self.create_all {
            nodes.extend(wanted_nodes(&root, Nodes::all_possible)?);
        }
        if nodes.is_empty() {
            warn!(
                "there is no NVIDIA node in {}",
                beneath(&root, "dev").display()
            );
        }
        for Node {
            path, major, minor, ..
        } in nodes
        {
            let node = beneath(&root, path);
            if self.dry_run {
                let directory = self.dev_char_path.display();
                info!(
                    "Would link {directory}/{major}:{minor} to {}",
                    node.display()
                );
            } else {
                devices::link_by_number(&self.dev_char_path, major, minor, &node)
                    .remedy("run as root")?;
            }
        }
        Ok(())
    }
}

/// Unlike discovery, this loads from any root, because the user named it.
fn load_modules(root: &Path, dry_run: bool) -> Result<()> {
    let host = Host {
        view: root.to_owned(),
    };
    if dry_run {
        info!("Would load the NVIDIA modules of {}", root.display());
        return Ok(());
    }
    modules::load(&host, "nvidia")?;
    modules::load(&host, "nvidia-uvm")?;
    // Drivers for servers often come without it.
    if let Err(problem) = modules::load(&host, "nvidia-modeset") {
        warn!("{}", problem.cause);
    }
    Ok(())
}

/// Unlike discovery, this disregards `ModifyDeviceFiles`, because the user asked for these nodes.
fn make_control_nodes(dev_root: &Path, dry_run: bool) -> Result<()> {
    for node in wanted_nodes(dev_root, |nodes| Ok(nodes.all_control()))? {
        if devices::present(dev_root, &node)
            .map_err(lookup::problem)?
            .is_some()
        {
            continue;
        }
        if !dry_run {
            devices::ensure(dev_root, &node).remedy("run as root")?;
        }
        let verb = if dry_run { "Would make" } else { "Made" };
        info!("{verb} {}", beneath(dev_root, node.path).display());
    }
    Ok(())
}

fn wanted_nodes(dev_root: &Path, list: fn(&Nodes) -> io::Result<Vec<Node>>) -> Result<Vec<Node>> {
    if Majors::read().map_err(lookup::problem)?.gpus().is_none() {
        let remedy = "add --load-kernel-modules, or run `modprobe nvidia`";
        let problem = Problem::new("the NVIDIA kernel module is not loaded", remedy);
        return Err(problem.with_kind(ErrorKind::DriverUnavailable));
    }
    let nodes = Nodes::new(&Roots::at(dev_root, dev_root), &Host::here(), false);
    nodes
        .and_then(|nodes| list(&nodes))
        .map_err(lookup::problem)
}
