//! Docker's three routes. The running daemon is believed before its files.

use std::path::PathBuf;

use gpukit_config::{Config, keys};
use gpukit_install::engine::State;
use gpukit_install::running::{Feature, RunningDocker, can_link, release_in};
use gpukit_install::target::{Target, has_docker_desktop};
use gpukit_install::toolkit::HOOK;
use gpukit_linux::program;
use gpukit_model::programs::is_gpu_runtime;
use gpukit_model::rootfs::HOOK_NAME;
use gpukit_model::text::quoted;

use super::{Client, Gap, Route, Way, asked, by_runtime, by_spec, check_cgroups};
use crate::report::{Finding, Status};
use crate::setup::{Setup, set};

/// From this release on, `--gpus` is served from a CDI spec if `nvidia-cdi-hook` is in Docker's
/// `PATH`, and by the prestart hook only where that fails.
const GPUS_BY_CDI: (u32, u32) = (29, 2);

struct Docker<'a> {
    setup: &'a Setup,
    target: &'a Target,
    state: &'a State,
    running: Option<RunningDocker>,
}

pub(super) fn routes(setup: &Setup, target: &Target, state: &State) -> Vec<Route> {
    let answer = (setup.host.is_here()).then(|| target.running_docker());
    let whole = |finding| {
        vec![Route {
            name: "docker".to_owned(),
            client: Client::None,
            way: Err(Gap::Broken(finding)),
        }]
    };
    // What a Docker has loaded cannot be guessed, if it runs and does not answer this user.
    let running = match answer.unwrap_or(Ok(None)) {
        Ok(running) => running,
        Err(problem) => return whole(Finding::of(false, &problem)),
    };
    let mut routes = match (&running, setup.host.is_here().then(|| target.failed_unit())) {
        (None, Some(Some(unit))) => whole(Finding::fail(
            "it has failed",
            format!("see `journalctl -u {unit}`"),
        )),
        (None, Some(None)) => whole(Finding::skip(
            "it is not running, so only its files are judged",
        )),
        _ => Vec::new(),
    };
    let docker = Docker {
        setup,
        target,
        state,
        running,
    };
    let runtime = by_runtime(setup, target, state, &asked(setup, target));
    let name = match &runtime {
        Some(Ok(Way::Runtime { handler, .. })) => format!("--runtime={handler}"),
        _ => "--runtime=nvidia".to_owned(),
    };
    let no_handler = || Err(Gap::Closed("Docker has no GPU runtime".to_owned()));
    let runtime = runtime
        .unwrap_or_else(no_handler)
        .and_then(|way| docker.if_loaded(way));
    routes.extend([
        docker.route("--gpus", docker.gpus()),
        docker.route(&name, runtime),
        docker.route("--device", docker.cdi()),
    ]);
    let swarm = docker.check_swarm().map(|finding| Route {
        name: "docker service".to_owned(),
        client: Client::None,
        way: Err(Gap::Broken(finding)),
    });
    routes.extend(swarm);
    routes
}

pub(super) fn desktop(setup: &Setup) -> Option<Route> {
    has_docker_desktop(&setup.host).then(|| Route {
        name: "docker".to_owned(),
        client: Client::None,
        way: Err(Gap::Closed(
            "it is Docker Desktop's, which gives GPUs by a toolkit of its own that gpukit cannot \
             replace; use `--gpus all` with it, or install Docker Engine in this distribution"
                .to_owned(),
        )),
    })
}

