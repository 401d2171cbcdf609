//! Works out what to offer, from the config, the devices and the host. All of this may block.

use std::sync::Arc;
use std::time::Duration;

use gpukit_health::cordons::Cordons;
use gpukit_health::{Device, Snapshot};
use gpukit_model::inventory::{Inventory, Node};
use gpukit_model::programs::OUR_RUNTIME;
use gpukit_model::{Problem, Result, memory};
use gpukit_node::extras;

use super::cdi::Specs;
use super::config_file::{Choice, LoadedConfig};
use super::hook::{Hook, Hooks, Maker};
use super::lost::resources_with_lost;
use super::node_config::NodeConfig;
use super::offer::{Common, Offer, Offers};
use super::options::PluginOptions;
use super::prerequisites::{check_driver_root, check_engine, check_runtime};
use super::shares::{check_memory_limits, withhold_for_daemons};
use super::sides::dra_devices;
use crate::claims::records;
use crate::cri::Engine;
use gpukit_config::plugin::{Config, ResourceName};

/// A file that is written in place is empty or partial for a moment, and may still parse. So a
/// changed file is read again after this long.
const WRITE_TIME: Duration = Duration::from_millis(200);

pub(super) struct Planner {
    options: Arc<PluginOptions>,
    last_good: Option<LoadedConfig>,
    last_good_is_stored: bool,
    last_read: Option<Config>,
    /// The node's files are another plugin's for now, so none is written.
    pub(super) stands_by: bool,
    hooks: Hooks,
    node_config: NodeConfig,
}

pub(super) struct OfferPlan {
    pub(super) offers: Result<Offers>,
    /// The config that is served, or else the newest that could be read.
    pub(super) config: Option<Config>,
    pub(super) warnings: Vec<String>,
}

impl Planner {
    pub(super) fn new(options: Arc<PluginOptions>) -> Self {
        Self {
            options,
            last_good: None,
            last_good_is_stored: false,
            last_read: None,
            stands_by: false,
            hooks: Hooks::default(),
            node_config: NodeConfig::default(),
        }
    }

    /// Falls back to the last good config if the newest cannot be served. `holders` is an error
    /// while it is not known which devices pods hold.
    pub(super) fn plan(
        &mut self,
        snapshot: &Snapshot,
        choice: &Choice,
        engine: Option<&Engine>,
        holders: Result<()>,
    ) -> OfferPlan {
        let newest = self.read_config(choice);
        let mut warnings = Vec::new();
        let served = newest.clone().and_then(|loaded| {
            if let Err(problem) = holders
                && self.changes_resources(&loaded.config, snapshot)
            {
                return Err(problem.within("the change waits"));
            }
            warnings.clone_from(&loaded.warnings);
            let offers = self.offers(loaded.config.clone(), snapshot, engine, &mut warnings)?;
            self.remember(loaded, &mut warnings);
            Ok(offers)
        });
        let offers = served.or_else(|problem| match self.last_good(&mut warnings) {
            Some(good) if !newest.is_ok_and(|newest| newest.config == good) => {
                warnings = vec![format!("keeping the last good config: {problem}")];
                self.offers(good, snapshot, engine, &mut warnings)
            }
            _ => Err(problem),
        });
        let last_good = self.last_good.as_ref().map(|good| &good.config);
        OfferPlan {
            offers,
            config: last_good.or(self.last_read.as_ref()).cloned(),
            warnings,
        }
    }

    fn read_config(&mut self, choice: &Choice) -> Result<LoadedConfig> {
        // The kubelet must see no change at the handover. A new config follows it like any other.
        if self.stands_by
            && let Ok(Some(leaders)) = self.options.config_file.last_good()
        {
            return Ok(leaders);
        }
        let mut loaded = self.options.config_file.load(choice)?;
        if (self.last_read.as_ref()).is_some_and(|last| *last != loaded.config) {
            std::thread::sleep(WRITE_TIME);
            loaded = self.options.config_file.load(choice)?;
            tracing::info!("the device plugin's config has changed");
        }
        self.last_read = Some(loaded.config.clone());
        Ok(loaded)
    }

