//! What the host's running engines have taken up, and what installs have asked of them, for
//! `gpukit doctor`.

use std::path::{Path, PathBuf};

use gpukit_model::{Remedy, Result};
use serde_json::Value;

use crate::Run;
use crate::engine::{Kind, Request, docker_flags};
use crate::journal::Entry;
pub use crate::links::can_link;
pub use crate::service::Feature;
pub use crate::service::docker_api::{
    ListedContainer, list_containers, remove_container, run_container,
};
pub use crate::service::docker_cdi::release_in;
use crate::service::pending::{Missing, PendingRestart};
use crate::service::{docker, docker_api, is_absent};
use crate::status::{journal_of, restart_for};
use crate::target::Target;
use crate::toolkit::Toolkit;
pub use crate::units::{is_agent_down, is_spec_renewed};

/// What an install has asked of one engine.
#[derive(Debug, Default)]
pub struct Asked {
    pub request: Request,
    /// The restart that it needs before it has that.
    pub restart: Option<PendingRestart>,
}

#[derive(Debug)]
pub struct RunningDocker {
    /// What `docker info` shows.
    pub info: Value,
    /// The directories in which it looks for programs.
    pub search_path: Vec<PathBuf>,
    /// What it lacks until it is restarted.
    pub missing: Vec<(Feature, PendingRestart)>,
}

impl Target {
    /// Only root can read the journals. To others, nothing was asked.
    pub fn asked_by(&self, toolkits: &[Toolkit]) -> Result<Asked> {
        let mut entries = Vec::new();
        for toolkit in toolkits.iter().chain([&Toolkit::of_package()]) {
            entries.extend(journal_of(toolkit)?.take(self));
        }
        let is_due = self.may_be_running() && entries.iter().any(Entry::awaits_restart);
        Ok(Asked {
            request: (entries.into_iter().next().map(|entry| entry.request)).unwrap_or_default(),
            restart: is_due.then(|| self.pending_restart(Missing::Config, false)),
        })
    }

    /// The variables in which Docker Swarm gives a task the GPUs that this node advertises.
    pub fn swarm_gpu_variables(&self) -> Vec<String> {
        // A config that cannot be read is the finding of another check.
        let settings = Value::from(docker::settings(self).unwrap_or_default());
        let resources = settings["node-generic-resources"]
            .as_array()
            .into_iter()
            .flatten();
        let kinds = resources.filter_map(|entry| Some(entry.as_str()?.split_once("=GPU-")?.0));
        kinds
            .map(|kind| format!("DOCKER_RESOURCE_{}", kind.to_uppercase()))
            .collect()
    }

    /// Whether something answers on its socket.
    pub fn is_running(&self) -> bool {
        self.may_be_running() && self.instance().is_ok()
    }

    fn may_be_running(&self) -> bool {
        self.engine.kind != Kind::Docker || Path::new(docker_flags::PID_FILE).exists()
    }

    /// `None` if Docker is not running.
    pub fn running_docker(&self) -> Result<Option<RunningDocker>> {
        let ask = || {
            let search_path = self.instance()?.search_path()?;
            let missing = self.missing_features(Run::APPLY)?.into_iter();
            Ok(RunningDocker {
                info: docker_api::info(&self.service.socket)?,
                search_path,
                missing: missing.map(|one| (one, restart_for(self, one))).collect(),
            })
        };
        match self.may_be_running().then(ask).transpose() {
            Err(error) if is_absent(&error) => Ok(None),
            answer => answer.remedy("read Docker's log, as with `journalctl -u docker`"),
        }
    }
}
