//! The stored faults of GPUs, as a container start reads them: without NVML and without a daemon.
//!
//! `gpukit-health` writes the ledger, and shares these types and rules.

mod exceptions;
mod fault;
pub mod format;
mod gpu;
pub mod lists;
mod state;
#[cfg(test)]
mod tests;
mod time;

use std::path::Path;

pub use exceptions::{Exceptions, XidFilter};
pub use fault::{Cause, DOUBLE_BIT_ERROR, Ends, Fault};
pub use gpu::{KnownGpu, KnownMigDevice, Rise};
use gpukit_model::Result;
use serde::Deserialize;
pub use state::{Action, State};
pub use time::{Time, Uptime, boot_id};

use crate::lookup;

/// Every user may read it, so rootless engines obey it too.
pub const DIRECTORY: &str = "/var/lib/gpukit/health";
/// For a device plugin whose pod does not mount [`DIRECTORY`]. Of the host's directories that the
/// GPU Operator and NVIDIA's chart let that pod write, only the kubelet's outlasts a reboot.
pub const POD_DIRECTORY: &str = "/var/lib/kubelet/device-plugins/gpukit-health";
pub const LEDGER: &str = "ledger.json";

/// A fault that keeps a device from new containers.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FatalFault {
    /// The PCI address in the inventory's normal form. `None` means every GPU, as for a fatal SXID.
    pub address: Option<String>,
    /// Of the GPU that had the fault, if known, so that a replacement card is not blocked.
    pub uuid: Option<String>,
    /// The MIG GPU instance to which it is confined. If the GPU no longer has that instance, the
    /// fault affects all of it.
    pub instance: Option<u32>,
    pub reason: String,
    pub remedy: String,
}

/// The part of the ledger that decides which faults are fatal.
#[derive(Deserialize)]
struct Stored {
    boot: String,
    gpus: Vec<KnownGpu>,
    #[serde(flatten, with = "lists")]
    faults: Vec<Fault>,
    #[serde(default)]
    exceptions: Vec<Exceptions>,
}

/// The fatal faults that are recorded on this node. An error means that they are not known.
pub fn fatal() -> Result<Vec<FatalFault>> {
    let mut ledgers = Vec::from_iter(read(DIRECTORY.as_ref())?);
    if is_within_reach(POD_DIRECTORY.as_ref()) {
        ledgers.extend(read(POD_DIRECTORY.as_ref())?);
    }
    fatal_in(ledgers, boot_id)
}

/// The kubelet closes its directory to ordinary users, who then cannot even tell whether it holds a
/// ledger. Treating that as an error would stop all their containers on a Kubernetes node.
pub fn is_within_reach(directory: &Path) -> bool {
    !matches!(lookup::exists(directory), Ok(false))
}

fn read(directory: &Path) -> Result<Option<Stored>> {
    let path = directory.join(LEDGER);
    let decoded = format::read(&path)?.map(|bytes| format::decode(&path, &bytes));
    decoded.transpose()
}

fn fatal_in(ledgers: Vec<Stored>, boot_id: impl Fn() -> Result<String>) -> Result<Vec<FatalFault>> {
    if ledgers.iter().all(|ledger| ledger.faults.is_empty()) {
        return Ok(Vec::new());
    }
    let boot = boot_id()?;
    // A monitor that has not run since the reboot may have been removed.
    let exceptions =
        (ledgers.iter().flat_map(|ledger| &ledger.exceptions)).filter(|stored| stored.boot == boot);
    let filters: Vec<_> = exceptions.map(|stored| stored.filter.clone()).collect();
    let mut found = Vec::new();
    for mut ledger in ledgers {
        ledger.faults.retain(|fault| fault.is_fatal(&filters));
        if boot != ledger.boot {
            ledger.faults.retain(Fault::outlasts_reboot);
        }
        for fault in ledger.faults {
            let fault = describe(fault, &ledger.gpus);
            if !found.contains(&fault) {
                found.push(fault);
            }
        }
    }
    Ok(found)
}

fn describe(fault: Fault, gpus: &[KnownGpu]) -> FatalFault {
    let gpu = fault.gpu(gpus);
    let mut remedy = fault.action.remedy(&fault.address);
    if fault.action == Action::Reboot {
        remedy += &format!(
            "; if it has recovered without that, run `gpukit health clear {}`",
            fault.address
        );
    }
    FatalFault {
        uuid: gpu.and_then(|gpu| gpu.uuid.clone()),
        instance: gpu.and_then(|gpu| fault.confined_to(gpu)),
        address: (!fault.affects_every_gpu()).then_some(fault.address),
        reason: fault.reason,
        remedy,
    }
}
