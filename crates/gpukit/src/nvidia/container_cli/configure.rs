//! `nvidia-container-cli configure`.

use std::path::PathBuf;

use gpukit_config::{Config, Mode};
use gpukit_grant::claim::{Owner, Start, scope_of};
use gpukit_grant::{Failure, Request, Warnings, memory};
use gpukit_inject::live::{self, Target};
use gpukit_inject::oci::Bundle;
use gpukit_linux::program;
use gpukit_model::capability::Capabilities;
use gpukit_model::memory::{LIMIT_VARIABLE, MemoryLimits, REQUEST_VARIABLE};
use gpukit_model::plan::Plan;
use gpukit_model::request::Container;
use gpukit_model::{ErrorKind, Problem, Result};
use gpukit_node::gpu_nodes::GpuNodes;

use super::{Global, Selection};

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub(super) struct Command {
    /// The container's root file system
    rootfs: PathBuf,
    /// A process of the container [default: the caller]
    #[arg(short, long, value_parser = clap::value_parser!(u32).range(1..))]
    pid: Option<u32>,
    #[command(flatten)]
    selection: Selection,
    /// Fail unless this holds, as in cuda>=12.4
    #[arg(short, long, value_name = "EXPR")]
    require: Vec<String>,
    /// Include CUDA and OpenCL
    #[arg(short, long)]
    compute: bool,
    /// Include NVML and nvidia-smi
    #[arg(short, long)]
    utility: bool,
    /// Include the video codecs
    #[arg(short, long)]
    video: bool,
    /// Include OpenGL and Vulkan
    #[arg(short, long)]
    graphics: bool,
    /// Include graphics, and the node that drives a display
    #[arg(short = 'D', long)]
    display: bool,
    /// Include NGX
    #[arg(short, long)]
    ngx: bool,
    /// Unless disabled, the image's cuda-compat is used where it is newer and supported
    #[arg(long, value_name = "MODE", value_parser = ["mount", "ldconfig", "disabled"])]
    cuda_compat_mode: Option<String>,
    /// The same as --cuda-compat-mode=disabled
    #[arg(long)]
    no_cntlibs: bool,
    /// Leave the device cgroup alone
    #[arg(long)]
    no_cgroups: bool,
    /// Put no device nodes into the container
    #[arg(long)]
    no_devbind: bool,
    /// Leave out the GSP firmware
    #[arg(long)]
    no_gsp_firmware: bool,
    /// Unused: the linker cache is written without ldconfig
    #[arg(short, long, value_name = "PATH")]
    ldconfig: Option<String>,
}

impl Command {
    pub(super) fn run(self, global: &Global) -> Result<()> {
        if !self.rootfs.is_absolute() || self.rootfs.parent().is_none() {
            return Err(Problem::invalid(
                format!("invalid rootfs directory {}", self.rootfs.display()),
                "give the absolute path of the container's root, which cannot be /",
            ));
        }
        let mut request = self.selection.request(global)?;
        if !global.config.disable_require {
            request.requirements.clone_from(&self.require);
        }
        request.options.capabilities = self.capabilities(global);
        request.options.firmware = !self.no_gsp_firmware;
        request.options.steps.cuda_compat &=
            !self.no_cntlibs && self.cuda_compat_mode.as_deref() != Some("disabled");
        let mut warnings = Warnings::default();
        let planned = self.plan(request, global, &mut warnings);
        global.log.warn_of(&warnings, None);
        let plan = planned.map_err(Failure::into_problem)?;
        if let Some(limits) = self.memory_limits()? {
            let nodes = GpuNodes::among(plan.edits.node_paths());
            memory::enforce(limits, self.pid, nodes, Vec::new(), global.settings.clone())?;
        }
        let target = Target {
            pid: self.pid,
            rootfs: self.rootfs,
            user: (0, 0),
            device_rules: !self.no_cgroups && !global.config.no_cgroups,
            device_nodes: !self.no_devbind,
        };
        live::apply(plan, &target, &global.log)
    }

    /// containerd calls this as a hook in the bundle. LXC and enroot pass the container's variables on.
    fn memory_limits(&self) -> Result<Option<MemoryLimits>> {
        let bundle = match std::env::current_dir().map(|it| Bundle::read(&it)) {
            // Any other failure means that this directory is no bundle of the caller's.
            Ok(Err(problem)) if problem.kind == ErrorKind::Other => return Err(problem),
            read => read.ok().and_then(Result::ok),
        };
        if let Some(bundle) = bundle.filter(|it| program::is_same(&it.rootfs(), &self.rootfs)) {
            return bundle.memory_limits();
        }
        let entry = |name| Some(format!("{name}={}", std::env::var_os(name)?.display()));
        let env = [REQUEST_VARIABLE, LIMIT_VARIABLE]
            .into_iter()
            .filter_map(entry)
            .collect();
        MemoryLimits::of(
            &Container {
                env,
                ..Container::default()
            },
            [],
        )
    }

    /// Also claims or records the GPUs.
    fn plan(
        &self,
        mut request: Request,
        global: &Global,
        warnings: &mut Warnings,
    ) -> Result<Plan, Failure> {
        let config = &Config {
            driver: global.settings.clone(),
            ..global.config.clone()
        };
        let mut start = Start::new(self.pid.map_or(Owner::Parent, Owner::Pid), None);
        request.devices = start.resolve_free(request.devices, config, Mode::Legacy, warnings)?;
        let plan = self
            .selection
            .plan(&request, global)
            .map_err(Failure::Request)?;
        let (scope, nodes) = (
            scope_of(&request.devices),
            GpuNodes::among(plan.edits.node_paths()),
        );
        let holding = start.hold(scope, nodes, config.exclusive_gpus, config, warnings)?;
        warnings.for_log.extend(
            start
                .record(Some(&holding))
                .err()
                .map(|why| why.to_string()),
        );
        Ok(plan)
    }

    fn capabilities(&self, global: &Global) -> Capabilities {
        let flags = [
            (self.compute, Capabilities::COMPUTE),
            (self.utility, Capabilities::UTILITY),
            (self.video, Capabilities::VIDEO),
            (self.graphics, Capabilities::GRAPHICS),
            (self.display, Capabilities::DISPLAY),
            (self.ngx, Capabilities::NGX),
            (self.selection.compat32, Capabilities::COMPAT32),
        ];
        let mut chosen = Capabilities::NONE;
        for (_, one) in flags.into_iter().filter(|(is_on, _)| *is_on) {
            // Callers spell `all` as every flag, so one that is not supported is no error.
            if global.config.supported_capabilities.overlaps(one) {
                chosen = chosen.with(one);
            } else {
                global.log.warn(format_args!(
                    "leaving out {one}, which supported-driver-capabilities in config.toml lacks"
                ));
            }
        }
        chosen
    }
}
