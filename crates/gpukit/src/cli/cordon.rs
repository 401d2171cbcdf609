//! `gpukit cordon` and `gpukit uncordon`.

use gpukit_config::location::Location;
use gpukit_health::{HealthConfig, Snapshot, cordons};
use gpukit_model::Result;

use crate::output;

#[derive(clap::Args)]
pub(super) struct CordonArgs {
    /// An index, a UUID, a PCI address, or all
    #[arg(required = true, value_name = "DEVICE", value_delimiter = ',')]
    devices: Vec<String>,
    /// What to tell those who ask for it
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

#[derive(clap::Args)]
pub(super) struct UncordonArgs {
    /// An index, a UUID, a PCI address, or all
    #[arg(required = true, value_name = "DEVICE", value_delimiter = ',')]
    devices: Vec<String>,
}

/// A damaged config must not keep an administrator from taking a GPU out of use, or back.
fn devices() -> Snapshot {
    let config = HealthConfig::new(Location::find(None).load().config.driver);
    gpukit_health::measure(&config, config.driver.timeout).snapshot
}

pub(super) fn cordon(args: &CordonArgs) -> Result<()> {
    let snapshot = devices();
    for device in cordons::cordon(&snapshot, &args.devices, args.reason.as_deref())? {
        let index = device.index.as_ref().unwrap_or(&device.pci_bus_id);
        output::print(format_args!("GPU {index} ({}) is cordoned.\n", device.uuid))?;
    }
    if snapshot.inventory.is_ok_and(|it| !it.can_confine()) {
        output::print("No new container gets any GPU now, since here it would reach them all.\n")?;
    }
    output::print(
        "Any running work goes on, and `gpukit ps` shows it. A container that restarts counts as new.\n",
    )
}

pub(super) fn uncordon(args: &UncordonArgs) -> Result<()> {
    let ended = cordons::uncordon(&devices(), &args.devices)?;
    for cordon in &ended {
        let part = cordon.instance.map(|id| format!("GPU instance {id} of "));
        let (part, gpu) = (part.unwrap_or_default(), cordon.gpu());
        output::print(format_args!("{part}{gpu} is no longer cordoned.\n"))?;
    }
    match ended.is_empty() {
        true => output::print("There was no cordon to end.\n"),
        false => Ok(()),
    }
}
