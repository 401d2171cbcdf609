//! Carries config.toml to the health monitor, and the inventory to the node's CDI spec.

use std::path::Path;

use gpukit_discover::cdi::{self, Generator};
use gpukit_health::Monitor;
use gpukit_linux::file::{self, MIB};
use gpukit_model::cdi::{NODE_SPEC, Spec};
use gpukit_model::inventory::Inventory;
use gpukit_model::{Problem, Result, without_bom};
use gpukit_node::config::Location;
use gpukit_node::specs::Format;

use crate::output;

/// Where a site tells the refresh unit what the spec is to hold.
const REFRESH_SETTINGS: &str = "/etc/nvidia-container-toolkit/nvidia-cdi-refresh.env";

pub(super) struct Upkeep {
    keeps_spec: bool,
    /// As last written.
    spec: Option<Spec>,
    /// As last logged.
    problem: Option<Problem>,
}

impl Upkeep {
    pub(super) fn new(keeps_spec: bool) -> Self {
        Self {
            keeps_spec,
            spec: None,
            problem: None,
        }
    }

    pub(super) fn run(mut self, monitor: &Monitor, inventory: Option<&Inventory>) -> Self {
        let loaded = Location::find(None).load();
        let outcome = loaded.intact().and_then(|config| {
            monitor.follow(config.driver.clone());
            let inventory =
                inventory.filter(|inventory| self.keeps_spec && spec_is_ours(inventory));
            inventory.map_or(Ok(()), |inventory| self.write_spec(inventory))
        });
        let problem = outcome.err();
        problem
            .iter()
            .filter(|_| problem != self.problem)
            .for_each(output::warn);
        Self { problem, ..self }
    }

    /// The spec also names the driver's sockets, which come and go while the inventory stays.
    fn write_spec(&mut self, inventory: &Inventory) -> Result<()> {
        let spec = Generator::new(cdi::default_hook()).gpus(inventory)?;
        let path = Path::new(NODE_SPEC);
        if (self.spec.as_ref() != Some(&spec) || !path.exists())
            && cdi::write(path, &spec, Format::Yaml)?
        {
            output::note(format_args!("wrote {NODE_SPEC}"));
        }
        self.spec = Some(spec);
        Ok(())
    }
}

/// In a container we do not know the hook's path on the host. And a site that has narrowed the
/// refresh unit's spec must not get the full one back.
fn spec_is_ours(inventory: &Inventory) -> bool {
    let roots = &inventory.driver.roots;
    let settings = file::read_text(REFRESH_SETTINGS, MIB).unwrap_or_default();
    let is_comment = |line: &str| without_bom(line).trim_start().starts_with(['#', ';']);
    *roots == roots.clone().as_seen_here()
        && !settings
            .lines()
            .any(|line| line.contains("NVIDIA_CTK_") && !is_comment(line))
}
