//! The routes of a node: each way in which one of its engines can be asked for a GPU, and the
//! program that would serve the request.

mod docker;
mod others;

use std::path::{Path, PathBuf};

use gpukit_cdi::specs::Specs;
use gpukit_config::{Mode, keys};
use gpukit_install::engine::{Kind, State};
use gpukit_install::package;
use gpukit_install::running::{Asked, is_spec_renewed};
use gpukit_install::target::Target;
use gpukit_linux::namespace::we_are_in_a_user_namespace;
use gpukit_model::cdi::{GPU_KIND, NODE_SPEC};
use gpukit_model::programs::{OUR_RUNTIME, is_gpu_runtime};

use crate::report::Finding;
use crate::setup::{Manager, Setup, set};

pub(crate) struct Route {
    /// As a user would ask, as in `docker run --gpus`.
    pub(crate) name: String,
    pub(crate) client: Client,
    pub(crate) way: Result<Way, Gap>,
}

/// What gives the container its GPU. Paths are the host's.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Way {
    /// A GPU runtime, and its name in the engine's config.
    Runtime {
        handler: String,
        program: PathBuf,
    },
    Hook(PathBuf),
    Cdi {
        spec: PathBuf,
        hook: Option<PathBuf>,
    },
    Cli(PathBuf),
}

/// Why a route gives no GPU.
pub(crate) enum Gap {
    /// The engine offers it, but nothing is there to serve it.
    NotSetUp(Finding),
    Broken(Finding),
    /// The engine does not offer it, or the administrator has closed it.
    Closed(String),
}

/// How the smoke test can reach the engine.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Client {
    /// It cannot, so it does with a low-level runtime what the engine would.
    None,
    Docker {
        socket: PathBuf,
        by_gpus_flag: bool,
    },
    Ctr {
        socket: PathBuf,
    },
    Podman,
}

pub(crate) fn find(setup: &Setup) -> Vec<Route> {
    let mut routes = Vec::new();
    // A config that cannot be read is the finding of another check.
    for (target, state) in &setup.engines {
        match (target.engine.kind, state) {
            (Kind::Docker, Ok(state)) => routes.extend(docker::routes(setup, target, state)),
            (_, Ok(state)) => routes.extend(others::of_cri_engine(setup, target, state)),
            (_, Err(_)) => {}
        }
    }
    routes.extend(docker::desktop(setup));
    routes.extend(others::without_daemon(setup));
    routes
}

/// A spec in /var/run lasts only until the next boot.
pub(crate) fn check_renewal(setup: &Setup, routes: &[Route]) -> Option<Finding> {
    let needs_it = |route: &Route| matches!(&route.way, Ok(Way::Cdi { spec, .. }) if spec == Path::new(NODE_SPEC));
    let is_ours = setup.manager == Manager::Administrator && setup.is_installed();
    let is_lost = setup.host.has_systemd() && is_spec_renewed(&setup.host) == Some(false);
    (is_ours && is_lost && routes.iter().any(needs_it)).then(|| {
        let detail = format!("no unit is enabled that writes {NODE_SPEC} again after a reboot");
        let remedy = match setup.toolkits.is_empty() {
            true => {
                "run `sudo systemctl enable nvidia-cdi-refresh.service nvidia-cdi-refresh.path`"
            }
            false => setup.install(),
        };
        Finding::warn(detail, remedy)
    })
}

impl Route {
    pub(crate) fn finding(&self, setup: &Setup) -> Finding {
        let finding = match &self.way {
            Ok(way) => way.finding(setup),
            Err(Gap::Closed(why)) => Finding::skip(why),
            // The GPU Operator and the chart serve pods, and promise nothing to other engines.
            Err(Gap::NotSetUp(_)) if setup.manager != Manager::Administrator => {
                Finding::skip("it is not set up, and pods do not need it")
            }
            Err(Gap::NotSetUp(finding) | Gap::Broken(finding)) => finding.clone(),
        };
        finding.about(&self.name)
    }
}

impl Way {
    fn finding(&self, setup: &Setup) -> Finding {
        let (what, path, program) = match self {
            Self::Runtime { program, .. } => ("runtime", program, Some(program)),
            Self::Hook(program) => ("hook", program, Some(program)),
            Self::Cli(program) => ("program", program, Some(program)),
            Self::Cdi { spec, hook } => ("CDI spec", spec, hook.as_ref()),
        };
        let path = path.display();
        // A hook that is missing is the finding of the check of specs.
        let Some(program) = program.and_then(|program| setup.host.resolve(program)) else {
            return Finding::ok(format!("the {what} {path}"));
        };
        if program.ends_with(OUR_RUNTIME) || program.ends_with("gpukit") {
            let rule = &setup.config.config.requests.unprivileged_env;
            let limit = match matches!(self, Self::Runtime { .. }) && rule.is_ignored() {
                true => ", which ignores NVIDIA_VISIBLE_DEVICES in unprivileged containers",
                false => "",
            };
            return Finding::ok(format!("gpukit's {what} {path}{limit}"));
        }
        let detail = format!("NVIDIA's {what} {path}");
        if package::is_placeholder(&setup.host.seen(program)) {
            Finding::fail(format!("{path} is a placeholder"), setup.install())
        } else if setup.is_installed() && setup.manager == Manager::Administrator {
            let remedy = match self {
                Self::Cdi { .. } => {
                    format!("{}; if the spec stays, generate it again", setup.install())
                }
                _ => format!(
                    "{}; if that leaves it in use, remove {path}",
                    setup.install()
                ),
            };
            Finding::warn(format!("{detail}, so gpukit's rules do not apply"), remedy)
        } else {
            Finding::ok(detail)
        }
    }
}

