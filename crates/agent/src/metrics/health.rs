//! The series of the devices' health and sensors, and of the agent's services.

use gpukit_health::{Device, Reading, State};

use super::Scrape;
use super::text::{Labels, Text};
use crate::supervisor::{State as ServiceState, Statuses};

type Sensor = (&'static str, &'static str, fn(&Reading) -> Option<f64>);

const SENSORS: [Sensor; 18] = [
    (
        "gpu_temperature_celsius",
        "Temperature of the GPU's core.",
        |r| r.celsius.map(f64::from),
    ),
    (
        "gpu_temperature_limit_celsius",
        "The most that the GPU is meant to run at.",
        |r| r.limit_celsius.map(f64::from),
    ),
    ("gpu_power_watts", "Power that the board draws.", |r| {
        Some(f64::from(r.milliwatts?) / 1000.0)
    }),
    ("gpu_memory_used_bytes", "Memory in use.", |r| {
        Some(r.memory_used_bytes? as f64)
    }),
    ("gpu_memory_size_bytes", "All of the GPU's memory.", |r| {
        Some(r.memory_total_bytes? as f64)
    }),
    (
        "gpu_utilization_ratio",
        "Share of time in which a kernel ran.",
        |r| Some(f64::from(r.utilization_percent?) / 100.0),
    ),
    ("gpu_nvlinks_up", "NVLinks that are up.", |r| {
        r.nvlinks_up.map(f64::from)
    }),
    (
        "gpu_ecc_corrected_errors_total",
        "Corrected memory errors since the GPU started.",
        |r| Some(r.corrected_ecc_errors? as f64),
    ),
    (
        "gpu_ecc_uncorrected_errors_total",
        "Uncorrected memory errors since the GPU started.",
        |r| Some(r.uncorrected_ecc_errors? as f64),
    ),
    (
        "gpu_memory_temperature_celsius",
        "Temperature of the GPU's memory.",
        |r| r.memory_celsius.map(f64::from),
    ),
    (
        "gpu_memory_temperature_limit_celsius",
        "The most that its memory is meant to run at.",
        |r| r.memory_limit_celsius.map(f64::from),
    ),
    ("gpu_pcie_lanes", "Width of the PCIe link.", |r| {
        Some(r.pcie?.width.into())
    }),
    (
        "gpu_pcie_slot_lanes",
        "The width that both the GPU and its slot allow.",
        |r| Some(r.pcie?.slot_width.into()),
    ),
    (
        "gpu_pcie_replays_total",
        "Packets that the PCIe link has sent again.",
        |r| Some(r.pcie_replays? as f64),
    ),
    (
        "gpu_nvlink_errors_total",
        "Damaged packets on the NVLinks that are up.",
        |r| Some(r.nvlink_errors? as f64),
    ),
    (
        "gpu_nvlink_recoveries_total",
        "How often those links have trained again.",
        |r| Some(r.nvlink_recoveries? as f64),
    ),
    (
        "gpu_sram_threshold_exceeded",
        "1 if its SRAM has had more errors than NVIDIA allows.",
        |r| r.is_sram_worn.map(f64::from),
    ),
    (
        "gpu_recovery_action",
        "NVML's number for what the GPU needs. 0 is nothing.",
        |r| Some(r.recovery_action? as f64),
    ),
];

pub(super) fn render(scrape: &Scrape, node: &str, text: &mut Text) {
    let Scrape {
        snapshot, measured, ..
    } = scrape;
    let (none, on_node) = (Labels::default, || Labels::default().with("node", node));
    let driver = snapshot.inventory.as_ref().ok().map(|found| &found.driver);
    text.ours(
        "driver_up",
        "1 if a driver is found and its GPUs are listed.",
        [(none(), f64::from(driver.is_some()))],
    );
    text.ours(
        "driver_info",
        "The driver's version.",
        driver.map(|driver| (none().with("version", &driver.version), 1.0)),
    );
    text.ours(
        "last_probe_timestamp_seconds",
        "When NVML last answered a probe.",
        (measured.probed).map(|time| (none(), time.unix_seconds() as f64)),
    );
    text.ours(
        "health_warnings",
        "Things that cannot be watched or stored.",
        [(none(), snapshot.warnings.len() as f64)],
    );
    let gpus = snapshot
        .devices
        .iter()
        .filter(|device| device.parent.is_none());
    text.ours(
        "node_gpus",
        "The node's GPUs, lost ones included.",
        driver.map(|_| (on_node(), gpus.count() as f64)),
    );
    text.ours(
        "node_expected_gpus",
        "The GPUs that the node is meant to have.",
        measured
            .expected_gpus
            .map(|count| (on_node(), count.into())),
    );
    render_devices(scrape, node, text);
    render_rdma(scrape, node, text);

    let gpu_at = |address: &str| (snapshot.devices.iter()).find(|gpu| gpu.pci_bus_id == address);
    for (name, help, of_switches, label) in [
        ("xid_errors_total", "XIDs since the boot.", false, "xid"),
        (
            "sxid_errors_total",
            "SXIDs of NVSwitches since the boot.",
            true,
            "sxid",
        ),
    ] {
        let errors = (measured.errors.iter()).filter(|error| error.is_sxid == of_switches);
        let samples = errors.map(|error| {
            let address = || none().with("pci_bus_id", &error.pci_bus_id);
            let labels = gpu_at(&error.pci_bus_id).map_or_else(address, labels);
            (labels.with(label, error.code), error.count as f64)
        });
        text.ours(name, help, samples);
    }
    for (name, help, value) in SENSORS {
        let sample =
            |reading: &Reading| Some((labels(gpu_at(&reading.pci_bus_id)?), value(reading)?));
        text.ours(name, help, measured.readings.iter().filter_map(sample));
    }
}

