//! How an engine would be restarted, and which containers that would stop.
//!
//! Docker stops its own unless it runs with live-restore. containerd and CRI-O leave theirs to shim
//! and conmon processes, which outlive the engine unless systemd kills them with a unit's cgroup.
//! systemd also restarts every unit that depends on the restarted one.

use std::io::{self, ErrorKind};
use std::path::Path;

use gpukit_linux::systemd::Properties;
use gpukit_model::engines::DOCKER;
use gpukit_node::kernel;

use super::docker_api::{self, SHORT_ID};
use super::process::Instance;
use crate::engine::Kind;
use crate::processes::{self, Process};
use crate::target::{Restart, Target};

/// The properties that list the units to which a restart spreads.
const DEPENDENTS: [&str; 5] = [
    "RequiredBy",
    "RequisiteOf",
    "BoundBy",
    "ConsistsOf",
    "PropagatesStopTo",
];
const DOCKER_UNITS: [&str; 2] = ["docker.service", "snap.docker.dockerd.service"];
/// Pods outlive a restart of these.
const KUBERNETES_UNITS: [&str; 2] = ["kubelet.service", "cri-docker.service"];

/// How an engine is made to read its config again.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Method {
    Reload,
    /// SIGHUP to this process, if there is one, which then exits.
    Signal(Option<Instance>),
    Unit(String),
    /// Nothing that we know of supervises it.
    ByHand,
}

fn may_own_containers(unit: &Properties) -> bool {
    let id = unit.get("Id");
    id.ends_with(".service") && !DOCKER_UNITS.contains(&id) && !KUBERNETES_UNITS.contains(&id)
}

fn kills_its_cgroup(unit: &Properties) -> bool {
    unit.get("Id").ends_with(".service") && !matches!(unit.get("KillMode"), "process" | "none")
}

impl Target {
    pub(super) fn method(&self, process: Option<Instance>, needs_start: bool) -> Method {
        let is_docker = self.engine.kind == Kind::Docker;
        let unit = match self.service.restart {
            Restart::Signal | Restart::Auto if is_docker && !needs_start => return Method::Reload,
            Restart::Signal => return Method::Signal(process),
            Restart::Systemd => self.unit("is-active").or(self.service.units.first()),
            Restart::Auto => self.unit("is-active"),
            Restart::None | Restart::Later => None,
        };
        unit.cloned().map_or(Method::ByHand, Method::Unit)
    }

    /// By name, sorted. An error means that they are unknown, which is not the same as none.
    pub(super) fn containers_stopped_by(&self, method: &Method) -> io::Result<Vec<String>> {
        let units = match method {
            Method::Reload => return Ok(Vec::new()),
            Method::Unit(unit) => self.restarted_with(unit)?,
            // The process exits, and systemd then treats its unit as in a restart.
            Method::Signal(Some(process)) => match self.unit_of(process)? {
                Some(unit) => self.restarted_with(&unit)?,
                None => Vec::new(),
            },
            Method::Signal(None) | Method::ByHand => Vec::new(),
        };
        let mut stopped = Vec::new();
        // A service that depends on Docker usually runs containers, and stops them as it stops.
        let restarts_clients = units.iter().skip(1).any(may_own_containers);
        let is_docker = |unit: &Properties| DOCKER_UNITS.contains(&unit.get("Id"));
        if self.engine.kind == Kind::Docker {
            stopped = stopped_by_docker(&self.service.socket, restarts_clients)?;
        } else if units.iter().any(is_docker) {
            let socket = self.engine.host.seen(DOCKER.socket);
            stopped = stopped_by_docker(&socket, restarts_clients)?;
        }
        let killed = units.iter().filter(|unit| kills_its_cgroup(unit));
        let killed: Vec<_> = killed.map(|unit| unit.get("Id")).collect();
        if !killed.is_empty() {
            let lists_dockers = !stopped.is_empty();
            for process in processes::list(&self.engine.host)? {
                let is_listed =
                    lists_dockers && process.command.option(&["-namespace"]) == Some("moby");
                if let Some(name) = supervised_by(&process).filter(|_| !is_listed)
                    && (process.service()?).is_some_and(|unit| killed.contains(&&*unit))
                {
                    stopped.push(name);
                }
            }
        }
        stopped.sort();
        Ok(stopped)
    }

    fn unit_of(&self, process: &Instance) -> io::Result<Option<String>> {
        if !self.engine.host.has_systemd() {
            return Ok(None);
        }
        let cgroups = kernel::read(format!("/proc/{}/cgroup", process.pid))?;
        Ok(processes::service_in(&cgroups.ok_or(ErrorKind::NotFound)?))
    }

    /// The unit, and the active ones that depend on it, directly or not.
    fn restarted_with(&self, unit: &str) -> io::Result<Vec<Properties>> {
        let properties = [&["Id", "ActiveState", "KillMode"], &DEPENDENTS[..]].concat();
        let (mut names, mut units) = (vec![unit.to_owned()], Vec::new());
        let mut next = 0;
        while let Some(name) = names.get(next) {
            next += 1;
            let unit = (self.engine.host).show_unit(name, &properties, self.service.timeout())?;
            if matches!(unit.get("ActiveState"), "inactive" | "failed") {
                continue;
            }
            let dependents = DEPENDENTS.iter().map(|property| unit.get(property));
            for dependent in dependents.flat_map(str::split_whitespace) {
                if !names.iter().any(|name| name == dependent) {
                    names.push(dependent.to_owned());
                }
            }
            units.push(unit);
        }
        Ok(units)
    }
}

/// The running daemon is asked, since its config file may have changed since it read that.
fn stopped_by_docker(socket: &Path, restarts_clients: bool) -> io::Result<Vec<String>> {
    if !restarts_clients && docker_api::info(socket)?["LiveRestoreEnabled"] == true {
        return Ok(Vec::new());
    }
    docker_api::running_containers(socket)
}

/// The container or pod of a containerd shim or of conmon.
fn supervised_by(process: &Process) -> Option<String> {
    let name = match process.command.program() {
        "conmon" => process.command.option(&["-n", "--name"])?,
        program if program.starts_with("containerd-shim") => process.command.option(&["-id"])?,
        _ => return None,
    };
    let is_id = name.chars().all(|letter| letter.is_ascii_hexdigit());
    let length = if is_id { SHORT_ID } else { usize::MAX };
    Some(name.chars().take(length).collect())
}
