//! The routes of every engine but Docker.

use gpukit_config::Config;
use gpukit_install::engine::State;
use gpukit_install::target::Target;
use gpukit_model::engines::CONTAINERD;
use gpukit_model::programs::CONTAINER_CLI;

use super::{Client, Gap, Route, Way, asked, by_runtime, by_spec, check_cgroups};
use crate::report::Finding;
use crate::setup::Setup;

/// From this release of containerd on, `ctr run --gpus` asks for a CDI device.
const CTR_BY_CDI: (u32, u32) = (2, 3);

/// The programs that call `nvidia-container-cli`, each with the name of its route.
const CLI_CALLERS: [(&str, &str); 4] = [
    ("apptainer", "apptainer --nvccli"),
    ("singularity", "singularity --nvccli"),
    ("enroot", "enroot"),
    ("lxc-start", "LXC's nvidia hook"),
];

pub(super) fn of_cri_engine(setup: &Setup, target: &Target, state: &State) -> Vec<Route> {
    let has_ctr = target.name == CONTAINERD.name && setup.host.program("ctr").is_some();
    let client = match has_ctr && setup.host.is_here() && target.is_running() {
        true => Client::Ctr {
            socket: target.service.socket.clone(),
        },
        false => Client::None,
    };
    let route = |name: String, way| Route {
        name,
        client: client.clone(),
        way,
    };
    let mut routes = Vec::new();
    if let Some(way) = by_runtime(setup, target, state, &asked(setup, target)) {
        routes.push(route(format!("{}'s GPU runtime", target.name), way));
    }
    if has_ctr {
        let way = match target.installed_release() >= Some(CTR_BY_CDI) {
            true => by_spec(setup, &Config::default().spec_dirs),
            false => by_cli(setup).and_then(|way| check_cgroups(setup).map(|()| way)),
        };
        routes.push(route("ctr run --gpus".to_owned(), way));
    }
    routes
}

pub(super) fn without_daemon(setup: &Setup) -> Vec<Route> {
    let is_installed = |program: &str| setup.host.program(program).is_some();
    let mut routes = Vec::new();
    for (program, name, client) in [
        ("podman", "podman run --device", Client::Podman),
        ("nerdctl", "nerdctl run --gpus", Client::None),
    ] {
        routes.extend(is_installed(program).then(|| Route {
            name: name.to_owned(),
            client,
            way: by_spec(setup, &Config::default().spec_dirs),
        }));
    }
    for (program, name) in CLI_CALLERS {
        routes.extend(is_installed(program).then(|| Route {
            name: name.to_owned(),
            client: Client::None,
            way: by_cli(setup),
        }));
    }
    routes
}

fn by_cli(setup: &Setup) -> Result<Way, Gap> {
    let missing = Finding::fail(format!("there is no {CONTAINER_CLI}"), setup.install());
    (setup.host.program(CONTAINER_CLI).map(Way::Cli)).ok_or(Gap::NotSetUp(missing))
}
