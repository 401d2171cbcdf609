//! The node's container stack: its engines, the GPU runtime that they use, and that one's config.

use std::path::{Path, PathBuf};

use gpukit_config::Effective;
use gpukit_config::location::{Location, default_toolkit};
use gpukit_install::engine::State;
use gpukit_install::target::Target;
use gpukit_install::toolkit::Toolkit;
use gpukit_linux::host::Host;
use gpukit_linux::program;
use gpukit_model::Result;
use gpukit_model::programs::{OUR_RUNTIME, RUNTIME, is_gpu_runtime};

pub(crate) struct Setup {
    pub(crate) host: Host,
    pub(crate) engines: Vec<(Target, Result<State>)>,
    pub(crate) toolkits: Vec<Toolkit>,
    /// By the host's name for it.
    pub(crate) runtime: Option<PathBuf>,
    pub(crate) config: Effective,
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
        let config = Location::of_runtime(&host, runtime.as_deref()).load();
        Self {
            host,
            engines,
            toolkits,
            runtime,
            config,
        }
    }

    /// Whether an engine's config names a GPU runtime.
    pub(crate) fn has_gpu_handler(&self) -> bool {
        gpu_programs(&self.engines).next().is_some()
    }
}

/// The host's path of one of its programs, given by name or by path.
pub(crate) fn host_program(host: &Host, name: impl AsRef<Path>) -> Option<PathBuf> {
    let name = name.as_ref();
    if host.is_here() {
        return program::find(name.to_str()?);
    }
    let mut paths = program::SYSTEM_DIRECTORIES
        .iter()
        .map(|directory| Path::new(directory).join(name));
    paths.find(|path| program::is_executable(&host.reach(path)))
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
    candidates.iter().find_map(|name| host_program(host, name))
}
