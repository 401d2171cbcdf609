//! Keeps faulty and cordoned GPUs from a container whose engine has applied a CDI spec by itself.
//!
//! A spec cannot know what happened after it was written, so its hooks check at each start. The
//! device `all` brings the hook `leave-out-faulty-gpus`, which removes them. A container without
//! that hook has named its GPUs, so the hook that every device brings refuses it.

use std::path::{Path, PathBuf};

use gpukit_grant::out_of_use::{
    Exemption, OutOfUse, is_everything_in_use, left_out, none_left, out_of_use_for,
};
use gpukit_linux::Root;
use gpukit_linux::cgroup::CharDevice;
use gpukit_linux::confined::Writer;
use gpukit_linux::file::optional;
use gpukit_linux::namespace::Namespaces;
use gpukit_model::rootfs::FaultyGpus;
use gpukit_model::{Problem, Remedy, Result};
use gpukit_node::devices::{JOINT_NODES, is_gpu_node};
use gpukit_node::gpu_nodes::GpuNodes;
use gpukit_node::kernel;

use super::state::Invocation;
use crate::live::access::own_cgroup;
use crate::log::Log;
use crate::oci::Bundle;

const NAME_THEM: &str = "ask for the other GPUs by index or UUID instead of `all`";

/// Refuses a container that has named a GPU that is out of use.
pub(super) fn refuse_named(invocation: &Invocation<'_>) -> Result<()> {
    if is_everything_in_use() {
        return Ok(());
    }
    let held = match invocation.bundle() {
        Ok(bundle) if bundle.has_hook(FaultyGpus::LeaveOut) => return Ok(()),
        Ok(bundle) => held(&bundle, invocation)?,
        // In a user namespace we may not be able to read the bundle. The device nodes in the root
        // then show which GPUs the container has.
        Err(_) => with_nodes_in(&invocation.open_root()?, invocation)?,
    };
    let Some(OutOfUse { why, .. }) = held.into_iter().next() else {
        return Ok(());
    };
    let older = "if this is `all` of an older spec, generate the spec again";
    let remedy = format!("{}; {older}", why.remedy);
    Err(why.with_remedy(remedy))
}

/// The devices out of use that the config gives to a container that may not have them. It is an
/// error if they cannot be taken away alone.
fn held(bundle: &Bundle, invocation: &Invocation<'_>) -> Result<Vec<OutOfUse>> {
    if bundle.has_hook(FaultyGpus::Keep) || !bundle.device_paths().any(is_gpu_node) {
        return Ok(Vec::new());
    }
    let exemption = match Exemption::of(&bundle.container()) {
        // An engine gives a privileged container every node, so they do not show what it has named.
        Exemption::Faults if !bundle.has_hook(FaultyGpus::LeaveOut) && has_hosts_nodes(bundle) => {
            Exemption::Monitoring
        }
        exemption => exemption,
    };
    let settings = &invocation.effective().config.driver;
    let mut held = out_of_use_for(bundle.device_paths(), exemption, settings)?;
    held.retain(|device| bundle.device_paths().any(|path| path == device.node));
    Ok(held)
}

/// Whether the engine has given it every GPU for being privileged. False if that is not known.
pub(super) fn has_hosts_nodes(bundle: &Bundle) -> bool {
    let own = GpuNodes::among(bundle.device_paths()).gpus.len();
    bundle.has_full_privileges()
        && kernel::list(kernel::PROC_GPUS).is_ok_and(|gpus| own >= gpus.len())
}

fn with_nodes_in(root: &Root, invocation: &Invocation<'_>) -> Result<Vec<OutOfUse>> {
    let has = |path: &Path| {
        let node = optional(root.find(path)).remedy("give the container a /dev of its own");
        node.map(|node| node.is_some())
    };
    let mut joint = Vec::new();
    for node in JOINT_NODES.map(Path::new) {
        joint.extend(has(node)?.then_some(node));
    }
    let (mut held, settings) = (Vec::new(), &invocation.effective().config.driver);
    for device in out_of_use_for(joint.into_iter(), Exemption::None, settings)? {
        held.extend(has(&device.node)?.then_some(device));
    }
    Ok(held)
}

/// A `createRuntime` hook: it runs on the host, after the runtime has made the nodes.
pub(super) fn leave_out(invocation: &Invocation<'_>, log: &Log) -> Result<()> {
    if is_everything_in_use() {
        return Ok(());
    }
    let state = invocation.state()?;
    let bundle = invocation.bundle()?;
    let held = held(&bundle, invocation)?;
    let Some(first) = held.first().map(|device| device.why.clone()) else {
        return Ok(());
    };
    let is_out_of_use = |path: &Path| held.iter().any(|device| device.has_node(path));
    if bundle
        .device_paths()
        .filter(|path| is_gpu_node(path))
        .all(is_out_of_use)
    {
        return Err(none_left(first));
    }
    // A sandboxed runtime has no process of the container on the host.
    let Some(pid) = state.pid() else {
        return Err(first.with_remedy(NAME_THEM));
    };
    for device in &held {
        log.tell_user(left_out(&device.why), Some(pid));
    }
    let paths = bundle.device_paths().filter(|path| is_out_of_use(path));
    let paths: Vec<_> = paths.map(Path::to_owned).collect();
    take_away(pid, &bundle, &paths).map_err(|error| Problem {
        cause: format!("{}, and {error}", first.cause),
        ..first.with_remedy(NAME_THEM)
    })
}

fn take_away(pid: u32, bundle: &Bundle, paths: &[PathBuf]) -> std::io::Result<()> {
    // Without the rule, a container that may call mknod could make the node again.
    let numbers: Vec<CharDevice> = paths
        .iter()
        .filter_map(|path| bundle.device_number(path))
        .collect();
    if let Some(cgroup) = own_cgroup(Some(pid))? {
        cgroup.deny(&numbers)?;
    }
    // A container that mounts the host's /dev sees every node anyway, and only the rule counts.
    if bundle.binds_dev() {
        return Ok(());
    }
    let rootfs = std::path::absolute(bundle.rootfs())?;
    let mut namespaces = Namespaces::of(Some(pid))?;
    namespaces.enter_mounts()?;
    let root = Root::open_image(rootfs)?;
    namespaces.become_root_inside()?;
    let writer = Writer::new(&root)?;
    paths.iter().try_for_each(|path| writer.remove_node(path))
}
