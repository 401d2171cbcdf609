//! `gpukit info`.

use gpukit_config::location::Location;
use gpukit_discover::roots::{Attempt, Origin};
use gpukit_discover::{Report, Search, discover};
use gpukit_model::Result;
use gpukit_model::inventory::{Gpu, Inventory};
use gpukit_model::platform::Platform;
use serde_json::{Value, json};

use crate::driver::{self, RootArgs};
use crate::output::{self, table};

#[derive(clap::Args)]
pub(super) struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    roots: RootArgs,
}

pub(super) fn run(args: &Args) -> Result<()> {
    let Report { attempts, reply } =
        discover(&Search::new(args.roots.settings(Location::find(None))?));
    let found = driver::inventory_of(reply);
    // The roots that were tried matter most when none of them won.
    if args.json {
        output::print(format_args!("{:#}\n", as_json(&attempts, &found)))?;
    } else {
        output::print(as_text(&attempts, found.as_ref().ok()))?;
    }
    found.map(drop)
}

fn as_text(attempts: &[Attempt], inventory: Option<&Inventory>) -> String {
    let roots = attempts.iter().map(|attempt| {
        let origin = match attempt.origin {
            Origin::Configured => "configured",
            Origin::Host => "the host",
            Origin::DriverReady => "driver-ready",
            Origin::Operator => "GPU Operator",
        };
        let outcome = match attempt.verdict.is_chosen() {
            true => "chosen",
            false => "skipped",
        };
        [
            attempt.root.display().to_string(),
            origin.to_owned(),
            format!("{outcome}: it {}", attempt.verdict),
        ]
    });
    let roots = table(["ROOT TRIED", "FROM", "RESULT"], roots);
    let Some(inventory) = inventory else {
        return roots;
    };
    let driver = &inventory.driver;
    let cuda = driver
        .cuda_version
        .as_ref()
        .map(|cuda| format!(" (CUDA {cuda})"))
        .unwrap_or_default();
    let (root, dev_root) = (driver.roots.root.display(), driver.roots.dev_root.display());
    let platform = match driver.platform {
        Platform::Linux => String::new(),
        other => format!("Platform  {other}, where a container gets every GPU or none\n"),
    };
    let contents = match driver.platform {
        Platform::Wsl2 => "from Windows".to_owned(),
        _ => format!("{} files", driver.files.len()),
    };
    format!(
        "{platform}Driver    {}{cuda}, {contents}\nRoot      {root}\nDev root  {dev_root}\n\n{roots}\n{}",
        driver.version,
        gpu_table(inventory)
    )
}

fn gpu_table(inventory: &Inventory) -> String {
    let text = |number: Option<u64>| number.map_or("-".to_owned(), |number| number.to_string());
    let mut rows = Vec::new();
    for device in inventory.devices() {
        let gpu = device.gpu;
        let (name, memory) = match device.mig {
            Some(mig) => (format!("  MIG {}", mig.profile), None),
            None if gpu.mig_enabled => (format!("{} (MIG)", gpu.name), gpu.memory_mib),
            None => (gpu.name.clone(), gpu.memory_mib),
        };
        let (minor, bus, numa) = (
            text(own_minor(inventory, gpu).map(u64::from)),
            gpu.pci_bus_id.clone(),
            gpu.numa_node.map(u64::from),
        );
        let row = [
            device.index(),
            name,
            device.uuid().to_owned(),
            minor,
            bus,
            text(numa),
            text(memory),
        ];
        rows.push((gpu.index, row));
    }
    for lost in &inventory.lost_gpus {
        let mut row: [String; 7] = Default::default();
        (row[0], row[1], row[2]) = (
            lost.index.to_string(),
            if lost.forbidden { "FORBIDDEN" } else { "LOST" }.to_owned(),
            lost.reason.clone(),
        );
        rows.push((lost.index, row));
    }
    rows.sort_by_key(|(index, _)| *index);
    let header = ["GPU", "NAME", "UUID", "MINOR", "PCI BUS", "NUMA", "MIB"];
    table(header, rows.into_iter().map(|(_, row)| row))
}

/// These fields are promised to scripts, so they are spelt out here and not taken from our types.
fn as_json(attempts: &[Attempt], found: &Result<Inventory>) -> Value {
    let roots = attempts.iter().map(|Attempt { root, origin, verdict }| {
        let chosen = verdict.is_chosen();
        json!({"root": root.to_string_lossy(), "origin": origin, "chosen": chosen, "reason": verdict.to_string()})
    });
    let inventory = found.as_ref().ok();
    let driver = inventory.map(|Inventory { driver, .. }| {
        json!({
            "platform": driver.platform,
            "version": driver.version,
            "cuda_version": driver.cuda_version,
            "root": driver.roots.root.to_string_lossy(),
            "dev_root": driver.roots.dev_root.to_string_lossy(),
            "root_on_host": driver.roots.root_on_host.to_string_lossy(),
            "dev_root_on_host": driver.roots.dev_root_on_host.to_string_lossy(),
        })
    });
    let lost = inventory.iter().flat_map(|inventory| &inventory.lost_gpus);
    json!({
        "driver": driver,
        "roots_tried": roots.collect::<Value>(),
        "gpus": inventory.iter().flat_map(|all| all.gpus.iter().map(|gpu| gpu_json(all, gpu))).collect::<Value>(),
        "lost_gpus": lost.map(|gpu| json!(gpu)).collect::<Value>(),
        "error": found.as_ref().err().map(|error| json!({"kind": error.kind, "cause": error.cause, "remedy": error.remedy})),
    })
}

fn own_minor(inventory: &Inventory, gpu: &Gpu) -> Option<u32> {
    (inventory.driver.platform.is_ordinary()).then_some(gpu.minor)
}

fn gpu_json(inventory: &Inventory, gpu: &Gpu) -> Value {
    let mig_devices = gpu.mig_devices.iter().map(|mig| {
        json!({
            "index": mig.index,
            "uuid": mig.uuid,
            "profile": mig.profile,
            "gpu_instance": mig.gpu_instance,
            "compute_instance": mig.compute_instance,
        })
    });
    json!({
        "index": gpu.index,
        "uuid": gpu.uuid,
        "minor": own_minor(inventory, gpu),
        "pci_bus_id": gpu.pci_bus_id,
        "name": gpu.name,
        "brand": gpu.brand,
        "compute_capability": gpu.compute_capability,
        "memory_mib": gpu.memory_mib,
        "numa_node": gpu.numa_node,
        "peers": gpu.peers,
        "mig_enabled": gpu.mig_enabled,
        "mig_devices": mig_devices.collect::<Value>(),
    })
}
