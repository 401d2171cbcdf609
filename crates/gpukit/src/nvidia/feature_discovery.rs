//! `gpu-feature-discovery`: the agent's labels, given to Node Feature Discovery.

use std::path::PathBuf;
use std::process::ExitCode;
use std::str::FromStr;
use std::time::Duration;

use clap::Parser;
use gpukit_agent::{FeatureOptions, Output, Schedule};
use gpukit_cluster::labels::MACHINE_TYPE_FILE;
use gpukit_cluster::node_feature::NodeFeature;
use gpukit_config::location::Location;
use gpukit_config::plugin::{Config, DiscoveryStrategy, MigStrategy};
use gpukit_kube::plugin::ConfigFile;
use gpukit_model::inventory::DriverSettings;
use gpukit_model::{Problem, Result};
use serde_json::Value;

use super::given::{Given, Switch, first_set, given, is_on, required};
use super::switch;
use crate::driver::any_path;

const OUTPUT_FILE: &str = "/etc/kubernetes/node-feature-discovery/features.d/gfd";
const INTERVAL: Duration = Duration::from_secs(60);

/// Gives Node Feature Discovery the labels that describe this node's GPUs.
///
/// A flag outranks its variable, which outranks the config file. An empty value counts as none.
#[derive(Clone, Parser)]
#[command(name = "gpu-feature-discovery", version, args_override_self = true)]
struct Flags {
    /// The device plugin's config, which is read again when it changes
    #[arg(long, value_name = "FILE", env = first_set(["GFD_CONFIG_FILE", "CONFIG_FILE"]))]
    config_file: Option<Given<PathBuf>>,
    /// none, single or mixed [default: none]
    #[arg(long, value_name = "STRATEGY", env = first_set(["GFD_MIG_STRATEGY", "MIG_STRATEGY"]))]
    mig_strategy: Option<Given<MigStrategy>>,
    /// Exit if there is no driver at the start, instead of waiting for one [default: true]
    #[arg(long, env = first_set(["GFD_FAIL_ON_INIT_ERROR", "FAIL_ON_INIT_ERROR"]), value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    fail_on_init_error: Option<Given<Switch>>,
    /// Write the labels once, and exit
    #[arg(long, env = "GFD_ONESHOT", value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    oneshot: Option<Given<Switch>>,
    /// Leave out nvidia.com/gfd.timestamp
    #[arg(long, env = "GFD_NO_TIMESTAMP", value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    no_timestamp: Option<Given<Switch>>,
    /// How often to write labels that have not changed; `infinite` writes them only once [default: 60s]
    #[arg(long, value_name = "PERIOD", env = "GFD_SLEEP_INTERVAL")]
    sleep_interval: Option<Given<Interval>>,
    /// Write a NodeFeature object instead of a file [default: true]
    #[arg(long, env = first_set(["GFD_USE_NODE_FEATURE_API", "USE_NODE_FEATURE_API"]), value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    use_node_feature_api: Option<Given<Switch>>,
    /// The file; if empty, standard output [default: /etc/kubernetes/node-feature-discovery/features.d/gfd]
    #[arg(long, short, visible_alias = "output", value_name = "FILE", env = "GFD_OUTPUT_FILE", value_parser = any_path)]
    output_file: Option<PathBuf>,
    /// The file that names the machine [default: /sys/class/dmi/id/product_name]
    #[arg(long, value_name = "FILE", env = "GFD_MACHINE_TYPE_FILE")]
    machine_type_file: Option<Given<PathBuf>>,
    /// The Node that the object is for
    #[arg(long, value_name = "NAME", env = "NODE_NAME")]
    node_name: Option<Given<String>>,
    /// The object's namespace [default: default]
    #[arg(long, value_name = "NAME", env = "NAMESPACE")]
    namespace: Option<Given<String>>,
    /// This pod, which with its DaemonSet owns the object
    #[arg(long, value_name = "NAME", env = "POD_NAME")]
    pod_name: Option<Given<String>>,
    /// Reach the API server with this file [default: the pod's service account]
    #[arg(long, value_name = "FILE", env = "KUBECONFIG")]
    kubeconfig: Option<Given<PathBuf>>,
    /// auto or nvml, which mean the same
    #[arg(long, value_name = "STRATEGY", env = "DEVICE_DISCOVERY_STRATEGY")]
    device_discovery_strategy: Option<Given<DiscoveryStrategy>>,
    /// Accepted and not used
    #[arg(long, visible_alias = "container-driver-root", value_name = "DIR")]
    driver_root_ctr_path: Option<String>,
    /// Accepted and not used
    #[arg(long, value_name = "N")]
    kube_api_qps: Option<String>,
    /// Accepted and not used
    #[arg(long, value_name = "N")]
    kube_api_burst: Option<String>,
}

