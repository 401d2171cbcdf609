//! Carries config.toml to the health monitor, and the inventory to the node's CDI spec.

use std::path::Path;

use gpukit_cdi::specs::Format;
use gpukit_config::Config;
use gpukit_config::location::Location;
use gpukit_discover::cdi::refresh::{Outcome, Refresh};
use gpukit_discover::cdi::{Origin, Owner, Recipe, service_settings};
use gpukit_health::Monitor;
use gpukit_model::Result;
use gpukit_model::cdi::NODE_SPEC;
use gpukit_model::inventory::Inventory;

use crate::{cdi, output};

pub(super) struct Upkeep {
    keeps_spec: bool,
    /// As last logged.
    outcomes: Result<Vec<Outcome>>,
}

impl Upkeep {
    pub(super) fn new(keeps_spec: bool) -> Self {
        Self {
            keeps_spec,
            outcomes: Ok(Vec::new()),
        }
    }

    pub(super) fn run(self, monitor: &Monitor, inventory: Option<&Inventory>) -> Self {
        let loaded = Location::find(None).load();
        let outcomes = loaded.intact().and_then(|config| {
            monitor.follow(config.driver.clone());
            let inventory = inventory.filter(|_| self.keeps_spec);
            inventory.map_or(Ok(Vec::new()), |inventory| refresh_spec(inventory, config))
        });
        match &outcomes {
            Err(problem) if outcomes != self.outcomes => output::warn(problem),
            Err(_) => {}
            Ok(outcomes) => {
                let is_news = |outcome: &&Outcome| match outcome {
                    Outcome::Wrote(_) => true,
                    Outcome::Unchanged(_) => false,
                    _ => !self.outcomes.iter().flatten().any(|old| old == *outcome),
                };
                outcomes.iter().filter(is_news).for_each(cdi::report);
            }
        }
        Self { outcomes, ..self }
    }
}

/// The spec also names the driver's sockets, which come and go while the inventory stays.
fn refresh_spec(inventory: &Inventory, config: &Config) -> Result<Vec<Outcome>> {
    // In a container we do not know the hook's path on the host.
    let roots = &inventory.driver.roots;
    if *roots != roots.clone().as_seen_here() || service_settings::exist()? {
        return Ok(Vec::new());
    }
    let refresh = Refresh {
        path: Path::new(NODE_SPEC),
        format: Format::Yaml,
        wanted: Origin::new(Recipe::default(), Owner::Gpukit),
        is_service: false,
        inventory,
        config,
    };
    refresh.run()
}
