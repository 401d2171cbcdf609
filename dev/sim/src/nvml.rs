//! The stand-in NVML, and the state from which it answers.

use std::fmt::Display;

use crate::kernel::{NVSWITCH_PCI_DEVICE, nvswitch_bus_id};
use crate::{Gpu, GpuProcess, Link, MigDevice, Mishap, Node, Nvml, Platform, Sensors, patched};

/// HW_SLOWDOWN and HW_THERMAL_SLOWDOWN.
const THERMAL_SLOWDOWN: u64 = 0x8 | 0x40;

/// A copy that believes itself to be of `version`.
pub(crate) fn library(version: &str) -> Vec<u8> {
    patched(
        include_bytes!(concat!(env!("OUT_DIR"), "/nvml.so")),
        "VERSION-OF-THIS-COPY-GOES-HERE",
        version,
    )
}

struct State(String);

impl State {
    fn set(&mut self, owner: &str, values: &[(&str, &dyn Display)]) {
        self.0.extend(
            values
                .iter()
                .map(|(key, value)| format!("{owner}{key}={value}\n")),
        );
    }

    fn add_mig(&mut self, owner: &str, gpu: &Gpu) {
        let (mut instances, mut next) = (String::new(), 0);
        for devices in gpu.mig_devices().chunk_by(|one, other| one.gi == other.gi) {
            let MigDevice { gi, gi_slices, .. } = devices[0];
            // NVML numbers the profiles of 1, 2, 3, 4 and 7 slices from 0.
            instances += &format!(" {gi},{},{next}", gi_slices.min(5) - 1);
            // Instances follow each other, and each takes a power of two of the memory slices.
            next += gi_slices.next_power_of_two();
            for MigDevice {
                ci,
                ci_slices,
                uuid,
                ..
            } in devices
            {
                instances += &format!(",{ci}:{ci_slices}:{uuid}");
            }
        }
        self.set(
            owner,
            &[(".mig", &gpu.mig.is_some()), (".instances", &instances)],
        );
    }

    fn add_sensors(&mut self, owner: &str, sensors: &Sensors) {
        self.set(
            owner,
            &[
                (".memory_used_mib", &sensors.memory_used_mib),
                (".memory_reserved_mib", &sensors.memory_reserved_mib),
            ],
        );
        if sensors.supported {
            let throttle_reasons = u64::from(sensors.thermal_slowdown) * THERMAL_SLOWDOWN;
            self.set(
                owner,
                &[
                    (".celsius", &sensors.celsius),
                    (".limit_celsius", &sensors.limit_celsius),
                    (".milliwatts", &sensors.milliwatts),
                    (".millijoules", &sensors.millijoules),
                    (".utilization", &sensors.utilization_percent),
                    (".throttle_reasons", &throttle_reasons),
                    (".corrected", &sensors.corrected_ecc_errors),
                    (".uncorrected", &sensors.uncorrected_ecc_errors),
                    (".remap_pending", &sensors.remap_pending),
                    (".remap_failed", &sensors.remap_failed),
                    (".fabric", &(sensors.fabric as u8)),
                    (".cluster", &sensors.clique.0),
                    (".clique", &sensors.clique.1),
                    (".memory_activity", &sensors.memory_activity_percent),
                    (".memory_celsius", &sensors.memory_celsius),
                    (".sm_clock", &sensors.sm_clock_mhz),
                    (".memory_clock", &sensors.memory_clock_mhz),
                    (".encoder", &sensors.encoder_percent),
                    (".decoder", &sensors.decoder_percent),
                    (".memory_limit_celsius", &sensors.memory_limit_celsius),
                    (".pcie_generation", &sensors.pcie_generation),
                    (".pcie_width", &sensors.pcie_width),
                    (".pcie_max_width", &sensors.pcie_max_width),
                    (".is_virtual", &sensors.is_virtual),
                    (".nvlink_errors", &sensors.nvlink_errors),
                    (".nvlink_recoveries", &sensors.nvlink_recoveries),
                    (".is_sram_worn", &sensors.is_sram_worn),
                    (".recovery_action", &sensors.recovery_action),
                    (".pcie_replays", &sensors.pcie_replays),
                    (".correctable_rows", &sensors.remapped_rows[0]),
                    (".uncorrectable_rows", &sensors.remapped_rows[1]),
                    (".nvlink_rate", &sensors.nvlink_kib_per_second),
                ],
            );
        }
    }

