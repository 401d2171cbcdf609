//! Records which GPUs a container was given, from whichever hook of its start knows first.
//!
//! The shim cannot do that itself, since the container's process does not exist yet. And where an
//! engine has applied a CDI spec, only the hooks run.

use std::io::ErrorKind::AlreadyExists;
use std::path::PathBuf;

use gpukit_grant::claim::{Owner, Start, may_share};
use gpukit_grant::{Failure, Holding, Warnings};
use gpukit_linux::Root;
use gpukit_linux::host::Host;
use gpukit_linux::process::Proc;
use gpukit_model::edits::Hook;
use gpukit_model::problem::REPORT_BUG;
use gpukit_model::rootfs::{
    CLAIM_HOOK, FaultyGpus, GRANT_BY_CDI_NAME, GRANT_VARIABLE, HOOK_COMMAND, host_hook,
};
use gpukit_model::{Problem, Remedy, Result};
use gpukit_node::gpu_nodes::GpuNodes;
use gpukit_node::grants::{self, Record, Scope};

use super::out_of_use::has_hosts_nodes;
use super::state::Invocation;
use crate::log::Log;
use crate::oci::Bundle;

/// Has one of the shim's `hooks` write the record. `program` gives the path of `gpukit-runtime`.
pub fn record_by_hook(
    holding: &Holding,
    hooks: &mut Vec<Hook>,
    program: impl FnOnce() -> Result<PathBuf>,
) -> Result<()> {
    let record = serde_json::to_string(&holding.record).remedy(REPORT_BUG)?;
    // A claim must not be lost, so it gets a hook of its own, which may write as the host's root.
    if holding.is_claimed {
        hooks.insert(0, host_hook(program()?, CLAIM_HOOK));
    }
    let records = |arg: &String| arg == CLAIM_HOOK || arg == HOOK_COMMAND;
    if let Some(hook) = hooks.iter_mut().find(|hook| hook.args.iter().any(records)) {
        (hook.env).retain(|entry| !entry.starts_with(GRANT_VARIABLE));
        hook.env.push(format!("{GRANT_VARIABLE}={record}"));
    }
    Ok(())
}

pub(super) struct Recorder<'a> {
    invocation: &'a Invocation<'a>,
    log: &'a Log,
}

impl<'a> Recorder<'a> {
    pub(super) fn new(invocation: &'a Invocation<'a>, log: &'a Log) -> Self {
        Self { invocation, log }
    }

    /// A `createRuntime` hook. The runtime, which holds the reservation, waits for it.
    pub(super) fn take_over_claim(&self) -> Result<()> {
        let Some(record) = from_shim() else {
            let cause = format!("{GRANT_VARIABLE} does not say which GPUs were claimed");
            return Err(Problem::invalid(cause, "leave this hook to the runtime"));
        };
        let owner = self.owner_on_host()?;
        let process = owner.process()?;
        let others = grants::current(&Host::here(), &Proc::here()).remedy("mount /proc")?;
        let is_reserved = others.values().any(|other| {
            other.is_reservation
                && other.container_id == record.container_id
                && other.nodes.includes(&record.nodes)
        });
        if !is_reserved && !others.contains_key(&process) {
            // The bundle was edited for an earlier start, so another container may have these GPUs.
            return self.hold(owner, record, true);
        }
        match record.write(process) {
            Err(error) if error.kind() == AlreadyExists && others.contains_key(&process) => Ok(()),
            written => written.remedy("free some space in that directory"),
        }
    }

    /// For the `createRuntime` hooks of a spec's `all`.
    pub(super) fn record_all(&self) -> Result<()> {
        let found = self.invocation.state().and_then(|state| {
            let nodes = GpuNodes::among(self.invocation.bundle()?.device_paths());
            Ok((
                self.owner_on_host()?,
                Record::new(Scope::All, nodes, state.id.clone()),
            ))
        });
        match found {
            Ok((owner, record)) => self.hold_unless_recorded(owner, record),
            Err(problem) => self.fail_if_exclusive(problem),
        }
    }

    /// For a `createContainer` hook. `is_ours` says that it has its own variables: a hook of NVIDIA's
    /// specs may get the container's.
    pub(super) fn record_from_inside(&self, root: &Root, is_ours: bool) -> Result<()> {
        if let Some(record) = from_shim().filter(|_| is_ours) {
            // The shim has seen to `exclusive-gpus`.
            return match Owner::Parent.process() {
                Ok(process) if grants::exists(process) => Ok(()),
                _ => self.hold(Owner::Parent, record, false),
            };
        }
        let scope = match std::env::var(GRANT_VARIABLE) {
            Ok(value) if is_ours && value == GRANT_BY_CDI_NAME => Scope::NamedCdi,
            _ => Scope::Unknown,
        };
        match GpuNodes::in_root(root).remedy("give the container a /dev of its own") {
            Ok(nodes) if nodes.is_empty() => Ok(()),
            Ok(nodes) => self
                .hold_unless_recorded(Owner::Parent, Record::new(scope, self.given(nodes), None)),
            Err(problem) => self.fail_if_exclusive(problem),
        }
    }

    /// A container that mounts the host's /dev has every node, but can open only those in its config.
    fn given(&self, in_root: GpuNodes) -> GpuNodes {
        let read = || self.invocation.bundle().ok();
        let bundle = (in_root.gpus.len() > 1)
            .then(read)
            .flatten()
            .filter(Bundle::binds_dev);
        let listed = bundle.map(|bundle| GpuNodes::among(bundle.device_paths()));
        listed.filter(|nodes| !nodes.is_empty()).unwrap_or(in_root)
    }

    /// A sandboxed runtime has no process of the container on the host, so its own stands in.
    fn owner_on_host(&self) -> Result<Owner> {
        Ok((self.invocation.state()?.pid()).map_or(Owner::Parent, Owner::Pid))
    }

    /// For a damaged config, its record tells.
    fn is_node_exclusive(&self) -> bool {
        self.invocation.effective().config.exclusive_gpus
    }

    fn fail_if_exclusive(&self, problem: Problem) -> Result<()> {
        if self.is_node_exclusive() {
            return Err(problem);
        }
        self.log.debug(problem);
        Ok(())
    }

    fn hold_unless_recorded(&self, owner: Owner, mut record: Record) -> Result<()> {
        if owner.process().is_ok_and(grants::exists) {
            return Ok(());
        }
        if !self.is_node_exclusive() {
            return self.hold(owner, record, false);
        }
        // In a user namespace we may not be able to read the bundle, and nothing exempts then.
        let is_exempt = self.invocation.bundle().is_ok_and(|bundle| {
            let container = bundle.container();
            if has_hosts_nodes(&bundle) {
                record.scope = Scope::All;
            }
            bundle.has_hook(FaultyGpus::Keep) || may_share(&container, record.scope)
        });
        self.hold(owner, record, !is_exempt)
    }

    fn hold(&self, owner: Owner, record: Record, is_exclusive: bool) -> Result<()> {
        let (mut start, mut warnings) =
            (Start::new(owner, record.container_id), Warnings::default());
        let config = &self.invocation.effective().config;
        let holding = start.hold(
            record.scope,
            record.nodes,
            is_exclusive,
            config,
            &mut warnings,
        );
        self.log.warn_of(&warnings, None);
        if let Err(problem) = start.record(Some(&holding.map_err(Failure::into_problem)?)) {
            self.log.debug(problem);
        }
        Ok(())
    }
}

fn from_shim() -> Option<Record> {
    serde_json::from_str(&std::env::var(GRANT_VARIABLE).ok()?).ok()
}
