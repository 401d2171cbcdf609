//! Claims GPUs that nobody holds, for `free` and for the key `exclusive-gpus`.
//!
//! Only NVML knows of the processes on a GPU, so `gpukit` makes the claim: it checks and records
//! under one lock. Any other start only records what it was given.

use std::io::ErrorKind::AlreadyExists;
use std::path::Path;
use std::time::Duration;

use gpukit_cdi::specs::Specs;
use gpukit_config::{Config, Mode};
use gpukit_linux::process::{Proc, ProcessId};
use gpukit_model::cdi::{LIVE_KIND, split_name};
use gpukit_model::free::FreeRequest;
use gpukit_model::inventory::DriverSettings;
use gpukit_model::request::Container;
use gpukit_model::{ErrorKind, Problem, Remedy, Result};
use gpukit_node::gpu_nodes::GpuNodes;
use gpukit_node::grants::{Record, Scope};
use serde::{Deserialize, Serialize};

use crate::kubelet::{Checkpoint, DEVICE_PLUGINS, PodContainer};
use crate::out_of_use::Exemption;
use crate::outcome::{Failure, Holding, Warnings};
use crate::{helper, live};

/// The subcommand of `gpukit` that takes a [`Claim`] as JSON and prints a `Result<Claimed>`.
pub const CLAIM_COMMAND: &str = "claim-for-runtime";
/// How long a claim waits for others. Each holds the lock for some milliseconds.
pub const LOCK_WAIT: Duration = Duration::from_secs(30);
/// For the rest of a claim's work, besides NVML and the lock.
const GRACE: Duration = Duration::from_secs(10);

#[derive(Debug, Serialize, Deserialize)]
pub struct Claim {
    pub settings: DriverSettings,
    pub process: ProcessId,
    /// Its nodes are the GPUs to claim, unless `free` is given.
    pub record: Record,
    pub free: Option<Free>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Free {
    pub count: usize,
    /// The names in the CDI specs that are to serve the request.
    pub offered: Option<Vec<String>>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Claimed {
    /// Of the GPUs that `free` has chosen.
    pub names: Vec<String>,
    pub warnings: Vec<String>,
}

/// The process for whose lifetime a container's GPUs are held.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// The shim, which becomes the low-level runtime. A hook passes the claim on to the container.
    Runtime,
    /// The container's first process.
    Pid(u32),
    /// The container's first process, which has started this one.
    Parent,
}

impl Owner {
    pub fn process(self) -> Result<ProcessId> {
        let proc = Proc::here();
        let process = match self {
            Self::Runtime => proc.this_process().map(Some),
            Self::Parent => proc.parent().map(Some),
            Self::Pid(pid) => proc.process(pid),
        };
        let ended = || Problem::new("the container's process has ended", "start it again");
        Ok(process.remedy("mount /proc")?.ok_or_else(ended)?.id)
    }
}

/// One start of a container.
#[derive(Debug)]
pub struct Start {
    owner: Owner,
    container_id: Option<String>,
    is_claimed: bool,
}

impl Start {
    pub fn new(owner: Owner, container_id: Option<String>) -> Self {
        Self {
            owner,
            container_id,
            is_claimed: false,
        }
    }

    /// Replaces `free` or `free:N` by the names of GPUs that it has claimed.
    pub fn resolve_free(
        &mut self,
        names: Vec<String>,
        config: &Config,
        mode: Mode,
        warnings: &mut Warnings,
    ) -> Result<Vec<String>, Failure> {
        let Some(FreeRequest { kind, count }) = free_request(&names)? else {
            return Ok(names);
        };
        // The caller may end before the container's nodes show, and its claim would end with it.
        if self.owner == Owner::Parent {
            return Err(Failure::Request(Problem::refused(
                "`free` is not served here, because the container's process is not known",
                "name the GPUs, or give nvidia-container-cli --pid",
            )));
        }
        // This reports a driver that is down as for any other request.
        live::inventory(&[], &config.driver, warnings)?;
        let kind = kind.or((mode == Mode::Cdi).then_some(&*config.default_kind));
        let offered = kind.and_then(|kind| names_in_specs(kind, config));
        let record = Record::new(Scope::Named, GpuNodes::default(), self.container_id.clone());
        let chosen = self.claim(record, Some(Free { count, offered }), config, warnings)?;
        let qualified = |name| kind.map(|kind| format!("{kind}={name}")).unwrap_or(name);
        Ok(chosen.into_iter().map(qualified).collect())
    }