fn render_rdma(scrape: &Scrape, node: &str, text: &mut Text) {
    let rdma = scrape.measured.rdma.as_ref().filter(|it| it.has_adapter);
    let on_node = || Labels::default().with("node", node);
    let ports = || {
        rdma.iter()
            .flat_map(|it| &it.ports)
            .map(|port| (on_node().with("port", &port.name), port))
    };
    text.ours(
        "infiniband_port_up",
        "1 while an InfiniBand port's link is up.",
        ports().map(|(labels, port)| (labels, port.is_up.into())),
    );
    text.ours(
        "infiniband_port_downs_total",
        "How often it has gone down.",
        ports().filter_map(|(labels, port)| Some((labels, port.downs? as f64))),
    );
    text.ours(
        "peermem_loaded",
        "1 while the module nvidia-peermem is loaded.",
        rdma.map(|it| (on_node(), it.peermem.is_some().into())),
    );
}

fn render_devices(scrape: &Scrape, node: &str, text: &mut Text) {
    let devices = || scrape.snapshot.devices.iter();
    let descriptions = devices().map(|device| {
        let labels = (labels(device).with("name", &device.name))
            .with_some("index", &device.index)
            .with_some("parent", &device.parent)
            .with_some("profile", &device.profile);
        (labels, 1.0)
    });
    text.ours(
        "device_info",
        "Describes a GPU or MIG device.",
        descriptions,
    );
    let states = devices().flat_map(|device| {
        [State::Healthy, State::Degraded, State::Unhealthy].map(|state| {
            (
                labels(device).with("state", state),
                f64::from(device.state == state),
            )
        })
    });
    text.ours(
        "device_health",
        "1 for the state that a GPU or MIG device is in.",
        states,
    );
    let faults = devices().filter_map(|device| {
        let action = serde_json::json!(device.action?);
        let labels = (placed(device, node).with("state", device.state))
            .with("reason", device.fault.as_ref()?)
            .with("action", action.as_str()?);
        Some((labels, 1.0))
    });
    text.ours(
        "device_fault",
        "The worst fault of a device that is not healthy.",
        faults,
    );
    let cordoned = devices().filter_map(|device| {
        let cordon = scrape.cordons.as_ref().ok()?.of(device, &scrape.snapshot);
        Some((placed(device, node), f64::from(cordon.is_some())))
    });
    text.ours("device_cordoned", "1 while a device is cordoned.", cordoned);
}

pub(super) fn render_services(statuses: &Statuses, node: &str, text: &mut Text) {
    let switched_on = statuses
        .iter()
        .filter(|(_, status)| status.state != ServiceState::Off);
    let samples = switched_on.map(|(name, status)| {
        let name = name
            .trim_start_matches("the ")
            .replace(' ', "-")
            .to_lowercase();
        let labels = Labels::default().with("node", node).with("service", name);
        (
            labels,
            f64::from(matches!(status.state, ServiceState::Ready(_))),
        )
    });
    text.ours(
        "service_up",
        "1 while a service that is switched on is serving.",
        samples,
    );
}

/// Only labels that never change, so that a device's series continue when it is lost.
fn labels(device: &Device) -> Labels {
    Labels::default()
        .with("uuid", &device.uuid)
        .with("pci_bus_id", &device.pci_bus_id)
}

/// With the names that people know the device by.
pub(super) fn placed(device: &Device, node: &str) -> Labels {
    labels(device)
        .with("node", node)
        .with_some("gpu", &device.index)
}
