//! The series of who holds each device. Each byte of its memory is in exactly one of them.

use gpukit_holders::{DeviceHolders, Holder, HolderKind};

use super::Scrape;
use super::health::placed;
use super::text::{Labels, Text};

pub(super) fn render(scrape: &Scrape, node: &str, text: &mut Text) {
    let warnings = scrape
        .holders
        .as_ref()
        .map_or(1, |found| found.warnings.len());
    text.ours(
        "holders_warnings",
        "Reasons why the containers' series are incomplete.",
        [(Labels::default().with("node", node), warnings as f64)],
    );
    let devices = scrape.snapshot.devices.iter();
    let held =
        devices.filter_map(|device| Some((placed(device, node), scrape.holders_of(&device.uuid)?)));
    let held = Vec::from_iter(held);

    let (mut shares, mut memory, mut utilization) = (Vec::new(), Vec::new(), Vec::new());
    for (device, held) in &held {
        let containers = Vec::from_iter(containers(held));
        for holder in &containers {
            let identity = &holder.identity;
            let labels = (device.clone().with("container_id", id_of(holder)))
                .with_some("name", &identity.name)
                .with_some("pod", &identity.pod)
                .with_some("namespace", &identity.namespace);
            memory.extend(
                holder
                    .memory_bytes
                    .map(|bytes| (labels.clone(), bytes as f64)),
            );
            let percent = holder.utilization_percent;
            utilization.extend(percent.map(|percent| (labels.clone(), f64::from(percent) / 100.0)));
            let described = labels
                .with_some("image", &identity.image)
                .with_some("user", &identity.user);
            shares.push((described, 1.0 / containers.len() as f64));
        }
    }
    text.ours(
        "container_gpu_allocation_ratio",
        "1 for a container that holds a device alone, and an equal part for each that shares one.",
        shares,
    );
    text.ours(
        "container_gpu_memory_used_bytes",
        "Memory of a container's processes on a device.",
        memory,
    );
    text.ours(
        "container_gpu_utilization_ratio",
        "Share of time in which a container's kernels ran on a device.",
        utilization,
    );

    let answered = held.iter().filter(|(_, held)| held.usage.is_some());
    let rest = answered.flat_map(|(device, held)| {
        let on_host = held
            .holders
            .iter()
            .filter(|holder| holder.kind != HolderKind::Container);
        let on_host: u64 = on_host.filter_map(|holder| holder.memory_bytes).sum();
        [
            ("host", on_host),
            ("unattributed", held.unattributed.memory_bytes),
        ]
        .map(|(owner, bytes)| (device.clone().with("owner", owner), bytes as f64))
    });
    text.ours(
        "device_other_memory_used_bytes",
        "Memory in use outside the containers.",
        rest,
    );
}

pub(super) fn containers(held: &DeviceHolders) -> impl Iterator<Item = &Holder> {
    (held.holders.iter()).filter(|holder| holder.kind == HolderKind::Container)
}

/// Two containers without an id may have the same name, and a repeated series fails the scrape.
fn id_of(holder: &Holder) -> String {
    let by_pid = || holder.leader.map(|pid| format!("pid-{pid}"));
    holder
        .identity
        .container_id
        .clone()
        .or_else(by_pid)
        .unwrap_or_default()
}
