//! `config-manager`, the GPU Operator's sidecar that chooses a node's config.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use gpukit_agent::{Fallback, LinkOptions, NodeAddress};
use gpukit_config::plugin::CONFIG_LABEL;
use gpukit_model::{Problem, Result};
use rustix::process::Signal;

use super::given::{Given, Switch, given, is_on, required};
use super::switch;

/// Links to the config file that a label of the node names, and tells a program when it changes.
///
/// An empty value counts as none.
#[derive(Parser)]
#[command(name = "config-manager", version, args_override_self = true)]
struct Flags {
    /// Make the link once, and exit
    #[arg(long, env = "ONESHOT", value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    oneshot: Option<Given<Switch>>,
    /// Reach the API server with this file [default: the pod's service account]
    #[arg(long, value_name = "FILE", env = "KUBECONFIG")]
    kubeconfig: Option<Given<PathBuf>>,
    /// The Node to watch
    #[arg(long, value_name = "NAME", env = "NODE_NAME")]
    node_name: Option<Given<String>>,
    /// The label that names the config [default: nvidia.com/device-plugin.config]
    #[arg(long, value_name = "NAME", env = "NODE_LABEL")]
    node_label: Option<Given<String>>,
    /// The directory of the configs
    #[arg(long, value_name = "DIR", env = "CONFIG_FILE_SRCDIR")]
    config_file_srcdir: Option<Given<PathBuf>>,
    /// The link to make
    #[arg(long, value_name = "FILE", env = "CONFIG_FILE_DST")]
    config_file_dst: Option<Given<PathBuf>>,
    /// The config of a node without the label
    #[arg(long, value_name = "NAME", env = "DEFAULT_CONFIG")]
    default_config: Option<Given<String>>,
    /// Without a default, the first that applies of named (the file `default`), single and empty
    #[arg(
        long,
        value_name = "STRATEGY",
        env = "FALLBACK_STRATEGIES",
        value_delimiter = ','
    )]
    fallback_strategies: Vec<Given<Fallback>>,
    /// Send a signal after a change [default: true]
    #[arg(long, env = "SEND_SIGNAL", value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    send_signal: Option<Given<Switch>>,
    /// Its number [default: 1]
    #[arg(long, value_name = "N", env = "SIGNAL")]
    signal: Option<Given<i32>>,
    /// The program to send it to [default: nvidia-device-plugin]
    #[arg(long, value_name = "NAME", env = "PROCESS_TO_SIGNAL")]
    process_to_signal: Option<Given<String>>,
}

pub(crate) fn main() -> Result<ExitCode> {
    let flags = Flags::parse_from(switch::go_arguments());
    crate::log::become_daemon()?;
    let signal = match given(&flags.signal) {
        None => Signal::HUP,
        Some(number) => Signal::from_named_raw(number).ok_or_else(|| {
            Problem::invalid(
                format!("{number} is no signal"),
                "give --signal=1, for SIGHUP",
            )
        })?,
    };
    let program = given(&flags.process_to_signal).unwrap_or("nvidia-device-plugin".into());
    let directory = required(&flags.config_file_srcdir, "config-file-srcdir")?;
    let options = LinkOptions {
        node: NodeAddress {
            name: required(&flags.node_name, "node-name")?,
            kubeconfig: given(&flags.kubeconfig),
        },
        label: given(&flags.node_label).unwrap_or(CONFIG_LABEL.into()),
        // A relative target would be taken from the link's directory.
        directory: std::path::absolute(&directory).unwrap_or(directory),
        link: required(&flags.config_file_dst, "config-file-dst")?,
        default: given(&flags.default_config),
        fallbacks: flags
            .fallback_strategies
            .iter()
            .filter_map(|item| item.0)
            .collect(),
        notify: (is_on(&flags.send_signal).unwrap_or(true)).then_some((program, signal)),
    };
    gpukit_agent::daemons::config_manager(options, is_on(&flags.oneshot).unwrap_or(false))?;
    Ok(ExitCode::SUCCESS)
}
