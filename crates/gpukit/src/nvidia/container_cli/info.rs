//! `nvidia-container-cli info`. Programs parse it, so labels, order and spacing are fixed.

use gpukit_grant::cache;
use gpukit_model::inventory::Gpu;
use gpukit_model::inventory::nvmls_bus_id;
use gpukit_model::{Result, Version};

use super::Global;
use crate::{driver, output};

const DRIVER_LABELS: [&str; 2] = ["NVRM version", "CUDA version"];
const GPU_LABELS: [&str; 7] = [
    "Device Index",
    "Device Minor",
    "Model",
    "Brand",
    "GPU UUID",
    "Bus Location",
    "Architecture",
];

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub(super) struct Command {
    /// Print comma-separated values
    #[arg(long)]
    csv: bool,
}

impl Command {
    pub(super) fn run(self, global: &Global) -> Result<()> {
        let inventory = driver::inventory_of(cache::load(&global.settings))?;
        for gpu in &inventory.lost_gpus {
            tracing::warn!("{}", gpu.warning());
        }
        let driver = &inventory.driver;
        let driver = [
            driver.version.to_string(),
            text(driver.cuda_version.as_ref()),
        ];
        let gpus = inventory.gpus.iter().map(facts);
        let blocks: Vec<String> = if self.csv {
            let rows: String = gpus.map(|gpu| gpu.join(",") + "\n").collect();
            vec![
                format!("{}\n{}\n", DRIVER_LABELS.join(","), driver.join(",")),
                format!("{}\n{rows}", GPU_LABELS.join(",")),
            ]
        } else {
            let gpus = gpus.map(|gpu| labelled(GPU_LABELS, gpu));
            std::iter::once(labelled(DRIVER_LABELS, driver))
                .chain(gpus)
                .collect()
        };
        output::print(blocks.join("\n"))
    }
}

fn facts(gpu: &Gpu) -> [String; 7] {
    [
        gpu.index.to_string(),
        gpu.minor.to_string(),
        gpu.name.clone(),
        gpu.brand.clone(),
        gpu.uuid.clone(),
        nvmls_bus_id(&gpu.pci_bus_id),
        text(gpu.compute_capability.as_ref()),
    ]
}

fn text(version: Option<&Version>) -> String {
    version.map(Version::to_string).unwrap_or_default()
}

fn labelled<const N: usize>(labels: [&str; N], values: [String; N]) -> String {
    let line = |(label, value)| format!("{:15} {value}\n", format!("{label}:"));
    labels.into_iter().zip(values).map(line).collect()
}