    /// Says what to record of a container that gets `nodes`. If `is_exclusive`, it claims them first.
    pub fn hold(
        &mut self,
        scope: Scope,
        nodes: GpuNodes,
        is_exclusive: bool,
        config: &Config,
        warnings: &mut Warnings,
    ) -> Result<Holding, Failure> {
        // One without GPUs has a record too, since to a user it looks like one that hides them.
        let is_exclusive = is_exclusive && !nodes.is_empty();
        let record = Record::new(scope, nodes, self.container_id.clone());
        if is_exclusive && !self.is_claimed {
            self.claim(record.clone(), None, config, warnings)?;
        }
        let is_claimed = self.is_claimed;
        Ok(Holding { record, is_claimed })
    }

    /// Writes the record, unless a claim or an earlier hook has. The container's device nodes show
    /// most of the same, so a failure should not stop it.
    pub fn record(&self, holding: Option<&Holding>) -> Result<()> {
        let Some(holding) = holding.filter(|holding| !holding.is_claimed) else {
            return Ok(());
        };
        match holding.record.write(self.owner.process()?) {
            Err(error) if error.kind() == AlreadyExists => Ok(()),
            written => written.remedy("free some space in that directory"),
        }
    }

    fn claim(
        &mut self,
        mut record: Record,
        free: Option<Free>,
        config: &Config,
        warnings: &mut Warnings,
    ) -> Result<Vec<String>, Failure> {
        record.is_reservation = self.owner == Owner::Runtime;
        let claim = Claim {
            settings: config.driver.clone(),
            process: self.owner.process().map_err(Failure::node)?,
            record,
            free,
        };
        let timeout = config.driver.timeout + LOCK_WAIT + GRACE;
        let reply: Result<Result<Claimed>> = helper::ask(
            CLAIM_COMMAND,
            &claim,
            timeout,
            "see whether `gpukit ps` answers",
        );
        let mut claimed = reply.flatten().map_err(|problem| match problem.kind {
            ErrorKind::Busy => Failure::Request(problem),
            _ => Failure::node(problem),
        })?;
        warnings.for_user.append(&mut claimed.warnings);
        self.is_claimed = true;
        Ok(claimed.names)
    }
}

/// The request for free GPUs among `names`. It is refused where it would go behind a scheduler's back.
pub(crate) fn free_request(names: &[String]) -> Result<Option<FreeRequest<'_>>, Failure> {
    let request = FreeRequest::among(names).map_err(Failure::Request)?;
    let unknown = |problem: Problem| {
        Failure::Request(problem.within("cannot tell whether a kubelet manages this node's GPUs"))
    };
    if request.is_some() && kubelet_manages_gpus().map_err(unknown)? {
        return Err(Failure::Request(Problem::refused(
            "`free` is not served here, because the kubelet manages this node's GPUs",
            format!(
                "request nvidia.com/gpu in a pod's resource limits; if the node has left its \
                 cluster, remove {DEVICE_PLUGINS}"
            ),
        )));
    }
    Ok(request)
}

fn kubelet_manages_gpus() -> Result<bool> {
    Ok(Checkpoint::of_gpus(Path::new(DEVICE_PLUGINS))?.is_some())
}

/// `None` if no spec has this kind, so that the live inventory serves it or the request fails anyway.
fn names_in_specs(kind: &str, config: &Config) -> Option<Vec<String>> {
    let specs = Specs::load(&config.spec_dirs, &[kind]);
    let devices = specs.of_kind(kind).flat_map(|file| &file.spec.devices);
    let names: Vec<_> = devices.map(|device| device.name.clone()).collect();
    Some(names).filter(|names| kind != LIVE_KIND && !names.is_empty())
}

/// Whether a request is for `all`, of the node or of a spec of GPUs.
pub fn scope_of(names: &[String]) -> Scope {
    let is_all = |name: &String| match split_name(name) {
        Some((kind, name)) => name == "all" && kind.ends_with("/gpu"),
        None => name == "all",
    };
    match names.iter().any(is_all) {
        true => Scope::All,
        false => Scope::Named,
    }
}

/// Whether a container may have a GPU that is held, although `exclusive-gpus` is set. Monitors may.
/// So may pods, whose sharing is the scheduler's decision.
pub fn may_share(container: &Container, scope: Scope) -> bool {
    match Exemption::of(container) {
        Exemption::Monitoring => true,
        Exemption::Faults if scope == Scope::All => true,
        _ => PodContainer::of(container).is_some() && kubelet_manages_gpus() == Ok(true),
    }
}