    /// Each list is one line, since a key costs the stand-in a search.
    fn add_usage(&mut self, owner: &str, gpu: &Gpu) {
        let processes = gpu.processes.iter().map(|process| {
            let GpuProcess {
                pid,
                work,
                utilization_percent,
                is_foreign,
                ..
            } = process;
            let bytes = process.memory_mib.map_or(u64::MAX, |mib| mib << 20);
            let slot = process.mig.map(|slot| slot.to_string()).unwrap_or_default();
            format!("{pid},{work:?},{bytes},{utilization_percent},{slot},{is_foreign} ")
        });
        self.set(owner, &[(".processes", &String::from_iter(processes))]);
        self.set(
            owner,
            &[(".process_list", &format!("{:?}", gpu.process_list))],
        );
        if gpu.compute_capability.0 >= 9 {
            let metrics = gpu
                .sensors
                .gpm
                .iter()
                .map(|(id, value)| format!("{id}:{value} "));
            self.set(owner, &[(".gpm", &String::from_iter(metrics))]);
        }
    }

    fn add_links(&mut self, owner: &str, gpu: &Gpu, node: &Node) {
        for (number, link) in gpu.nvlinks.iter().enumerate() {
            let owner = format!("{owner}.link{number}.");
            let state = match link {
                Link::Absent => continue,
                Link::Down => 0,
                _ => 1 + u32::from(gpu.nvlinks_asleep),
            };
            self.set(&owner, &[("state", &state), ("version", &3)]);
            let (kind, bus_id, pci_device) = match *link {
                Link::Gpu(index) => (
                    0,
                    node.gpus[index].bus_id.clone(),
                    node.gpus[index].pci_device,
                ),
                Link::Switch(number) => (2, nvswitch_bus_id(number), NVSWITCH_PCI_DEVICE),
                Link::Down | Link::Absent => continue,
            };
            self.set(
                &owner,
                &[
                    ("remote_type", &kind),
                    ("bus_id", &bus_id),
                    ("pci_device", &pci_device),
                ],
            );
        }
    }
}

pub(crate) fn state(node: &Node) -> String {
    let mut state = State("\n".into());
    state.set(
        "",
        &[
            ("count", &node.gpus.len()),
            ("cuda", &node.driver.cuda_version()),
            ("hung", &(node.nvml == Nvml::Hung)),
            (
                "without_deprecated",
                &(node.nvml == Nvml::WithoutDeprecated),
            ),
        ],
    );
    if let Nvml::Slow(delay) = node.nvml {
        state.set("", &[("start_ms", &delay.as_millis())]);
    }
    match node.mishap {
        Some((number, Mishap::Failure)) => state.set("", &[("fails_at_change", &number)]),
        Some((number, Mishap::Kill)) => state.set("", &[("killed_at_change", &number)]),
        None => {}
    }
    for (index, gpu) in node.gpus.iter().enumerate() {
        let owner = format!("gpu{index}");
        state.set(
            &format!("{owner}."),
            &[
                ("lost", &gpu.lost),
                ("refusal", &gpu.refusal.unwrap_or(0)),
                ("cuda", &format!("{:?}", gpu.cuda.fault)),
                ("host_rate", &gpu.cuda.host_rate),
                ("peer_rate", &gpu.cuda.peer_rate),
                ("resets_itself", &gpu.resets_itself),
                ("spoils_events", &gpu.spoils_events),
                ("links", &gpu.nvlinks.len()),
                ("index", &index),
                ("uuid", &gpu.uuid),
                ("minor", &gpu.minor),
                ("bus_id", &gpu.bus_id),
                ("name", &gpu.name),
                ("brand", &(gpu.brand as u32)),
                ("pci_device", &gpu.pci_device),
                ("compute_major", &gpu.compute_capability.0),
                ("compute_minor", &gpu.compute_capability.1),
                ("memory_mib", &gpu.memory_mib),
                ("persistence", &gpu.persistence),
                ("numa_node", &gpu.numa_node),
                ("pcie_switch", &gpu.pcie_switch),
            ],
        );
        if gpu.mig_capable {
            state.add_mig(&owner, gpu);
        }
        state.add_sensors(&owner, &gpu.sensors);
        state.add_usage(&owner, gpu);
        state.add_links(&owner, gpu, node);
    }
    // The stand-in answers that a GPU does not support what the state lacks.
    let lacking: &[&str] = match node.platform {
        Platform::Wsl2 => &[".minor=", ".numa_node="],
        Platform::JetPack6 => &[".minor=", ".bus_id=", ".memory_mib="],
        _ => &[],
    };
    let lines = state.0.split_inclusive('\n');
    lines
        .filter(|line| !lacking.iter().any(|key| line.contains(key)))
        .collect()
}
