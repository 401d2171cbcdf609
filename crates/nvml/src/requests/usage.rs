//! Reads which processes use each GPU and MIG device, and how much of it.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use gpukit_model::Version;
use gpukit_model::inventory::Inventory;
use nvml_wrapper::Device;
use nvml_wrapper::error::NvmlError;
use serde::{Deserialize, Serialize};

use crate::calls::{self, Memory, ProcessList};
use crate::protocol::Request;
use crate::session::Session;

#[derive(Serialize, Deserialize)]
pub struct ReadUsage {
    devices: Vec<Wanted>,
    driver: Version,
    window: Duration,
    lists_processes: bool,
}

#[derive(Serialize, Deserialize)]
struct Wanted {
    uuid: String,
    pci_bus_id: String,
    mig_index: Option<u32>,
    /// Only its MIG devices have processes.
    is_divided: bool,
}

/// A value that the device, its driver or our permissions do not give is `None`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub uuid: String,
    pub memory: Option<Memory>,
    pub utilization_percent: Option<u32>,
    /// The share of time in which memory was read or written.
    pub memory_activity_percent: Option<u32>,
    /// Each process once.
    pub processes: Option<Vec<GpuProcess>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuProcess {
    /// Newer drivers give the pid in the caller's PID namespace, and leave out processes that have
    /// none there. Older ones give the host's.
    pub pid: u32,
    pub kind: ProcessKind,
    pub memory_bytes: Option<u64>,
    pub utilization_percent: Option<u32>,
}

/// Of a process that is several of these, the greatest counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ProcessKind {
    Graphics,
    Compute,
    MpsClient,
}

impl ReadUsage {
    /// For every device of the inventory. A process's utilisation is its mean over `window`.
    pub fn new(inventory: &Inventory, window: Duration) -> Self {
        let devices = inventory.devices().map(|device| Wanted {
            uuid: device.uuid().to_owned(),
            pci_bus_id: device.gpu.pci_bus_id.clone(),
            mig_index: device.mig.map(|mig| mig.index),
            is_divided: device.mig.is_none() && device.gpu.mig_enabled,
        });
        Self {
            devices: devices.collect(),
            driver: inventory.driver.version.clone(),
            window,
            lists_processes: inventory.driver.lists_processes(),
        }
    }

    fn read(&self, wanted: &Wanted, device: &Device<'_>) -> Usage {
        let rates = device.utilization_rates().ok();
        let mut usage = Usage {
            uuid: wanted.uuid.clone(),
            memory: calls::memory(device).ok(),
            utilization_percent: rates.as_ref().map(|rates| rates.gpu),
            memory_activity_percent: rates.map(|rates| rates.memory),
            ..Usage::default()
        };
        if wanted.is_divided || !self.lists_processes {
            return usage;
        }
        usage.processes = self.processes(device).ok();
        // Under MIG the driver does not tell the utilisation of single processes.
        let samples = (wanted.mig_index.is_none()).then(|| self.utilization(device));
        if let Some(Ok(samples)) = samples {
            for process in usage.processes.iter_mut().flatten() {
                // An idle process has no sample, but an MPS client's work may be charged to its server.
                let without_sample = (process.kind != ProcessKind::MpsClient).then_some(0);
                process.utilization_percent = samples.get(&process.pid).copied().or(without_sample);
            }
        }
        usage
    }

    fn processes(&self, device: &Device<'_>) -> Result<Vec<GpuProcess>, NvmlError> {
        let trusts_v3 = !(self.driver.major() == 535 && self.driver.minor() < 104);
        let mut by_pid = BTreeMap::<u32, GpuProcess>::new();
        for (list, kind) in [
            (ProcessList::Compute, ProcessKind::Compute),
            (ProcessList::Graphics, ProcessKind::Graphics),
            (ProcessList::Mps, ProcessKind::MpsClient),
        ] {
            let listed = match calls::processes(device, list, trusts_v3) {
                Err(error) if list != ProcessList::Compute && is_absent(&error) => continue,
                listed => listed?,
            };
            for (pid, memory_bytes) in listed {
                let known = by_pid.entry(pid).or_insert(GpuProcess {
                    pid,
                    kind,
                    memory_bytes,
                    utilization_percent: None,
                });
                // Each list gives all of the process's memory.
                known.memory_bytes = known.memory_bytes.max(memory_bytes);
                known.kind = known.kind.max(kind);
            }
        }
        Ok(by_pid.into_values().collect())
    }

    /// By pid, the mean of the samples within the window.
    fn utilization(&self, device: &Device<'_>) -> Result<BTreeMap<u32, u32>, NvmlError> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let since = u64::try_from(now.saturating_sub(self.window).as_micros()).unwrap_or(0);
        let samples = match device.process_utilization_stats(since) {
            Err(NvmlError::NotFound) => Vec::new(),
            samples => samples?,
        };
        let mut totals = BTreeMap::<u32, (u32, u32)>::new();
        // Some drivers fill the array with entries that hold no sample.
        for sample in samples.iter().filter(|sample| sample.sm_util <= 100) {
            let (sum, count) = totals.entry(sample.pid).or_default();
            (*sum, *count) = (*sum + sample.sm_util, *count + 1);
        }
        let mean = |(pid, (sum, count)): (u32, (u32, u32))| (pid, (sum + count / 2) / count);
        Ok(totals.into_iter().map(mean).collect())
    }
}

fn is_absent(error: &NvmlError) -> bool {
    matches!(error, NvmlError::NotSupported) || crate::errors::is_missing(error)
}

impl Request for ReadUsage {
    /// A device that does not answer is left out.
    type Reply = Vec<Usage>;

    fn answer(self, session: &Session) -> gpukit_model::Result<Self::Reply> {
        let nvml = session.nvml()?;
        let read = |wanted: &Wanted| {
            let gpu = calls::gpu_at(nvml, &wanted.pci_bus_id).ok()?;
            let device = match wanted.mig_index {
                None => gpu,
                // The GPU may have been partitioned again since the inventory was made.
                Some(index) => (gpu.mig_device_by_index(index).ok())
                    .filter(|mig| mig.uuid().is_ok_and(|uuid| uuid == wanted.uuid))?,
            };
            Some(self.read(wanted, &device))
        };
        Ok(self.devices.iter().filter_map(read).collect())
    }
}
