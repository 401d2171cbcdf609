//! What NVML and the kernel log say of each GPU.

use std::fs::File;
use std::io::ErrorKind;

use gpukit_health::cordons::{Cordons, Purpose};
use gpukit_health::{Action, Device, Measurement, Snapshot, State};

use super::Findings;
use crate::facts::{CONTROL_NODE, Facts};
use crate::report::{Finding, counted, listed};

const ASK_THE_KERNEL: &str = "see `sudo dmesg | grep NVRM`, and reset the GPUs or reboot";

pub(super) fn persistence(facts: &Facts) -> Findings {
    facts.require_ordinary()?;
    let (inventory, readings) = (facts.inventory()?, &facts.gpus()?.readings);
    let mode = |address: &str| {
        readings
            .iter()
            .find(|gpu| gpu.pci_bus_id == address)?
            .persistent
    };
    let with_mode = |wanted| {
        let gpus = inventory
            .gpus
            .iter()
            .filter(move |gpu| mode(&gpu.pci_bus_id) == Some(wanted));
        gpus.map(|gpu| gpu.index).collect::<Vec<_>>()
    };
    Ok(vec![match (&with_mode(false)[..], with_mode(true).len()) {
        ([], 0) => Finding::skip("no GPU tells its mode"),
        ([], on) => Finding::ok(format!("on for {}", counted(on, "GPU"))),
        (off, _) => Finding::warn(
            format!(
                "off for GPU {}, so programs wait for the GPU to wake",
                listed(off)
            ),
            "run `sudo systemctl enable --now nvidia-persistenced`, or `sudo nvidia-smi -pm 1`",
        ),
    }])
}

pub(super) fn gpus(facts: &Facts) -> Findings {
    let Measurement {
        snapshot,
        timed_out,
        ..
    } = facts.gpus()?;
    let inventory = snapshot.inventory.as_ref().map_err(|problem| {
        let own_fault = (!timed_out).then(|| kept_from_the_driver(facts)).flatten();
        own_fault.unwrap_or_else(|| Finding::of(true, problem))
    })?;

    let mut findings = Vec::new();
    // A MIG device that only shares its GPU's trouble adds nothing.
    let shares_trouble = |device: &Device| {
        let parent = device
            .parent
            .as_deref()
            .and_then(|uuid| snapshot.device(uuid));
        parent.is_some_and(|gpu| (gpu.state, &gpu.reason) == (device.state, &device.reason))
    };
    let mut troubled: Vec<_> = snapshot.devices.iter().collect();
    troubled.retain(|device| device.state != State::Healthy && !shares_trouble(device));
    let remedy = |device: &Device| match device.action {
        // Its usual remedy is to run doctor.
        Some(Action::CheckDriver) => match &snapshot.unprobed {
            Some(problem) if !facts.platform().is_ordinary() => Some(problem.remedy.clone()),
            _ => Some(ASK_THE_KERNEL.to_owned()),
        },
        _ => device.remedy(&snapshot.warnings),
    };
    while let Some(&first) = troubled.first() {
        let alike = |device: &mut &Device| {
            (device.state, &device.reason, remedy(device))
                == (first.state, &first.reason, remedy(first))
        };
        let names = troubled.extract_if(.., alike);
        let names = listed(names.map(|device| device.index.as_ref().unwrap_or(&device.pci_bus_id)));
        let detail = format!(
            "GPU {names}: {}",
            first.reason.as_deref().unwrap_or_default()
        );
        let remedy = remedy(first).unwrap_or_else(|| "see `gpukit health`".into());
        // A transient fault keeps new pods away for a while, but a container would work.
        let breaks = first.state == State::Unhealthy && first.action != Some(Action::Wait);
        findings.push(Finding::fault(breaks, detail, remedy));
    }
    if !timed_out
        && findings.len() == 1
        && facts.gpus()?.readings.is_empty()
        && let Some(own_fault) = kept_from_the_driver(facts)
    {
        // The inventory came from the cache, and only the probe failed.
        return Err(own_fault);
    }

    let whole = snapshot
        .devices
        .iter()
        .filter(|device| device.parent.is_none());
    let healthy = whole
        .clone()
        .filter(|gpu| gpu.state == State::Healthy)
        .count();
    findings.push(Finding::ok(format!(
        "{healthy} of {} healthy",
        counted(whole.count(), "GPU")
    )));
    let empty = inventory
        .gpus
        .iter()
        .filter(|gpu| gpu.mig_enabled && gpu.mig_devices.is_empty());
    let empty: Vec<_> = empty.map(|gpu| gpu.index).collect();
    if !empty.is_empty() {
        findings.push(Finding::fault(
            inventory.usable_devices().next().is_none(),
            format!("GPU {} is in MIG mode and has no instance to run on", listed(&empty)),
            format!(
                "make instances with `sudo nvidia-smi mig -cgi PROFILE -C`, or run `sudo nvidia-smi -i {} -mig 0`",
                empty[0]
            ),
        ));
    } else if snapshot.devices.is_empty() {
        findings = vec![Finding::fail(
            "the driver has no GPU",
            "see `sudo dmesg | grep NVRM`",
        )];
    }
    findings.extend(cordoned(snapshot));
    findings.extend(gpukit_health::unwatched(&inventory.driver).map(Finding::skip));
    let fault = inventory.driver.fault.as_ref();
    findings.extend(fault.map(|problem| Finding::of(is_hosts_root(facts), problem)));
    let unseen = snapshot.warnings.iter().filter(|it| Some(*it) != fault);
    findings.extend(unseen.map(|problem| Finding::skip(&problem.cause).remedy(&problem.remedy)));
    Ok(findings)
}

