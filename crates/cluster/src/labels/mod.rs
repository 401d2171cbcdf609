//! The labels of NVIDIA's gpu-feature-discovery.

mod machine;
mod resources;
mod value;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use gpukit_config::plugin::Config;
use gpukit_health::{Reading, Snapshot};
use gpukit_model::inventory::{Driver, Inventory};
use gpukit_node::{kernel, platform};

use self::machine::Machine;

pub type Labels = BTreeMap<String, String>;

pub const TIMESTAMP: &str = "nvidia.com/gfd.timestamp";
pub const MACHINE_TYPE_FILE: &str = "/sys/class/dmi/id/product_name";
/// The labels that describe the driver's libraries start with this.
const DRIVER_PREFIX: &str = "nvidia.com/cuda.";
/// Labels outlast a failure of the driver this long, so that one bad probe does not move pods.
const GRACE: Duration = Duration::from_secs(5);

pub struct Labeller {
    machine_type_file: PathBuf,
    /// Reading it wakes the GPUs, so it is read again only when the inventory has changed.
    machine: Option<(Inventory, Machine)>,
    /// As of the last probe that had readings.
    clique: Option<String>,
    failing_since: Option<Instant>,
}

impl Labeller {
    pub fn new(machine_type_file: PathBuf) -> Self {
        Self {
            machine_type_file,
            machine: None,
            clique: None,
            failing_since: None,
        }
    }

    /// What stays of the `written` labels while there is no inventory.
    ///
    /// With the kernel module loaded, pods may be at work on the GPUs, and a kubelet that restarts
    /// ends those whose node selector no longer matches. So the hardware's labels stay. WSL2 and
    /// Jetson need no such module, so there they always do.
    pub fn without_driver(&mut self, mut written: Labels, is_paused: bool) -> Labels {
        if self
            .failing_since
            .get_or_insert_with(Instant::now)
            .elapsed()
            > GRACE
        {
            let is_removed = !is_paused
                && matches!(kernel::module_version(), Ok(None))
                && matches!(platform::is_wsl2_or_tegra(), Ok(false));
            written.retain(|name, _| !is_removed && !name.starts_with(DRIVER_PREFIX));
        }
        written
    }

    /// All but the timestamp. `None` while there is no inventory. This may block.
    pub fn labels(
        &mut self,
        snapshot: &Snapshot,
        readings: &[Reading],
        config: &Config,
        warnings: &mut Vec<String>,
    ) -> Option<Labels> {
        let inventory = snapshot.inventory.as_ref().ok()?;
        self.failing_since = None;
        let gpus = Vec::from_iter(inventory.gpus.iter().filter(|gpu| !gpu.is_dgx_display()));
        self.machine.take_if(|(known, _)| known != inventory);
        let read = || {
            (
                inventory.clone(),
                Machine::read(&self.machine_type_file, &gpus),
            )
        };
        let (_, machine) = self.machine.get_or_insert_with(read);
        if !readings.is_empty() {
            let mut cliques =
                BTreeSet::from_iter(readings.iter().filter_map(|it| it.clique.clone()));
            self.clique = cliques.pop_first().filter(|_| cliques.is_empty());
        }

        let mut labels = Builder::default();
        machine.add_vgpu(&mut labels);
        if !gpus.is_empty() {
            machine.add_hardware(&mut labels);
            add_driver(&inventory.driver, &mut labels);
            labels.set("mig.capable", gpus.iter().any(|gpu| gpu.mig_capable));
            labels.set("mps.capable", !config.mps.shares.is_empty());
            self.clique
                .iter()
                .for_each(|clique| labels.set("gpu.clique", clique));
            resources::add(&gpus, snapshot, config, &mut labels, warnings);
        }
        Some(labels.0)
    }
}

#[derive(Default)]
struct Builder(Labels);

impl Builder {
    /// One invalid label would make the API server refuse them all.
    fn set(&mut self, name: &str, text: impl ToString) {
        if value::valid(name) == name {
            (self.0).insert(
                format!("nvidia.com/{name}"),
                value::valid(&text.to_string()),
            );
        }
    }
}

fn add_driver(driver: &Driver, labels: &mut Builder) {
    let version = driver.version.as_str();
    let mut parts = version.split('.');
    labels.set("cuda.driver-version.full", version);
    for (name, older_name) in [("major", "major"), ("minor", "minor"), ("revision", "rev")] {
        let part = parts.next().unwrap_or_default();
        labels.set(&format!("cuda.driver-version.{name}"), part);
        labels.set(&format!("cuda.driver.{older_name}"), part);
    }
    if let Some(cuda) = &driver.cuda_version {
        labels.set("cuda.runtime-version.full", cuda.as_str());
        for (name, part) in [("major", cuda.major()), ("minor", cuda.minor())] {
            labels.set(&format!("cuda.runtime-version.{name}"), part);
            labels.set(&format!("cuda.runtime.{name}"), part);
        }
    }
}
