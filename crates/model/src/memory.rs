//! The limits on GPU memory that a container asks for, or is given with its share of a GPU.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::inventory::Gpu;
use crate::request::Container;
use crate::{ErrorKind, Problem, Result, Version};

pub const REQUEST_VARIABLE: &str = "NVIDIA_GPU_MEMORY_REQUEST";
pub const LIMIT_VARIABLE: &str = "NVIDIA_GPU_MEMORY_LIMIT";
/// The hook's subcommand, which has the name of NVIDIA's.
pub const MEMORY_HOOK: &str = "apply-cuda-memory-limits";
/// A mount at `UUID=MIB` beneath this gives a share's limit. A pod could replace a variable.
const SHARES: &str = "/var/run/gpukit-memory-shares";
const FIRST_DRIVER: u32 = 615;

/// In MiB, and for each GPU.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryLimits {
    /// What the driver is to keep free for the container.
    request: Option<u64>,
    limit: Option<u64>,
    /// By the GPU's UUID.
    shares: BTreeMap<String, u64>,
}

/// Where to mount something to limit a container's memory on one GPU.
pub fn share_mount(uuid: &str, mib: u64) -> PathBuf {
    Path::new(SHARES).join(format!("{uuid}={mib}"))
}

pub fn check_driver(version: &Version) -> Result<()> {
    if version.major() >= FIRST_DRIVER {
        return Ok(());
    }
    let cause = format!("it needs driver {FIRST_DRIVER} or later, and this node has {version}");
    Err(
        Problem::new(cause, "install a newer driver, or do without the limit")
            .with_kind(ErrorKind::Unsupported),
    )
}

impl MemoryLimits {
    /// `None` if there are none. `mounts` are the places of the container's mounts.
    pub fn of<'a>(
        container: &Container,
        mounts: impl IntoIterator<Item = &'a Path>,
    ) -> Result<Option<Self>> {
        let amount = |name, least| {
            let text = container
                .variable(name)
                .map(str::trim)
                .filter(|text| !text.is_empty());
            let parse = |text: &str| {
                text.parse()
                    .ok()
                    .filter(|mib| *mib >= least)
                    .ok_or_else(|| {
                        let shown = String::from_iter(text.chars().take(40));
                        Problem::invalid(
                            format!("{name} is {shown:?}"),
                            format!("give a whole number of MiB from {least} on, such as 8192"),
                        )
                    })
            };
            text.map(parse).transpose()
        };
        let mut limits = Self {
            request: amount(REQUEST_VARIABLE, 0)?,
            limit: amount(LIMIT_VARIABLE, 1)?,
            ..Self::default()
        };
        if let Some((request, limit)) = limits
            .request
            .zip(limits.limit)
            .filter(|(request, limit)| request > limit)
        {
            let cause = format!(
                "{REQUEST_VARIABLE} is {request}, which is above {LIMIT_VARIABLE}, {limit}"
            );
            return Err(Problem::invalid(
                cause,
                "lower the request, or raise the limit",
            ));
        }
        let share = |path: &'a Path| {
            let (uuid, mib) = path.strip_prefix(SHARES).ok()?.to_str()?.split_once('=')?;
            Some((uuid.to_owned(), mib.parse::<u64>().ok()?))
        };
        // A pod can add such a mount itself, so the lowest counts.
        for (uuid, mib) in mounts.into_iter().filter_map(share) {
            let lowest = limits.shares.entry(uuid).or_insert(mib);
            *lowest = mib.min(*lowest);
        }
        Ok(Some(limits).filter(|limits| *limits != Self::default()))
    }

    /// Puts the names of what was asked for in front of a refusal.
    pub fn refusal(&self, problem: Problem) -> Problem {
        let names = [
            self.request.map(|_| REQUEST_VARIABLE),
            self.limit.map(|_| LIMIT_VARIABLE),
            (!self.shares.is_empty()).then_some("the share's limitMemory"),
        ];
        problem.within(format!(
            "cannot enforce {}",
            Vec::from_iter(names.into_iter().flatten()).join(" and ")
        ))
    }

    /// The request and the limit on one GPU. `None` if nothing is limited there.
    pub fn on(&self, gpu: &Gpu) -> Result<Option<(u64, Option<u64>)>> {
        let (index, share) = (gpu.index, self.shares.get(&gpu.uuid).copied());
        let limit = self.limit.into_iter().chain(share).min();
        if limit.or(self.request).is_none() {
            return Ok(None);
        } else if gpu.mig_enabled {
            let cause = format!("GPU {index} is in MIG mode, where the driver has no such limit");
            return Err(Problem::invalid(
                cause,
                "do without the limit, since a MIG device has its own memory",
            ));
        }
        let (request, total) = (
            self.request.unwrap_or(0),
            gpu.memory_mib.unwrap_or(u64::MAX),
        );
        if let Some(share) = share.filter(|share| request > *share) {
            return Err(Problem::invalid(
                format!("the share of GPU {index} has only {share} MiB"),
                "ask for less, or for more shares",
            ));
        } else if limit.unwrap_or(request) > total {
            return Err(Problem::invalid(
                format!("GPU {index} has only {total} MiB"),
                "ask for less",
            ));
        }
        Ok(Some((request, limit)))
    }
}
