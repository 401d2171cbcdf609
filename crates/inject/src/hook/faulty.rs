//! Keeps faulty GPUs from a container whose engine has applied a CDI spec by itself.
//!
//! A spec cannot know of a fault that came after it was written, so its hooks check at each start.
//! The device `all` brings the hook `leave-out-faulty-gpus`, which removes them. A container
//! without that hook has named its GPUs, so the hook that every device brings refuses it.

use std::path::{Path, PathBuf};

use gpukit_grant::faulty::{FaultyDevice, left_out, may_have_faulty_gpus, none_left};
use gpukit_linux::Root;
use gpukit_linux::cgroup::CharDevice;
use gpukit_linux::confined::Writer;
use gpukit_linux::file::optional;
use gpukit_linux::namespace::Namespaces;
use gpukit_model::rootfs::FaultyGpus;
use gpukit_model::{Problem, Remedy, Result};
use gpukit_node::devices::is_gpu_node;
use gpukit_node::faults;

use super::state::Invocation;
use crate::live::access::own_cgroup;
use crate::log::Log;
use crate::oci::Bundle;

const NAME_THEM: &str = "ask for the healthy GPUs by index or UUID instead of `all`";

/// Refuses a container that has named a faulty GPU.
pub(super) fn refuse_named(invocation: &Invocation<'_>) -> Result<()> {
    if has_no_faults() {
        return Ok(());
    }
    let bundle = invocation
        .state()
        .and_then(|state| Bundle::read(&state.bundle));
    let held = match bundle {
        Ok(bundle) if bundle.has_hook(FaultyGpus::LeaveOut) => return Ok(()),
        Ok(bundle) => held(&bundle)?,
        // In a user namespace we may not be able to read the bundle. The device nodes in the root
        // then show which GPUs the container has.
        Err(_) => with_nodes_in(&invocation.open_root()?)?,
    };
    let Some(FaultyDevice { fault, .. }) = held.into_iter().next() else {
        return Ok(());
    };
    let older = "if this is `all` of an older spec, generate the spec again";
    let remedy = format!("{}; {older}", fault.remedy);
    Err(fault.with_remedy(remedy))
}

/// False if the record of faults cannot be read. [`held`] then reports that, unless the container
/// may have faulty GPUs anyway.
fn has_no_faults() -> bool {
    faults::fatal().is_ok_and(|faults| faults.is_empty())
}

/// The faulty devices that the config gives to a container that may not have them.
fn held(bundle: &Bundle) -> Result<Vec<FaultyDevice>> {
    if may_have_faulty_gpus(&bundle.container())
        || bundle.has_hook(FaultyGpus::Keep)
        || !bundle.device_paths().any(is_gpu_node)
    {
        return Ok(Vec::new());
    }
    let mut faulty = FaultyDevice::all()?;
    faulty.retain(|device| bundle.device_paths().any(|path| path == device.node));
    Ok(faulty)
}

fn with_nodes_in(root: &Root) -> Result<Vec<FaultyDevice>> {
    let mut held = Vec::new();
    for device in FaultyDevice::all()? {
        let node =
            optional(root.find(&device.node)).remedy("give the container a /dev of its own")?;
        held.extend(node.map(|_| device));
    }
    Ok(held)
}

/// A `createRuntime` hook: it runs on the host, after the runtime has made the nodes.
pub(super) fn leave_out(invocation: &Invocation<'_>, log: &Log) -> Result<()> {
    if has_no_faults() {
        return Ok(());
    }
    let state = invocation.state()?;
    let bundle = Bundle::read(&state.bundle)?;
    let held = held(&bundle)?;
    let Some(first) = held.first().map(|device| device.fault.clone()) else {
        return Ok(());
    };
    let is_faulty = |path: &Path| held.iter().any(|device| device.has_node(path));
    if bundle
        .device_paths()
        .filter(|path| is_gpu_node(path))
        .all(is_faulty)
    {
        return Err(none_left(first));
    }
    // A sandboxed runtime has no process of the container on the host.
    let Some(pid) = state.pid() else {
        return Err(first.with_remedy(NAME_THEM));
    };
    for device in &held {
        log.tell_user(left_out(&device.fault), Some(pid));
    }
    let paths = bundle.device_paths().filter(|path| is_faulty(path));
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
