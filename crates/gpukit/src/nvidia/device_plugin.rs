//! `nvidia-device-plugin`: the agent's device plugin and its health monitor, alone.

use std::path::PathBuf;
use std::process::ExitCode;
use std::str::FromStr;

use clap::Parser;
use gpukit_config::location::Location;
use gpukit_config::plugin::{
    Config, DiscoveryStrategy, IdStrategy, ListStrategy, MigStrategy, Policy,
};
use gpukit_kube::plugin::{ConfigFile, PluginOptions};
use gpukit_kube::proto::device_plugin::KUBELET_SOCKET;
use gpukit_model::inventory::DriverSettings;
use gpukit_model::{Problem, Remedy, Result, comma_list};

use super::given::{Given, Switch, first_set, given, is_on};
use super::switch;
use crate::driver::{RootArgs, any_path};

/// Offers this node's GPUs to the kubelet.
///
/// A flag outranks its variable, which outranks the config file. An empty value counts as none.
#[derive(Clone, Parser)]
#[command(name = "nvidia-device-plugin", version, args_override_self = true, mut_args = switch::with_value)]
struct Flags {
    /// A YAML or JSON file, which is read again when it changes
    #[arg(long, value_name = "FILE", env = "CONFIG_FILE", value_parser = any_path)]
    config_file: Option<PathBuf>,
    /// none, single or mixed [default: none]
    #[arg(long, value_name = "STRATEGY", env = "MIG_STRATEGY")]
    mig_strategy: Option<Given<MigStrategy>>,
    /// Exit if there is no driver at the start, instead of waiting for one [default: true]
    #[arg(long, value_name = "BOOL", env = "FAIL_ON_INIT_ERROR", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    fail_on_init_error: Option<Given<Switch>>,
    /// The driver root on the host [default: search for it]
    #[arg(
        long,
        visible_alias = "nvidia-driver-root",
        value_name = "DIR",
        env = "NVIDIA_DRIVER_ROOT"
    )]
    driver_root: Option<Given<Absolute>>,
    /// The directory on the host that holds the driver's `dev`
    #[arg(
        long,
        visible_alias = "nvidia-dev-root",
        value_name = "DIR",
        env = "NVIDIA_DEV_ROOT"
    )]
    dev_root: Option<Given<Absolute>>,
    /// Where this container has the driver root; also CONTAINER_DRIVER_ROOT [default: /driver-root]
    #[arg(long, visible_alias = "container-driver-root", value_name = "DIR", env = first_set(["DRIVER_ROOT_CTR_PATH", "CONTAINER_DRIVER_ROOT"]))]
    driver_root_ctr_path: Option<Given<Absolute>>,
    /// Have the kubelet add the device nodes too
    #[arg(long, value_name = "BOOL", env = "PASS_DEVICE_SPECS", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pass_device_specs: Option<Given<Switch>>,
    /// Any of envvar, volume-mounts, cdi-annotations and cdi-cri [default: envvar]
    #[arg(
        long,
        value_name = "STRATEGY",
        env = "DEVICE_LIST_STRATEGY",
        value_delimiter = ','
    )]
    device_list_strategy: Vec<Given<ListStrategy>>,
    /// uuid or index [default: uuid]
    #[arg(long, value_name = "STRATEGY", env = "DEVICE_ID_STRATEGY")]
    device_id_strategy: Option<Given<IdStrategy>>,
    /// The CDI hook on the host; also NVIDIA_CTK_PATH [default: search for it]
    #[arg(long, visible_alias = "nvidia-ctk-path", value_name = "FILE", env = first_set(["NVIDIA_CDI_HOOK_PATH", "NVIDIA_CTK_PATH"]))]
    nvidia_cdi_hook_path: Option<Given<Absolute>>,
    /// distributed or packed [default: distributed]
    #[arg(long, value_name = "POLICY", env = "SHARED_DEVICES_ALLOCATION_POLICY")]
    shared_devices_allocation_policy: Option<Given<Policy>>,
    /// For cdi-annotations [default: cdi.k8s.io/]
    #[arg(long, value_name = "PREFIX", env = "CDI_ANNOTATION_PREFIX")]
    cdi_annotation_prefix: Option<String>,
    /// Give containers GDRCopy
    #[arg(long, value_name = "BOOL", env = "GDRCOPY_ENABLED", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    gdrcopy_enabled: Option<Given<Switch>>,
    /// Give containers GPUDirect Storage
    #[arg(long, value_name = "BOOL", env = "GDS_ENABLED", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    gds_enabled: Option<Given<Switch>>,
    /// Give containers the InfiniBand devices
    #[arg(long, value_name = "BOOL", env = "MOFED_ENABLED", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    mofed_enabled: Option<Given<Switch>>,
    /// Give containers these IMEX channels
    #[arg(
        long,
        value_name = "N",
        env = "IMEX_CHANNEL_IDS",
        value_delimiter = ','
    )]
    imex_channel_ids: Vec<Given<Channel>>,
    /// Offer no GPU while one of those channels is missing
    #[arg(long, value_name = "BOOL", env = "IMEX_REQUIRED", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    imex_required: Option<Given<Switch>>,
    /// Register here; if empty, serve without registering
    #[arg(long, value_name = "PATH", env = "KUBELET_SOCKET", value_parser = any_path, default_value = KUBELET_SOCKET)]
    kubelet_socket: PathBuf,
    /// The engine's socket on the host, to learn whether it acts on CDI devices [default: search for it]
    #[arg(long, value_name = "PATH")]
    cri_socket: Option<PathBuf>,
    /// As for `nvidia-ctk cdi generate --feature-flag`
    #[arg(long, value_name = "NAMES", env = "CDI_FEATURE_FLAGS")]
    cdi_feature_flags: Vec<String>,
    /// As for `nvidia-ctk cdi generate --disable-hook`
    #[arg(long, value_name = "NAMES", env = "CDI_DISABLE_HOOKS")]
    cdi_disable_hooks: Vec<String>,
    /// auto or nvml, which mean the same
    #[arg(long, value_name = "STRATEGY", env = "DEVICE_DISCOVERY_STRATEGY")]
    device_discovery_strategy: Option<Given<DiscoveryStrategy>>,
    /// The host's directory that this pod has at /mps [default: /run/nvidia/mps]
    #[arg(long, value_name = "DIR", env = "MPS_ROOT")]
    mps_root: Option<Given<Absolute>>,
}

