//! What a node's conditions should say about the health of its GPUs.

use std::cmp::Reverse;

use gpukit_health::{Device, Snapshot, State};
use gpukit_model::Problem;

pub(crate) const GPU_HEALTHY: &str = "GPUHealthy";
/// The message names this many devices.
const MAX_NAMED: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Status {
    True,
    False,
    Unknown,
}

impl Status {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::True => "True",
            Self::False => "False",
            Self::Unknown => "Unknown",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Condition {
    pub(crate) status: Status,
    pub(crate) reason: String,
    pub(crate) message: String,
}

impl Condition {
    fn sound(message: &str) -> Self {
        Self {
            status: Status::True,
            reason: "NvidiaGPUIsReady".into(),
            message: message.into(),
        }
    }

    pub(crate) fn unknown(reason: &str, problem: &Problem) -> Self {
        Self {
            status: Status::Unknown,
            reason: reason.into(),
            message: format!("{}. To fix: {}.", problem.cause, problem.remedy),
        }
    }

    /// `None` if no device matches.
    fn naming(snapshot: &Snapshot, status: Status, matches: fn(&Device) -> bool) -> Option<Self> {
        let own = |device: &&Device| matches(device) && !repeats_its_gpu(device, snapshot);
        let mut devices = Vec::from_iter(snapshot.devices.iter().filter(own));
        devices.sort_by_key(|device| (Reverse(device.action), device.since));
        let named = devices.iter().take(MAX_NAMED);
        let mut parts = Vec::from_iter(named.map(|device| describe(device, snapshot)));
        if devices.len() > MAX_NAMED {
            parts.push(format!(
                "{} more devices are affected.",
                devices.len() - MAX_NAMED
            ));
        }
        Some(Self {
            status,
            reason: reason(devices.first()?),
            message: parts.join(" "),
        })
    }
}

/// For `GPUHealthy`. A degraded GPU is still given out, so it leaves the condition true.
pub(crate) fn health(snapshot: &Snapshot, pause: Option<&Problem>) -> Condition {
    let is_faulty = |device: &Device| device.state == State::Unhealthy && device.has_known_fault();
    let no_gpu = Problem::new("the driver has no GPU", "run `gpukit doctor`");
    Condition::naming(snapshot, Status::False, is_faulty)
        .or_else(|| Some(Condition::unknown("Paused", pause?)))
        .or_else(|| {
            Some(Condition::unknown(
                "DriverUnavailable",
                snapshot.unprobed.as_ref()?,
            ))
        })
        .or_else(|| Condition::naming(snapshot, Status::Unknown, is_unknown))
        .or_else(|| Condition::naming(snapshot, Status::True, |it| it.state == State::Degraded))
        .or_else(|| (snapshot.devices.is_empty()).then(|| Condition::unknown("NoGPU", &no_gpu)))
        .unwrap_or_else(|| Condition::sound("Every GPU is healthy."))
}

/// For the condition and the taint on which controllers delete nodes. `None` leaves them as they
/// are: without a probe, a fault is neither certain nor known to be over.
pub(crate) fn hardware(snapshot: &Snapshot, pause: Option<&Problem>) -> Option<Condition> {
    if pause.is_some() || snapshot.unprobed.is_some() {
        return None;
    }
    Condition::naming(snapshot, Status::False, Device::has_fatal_fault).or_else(|| {
        let is_known = !snapshot.devices.iter().any(is_unknown);
        is_known.then(|| Condition::sound("No GPU has a fatal fault."))
    })
}

pub(crate) fn is_unknown(device: &Device) -> bool {
    device.fault.is_some() && !device.has_known_fault()
}

/// Whether it is a MIG device of which there is no more to say than of its GPU.
pub(crate) fn repeats_its_gpu(device: &Device, snapshot: &Snapshot) -> bool {
    let gpu = device
        .parent
        .as_ref()
        .and_then(|uuid| snapshot.device(uuid));
    gpu.is_some_and(|gpu| (gpu.state, &gpu.fault) == (device.state, &device.fault))
}

/// The reasons are those of Amazon's node monitoring agent where it has one, since rules for node
/// repair are written against them.
pub(crate) fn reason(device: &Device) -> String {
    let fault = device.fault.as_deref().unwrap_or_default();
    match fault.split_once('-') {
        Some(("xid", code)) => return format!("NvidiaXID{code}Error"),
        Some(("sxid", code)) => return format!("NvidiaSXID{code}Error"),
        _ => {}
    }
    match fault {
        "no-answer" | "gpu-count" => "NvidiaDeviceCountMismatch",
        "uncorrected-ecc" => "NvidiaDoubleBitError",
        "remap-pending" => "NvidiaRemapPending",
        "remap-failed" => "NvidiaRemapFailed",
        "slowdown" => "NvidiaSlowdown",
        "heat" | "memory-heat" => "NvidiaOverheated",
        "link-down" | "nvlink-errors" => "NvidiaNVLinkError",
        "pcie-width" | "pcie-replays" => "NvidiaPCIeError",
        "sram-threshold" => "NvidiaSRAMThresholdExceeded",
        "recovery-action" => "NvidiaRecoveryNeeded",
        "infiniband-down" | "infiniband-flapping" => "InfiniBandPortError",
        "no-peermem" => "NvidiaPeermemMissing",
        "wrong-answer" => "NvidiaWrongAnswer",
        "test-failed" => "NvidiaTestFailed",
        "bad-copies" => "NvidiaBadCopies",
        "fabric" => "NvidiaFabricError",
        _ if is_unknown(device) => "HealthUnknown",
        _ => "NvidiaGPUError",
    }
    .to_owned()
}

/// The device, its fault and the action, as sentences.
pub(crate) fn describe(device: &Device, snapshot: &Snapshot) -> String {
    let kind = if device.parent.is_some() {
        "MIG device"
    } else {
        "GPU"
    };
    let index = device.index.as_ref().unwrap_or(&device.pci_bus_id);
    let mut text = format!("{kind} {index} ({}) is {}", device.uuid, device.state);
    text.extend(device.reason.as_ref().map(|reason| format!(": {reason}")));
    let remedy = device.remedy(&snapshot.warnings);
    text.extend(remedy.map(|remedy| format!(". To fix: {remedy}")));
    text + "."
}