pub(crate) fn main() -> Result<ExitCode> {
    let flags = Flags::parse_from(switch::go_arguments());
    crate::log::become_daemon()?;
    let (strategy, needs_driver) = (given(&flags.mig_strategy), is_on(&flags.fail_on_init_error));
    let config_file = ConfigFile {
        path: given(&flags.config_file),
        named: None,
        flags: Box::new(move |config| {
            config.mig_strategy = strategy.unwrap_or(config.mig_strategy)
        }),
    };
    let config = config_file.current()?;
    let flags = flags.over(&config)?;
    let options = FeatureOptions {
        config_file,
        output: flags.output()?,
        schedule: match given(&flags.sleep_interval) {
            _ if is_on(&flags.oneshot) == Some(true) => Schedule::Once,
            Some(Interval(schedule)) => schedule,
            None => Schedule::Repeat(INTERVAL),
        },
        machine_type_file: given(&flags.machine_type_file).unwrap_or(MACHINE_TYPE_FILE.into()),
        with_timestamp: is_on(&flags.no_timestamp) != Some(true),
        needs_driver: needs_driver.unwrap_or(config.fail_on_init_error),
    };
    let driver = DriverSettings {
        load_modules: false,
        ..Location::find(None).load().intact()?.driver.clone()
    };
    gpukit_agent::daemons::feature_discovery(options, driver)?;
    Ok(ExitCode::SUCCESS)
}

impl Flags {
    /// Takes what no flag gives from the config.
    fn over(mut self, config: &Config) -> Result<Self> {
        let gfd = |name: &str| {
            let mut keys = config.gfd.as_object().into_iter().flatten();
            let found = keys.find(|(key, _)| key.eq_ignore_ascii_case(name));
            (
                format!("flags.gfd.{name}"),
                found.map_or(&Value::Null, |(_, value)| value),
            )
        };
        fill(&mut self.oneshot, gfd("oneshot"))?;
        fill(&mut self.no_timestamp, gfd("noTimestamp"))?;
        fill(&mut self.sleep_interval, gfd("sleepInterval"))?;
        fill(&mut self.machine_type_file, gfd("machineTypeFile"))?;
        let api = (
            "flags.useNodeFeatureAPI".to_owned(),
            &config.use_node_feature_api,
        );
        fill(&mut self.use_node_feature_api, api)?;
        self.output_file = (self.output_file).or(gfd("outputFile").1.as_str().map(Into::into));
        Ok(self)
    }

    fn output(&self) -> Result<Output> {
        if is_on(&self.use_node_feature_api) != Some(false) {
            let object = NodeFeature {
                node: required(&self.node_name, "node-name")?,
                namespace: given(&self.namespace).unwrap_or("default".into()),
                pod: given(&self.pod_name),
            };
            return Ok(Output::Object(object, given(&self.kubeconfig)));
        }
        Ok(
            match self.output_file.clone().unwrap_or(OUTPUT_FILE.into()) {
                path if path.as_os_str().is_empty() => {
                    Output::Stream(|text| crate::output::print(text))
                }
                path => Output::File(path),
            },
        )
    }
}

fn fill<T>(flag: &mut Option<Given<T>>, (key, value): (String, &Value)) -> Result<()>
where
    T: FromStr<Err: std::fmt::Display> + Clone,
{
    if given(flag).is_none() && !value.is_null() {
        let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
        let parsed = text.parse().map_err(|error| {
            Problem::invalid(
                format!("the config's {key} is {value}"),
                format!("correct it ({error})"),
            )
        });
        *flag = Some(parsed?);
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Interval(Schedule);

impl FromStr for Interval {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "infinite" => Ok(Self(Schedule::OnceThenSleep)),
            _ => gpukit_health::parse_period(text).map(|period| Self(Schedule::Repeat(period))),
        }
    }
}
