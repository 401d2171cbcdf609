//! The stored faults of GPUs, as a container start reads them: without NVML and without a daemon.
//!
//! `gpukit-health` writes the ledger, and shares these types and rules.

mod exceptions;
mod fault;
pub mod format;
mod gpu;
mod state;
mod time;

use std::path::Path;

pub use exceptions::{Exceptions, XidFilter};
pub use fault::{Cause, DOUBLE_BIT_ERROR, Ends, Fault};
pub use gpu::{KnownGpu, KnownMigDevice};
use gpukit_model::Result;
use rustix::fs::{Access, access};
use rustix::io::Errno;
use serde::Deserialize;
pub use state::{Action, State};
pub use time::{Time, Uptime, boot_id};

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
    faults: Vec<Fault>,
    #[serde(default)]
    exceptions: Vec<Exceptions>,
}

/// The fatal faults that are recorded on this node. An error means that they are not known.
pub fn fatal() -> Result<Vec<FatalFault>> {
    let mut faults = Vec::new();
    for directory in directories() {
        faults.extend(fatal_in(&directory.join(LEDGER), boot_id)?);
    }
    Ok(faults)
}

/// The directories that may hold a ledger. The kubelet closes its own to ordinary users, who then
/// cannot even tell whether it holds one.
pub fn directories() -> Vec<&'static Path> {
    let pod = Path::new(POD_DIRECTORY);
    let is_out_of_reach = matches!(
        access(pod, Access::EXISTS),
        Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS)
    );
    let mut directories = vec![Path::new(DIRECTORY)];
    directories.extend((!is_out_of_reach).then_some(pod));
    directories
}

fn fatal_in(path: &Path, boot_id: impl Fn() -> Result<String>) -> Result<Vec<FatalFault>> {
    let Some(bytes) = format::read(path)? else {
        return Ok(Vec::new());
    };
    let decoded = bytes.and_then(|bytes| format::decode(&bytes));
    let Stored {
        boot,
        gpus,
        mut faults,
        exceptions,
    } = decoded.map_err(|why| why.problem(path))?;
    let filters: Vec<_> = exceptions.into_iter().map(|stored| stored.filter).collect();
    faults.retain(|fault| fault.is_fatal(&filters));
    if !faults.is_empty() && boot_id()? != boot {
        faults.retain(Fault::outlasts_reboot);
    }
    Ok(faults
        .into_iter()
        .map(|fault| describe(fault, &gpus))
        .collect())
}

fn describe(fault: Fault, gpus: &[KnownGpu]) -> FatalFault {
    // A GPU that was last seen in an earlier boot may not be the one that has failed in this one.
    let gpu = (gpus.iter())
        .find(|gpu| gpu.address == fault.address && (gpu.present || fault.outlasts_reboot()));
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
