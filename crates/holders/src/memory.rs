//! Sets a starting container's limits on GPU memory.

use std::time::Instant;

use gpukit_grant::cache;
use gpukit_grant::memory::Limiting;
use gpukit_model::{ErrorKind, Problem, Result};
use gpukit_nvml::{LimitMemory, Worker};

/// It asks NVML, so the calling process must be `gpukit`.
pub fn limit_memory(asked: &Limiting) -> Result<()> {
    let inventory = cache::load(&asked.settings)
        .map_err(|why| why.problem)?
        .inventory;
    (inventory.driver.platform).require_ordinary("such a limit")?;
    let by_minor = |minor: &u32| {
        let gpu = inventory.gpus.iter().find(|gpu| gpu.minor == *minor);
        let missing = || {
            Problem::new(
                format!("/dev/nvidia{minor} does not answer"),
                "see `gpukit health`",
            )
        };
        gpu.ok_or_else(|| missing().with_kind(ErrorKind::FaultyGpu))
    };
    let gpus: Result<Vec<_>> = match &asked.uuids[..] {
        [] => asked.nodes.gpus.iter().map(by_minor).collect(),
        uuids => uuids
            .iter()
            .map(|uuid| Ok(inventory.find(uuid)?.gpu))
            .collect(),
    };
    let (mut worker, deadline) = (
        Worker::of(&inventory.driver)?,
        Instant::now() + asked.settings.timeout,
    );
    for gpu in gpus? {
        if let Some((request_mib, limit_mib)) = asked.limits.on(gpu)? {
            let (uuid, cgroup) = (gpu.uuid.clone(), asked.cgroup.clone());
            let limited = worker.ask(
                LimitMemory {
                    uuid,
                    cgroup,
                    request_mib,
                    limit_mib,
                },
                deadline,
            );
            limited.map_err(|problem| problem.within(format!("GPU {}", gpu.index)))?;
        }
    }
    Ok(())
}
