//! Works out what to offer, from the config, the devices and the host. All of this may block.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use gpukit_health::Snapshot;
use gpukit_model::inventory::{Inventory, Node};
use gpukit_model::{Problem, Result};
use gpukit_node::extras;

use super::Options;
use super::cdi;
use super::hook::Hooks;
use super::offer::{Offer, Terms};
use super::prerequisites::{check_driver_root, check_engine, check_runtime};
use crate::config::{Config, ResourceName};
use crate::engine::Engine;
use crate::resources::resources;

/// A file that is written in place is empty or partial for a moment, and may be valid even so.
const WRITE_TIME: Duration = Duration::from_millis(200);

pub(super) type Offers = BTreeMap<ResourceName, Offer>;

pub(super) struct Surveyor {
    options: Arc<Options>,
    last_good: Option<Config>,
    last_read: Option<Config>,
    hooks: Hooks,
}

pub(super) struct Survey {
    pub(super) offers: Result<Offers>,
    pub(super) warnings: Vec<String>,
}

impl Surveyor {
    pub(super) fn new(options: Arc<Options>) -> Self {
        Self {
            options,
            last_good: None,
            last_read: None,
            hooks: Hooks::default(),
        }
    }

    pub(super) fn survey(&mut self, snapshot: &Snapshot, engine: Option<&Engine>) -> Survey {
        let mut warnings = Vec::new();
        let newest = self.read_config(&mut warnings);
        let mut offers = newest
            .clone()
            .and_then(|config| self.offers(config, snapshot, engine, &mut warnings));
        match (&offers, self.last_good.clone()) {
            (Ok(_), _) => self.last_good = newest.ok(),
            (Err(problem), Some(good)) if newest.as_ref() != Ok(&good) => {
                warnings = vec![format!("keeping the last good config: {problem}")];
                offers = self.offers(good, snapshot, engine, &mut warnings);
            }
            (Err(_), _) => {}
        }
        Survey { offers, warnings }
    }

    fn read_config(&mut self, warnings: &mut Vec<String>) -> Result<Config> {
        let (mut config, mut remarks) = self.options.source.load()?;
        if self.last_read.as_ref().is_some_and(|last| *last != config) {
            std::thread::sleep(WRITE_TIME);
            (config, remarks) = self.options.source.load()?;
            (self.options.log.note)(&"the device plugin's config has changed");
        }
        warnings.append(&mut remarks);
        Ok(self.last_read.insert(config).clone())
    }

    fn offers(
        &mut self,
        config: Config,
        snapshot: &Snapshot,
        engine: Option<&Engine>,
        warnings: &mut Vec<String>,
    ) -> Result<Offers> {
        let inventory = self.options.as_on_host(snapshot.inventory.clone()?);
        let resources = resources(&inventory, &config, warnings)?;
        if resources.is_empty() {
            return Err(Problem::new(
                "this node has no GPU to offer",
                "see `gpukit info` and `gpukit health`",
            ));
        }
        let host = self.options.host.as_ref();
        check_driver_root(host, &config, &inventory, warnings);
        check_runtime(host, &config, engine, warnings);
        let imex = imex_channels(&config, &inventory, warnings)?;
        let mut terms = Terms {
            config,
            inventory,
            imex,
            other_cdi_devices: Vec::new(),
        };
        if terms.config.uses_cdi() {
            check_engine(&terms.config, engine, warnings)?;
            let own_hook = self.options.install_hook.as_deref();
            if let (Some(path), Some(host)) = (own_hook, host) {
                self.hooks.place(path, host)?;
            }
            let hook = self
                .hooks
                .find(own_hook.or(terms.config.hook_path.as_deref()), host)?;
            terms.other_cdi_devices = cdi::write_specs(&terms, hook, self.options.cdi)?;
        }
        let terms = Arc::new(terms);
        let offers = resources.into_iter().map(|(name, devices)| {
            let uuids = devices.iter().map(|device| device.uuid.clone());
            let unusable = uuids.filter(|uuid| !snapshot.is_usable(uuid)).collect();
            (
                name,
                Offer {
                    terms: terms.clone(),
                    devices,
                    unusable,
                    suspended: None,
                },
            )
        });
        Ok(offers.collect())
    }
}

fn imex_channels(
    config: &Config,
    inventory: &Inventory,
    warnings: &mut Vec<String>,
) -> Result<Vec<Node>> {
    let mut nodes = Vec::new();
    for channel in &config.imex_channels {
        match extras::imex_channel(
            &inventory.driver.roots.dev_root,
            &channel.to_string(),
            false,
        ) {
            Ok(node) => nodes.push(node),
            Err(problem) if config.imex_required => {
                return Err(problem.within("imex.required is set"));
            }
            Err(problem) => warnings.push(format!("leaving out an IMEX channel: {problem}")),
        }
    }
    Ok(nodes)
}