/// What installs have asked of the engine. Only the host's root can know.
fn asked(setup: &Setup, target: &Target) -> Asked {
    // A journal that cannot be read is the finding of another check.
    let asked = (setup.host.is_here()).then(|| target.asked_by(&setup.toolkits).ok());
    asked.flatten().unwrap_or_default()
}

/// The engine's plain GPU runtime, by its files. `None` if it has none, and should have none.
fn by_runtime(
    setup: &Setup,
    target: &Target,
    state: &State,
    asked: &Asked,
) -> Option<Result<Way, Gap>> {
    let broken = |detail: String| Some(Err(Gap::Broken(Finding::fail(detail, setup.install()))));
    let (request, config) = (&asked.request, target.engine.config.display());
    if let Some(restart) = &asked.restart {
        return Some(Err(Gap::Broken(Finding::of(true, &restart.problem()))));
    }
    if !target.has_nothing_to_edit().unwrap_or(false) {
        let mut names = request.handlers.iter().map(|handler| &handler.name);
        if let Some(name) = names.find(|name| !state.handlers.contains_key(*name)) {
            return broken(format!("{config} has lost the runtime {name}"));
        }
        if let Some(name) = request
            .default
            .as_ref()
            .filter(|_| request.default != state.default)
        {
            return broken(format!("{config} no longer makes {name} the default"));
        }
    }
    for (name, program) in &state.handlers {
        let program = program
            .as_deref()
            .filter(|path| !path.is_empty())
            .unwrap_or("runc");
        let was_asked = request.handlers.iter().any(|handler| handler.name == *name);
        // Any other program under that name may be the administrator's wrapper.
        let is_plain = name == "nvidia"
            && ["runc", "crun"]
                .iter()
                .any(|plain| Path::new(program).ends_with(plain));
        if is_plain || (was_asked && !is_gpu_runtime(program)) {
            return broken(format!(
                "the runtime {name} in {config} is {program}, which gives no GPU"
            ));
        }
    }
    let handlers = state.handlers.iter();
    let handlers = handlers.filter_map(|(name, program)| Some((name, program.as_deref()?)));
    // A program whose name has an extension forces a mode.
    let (handler, program) = (handlers.filter(|(_, program)| is_gpu_runtime(program)))
        .min_by_key(|(_, program)| Path::new(program).extension().is_some())?;
    let Some(program) = setup.host.program(program) else {
        return broken(format!("{program} is missing"));
    };
    let config = &setup.config.config;
    if config.mode == Mode::Cdi
        && config.default_kind == GPU_KIND
        && let Err(gap) = by_spec(setup, &config.spec_dirs)
    {
        return Some(Err(gap));
    }
    let handler = handler.clone();
    Some(Ok(Way::Runtime { handler, program }))
}

/// The spec that an engine with these `directories` takes NVIDIA GPUs from.
fn by_spec(setup: &Setup, directories: &[PathBuf]) -> Result<Way, Gap> {
    let seen = Vec::from_iter(directories.iter().map(|path| setup.host.reach(path)));
    let specs = Specs::load(&seen, &[GPU_KIND]);
    let Some(file) = specs.of_kind(GPU_KIND).last() else {
        let detail = format!("there is no usable CDI spec of {GPU_KIND}");
        return Err(match specs.broken.first() {
            Some(broken) => Gap::Broken(Finding::of(true, &broken.problem)),
            None if is_spec_renewed(&setup.host).is_none() => {
                Gap::Closed(format!("{detail}, as nvidia-cdi-refresh.service is masked"))
            }
            None => Gap::NotSetUp(Finding::fail(detail, setup.install())),
        });
    };
    let names = file
        .spec
        .devices
        .iter()
        .map(|device| format!("{GPU_KIND}={}", device.name));
    // Engines pass over a broken file, so only a conflict counts here.
    let mut names = names.filter(|_| specs.broken.is_empty());
    if let Some(conflict) = names.find_map(|name| specs.find(&name).err()) {
        return Err(Gap::Broken(Finding::of(true, &conflict)));
    }
    let mut hooks = file.spec.all_edits().flat_map(|edits| &edits.hooks);
    Ok(Way::Cdi {
        spec: setup.host.on_host(&file.path),
        hook: hooks.next().map(|hook| hook.path.clone()),
    })
}

/// The hook and `nvidia-container-cli` must open the device cgroup themselves.
fn check_cgroups(setup: &Setup) -> Result<(), Gap> {
    // In a user namespace, as in an LXC guest, no engine sets device rules.
    if !setup.config.config.no_cgroups || we_are_in_a_user_namespace() {
        return Ok(());
    }
    let detail = format!(
        "{} sets no-cgroups, so root's containers cannot open their GPUs",
        setup.config.path.display()
    );
    let remedy = format!(
        "{}; rootless engines work without it",
        set(keys::NO_CGROUPS, "false")
    );
    Err(Gap::Broken(Finding::fail(detail, remedy)))
}
