//! One probe of the driver: the inventory, the GPUs that it lacks, and the sensors.

use std::path::Path;
use std::sync::mpsc;
use std::thread::Builder;
use std::time::{Duration, Instant};

use gpukit_discover::{Search, locate};
use gpukit_grant::cache::{self, Discovery};
use gpukit_model::inventory::{Driver, DriverSettings, Inventory};
use gpukit_model::platform::Platform;
use gpukit_model::{ErrorKind, Problem, Remedy, Result, beneath};
use gpukit_node::faults::Uptime;
use gpukit_node::fingerprint::Fingerprint;
use gpukit_node::kernel;
use gpukit_node::rdma::Rdma;
use gpukit_nvml::{KernelGpu, ListKernelGpus, ReadSensors, ReadUsage, Reading, Usage, Worker};
use rustix::fs::{Access, access};

/// The part of a timeout that is kept for killing a worker that hangs.
const KILL_TIME: Duration = Duration::from_millis(300);
/// The driver samples the utilisation of processes about once a second.
pub(crate) const MIN_USAGE_WINDOW: Duration = Duration::from_secs(2);
/// Has an entry for each NVSwitch. Its parent exists even on a node without one.
const PROC_SWITCHES: &str = "/proc/driver/nvidia-nvswitch/devices";
const CHECK_PROC: &str =
    "check that /proc is mounted, and that the limit on open files is not reached";

#[derive(Debug, Clone)]
pub(crate) struct Probe {
    /// When it began.
    pub(crate) at: Uptime,
    pub(crate) inventory: Result<Inventory>,
    /// The GPUs that the kernel driver has and the inventory lacks.
    pub(crate) unlisted: Vec<KernelGpu>,
    pub(crate) has_nvswitch: bool,
    /// `None` if that cannot be read.
    pub(crate) rdma: Option<Rdma>,
    /// `None` while the driver is released, or there is none.
    pub(crate) sensors: Option<Result<Vec<Reading>>>,
    pub(crate) released: bool,
    /// Only a single probe that was asked to reads it.
    pub(crate) usage: Option<Result<Vec<Usage>>>,
}

impl Probe {
    /// A probe that has not read the sensors.
    pub(crate) fn new(inventory: Result<Inventory>) -> Self {
        Self {
            at: Uptime::now(),
            inventory,
            unlisted: Vec::new(),
            has_nvswitch: !matches!(needs_fabric_manager(), Ok(Err(_))),
            rdma: Rdma::read().ok(),
            sensors: None,
            released: false,
            usage: None,
        }
    }

    /// Probes with a worker of its own, and changes nothing on the node.
    pub(crate) fn once(settings: &DriverSettings, timeout: Duration, with_usage: bool) -> Self {
        let deadline = Instant::now() + timeout.saturating_sub(KILL_TIME);
        // The search can hang too, on a stalled mount, so it has a thread that can be left behind.
        let (settings, (sender, probed)) = (settings.clone(), mpsc::channel());
        let thread = Builder::new()
            .spawn(move || _ = sender.send(Self::until(&settings, deadline, with_usage)));
        let probe = thread.remedy("raise the limit on threads").and_then(|_| {
            probed.recv_timeout(timeout + KILL_TIME).map_err(|_| {
                let remedy = "see `dmesg` for a driver or a file system that hangs";
                Problem::new("the driver's files gave no answer in time", remedy)
                    .with_kind(ErrorKind::TimedOut)
            })
        });
        probe.unwrap_or_else(|problem| Self::new(Err(problem)))
    }

    fn until(settings: &DriverSettings, deadline: Instant, with_usage: bool) -> Self {
        let mut search = Search::new(settings.clone());
        search.prepare = false;
        let (_, located) = locate(&search, &mut Fingerprint::default());
        let mut started = (located.map_err(|unavailable| unavailable.problem))
            .and_then(|located| Ok((Worker::start(&located.library())?, located)));

        // A cache with a lost GPU is not used, because its fingerprint does not show the GPU's return.
        let cached = cache::current(settings).filter(|Discovery { inventory, .. }| {
            inventory.lost_gpus.is_empty() && inventory.driver.fault.is_none()
        });
        let discover = || {
            let (worker, located) = started.as_mut().map_err(|problem| problem.clone())?;
            search.settings.timeout = deadline.saturating_duration_since(Instant::now());
            located.describe(&search, Fingerprint::default(), worker)
        };
        let mut probe = Self::new(
            cached
                .map_or_else(discover, Ok)
                .map(|found| found.inventory),
        );
        if let Ok(inventory) = &probe.inventory {
            probe.sensors = Some(started.and_then(|(mut worker, _)| {
                probe.unlisted = unlisted(inventory, &mut worker, deadline)?;
                let readings = read_sensors(inventory, &probe.unlisted, &mut worker, deadline)?;
                probe.usage = with_usage.then(|| match inventory.driver.nvml {
                    Some(_) => worker.ask(ReadUsage::new(inventory, MIN_USAGE_WINDOW), deadline),
                    None => Ok(Vec::new()),
                });
                Ok(readings)
            }));
        }
        probe
    }

