//! What programs have changed through the stand-in NVML.

use std::fs;

use crate::simulation::{overwrite, read, state};
use crate::{Node, Simulation};

fn value(key: &str) -> Option<String> {
    let changes = read(state("changes"));
    let mut lines = changes.lines();
    lines.find_map(|line| Some(line.strip_prefix(key)?.strip_prefix('=')?.to_owned()))
}

/// Ends what the kernel module had in its memory. Of all changes, only Ampere's MIG mode lasts.
pub(crate) fn unload(node: &mut Node) {
    for (index, gpu) in node.gpus.iter_mut().enumerate() {
        let of_gpu = |name| value(&format!("gpu{index}.{name}"));
        if of_gpu("mig_pending").or(of_gpu("instances")).is_none() {
            continue;
        }
        let is_on = of_gpu("mig_pending").map_or(gpu.mig.is_some(), |mode| mode == "true");
        gpu.mig = (is_on && gpu.compute_capability.0 == 8).then(Vec::new);
        let _ = fs::remove_dir_all(format!("/proc/driver/nvidia/capabilities/gpu{}", gpu.minor));
    }
    overwrite("changes", "");
}

impl Simulation {
    /// How many calls since the boot have tried to change a GPU.
    pub fn changes(&self) -> u32 {
        value("changes").map_or(0, |count| crate::must("changes", count.parse()))
    }

    /// Whether a GPU's compute mode is `EXCLUSIVE_PROCESS`.
    pub fn is_exclusive(&self, index: usize) -> bool {
        value(&format!("gpu{index}.compute_mode")).is_some_and(|mode| mode == "3")
    }

    /// The soft and the hard limit in MiB that the cgroup of `pid` has on a GPU.
    pub fn memory_limits(&self, index: usize, pid: u32) -> Option<[u64; 2]> {
        let cgroups = read(format!("/proc/{pid}/cgroup"));
        let own = cgroups.lines().find_map(|line| line.strip_prefix("0::"))?;
        let mut limits = ["", "/unified"]
            .into_iter()
            .filter_map(|mount| value(&format!("gpu{index}.limit/sys/fs/cgroup{mount}{own}")));
        let limits = limits.next()?;
        let (soft, hard) = limits.split_once(' ')?;
        Some([soft, hard].map(|bytes| crate::must("a limit", bytes.parse::<u64>()) >> 20))
    }
}