impl Docker<'_> {
    fn route(&self, flag: &str, way: Result<Way, Gap>) -> Route {
        let client = self.running.as_ref().map(|_| Client::Docker {
            socket: self.target.service.socket.clone(),
            by_gpus_flag: flag == "--gpus",
        });
        Route {
            name: format!("docker run {flag}"),
            client: client.unwrap_or(Client::None),
            way,
        }
    }

    fn if_loaded(&self, way: Way) -> Result<Way, Gap> {
        if let (Some(running), Way::Runtime { handler, .. }) = (&self.running, &way)
            && running.info["Runtimes"][handler]["path"].as_str()
                != self.state.handlers[handler].as_deref()
        {
            return Err(Gap::Broken(Finding::fail(
                format!("the running Docker has not loaded the runtime {handler} from its config"),
                "run `sudo pkill -HUP -F /run/docker.pid`, which stops no container",
            )));
        }
        Ok(way)
    }

    fn check_started_with(&self, wanted: Feature) -> Result<(), Gap> {
        let mut missing = self.running.iter().flat_map(|running| &running.missing);
        match missing.find(|(feature, _)| *feature == wanted) {
            Some((_, restart)) => Err(Gap::Broken(Finding::of(true, &restart.problem()))),
            None => Ok(()),
        }
    }

    /// Swarm names a task's GPU in a variable. Unless that is read, the image's `all` counts.
    fn check_swarm(&self) -> Option<Finding> {
        let read = &self.setup.config.config.requests.swarm_variables;
        let variables = self.target.swarm_gpu_variables();
        let unread = variables.iter().find(|name| !read.contains(name))?;
        let detail = format!("Swarm assigns GPUs by {unread}, which swarm-resource does not name");
        let all = [&read[..], std::slice::from_ref(unread)].concat().join(",");
        Some(Finding::fail(
            detail,
            set(keys::SWARM_RESOURCE, &quoted(all)),
        ))
    }

    /// One of the programs that Docker looks for.
    fn find(&self, name: &str) -> Option<PathBuf> {
        let usual = program::SYSTEM_DIRECTORIES.map(PathBuf::from);
        let directories =
            (self.running.as_ref()).map_or(&usual[..], |running| &running.search_path);
        let mut paths = directories.iter().map(|directory| directory.join(name));
        paths.find(|path| program::is_executable(&self.setup.host.reach(path)))
    }

    fn cdi(&self) -> Result<Way, Gap> {
        self.check_started_with(Feature::Cdi)?;
        let directories: Vec<PathBuf> = match &self.running {
            Some(running) => (running.info["CDISpecDirs"].as_array().into_iter().flatten())
                .filter_map(|path| Some(path.as_str()?.into()))
                .collect(),
            None if self.target.is_set_up_for_cdi() => Config::default().spec_dirs,
            None if self.target.installed_release().is_none() => {
                return Err(Gap::Closed(
                    "it is not known whether Docker has CDI".to_owned(),
                ));
            }
            None => Vec::new(),
        };
        if directories.is_empty() {
            return Err(Gap::Closed("CDI is not on in Docker".to_owned()));
        }
        by_spec(self.setup, &directories).map_err(|gap| match gap {
            // Docker switches CDI on by itself, so the route does not show that anyone wants it.
            Gap::NotSetUp(finding) if !self.setup.is_installed() => Gap::NotSetUp(Finding {
                status: Status::Warn,
                ..finding
            }),
            gap => gap,
        })
    }

    fn gpus(&self) -> Result<Way, Gap> {
        self.check_started_with(Feature::Gpus)?;
        let release = match &self.running {
            Some(running) => running.info["ServerVersion"].as_str().and_then(release_in),
            None => self.target.installed_release(),
        };
        if release >= Some(GPUS_BY_CDI)
            && self.find(HOOK_NAME).is_some()
            && let Ok(way) = self.cdi()
        {
            return Ok(way);
        }
        let hook = self.find(HOOK).ok_or_else(|| {
            let detail = format!("there is no {HOOK} in Docker's PATH");
            let remedy = match self.setup.toolkits.first().filter(|_| !can_link()) {
                Some(toolkit) => format!(
                    "add {} to PATH in Docker's unit, and restart Docker",
                    toolkit.path().display()
                ),
                None => self.setup.install().to_owned(),
            };
            Gap::NotSetUp(Finding::fail(detail, remedy))
        })?;
        let (config, file) = (&self.setup.config.config, self.setup.config.path.display());
        if config.requests.unprivileged_env.is_ignored() {
            return Err(Gap::Closed(format!(
                "{file} allows it only for privileged containers"
            )));
        }
        // As the default, the GPU runtime takes the hook out and serves the request itself.
        let default = self
            .state
            .default_program()
            .filter(|path| is_gpu_runtime(path));
        if let Some((handler, program)) =
            (self.state.default.clone()).zip(default.and_then(|path| self.setup.host.program(path)))
        {
            return Ok(Way::Runtime { handler, program });
        }
        if !config.skip_mode_detection && !config.mode.allows_hook() {
            return Err(Gap::Broken(Finding::fail(
                format!("the hook refuses it in the mode that {file} sets"),
                format!(
                    "{}, or make nvidia Docker's default runtime",
                    set(keys::MODE, "auto")
                ),
            )));
        }
        check_cgroups(self.setup).map(|()| Way::Hook(hook))
    }
}
