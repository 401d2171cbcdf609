//! `/metrics` and `/healthz`, the routes that may also be served on TCP.
//!
//! The metrics come from the latest probe, so a scrape wakes no GPU.

use std::sync::Arc;

use axum::Router;
use axum::http::header;
use axum::routing::get;
use gpukit_health::{Device, Measurements, Monitor, Reading, Snapshot, State};

const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

type Labels = Vec<(&'static str, String)>;
type Sensor = (&'static str, &'static str, fn(&Reading) -> Option<f64>);

const SENSORS: [Sensor; 9] = [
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
];

pub(crate) fn routes(monitor: Arc<Monitor>) -> Router {
    let metrics = async move || {
        let text = render(&monitor.snapshot(), &monitor.measurements());
        ([(header::CONTENT_TYPE, CONTENT_TYPE)], text)
    };
    Router::new()
        // It ignores the GPUs, or a liveness probe would restart the agent for each fault.
        .route("/healthz", get(async || "ok\n"))
        .route("/metrics", get(metrics))
}

fn render(snapshot: &Snapshot, measured: &Measurements) -> String {
    let driver = snapshot.inventory.as_ref().ok().map(|found| &found.driver);
    let gpu_at = |address: &str| (snapshot.devices.iter()).find(|gpu| gpu.pci_bus_id == address);
    let states = snapshot.devices.iter().flat_map(|device| {
        [State::Healthy, State::Degraded, State::Unhealthy].map(|state| {
            let labels = with(labels(device), "state", state);
            (labels, f64::from(device.state == state))
        })
    });
    let descriptions = snapshot.devices.iter().map(|device| {
        let mut labels = with(labels(device), "name", &device.name);
        for (name, value) in [
            ("index", &device.index),
            ("parent", &device.parent),
            ("profile", &device.profile),
        ] {
            labels.extend(value.clone().map(|value| (name, value)));
        }
        (labels, 1.0)
    });
    let errors = |of_switches, label| {
        let errors = measured
            .errors
            .iter()
            .filter(move |error| error.is_sxid == of_switches);
        errors.map(move |error| {
            let address = || vec![("pci_bus_id", error.pci_bus_id.clone())];
            let labels = gpu_at(&error.pci_bus_id).map_or_else(address, labels);
            (with(labels, label, error.code), error.count as f64)
        })
    };
    let mut text = [
        family(
            "driver_up",
            "1 if a driver is found and its GPUs are listed.",
            [(vec![], f64::from(driver.is_some()))],
        ),
        family(
            "driver_info",
            "The driver's version.",
            driver.map(|driver| (with(vec![], "version", &driver.version), 1.0)),
        ),
        family(
            "last_probe_timestamp_seconds",
            "When NVML last answered a probe.",
            measured
                .probed
                .map(|time| (vec![], time.unix_seconds() as f64)),
        ),
        family(
            "health_warnings",
            "Things that cannot be watched or stored.",
            [(vec![], snapshot.warnings.len() as f64)],
        ),
        family(
            "device_info",
            "Describes a GPU or MIG device.",
            descriptions,
        ),
        family(
            "device_health",
            "1 for the state that a GPU or MIG device is in.",
            states,
        ),
        family(
            "xid_errors_total",
            "XIDs since the boot.",
            errors(false, "xid"),
        ),
        family(
            "sxid_errors_total",
            "SXIDs of NVSwitches since the boot.",
            errors(true, "sxid"),
        ),
    ]
    .concat();
    for (name, help, value) in SENSORS {
        let sample =
            |reading: &Reading| Some((labels(gpu_at(&reading.pci_bus_id)?), value(reading)?));
        text += &family(name, help, measured.readings.iter().filter_map(sample));
    }
    text
}

/// Only labels that never change, so that a device's series continue when it is lost.
fn labels(device: &Device) -> Labels {
    vec![
        ("uuid", device.uuid.clone()),
        ("pci_bus_id", device.pci_bus_id.clone()),
    ]
}

fn with(mut labels: Labels, name: &'static str, value: impl ToString) -> Labels {
    labels.push((name, value.to_string()));
    labels
}

fn family(name: &str, help: &str, samples: impl IntoIterator<Item = (Labels, f64)>) -> String {
    let kind = if name.ends_with("_total") {
        "counter"
    } else {
        "gauge"
    };
    let mut text = format!("# HELP gpukit_{name} {help}\n# TYPE gpukit_{name} {kind}\n");
    for (labels, value) in samples {
        let escape = |value: &str| {
            value
                .replace('\\', r"\\")
                .replace('"', "\\\"")
                .replace('\n', r"\n")
        };
        let labels: Vec<_> = labels
            .iter()
            .map(|(name, value)| format!("{name}=\"{}\"", escape(value)))
            .collect();
        text += &match labels.join(",").as_str() {
            "" => format!("gpukit_{name} {value}\n"),
            labels => format!("gpukit_{name}{{{labels}}} {value}\n"),
        };
    }
    text
}