    fn changes_resources(&self, config: &Config, snapshot: &Snapshot) -> bool {
        let (Some(good), Ok(inventory)) = (&self.last_good, &snapshot.inventory) else {
            return false;
        };
        let under = |config| resources_with_lost(inventory, snapshot, config, &mut Vec::new());
        matches!((under(&good.config), under(config)), (Ok(old), Ok(new)) if old != new)
    }

    fn remember(&mut self, loaded: LoadedConfig, warnings: &mut Vec<String>) {
        if self.last_good_is_stored && self.last_good.as_ref() == Some(&loaded) {
            return;
        }
        if self.stands_by || loaded.is_built_in {
            self.last_good = Some(loaded);
            return;
        }
        let stored = self.options.config_file.store_last_good(&loaded);
        self.last_good = Some(loaded);
        self.last_good_is_stored = stored.is_ok();
        if let Err(problem) = stored {
            warnings.push(format!("cannot store the last good config: {problem}"));
        }
    }

    fn last_good(&mut self, warnings: &mut Vec<String>) -> Option<Config> {
        if self.last_good.is_none() {
            match self.options.config_file.last_good() {
                Ok(stored) => self.last_good = stored,
                Err(problem) => {
                    warnings.push(format!("cannot load the last good config: {problem}"))
                }
            }
        }
        self.last_good.as_ref().map(|good| good.config.clone())
    }

    fn offers(
        &mut self,
        config: Config,
        snapshot: &Snapshot,
        engine: Option<&Engine>,
        warnings: &mut Vec<String>,
    ) -> Result<Offers> {
        let inventory = self.options.as_on_host(snapshot.inventory.clone()?);
        let mut resources = resources_with_lost(&inventory, snapshot, &config, warnings)?;
        if config.dra {
            if !self.options.has_dra_driver {
                let remedy = "remove it from this config, or use gpukit's chart";
                return Err(Problem::invalid(
                    "dra.enabled is only for `gpukit agent`",
                    remedy,
                ));
            }
            resources.insert(
                ResourceName::claims(),
                dra_devices(&inventory, &config, warnings),
            );
        } else if resources.is_empty() {
            let remedy = match inventory.gpus.iter().any(|gpu| gpu.mig_enabled) {
                true => {
                    "make MIG devices and set migStrategy to single or mixed, or turn MIG mode off"
                }
                false => "see `gpukit info` and `gpukit health`",
            };
            return Err(Problem::new("this node has no GPU to offer", remedy));
        }
        let host = self.options.host.clone();
        let host = host.as_ref();
        check_driver_root(host, &config, &inventory, warnings);
        check_runtime(host, &config, engine, &mut self.hooks, warnings);
        let imex = imex_channels(&config, &inventory, warnings)?;
        let mps_root = self.options.mps_root(&config);
        let mut common = Common {
            config,
            inventory,
            imex,
            other_cdi_devices: Vec::new(),
            claim_spec: None,
            mps_root,
        };
        let mut has_memory_hook = false;
        if common.config.uses_cdi() {
            check_engine(&common.config, engine, warnings)?;
        }
        if common.config.dra
            && let Some(engine) = engine
        {
            (engine.check_cdi(false))
                .map_err(|problem| problem.within("claims cannot be served"))?;
        }
        // Claims that were prepared earlier need their spec also when DRA is off.
        let has_claims =
            common.config.dra || (self.options.has_dra_driver && records::directory().exists());
        if common.config.uses_cdi() || has_claims {
            let hook = self.hook(&common)?;
            let mut options = self.node_config.options(self.options.cdi, host, warnings);
            // Of NVIDIA's hooks, the older ones fail on this subcommand and the newer do nothing.
            options.steps.memory_limits &= hook.maker == Maker::Gpukit;
            has_memory_hook = options.steps.memory_limits && common.config.uses_cdi();
            let specs = Specs::new(&common, &hook, options)?;
            if self.stands_by {
                Specs::check_writable()?;
            } else if common.config.uses_cdi() {
                specs.write()?;
            }
            common.claim_spec = has_claims.then(|| Arc::new(specs.for_claims()));
            common.other_cdi_devices = specs.other_devices();
        }
        let cordoned = cordoned(snapshot, warnings);
        let common = Arc::new(common);
        let is_out = |uuid: &String| !snapshot.is_usable(uuid) || cordoned.contains(&uuid);
        let is_unusable = |uuid: &String| match common.inventory.driver.platform.joint_id() {
            Some(_) => common.inventory.gpus.iter().any(|gpu| is_out(&gpu.uuid)),
            None => is_out(uuid),
        };
        let offers = resources.into_iter().map(|(name, devices)| {
            let uuids = devices.iter().map(|device| device.uuid.clone());
            let unusable = uuids.filter(is_unusable).collect();
            let offer = Offer {
                suspended: check_memory_limits(&common, &devices, has_memory_hook, host).err(),
                common: common.clone(),
                devices,
                unusable,
            };
            (name, offer)
        });
        let mut offers = offers.collect();
        withhold_for_daemons(&mut offers, warnings);
        Ok(offers)
    }

