//! Serves a request from the live inventory.

use gpukit_config::{Config, options};
use gpukit_model::capability::Capabilities;
use gpukit_model::inventory::{DriverSettings, Inventory};
use gpukit_model::plan::{Plan, PlanOptions};
use gpukit_model::platform::Platform;
use gpukit_model::request::{Container, Extra, simplify};
use gpukit_model::select::Device;
use gpukit_model::{Problem, Result, requirement};
use gpukit_node::extras;

use crate::cache;
use crate::out_of_use::{self, Exemption};
use crate::outcome::{Failure, Warnings};

/// A request, whether it came from a container's config or from a command line.
#[derive(Debug, Clone, Default)]
pub struct Request {
    pub devices: Vec<String>,
    /// `devices` were expanded from a spec's `all`, and not named by the user.
    pub stands_for_all: bool,
    pub options: PlanOptions,
    pub requirements: Vec<String>,
    /// An unmet requirement refuses the container, and `all` includes GPUs that cannot run a
    /// workload, as NVIDIA's legacy tools have it.
    pub legacy: bool,
    pub imex_channels: Vec<String>,
    pub create_imex_channels: bool,
    pub extras: Vec<Extra>,
    pub mig_config: bool,
    pub mig_monitor: bool,
    pub exemption: Exemption,
    pub every_csv_file: bool,
}

impl Request {
    pub fn new(
        devices: Vec<String>,
        container: &Container,
        config: &Config,
        legacy: bool,
    ) -> Result<Self, Failure> {
        let mut request = Self {
            devices: simplify(devices),
            options: options::from_config(config, legacy).map_err(Failure::node)?,
            requirements: if config.disable_require {
                Vec::new()
            } else {
                container.requirements()
            },
            legacy,
            imex_channels: container.imex_channels(&config.requests),
            create_imex_channels: legacy && config.create_imex_channels,
            extras: container.extras(),
            exemption: Exemption::of(container),
            every_csv_file: container.wants_every_csv_file(),
            ..Self::default()
        };
        if legacy {
            request
                .read_legacy_variables(container, config)
                .map_err(Failure::Request)?;
        }
        Ok(request)
    }

    fn read_legacy_variables(&mut self, container: &Container, config: &Config) -> Result<()> {
        self.options.capabilities = Capabilities::requested(
            container.variable("NVIDIA_DRIVER_CAPABILITIES"),
            container.is_legacy_image(),
            config.supported_capabilities,
        )?;
        self.mig_config = asks_for_mig_control(container, "NVIDIA_MIG_CONFIG_DEVICES")?;
        self.mig_monitor = asks_for_mig_control(container, "NVIDIA_MIG_MONITOR_DEVICES")?;
        Ok(())
    }
}

fn asks_for_mig_control(container: &Container, variable: &str) -> Result<bool> {
    match container.variable(variable).unwrap_or_default() {
        "" => Ok(false),
        _ if !container.privileged => Err(Problem::refused(
            format!("cannot set {variable} in an unprivileged container"),
            "add the capability CAP_SYS_ADMIN, or unset the variable",
        )),
        word if word.eq_ignore_ascii_case("all") => Ok(true),
        other => Err(Problem::invalid(
            format!("{variable} cannot be {other:?}"),
            "set it to all",
        )),
    }
}

pub fn serve(
    request: &Request,
    settings: &DriverSettings,
    warnings: &mut Warnings,
) -> Result<Plan, Failure> {
    let mut found = inventory(&request.devices, settings, warnings)?;
    if request.every_csv_file && found.driver.platform == Platform::Tegra {
        let mut settings = settings.clone();
        settings.csv.every_file = true;
        found = inventory(&request.devices, &settings, warnings)?;
    }
    plan(request, &found, warnings)
}

/// An inventory in which none of `names` is a lost GPU.
pub(crate) fn inventory(
    names: &[String],
    settings: &DriverSettings,
    warnings: &mut Warnings,
) -> Result<Inventory, Failure> {
    let lost = |inventory: &Inventory| names.iter().find(|name| inventory.may_be_lost(name));
    let mut found = match cache::current(settings) {
        // A GPU reset does not change the fingerprint, so the GPU may be back. Asking NVML delays
        // only a request that would fail otherwise.
        Some(cached) if lost(&cached.inventory).is_some() => cache::refresh(settings),
        Some(cached) if cached.inventory.driver.fault.is_some() => cache::refresh(settings),
        Some(cached) => Ok(cached),
        None => cache::load(settings),
    }
    .map_err(Failure::Node)?;
    warnings.for_log.append(&mut found.warnings);
    let mut inventory = found.inventory;
    if let Some(Err(problem)) = lost(&inventory).map(|name| inventory.find(name)) {
        return Err(Failure::node(problem));
    }
    inventory.driver.roots = inventory.driver.roots.as_seen_here();
    Ok(inventory)
}

pub(crate) fn plan(
    request: &Request,
    inventory: &Inventory,
    warnings: &mut Warnings,
) -> Result<Plan, Failure> {
    let (driver, options) = (&inventory.driver, &request.options);
    let mut devices = inventory
        .select(&request.devices)
        .map_err(Failure::Request)?;
    if request.devices == ["all"] {
        if request.legacy {
            devices = inventory.devices().collect();
        } else {
            // Leaving MIG mode changes nothing that the cache watches, so a GPU that was cached in
            // MIG mode with no instances may be usable by now. If it is not, its device node alone
            // is harmless.
            let undivided =
                |device: &Device<'_>| device.gpu.mig_enabled && device.gpu.mig_devices.is_empty();
            devices.extend(inventory.devices().filter(undivided));
        }
        let lost = inventory.lost_gpus.iter();
        warnings
            .for_user
            .extend(lost.map(|gpu| gpu.warning() + "; once it is back, run `gpukit refresh`"));
    }
    let are_named = request.devices != ["all"] && !request.stands_for_all;
    // A GPU that is out of use cannot be left out where all are behind the same nodes.
    let needs_each = are_named || !inventory.can_confine();
    out_of_use::withhold(&mut devices, needs_each, request.exemption, warnings)?;
    let must_be_met = request.legacy || driver.platform == Platform::Tegra;
    match requirement::check(&request.requirements, driver, &devices) {
        Err(problem) if must_be_met => return Err(Failure::Request(problem)),
        Err(problem) => warnings.for_log.push(problem.cause),
        Ok(()) => {}
    }

    let mut plan = Plan::new(inventory, &devices, options);
    extras::add_sockets(&mut plan, &driver.roots, options).map_err(Failure::node)?;
    for extra in &request.extras {
        extras::add_extra(&mut plan, *extra, &driver.roots, options).map_err(Failure::node)?;
    }
    for channel in &request.imex_channels {
        let node = extras::imex_channel(
            &driver.roots.dev_root,
            channel,
            request.create_imex_channels,
        );
        plan.add_nodes(&driver.roots, [&node.map_err(Failure::Request)?], options);
    }
    for (wanted, node) in [
        (request.mig_config, &driver.mig_config_node),
        (request.mig_monitor, &driver.mig_monitor_node),
    ] {
        plan.add_nodes(&driver.roots, node.iter().filter(|_| wanted), options);
    }
    if request.mig_config || request.mig_monitor {
        let whole = devices.iter().filter(|device| device.mig.is_none());
        let minors = Vec::from_iter(whole.map(|device| device.gpu.minor));
        plan.edits.device_rules = extras::possible_mig_devices(&minors).map_err(Failure::node)?;
    }
    if !request.legacy {
        plan.mark_served();
    }
    Ok(plan)
}
