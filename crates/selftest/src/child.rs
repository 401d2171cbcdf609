//! The process that loads CUDA, and its parent's end of it.

use std::io::ErrorKind::WouldBlock;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gpukit_model::inventory::Driver;
use gpukit_model::{Result, beneath};
use gpukit_node::kernel::PCI_DEVICES;
use gpukit_node::lookup;
use gpukit_nvml::{Worker, answer_parent};
use rustix::thread::{CpuSet, sched_setaffinity};
use serde::{Deserialize, Serialize};

use crate::checks::Bench;
use crate::cuda::Cuda;

/// The hidden subcommand of `gpukit` that calls [`serve`].
pub const CHILD_COMMAND: &str = "cuda-worker";
/// Those that compile PTX, each after what it needs.
const COMPANIONS: [&str; 3] = [
    "libnvidia-gpucomp",
    "libnvidia-nvvm",
    "libnvidia-ptxjitcompiler",
];

/// Unless it names devices, a step is for the first.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Step {
    Start {
        library: PathBuf,
        companions: Vec<PathBuf>,
        devices: usize,
    },
    Compute(Duration),
    Memory,
    HostCopies,
    PeerCopies(usize, usize),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Answer {
    pub(crate) detail: String,
    pub(crate) gigabytes_per_second: Option<f64>,
}

/// Why a step has no answer.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Stop {
    Wrong(String),
    Failed(String),
    /// Its compute mode admits no further process.
    Taken,
}

pub(crate) type Reply = std::result::Result<Answer, Stop>;

impl Answer {
    pub(crate) fn of(detail: String) -> Self {
        Self {
            detail,
            gigabytes_per_second: None,
        }
    }
}

impl Step {
    pub(crate) fn start(driver: &Driver, devices: usize) -> Result<Self> {
        let path = |stem| Ok(beneath(&driver.roots.root, &driver.library(stem)?.source));
        let companions = COMPANIONS
            .into_iter()
            .map(path)
            .filter_map(Result::ok)
            .collect();
        Ok(Self::Start {
            library: path("libcuda")?,
            companions,
            devices,
        })
    }
}

pub(crate) struct Child {
    worker: Worker,
    timeout: Duration,
}

impl Child {
    /// It sees only these devices. Each step may take `timeout`.
    pub(crate) fn new(uuids: &[&str], timeout: Duration) -> Result<Self> {
        let worker = Worker::start_with(|command| {
            command
                .arg(CHILD_COMMAND)
                .env("CUDA_VISIBLE_DEVICES", uuids.join(","))
                // The GPU is to be tested, and not an MPS server. Nor is root's home to get a cache.
                .env("CUDA_MPS_PIPE_DIRECTORY", "/nonexistent")
                .env("CUDA_CACHE_DISABLE", "1")
        })?;
        Ok(Self { worker, timeout })
    }

    /// Confines it to the CPUs of that PCI device's NUMA node. A cpuset may allow none of them.
    pub(crate) fn move_near(&self, address: &str) -> bool {
        let mask = lookup::text(Path::new(PCI_DEVICES).join(address).join("local_cpus"))
            .unwrap_or_default();
        let digits = mask.chars().rev().filter_map(|digit| digit.to_digit(16));
        let bits = digits.flat_map(|digit| (0..4).map(move |bit| digit >> bit & 1 == 1));
        let mut cpus = CpuSet::new();
        for (cpu, _) in bits
            .take(CpuSet::MAX_CPU)
            .enumerate()
            .filter(|(_, is_set)| *is_set)
        {
            cpus.set(cpu);
        }
        sched_setaffinity(Some(self.worker.pid()), &cpus).is_ok()
    }

    pub(crate) fn take(&mut self, step: &Step) -> Reply {
        let own = if let Step::Compute(period) = step {
            *period
        } else {
            Duration::ZERO
        };
        let reply = self
            .worker
            .exchange(step, Instant::now() + own + self.timeout);
        reply.unwrap_or_else(|error| {
            Err(Stop::Failed(match error.kind() {
                WouldBlock => format!("it hangs: there was no answer in {:?}", self.timeout),
                _ => "the process that tests it has ended; `dmesg` may show a crash or a lack of memory".to_owned(),
            }))
        })
    }

    /// Waits for its contexts to be gone, which would keep the next process from the GPU.
    pub(crate) fn end(mut self) {
        self.worker.stop(Instant::now() + self.timeout);
    }
}

/// Takes the parent's steps, for as long as that is there.
pub fn serve() -> Result<()> {
    let mut benches = Vec::new();
    answer_parent(c"gpukit-cuda", |step: Step| -> Reply {
        let bench = |place: usize| {
            benches
                .get(place)
                .ok_or_else(|| Stop::Failed("CUDA has not started".into()))
        };
        match step {
            Step::Compute(period) => Bench::compute(bench(0)?, period),
            Step::Memory => bench(0)?.memory(),
            Step::HostCopies => bench(0)?.host_copies(),
            Step::PeerCopies(from, to) => bench(from)?.peer_copies(bench(to)?),
            Step::Start {
                library,
                companions,
                devices,
            } => {
                let cuda = Cuda::start(&library, &companions)?;
                for place in 0..devices {
                    benches.push(Bench::new(cuda.device(place)?)?);
                }
                Ok(Answer::of("it starts, and compiles the kernels".into()))
            }
        }
    })
}