    fn hook(&mut self, common: &Common) -> Result<Hook> {
        let (own, host) = (
            self.options.install_hook.as_deref(),
            self.options.host.as_ref(),
        );
        match (own, host) {
            (Some(path), Some(host)) if self.stands_by => {
                self.hooks.rehearse(path, host)?;
                let (path, maker) = (path.to_owned(), Maker::Gpukit);
                return Ok(Hook { path, maker });
            }
            (Some(path), Some(host)) => {
                self.hooks.place(OUR_RUNTIME, path, host)?;
                // The hook has this one set memory limits, since it cannot load NVML itself.
                if memory::check_driver(&common.inventory.driver.version).is_ok() {
                    self.hooks
                        .place("gpukit", &path.with_file_name("gpukit"), host)?;
                }
            }
            _ => {}
        }
        self.hooks
            .find(own.or(common.config.hook_path.as_deref()), host)
    }
}

/// The UUIDs of the cordoned devices. While the cordons cannot be read, any device may be one.
fn cordoned<'a>(snapshot: &'a Snapshot, warnings: &mut Vec<String>) -> Vec<&'a String> {
    let cordons = Cordons::read();
    if let Err(problem) = &cordons {
        warnings.push(format!("every device is withheld: {problem}"));
    }
    let is_cordoned = |device: &&Device| {
        let Ok(cordons) = &cordons else { return true };
        let (name, cordon) = (device.index.as_ref(), cordons.of(device, snapshot));
        let name = name.unwrap_or(&device.uuid);
        warnings.extend(cordon.map(|cordon| format!("device {name} {}", cordon.describe())));
        cordon.is_some()
    };
    let devices = snapshot.devices.iter().filter(is_cordoned);
    devices.map(|device| &device.uuid).collect()
}

fn imex_channels(
    config: &Config,
    inventory: &Inventory,
    warnings: &mut Vec<String>,
) -> Result<Vec<Node>> {
    let mut nodes = Vec::new();
    let dev_root = &inventory.driver.roots.dev_root;
    for channel in &config.imex_channels {
        match extras::imex_channel(dev_root, &channel.to_string(), false) {
            Ok(node) => nodes.push(node),
            Err(problem) if config.imex_required => {
                return Err(problem.within("imex.required is set"));
            }
            Err(problem) => warnings.push(format!("leaving out an IMEX channel: {problem}")),
        }
    }
    Ok(nodes)
}