pub(crate) fn command() -> clap::Command {
    <Flags as clap::CommandFactory>::command()
}

pub(crate) fn main() -> Result<ExitCode> {
    let flags = Flags::parse_from(switch::go_arguments());
    crate::log::become_daemon()?;
    let named = |path: &PathBuf| !path.as_os_str().is_empty();
    let overriding = flags.clone();
    let file = ConfigFile {
        path: flags.config_file.filter(named),
        named: None,
        flags: Box::new(move |config| overriding.apply(config)),
    };
    let config = file.load_or_last_good()?;
    let mut options = PluginOptions::new(file);
    options.kubelet_socket = Some(flags.kubelet_socket).filter(named);
    (options.cri_socket, options.may_have_mps_mounted) = (flags.cri_socket, true);
    for name in comma_list(&flags.cdi_feature_flags.join(",")) {
        options.cdi.set_feature(name)?;
    }
    for name in comma_list(&flags.cdi_disable_hooks.join(",")) {
        options.cdi.steps.switch(name, false)?;
    }
    let driver = driver_settings(&config, &mut options)?;
    gpukit_agent::daemons::device_plugin(options, driver, config.fail_on_init_error)?;
    Ok(ExitCode::SUCCESS)
}

fn driver_settings(config: &Config, options: &mut PluginOptions) -> Result<DriverSettings> {
    let Some(mounted) = options.adopt_mounted_driver_root(config) else {
        let roots = RootArgs {
            driver_root: config.driver_root.clone(),
            dev_root: config.dev_root.clone(),
        };
        return roots.settings(Location::find(None));
    };
    let roots = RootArgs {
        driver_root: Some(mounted),
        dev_root: None,
    };
    Ok(DriverSettings {
        load_modules: false,
        ..roots.settings(Location::find(None))?
    })
}

impl Flags {
    fn apply(&self, config: &mut Config) {
        let switches = [
            (&self.fail_on_init_error, &mut config.fail_on_init_error),
            (&self.pass_device_specs, &mut config.pass_device_specs),
            (&self.gdrcopy_enabled, &mut config.gdrcopy),
            (&self.gds_enabled, &mut config.gds),
            (&self.mofed_enabled, &mut config.mofed),
            (&self.imex_required, &mut config.imex_required),
        ];
        for (flag, value) in switches {
            *value = is_on(flag).unwrap_or(*value);
        }
        let paths = [
            (&self.driver_root, &mut config.driver_root),
            (&self.dev_root, &mut config.dev_root),
            (&self.mps_root, &mut config.mps_root),
            (&self.nvidia_cdi_hook_path, &mut config.hook_path),
        ];
        for (flag, value) in paths {
            *value = given(flag).map(|Absolute(path)| path).or(value.take());
        }
        if let Some(Absolute(path)) = given(&self.driver_root_ctr_path) {
            config.container_driver_root = path;
        }
        config.mig_strategy = given(&self.mig_strategy).unwrap_or(config.mig_strategy);
        config.id_strategy = given(&self.device_id_strategy).unwrap_or(config.id_strategy);
        config.policy = given(&self.shared_devices_allocation_policy).unwrap_or(config.policy);
        if let Some(prefix) = self
            .cdi_annotation_prefix
            .clone()
            .filter(|text| !text.is_empty())
        {
            config.annotation_prefix = prefix;
        }
        let strategies: Vec<_> = self
            .device_list_strategy
            .iter()
            .filter_map(|item| item.0)
            .collect();
        if !strategies.is_empty() {
            config.list_strategies = strategies;
        }
        let channels: Vec<_> = self
            .imex_channel_ids
            .iter()
            .filter_map(|item| Some(item.0?.0))
            .collect();
        if !channels.is_empty() {
            config.imex_channels = channels;
        }
    }
}

#[derive(Clone, Copy)]
struct Channel(u32);

impl FromStr for Channel {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self> {
        text.parse().map(Self).remedy("give a channel's number")
    }
}

#[derive(Clone)]
struct Absolute(PathBuf);

impl FromStr for Absolute {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self> {
        let path = text.starts_with('/').then(|| Self(text.into()));
        path.ok_or_else(|| Problem::new("the path is relative", "start it with /"))
    }
}
