//! The node's container stack: its engines, the GPU runtime that they use, and that one's config.

use std::path::{Path, PathBuf};

use gpukit_cdi::specs::Specs;
use gpukit_config::location::{Location, REINSTALL, RESTART_INSTALLER, default_toolkit};
use gpukit_config::{Effective, Key};
use gpukit_install::engine::State;
use gpukit_install::package;
use gpukit_install::target::Target;
use gpukit_install::toolkit::{HOOK, Toolkit};
use gpukit_linux::host::Host;
use gpukit_linux::program;
use gpukit_model::Result;
use gpukit_model::cdi::{DEVICE_PLUGIN_KIND, DYNAMIC_DIRECTORY};
use gpukit_model::programs::{OUR_RUNTIME, RUNTIME, is_gpu_runtime};
use gpukit_model::text::quoted;
use gpukit_settings::names;

use crate::report::Gpukit;

pub(crate) struct Setup {
    pub(crate) host: Host,
    pub(crate) engines: Vec<(Target, Result<State>)>,
    pub(crate) toolkits: Vec<Toolkit>,
    /// By the host's name for it.
    pub(crate) runtime: Option<PathBuf>,
    pub(crate) config: Effective,
    pub(crate) manager: Manager,
}

/// Who looks after the node's GPU set-up, and so which remedies can work there.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Manager {
    /// By `gpukit install` or a package, or not yet at all.
    Administrator,
    /// The toolkit container of the GPU Operator.
    Operator,
    /// The node has only the Helm chart's agent, and none of our programs in its own `PATH`.
    Chart,
}

impl Setup {
    pub(crate) fn read() -> Self {
        let host = Host::likeliest();
        let with_state = |target: Target| {
            let state = target.state();
            (target, state)
        };
        let engines: Vec<_> = Target::detect(&host).into_iter().map(with_state).collect();
        let toolkits = Toolkit::all(&host);
        let runtime = runtime(&host, &engines, &toolkits);
        let location = Location::of_runtime(&host, runtime.as_deref());
        let has_hook = host.program(HOOK).is_some();
        let is_beside_us = || runtime == program::beside_this_one(OUR_RUNTIME);
        // `gpukit install` links the hook, and the Operator's installer does not.
        let manager = if location.is_installed_copy() && !has_hook {
            Manager::Operator
        } else if !has_hook && (runtime.is_none() || is_beside_us()) && has_only_a_plugin(&host) {
            Manager::Chart
        } else {
            Manager::Administrator
        };
        let config = location.load();
        Self {
            host,
            engines,
            toolkits,
            runtime,
            config,
            manager,
        }
    }

    /// Whether a toolkit or the package is installed.
    pub(crate) fn is_installed(&self) -> bool {
        !self.toolkits.is_empty() || (self.host.is_here() && package::version().is_some())
    }

    /// The remedy for a missing program, handler or spec.
    pub(crate) fn install(&self) -> &'static str {
        let lacks_runtime = |toolkit: &Toolkit| !toolkit.path().join(OUR_RUNTIME).exists();
        match self.manager {
            // The installed gpukit copies the runtime that is beside it.
            Manager::Administrator if self.toolkits.iter().any(lacks_runtime) => REINSTALL,
            Manager::Administrator => "run `sudo gpukit install`",
            Manager::Operator => RESTART_INSTALLER,
            Manager::Chart => "read the log of the node's gpukit pod",
        }
    }

    /// The remedy for a missing module or device node.
    pub(crate) fn refresh(&self) -> &'static str {
        match self.manager {
            // Its pod sees the host read-only.
            Manager::Chart => "run `sudo nvidia-smi && sudo nvidia-modprobe -u -c 0` on the host",
            _ => "run `sudo gpukit refresh`",
        }
    }

    /// `None` where the plain name will do, or nothing better is known.
    pub(crate) fn gpukit_command(&self) -> Option<Gpukit> {
        let exists = |path: &PathBuf| program::is_executable(&self.host.reach(path));
        let usual = program::SYSTEM_DIRECTORIES.map(|path| Path::new(path).join("gpukit"));
        if usual.iter().any(exists) {
            return None;
        }
        let toolkits = self.toolkits.iter();
        let installed = toolkits.map(|toolkit| self.host.on_host(&toolkit.path()).join("gpukit"));
        let running = program::this_one().ok().filter(|_| self.host.is_here());
        match running.into_iter().chain(installed).find(exists) {
            Some(path) => Some(Gpukit::At(quoted(path))),
            None if is_in_pod() => {
                let pod = quoted(
                    rustix::system::uname()
                        .nodename()
                        .to_string_lossy()
                        .as_ref(),
                );
                Some(Gpukit::InThisPod(format!(
                    "kubectl exec -n NAMESPACE {pod} --"
                )))
            }
            None => None,
        }
    }

    /// Whether an engine's config names a GPU runtime.
    pub(crate) fn has_gpu_handler(&self) -> bool {
        gpu_programs(&self.engines).next().is_some()
    }
}

/// A remedy. Unlike an edit of config.toml, a setting also holds under the GPU Operator.
pub(crate) fn set(key: Key, value: &str) -> String {
    format!("run `sudo gpukit set {}={value}`", names::short(key))
}

fn is_in_pod() -> bool {
    std::env::var_os("KUBERNETES_SERVICE_HOST").is_some()
}

/// Whether we are the chart's agent, or that has written its spec.
fn has_only_a_plugin(host: &Host) -> bool {
    let directory = host.reach(DYNAMIC_DIRECTORY);
    let has_spec = || {
        Specs::load(&[directory], &[DEVICE_PLUGIN_KIND])
            .of_kind(DEVICE_PLUGIN_KIND)
            .count()
            > 0
    };
    (is_in_pod() && !host.is_here()) || has_spec()
}

fn gpu_programs(engines: &[(Target, Result<State>)]) -> impl Iterator<Item = &str> {
    let states = engines.iter().flat_map(|(_, state)| state);
    let programs = states.flat_map(|state| state.handlers.values().flatten());
    programs
        .map(String::as_str)
        .filter(|program| is_gpu_runtime(program))
}

/// The one that an engine runs, else an installed one, else a package's, else that beside us.
fn runtime(
    host: &Host,
    engines: &[(Target, Result<State>)],
    toolkits: &[Toolkit],
) -> Option<PathBuf> {
    let mut candidates: Vec<_> = gpu_programs(engines).map(PathBuf::from).collect();
    // The other names force a mode.
    candidates.sort_by_key(|path| path.extension().is_some());
    let directories = toolkits.iter().map(|toolkit| host.on_host(&toolkit.path()));
    let usual = default_toolkit();
    candidates.extend(
        directories
            .chain([usual])
            .map(|directory| directory.join(RUNTIME)),
    );
    candidates.push(RUNTIME.into());
    candidates.extend(program::beside_this_one(OUR_RUNTIME).filter(|_| host.is_here()));
    candidates.iter().find_map(|name| host.program(name))
}