fn cordoned(snapshot: &Snapshot) -> Option<Finding> {
    let cordons = match Cordons::read() {
        Ok(cordons) => cordons,
        Err(problem) => return Some(Finding::of(true, &problem)),
    };
    let is_cordoned = |uuid: &str| {
        snapshot
            .device(uuid)
            .is_some_and(|one| cordons.of(one, snapshot).is_some())
    };
    let names = snapshot
        .devices
        .iter()
        .filter(|device| is_cordoned(&device.uuid));
    let names =
        Vec::from_iter(names.map(|device| device.index.as_ref().unwrap_or(&device.pci_bus_id)));
    let mut usable = snapshot
        .inventory
        .iter()
        .flat_map(|inventory| inventory.usable_devices());
    (!names.is_empty()).then(|| {
        Finding::fault(
            usable.all(|device| is_cordoned(device.uuid()))
                || snapshot.inventory.iter().any(|it| !it.can_confine()),
            match names.as_slice() {
                [name] => format!("GPU {name} is cordoned"),
                _ => format!("GPUs {} are cordoned", listed(&names)),
            },
            match cordons
                .0
                .iter()
                .map(|it| it.purpose)
                .find(|it| *it != Purpose::Test)
            {
                Some(Purpose::Mig) => "see `gpukit mig` for what its declared MIG layout waits for",
                Some(_) => {
                    "see why with `gpukit ps`, and end it with `sudo gpukit uncordon DEVICE`"
                }
                None => "wait for `gpukit test` to end",
            },
        )
    })
}

/// NVML also fails on a working node, for a user or a container that may not reach the driver.
fn kept_from_the_driver(facts: &Facts) -> Option<Finding> {
    facts.require_ordinary().ok()?;
    let error = File::options()
        .read(true)
        .write(true)
        .open(CONTROL_NODE)
        .err()?;
    let kept = match error.kind() {
        ErrorKind::PermissionDenied => true,
        ErrorKind::NotFound => !is_hosts_root(facts),
        _ => false,
    };
    kept.then(|| {
        Finding::skip(format!(
            "NVML needs {CONTROL_NODE}, which this process cannot open: {error}"
        ))
        .remedy("run doctor as root, on the host or in a privileged container")
    })
}

fn is_hosts_root(facts: &Facts) -> bool {
    facts.setup().host.is_here() && rustix::process::geteuid().is_root()
}
