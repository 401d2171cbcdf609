//! `apply-cuda-memory-limits`.

use gpukit_grant::memory;
use gpukit_model::memory::MEMORY_HOOK;
use gpukit_model::rootfs::{GRANT_BY_CDI_NAME, GRANT_VARIABLE};
use gpukit_model::{ErrorKind, Problem, Result};
use gpukit_node::gpu_nodes::GpuNodes;

use super::args::HookFlags;
use super::state::Invocation;

/// A `createRuntime` hook, since only the host's root may set the limits.
pub(super) fn apply(invocation: &Invocation<'_>, flags: HookFlags) -> Result<()> {
    let state = invocation.state()?;
    let bundle = invocation.bundle()?;
    let Some(limits) = bundle.memory_limits()? else {
        return Ok(());
    };
    let config = invocation.effective().intact();
    let mut settings = config
        .map_err(|problem| limits.refusal(problem))?
        .driver
        .clone();
    settings.root = settings
        .root
        .or(flags.driver_root.filter(|root| root.parent().is_some()));
    let nodes = GpuNodes::among(bundle.device_paths());
    memory::enforce(limits, state.pid(), nodes, flags.gpu_ids, settings)
}

/// For a hook that every device brings. A spec without the memory hook would ignore the limits. In a
/// user namespace the bundle may be out of reach, and then nothing is known.
pub(super) fn refuse_without_hook(invocation: &Invocation<'_>) -> Result<()> {
    // The shim has seen to the limits.
    if std::env::var_os(GRANT_VARIABLE).is_some_and(|grant| grant != GRANT_BY_CDI_NAME) {
        return Ok(());
    }
    let bundle = match invocation.bundle() {
        Ok(bundle) if !bundle.runs_hook(MEMORY_HOOK) => bundle,
        Err(problem) if problem.kind == ErrorKind::Other => return Err(problem),
        _ => return Ok(()),
    };
    bundle.memory_limits()?.map_or(Ok(()), |limits| {
        let cause = format!("the CDI spec of its GPUs lacks the hook {MEMORY_HOOK}");
        Err(limits.refusal(Problem::refused(
            cause,
            "generate the spec again with `gpukit cdi generate`",
        )))
    })
}
