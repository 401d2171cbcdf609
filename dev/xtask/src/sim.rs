//! `cargo xtask sim`.

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use gpukit_e2e::{Layout, Node, Part, Sandbox, in_sandbox, install_product};

use crate::{Result, enter};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// multiarch, lib64, usrlib, debian, gke, bottlerocket, talos, flatcar or nixos
    #[arg(long, default_value = "lib64")]
    layout: Layout,
    /// Use NVIDIA's driver files, but for NVML, in place of generated ones
    #[arg(long)]
    real_driver: bool,
    /// Put the driver and its device nodes under /run/nvidia/driver
    #[arg(long)]
    driver_container: bool,
    /// How many GPUs there are
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u32).range(1..=32))]
    gpus: u32,
    /// Split GPU 0 into three MIG devices
    #[arg(long)]
    mig: bool,
    /// Join the GPUs by NVSwitches
    #[arg(long)]
    nvswitch: bool,
    /// Put this Debian suite's Docker and containerd in PATH; testbed/with-docker starts one
    #[arg(long, value_parser = ["bookworm", "trixie", "forky"])]
    suite: Option<String>,
    /// Put podman and crun in PATH
    #[arg(long)]
    podman: bool,
    /// Make systemd PID 1
    #[arg(long)]
    systemd: bool,
    /// Mount only cgroup2
    #[arg(long)]
    cgroup_v2: bool,
    /// Do not build gpukit or put it in /usr/bin
    #[arg(long)]
    without_product: bool,
    /// What to run as root on the node
    #[arg(trailing_var_arg = true, default_value = "bash")]
    command: Vec<String>,
}

/// Applies `change` if `wanted`.
fn when<T>(wanted: bool, value: T, change: impl FnOnce(T) -> T) -> T {
    if wanted { change(value) } else { value }
}

impl Options {
    fn sandbox(&self) -> Sandbox {
        let suite = Part::FOR_TESTS
            .into_iter()
            .filter(|part| Some(part.name()) == self.suite);
        let sandbox = suite.fold(Sandbox::plain(), Sandbox::suite);
        let sandbox = when(self.real_driver, sandbox, |sandbox| {
            sandbox.needs(Part::Driver)
        });
        let sandbox = when(self.podman, sandbox, Sandbox::podman);
        let sandbox = when(self.systemd, sandbox, Sandbox::systemd);
        let sandbox = when(self.cgroup_v2, sandbox, Sandbox::cgroup_v2);
        when(self.without_product, sandbox, Sandbox::without_product)
    }

    fn node(&self) -> Node {
        let node = Node::default()
            .with_gpus(self.gpus)
            .with_layout(self.layout);
        let node = when(self.real_driver, node, |node| {
            node.with_real_driver(Part::Driver.directory())
        });
        let node = when(self.driver_container, node, Node::with_driver_container);
        let node = when(self.mig, node, |node| node.with_mig(0, &[3, 2, 1]));
        when(self.nvswitch, node, Node::with_nvswitches)
    }
}

pub(crate) fn run(options: Options) -> Result<ExitCode> {
    if !in_sandbox() {
        return enter(&options.sandbox());
    }
    if !options.without_product {
        install_product("/usr/bin");
    }
    options.node().install();
    let (program, arguments) = options.command.split_first().ok_or("name a command")?;
    Err(format!(
        "cannot run {program}: {}",
        Command::new(program).args(arguments).exec()
    )
    .into())
}
