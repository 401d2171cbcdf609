//! Prints the layout that the GPUs have, the one that is declared, and what would still fit.

use gpukit_mig::{Instance, Layout, MigGpu, Node, Plan, device_name, room_for};
use gpukit_model::{Problem, Result};
use serde_json::{Value, json};

use super::{driver_settings, in_force};
use crate::output::{self, table};

/// A plan, and the holders that it waits for.
type Step = (Plan, Option<Problem>);

pub(super) fn steps(node: &Node, layout: &Layout) -> Result<Vec<Step>> {
    let plans = node.plans(layout)?;
    let holders = (!plans.is_empty()).then(|| node.holders()).transpose()?;
    let step = |plan: Plan| {
        let held = holders.as_ref().and_then(|holders| plan.held(holders));
        (plan, held)
    };
    Ok(plans.into_iter().map(step).collect())
}

pub(super) fn lines(steps: &[Step]) -> String {
    let line = |(plan, held): &Step| {
        let note = match held {
            Some(held) => format!("\n  This waits, as {}.", held.cause),
            None if plan.awaits_reset() => {
                "\n  This waits for `gpukit mig apply --reset`, or a reboot.".to_owned()
            }
            None => String::new(),
        };
        format!("GPU {}: {plan}{note}\n", plan.gpu.index)
    };
    steps.iter().map(line).collect()
}

fn mode(gpu: &MigGpu) -> &'static str {
    match gpu.mode.map(|mode| (mode.is_on, mode.is_on_next)) {
        None => "unsupported",
        Some((true, true)) => "on",
        Some((false, false)) => "off",
        Some((false, true)) => "off, on after a reset",
        Some((true, false)) => "on, off after a reset",
    }
}

fn describe(gpu: &MigGpu) -> Value {
    let present = Vec::from_iter(gpu.instances.iter().map(Instance::from));
    let instances = gpu.instances.iter().map(|instance| {
        let at = instance.placement;
        let devices = instance.compute.iter().map(|device| {
            let (index, name) = (format!("{}:{}", gpu.index, device.index), device_name(gpu, at.profile_id, Some(device.slices)));
            json!({"index": index, "profile": name, "uuid": device.uuid})
        });
        let profile = device_name(gpu, at.profile_id, None);
        json!({"profile": profile, "start": at.start, "size": at.size, "devices": Value::from_iter(devices)})
    });
    let profiles = gpu.profiles.iter().map(|profile| {
        let (most, free) = (
            room_for(gpu, &[], profile),
            room_for(gpu, &present, profile),
        );
        json!({"name": profile.name, "memory_mib": profile.memory_mib, "most": most, "free": free})
    });
    json!({
        "index": gpu.index,
        "uuid": gpu.uuid,
        "name": gpu.name,
        "pci_id": format!("{:#010X}", gpu.pci_id),
        "mig_enabled": gpu.mode.map(|mode| mode.is_on),
        "mig_pending": gpu.mode.map(|mode| mode.is_on_next),
        "instances": Value::from_iter(instances),
        "profiles": Value::from_iter(profiles),
    })
}

fn as_text(gpus: &[MigGpu]) -> String {
    let heads = gpus.iter().map(|gpu| {
        [
            gpu.index.to_string(),
            gpu.name.clone(),
            format!("{:#010X}", gpu.pci_id),
            mode(gpu).to_owned(),
        ]
    });
    let mut sections = vec![table(["GPU", "NAME", "PCI ID", "MIG"], heads)];
    let (mut devices, mut rooms) = (Vec::new(), Vec::<(Vec<String>, Vec<[String; 4]>)>::new());
    for gpu in gpus.iter().filter(|gpu| !gpu.profiles.is_empty()) {
        for instance in &gpu.instances {
            let at = instance.placement;
            let slices = format!("{}-{}", at.start, at.start + at.size - 1);
            let row = |index, compute, uuid: &str| {
                [
                    index,
                    device_name(gpu, at.profile_id, compute),
                    slices.clone(),
                    uuid.to_owned(),
                ]
            };
            devices.extend(instance.compute.iter().map(|it| {
                row(
                    format!("{}:{}", gpu.index, it.index),
                    Some(it.slices),
                    &it.uuid,
                )
            }));
            devices.extend(
                (instance.compute.is_empty())
                    .then(|| row(gpu.index.to_string(), None, "no compute instance")),
            );
        }
        let present = Vec::from_iter(gpu.instances.iter().map(Instance::from));
        let rows = Vec::from_iter(gpu.profiles.iter().map(|it| {
            let [most, free] =
                [&[][..], &present].map(|beside| room_for(gpu, beside, it).to_string());
            [
                it.name.clone(),
                format!("{} MiB", it.memory_mib),
                most,
                free,
            ]
        }));
        match rooms.iter_mut().find(|(_, other)| *other == rows) {
            Some((indices, _)) => indices.push(gpu.index.to_string()),
            None => rooms.push((vec![gpu.index.to_string()], rows)),
        }
    }
    sections.extend(
        (!devices.is_empty()).then(|| table(["DEVICE", "PROFILE", "SLICES", "UUID"], devices)),
    );
    for (indices, rows) in rooms {
        let profiles = table(["PROFILE", "MEMORY", "AT MOST", "STILL FIT"], rows);
        sections.push(format!("GPU {}:\n{profiles}", indices.join(", ")));
    }
    sections.join("\n")
}

pub(super) fn run(as_json: bool) -> Result<()> {
    let (node, declared) = (Node::read(&driver_settings()?)?, in_force()?);
    node.driver.platform.require_ordinary("MIG")?;
    node.lost
        .iter()
        .for_each(|gpu| tracing::warn!("{}", gpu.warning()));
    let steps = declared.as_ref().map(|it| steps(&node, &it.layout));
    if as_json {
        let step = |(plan, held): &Step| json!({"gpu": plan.gpu.index, "steps": plan.to_string(), "held": held.as_ref().map(|it| &it.cause), "needs_reset": plan.awaits_reset()});
        let declared = declared.zip(steps).map(|(declared, steps)| {
            let left = Value::from_iter(steps.iter().flatten().map(step));
            json!({"name": declared.name, "origin": declared.origin, "left": left, "error": steps.err()})
        });
        let gpus = Value::from_iter(node.gpus.iter().map(describe));
        return output::print(format_args!(
            "{:#}\n",
            json!({"declared": declared, "gpus": gpus})
        ));
    }
    let status = match declared.zip(steps) {
        None => "No layout is declared.\n".to_owned(),
        Some((declared, Ok(steps))) if steps.is_empty() => {
            format!("The GPUs have the layout {declared}.\n")
        }
        Some((declared, Ok(steps))) => {
            format!("The layout is {declared}. Still to do:\n{}", lines(&steps))
        }
        Some((declared, Err(problem))) => {
            format!("The layout is {declared}, and cannot be had: {problem}\n")
        }
    };
    output::print(format_args!("{}\n{status}", as_text(&node.gpus)))
}