    /// Why the state of every GPU is unknown.
    pub(crate) fn problem(&self) -> Option<&Problem> {
        (self.inventory.as_ref().err()).or_else(|| self.sensors.as_ref()?.as_ref().err())
    }

    /// Whether every GPU could be probed.
    pub(crate) fn is_complete(&self) -> bool {
        self.problem().is_none() && !self.readings().iter().any(|reading| reading.forbidden)
    }

    /// Whether this process may not open the GPU. That is never stored as a fault, because other
    /// monitors that share the ledger may have the permission.
    pub(crate) fn is_forbidden(&self, address: &str) -> bool {
        self.reading(address).is_some_and(|gpu| gpu.forbidden)
    }

    pub(crate) fn reading(&self, address: &str) -> Option<&Reading> {
        (self.readings().iter()).find(|reading| reading.pci_bus_id == address)
    }

    pub(crate) fn readings(&self) -> &[Reading] {
        match &self.sensors {
            Some(Ok(readings)) => readings,
            _ => &[],
        }
    }
}

/// Whether this node needs the fabric manager. The inner error says why it does not.
pub fn needs_fabric_manager() -> Result<Result<(), &'static str>> {
    if kernel::list(PROC_SWITCHES).remedy(CHECK_PROC)?.is_empty() {
        return Ok(Err("there is no NVSwitch"));
    }
    let params = kernel::read(kernel::PROC_PARAMS).remedy(CHECK_PROC)?;
    Ok(
        match params.and_then(|text| kernel::number_field(&text, "NvLinkDisable")) {
            Some(1) => Err("NVLink is switched off"),
            _ => Ok(()),
        },
    )
}

pub(crate) fn unlisted(
    inventory: &Inventory,
    worker: &mut Worker,
    deadline: Instant,
) -> Result<Vec<KernelGpu>> {
    // On Jetson the kernel lists the display controller as a GPU.
    if !inventory.driver.platform.is_ordinary() {
        return Ok(Vec::new());
    }
    let except = listed(inventory).collect();
    let mut gpus = worker.ask(ListKernelGpus { except }, deadline)?;
    // A GPU whose description cannot be read is still listed and probed, under its address.
    gpus.retain(|gpu| !gpu.is_excluded);
    Ok(gpus)
}

/// Whether this process may open the GPU's device node, so that nothing hides it from NVML. Unlike
/// `open`, `access` does not wake the GPU, but it does consult the device cgroup.
pub(crate) fn may_open(gpu: &KernelGpu, inventory: &Inventory) -> bool {
    let dev_root = &inventory.driver.roots.dev_root;
    let node = (gpu.minor).map(|minor| beneath(dev_root, format!("/dev/nvidia{minor}")));
    node.is_some_and(|node| access(node, Access::READ_OK | Access::WRITE_OK).is_ok())
}

/// Unlisted GPUs are read too, to notice when a lost one is back.
pub(crate) fn read_sensors(
    inventory: &Inventory,
    unlisted: &[KernelGpu],
    worker: &mut Worker,
    deadline: Instant,
) -> Result<Vec<Reading>> {
    let Driver { platform, nvml, .. } = &inventory.driver;
    if nvml.is_none() {
        return Ok(Vec::new());
    }
    let unlisted = unlisted.iter().map(|gpu| gpu.pci_bus_id.clone());
    let pci_bus_ids = listed(inventory).chain(unlisted).collect();
    let mut readings = worker.ask(ReadSensors { pci_bus_ids }, deadline)?;
    // Windows resets a GPU by itself, as for a driver update. That ends this session of NVML, and
    // leaves no fault to record.
    if *platform == Platform::Wsl2 && readings.iter().any(|it| it.failure.is_some()) {
        let remedy = "wait for Windows to restart it; see its Device Manager if that lasts";
        return Err(
            Problem::new("a GPU does not answer", remedy).with_kind(ErrorKind::DriverUnavailable)
        );
    }
    // Here NVML fails some queries on a sound GPU, and a narrow link is how the machine is built.
    for reading in readings.iter_mut().filter(|_| !platform.is_ordinary()) {
        (reading.unknown_error, reading.pcie, reading.persistent) = (None, None, None);
    }
    Ok(readings)
}

fn listed(inventory: &Inventory) -> impl Iterator<Item = String> {
    inventory.gpus.iter().map(|gpu| gpu.pci_bus_id.clone())
}

/// A GPU that was given to a virtual machine is not lost.
pub(crate) fn has_another_driver(address: &str) -> bool {
    let link = Path::new(kernel::PCI_DEVICES).join(address).join("driver");
    link.read_link()
        .is_ok_and(|driver| !driver.ends_with("nvidia"))
}
