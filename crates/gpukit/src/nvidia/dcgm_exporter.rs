//! `dcgm-exporter`, which is also `gpukit dcgm-exporter`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use clap::{Arg, ArgMatches, Command, CommandFactory, FromArgMatches, Parser};
use gpukit_agent::addresses;
use gpukit_agent::daemons::{self, ExporterFlags};
use gpukit_agent::metrics::{DcgmOptions, Kubelet, Selection};
use gpukit_config::location::Location;
use gpukit_model::{ErrorKind, Problem, Result};
use gpukit_node::lookup;

use super::switch;
use crate::agent::Addresses;
use crate::driver::any_path;

/// NVIDIA's image has these, with the default fields. Ours needs no file for those.
const BUILT_IN: [&str; 2] = [
    "/etc/dcgm-exporter/default-counters.csv",
    "/etc/dcgm-exporter/dcp-metrics-included.csv",
];

/// Serves dcgm-exporter's metrics from NVML alone, with gpukit's own
#[derive(Parser)]
#[command(name = "dcgm-exporter", version, args_override_self = true, mut_args = switch::with_value)]
struct Flags {
    /// The counters file, which chooses the fields
    #[arg(long, short = 'f', value_name = "FILE", env = "DCGM_EXPORTER_COLLECTORS", default_value = BUILT_IN[0])]
    collectors: PathBuf,
    /// Serve /metrics and /health here; :PORT is every address
    #[arg(long, short, value_name = "[HOST]:PORT", env = "DCGM_EXPORTER_LISTEN", default_value = ":9400", value_parser = addresses)]
    address: Addresses,
    /// How often to read the GPUs, in milliseconds
    #[arg(long, short, value_name = "MS", env = "DCGM_EXPORTER_INTERVAL", default_value = "30000", value_parser = clap::value_parser!(u64).range(100..=86_400_000))]
    collect_interval: u64,
    /// Name the pod that holds each GPU
    #[arg(long, short, env = "DCGM_EXPORTER_KUBERNETES")]
    kubernetes: bool,
    /// Add that pod's labels, from the API server
    #[arg(long, env = "DCGM_EXPORTER_KUBERNETES_ENABLE_POD_LABELS")]
    kubernetes_enable_pod_labels: bool,
    /// No effect: both kinds of id are understood
    #[arg(long, value_name = "TYPE", env = "DCGM_EXPORTER_KUBERNETES_GPU_ID_TYPE", value_parser = ["uid", "device-name"])]
    kubernetes_gpu_id_type: Option<String>,
    /// The kubelet's pod-resources socket
    #[arg(
        long,
        value_name = "PATH",
        env = "DCGM_POD_RESOURCES_KUBELET_SOCKET",
        default_value = "/var/lib/kubelet/pod-resources/kubelet.sock"
    )]
    pod_resources_kubelet_socket: PathBuf,
    /// Leave out the labels Hostname and hostname
    #[arg(long, short, env = "DCGM_EXPORTER_NO_HOSTNAME")]
    no_hostname: bool,
    /// Write the model's name with dashes
    #[arg(
        long,
        alias = "rbmn",
        env = "DCGM_EXPORTER_REPLACE_BLANKS_IN_MODEL_NAME"
    )]
    replace_blanks_in_model_name: bool,
    /// A file that sets up TLS and passwords
    #[arg(long, value_name = "FILE", env = "DCGM_EXPORTER_WEB_CONFIG_FILE", value_parser = any_path)]
    web_config_file: Option<PathBuf>,
    /// Log more
    #[arg(long, env = "DCGM_EXPORTER_DEBUG")]
    debug: bool,
}

/// One of NVIDIA's other flags, with its letter and its variable.
struct Other(&'static str, Option<char>, &'static str, Takes, Effect);

#[derive(PartialEq)]
enum Takes {
    Nothing,
    /// With its default.
    Value(&'static str),
}

enum Effect {
    /// It concerns DCGM itself, or what gpukit does anyway.
    None,
    /// Other series would be served than were asked for. With the remedy.
    Refused(&'static str),
}

const REMOVE: Effect = Effect::Refused("remove it");

#[rustfmt::skip]
const OTHERS: [Other; 19] = [
    Other("remote-hostengine-info", Some('r'), "DCGM_REMOTE_HOSTENGINE_INFO", Takes::Value(""), Effect::None),
    Other("switch-devices", Some('s'), "DCGM_EXPORTER_OTHER_DEVICES_STR", Takes::Value(""), Effect::None),
    Other("cpu-devices", Some('p'), "DCGM_EXPORTER_CPU_DEVICES_STR", Takes::Value(""), Effect::None),
    Other("xid-count-window-size", Some('x'), "DCGM_EXPORTER_XID_COUNT_WINDOW_SIZE", Takes::Value(""), Effect::None),
    Other("clock-events-count-window-size", None, "DCGM_EXPORTER_CLOCK_EVENTS_COUNT_WINDOW_SIZE", Takes::Value(""), Effect::None),
    Other("nvidia-resource-names", None, "NVIDIA_RESOURCE_NAMES", Takes::Value(""), Effect::None),
    Other("log-format", None, "DCGM_EXPORTER_LOG_FORMAT", Takes::Value(""), Effect::None),
    Other("dcgm-log-level", None, "DCGM_EXPORTER_DCGM_LOG_LEVEL", Takes::Value(""), Effect::None),
    Other("enable-dcgm-log", None, "DCGM_EXPORTER_ENABLE_DCGM_LOG", Takes::Nothing, Effect::None),
    Other("disable-startup-validate", None, "DISABLE_STARTUP_VALIDATE", Takes::Nothing, Effect::None),
    Other("kubernetes-virtual-gpus", None, "KUBERNETES_VIRTUAL_GPUS", Takes::Nothing, Effect::Refused("remove it, and use the series gpukit_container_gpu_* for shared GPUs")),
    Other("configmap-data", Some('m'), "DCGM_EXPORTER_CONFIGMAP_DATA", Takes::Value("none"), Effect::Refused("mount the ConfigMap, and name its file with --collectors")),
    Other("devices", Some('d'), "DCGM_EXPORTER_DEVICES_STR", Takes::Value("f"), Effect::Refused("remove it, and drop the other GPUs' series in Prometheus")),
    Other("kubernetes-pod-label-allowlist-regex", None, "DCGM_EXPORTER_KUBERNETES_POD_LABEL_ALLOWLIST_REGEX", Takes::Value(""), Effect::Refused("remove it, and drop the other labels in Prometheus")),
    Other("use-old-namespace", Some('o'), "DCGM_EXPORTER_USE_OLD_NAMESPACE", Takes::Nothing, REMOVE),
    Other("kubernetes-enable-pod-uid", None, "DCGM_EXPORTER_KUBERNETES_ENABLE_POD_UID", Takes::Nothing, REMOVE),
    Other("kubernetes-enable-dra", None, "KUBERNETES_ENABLE_DRA", Takes::Nothing, REMOVE),
    Other("hpc-job-mapping-dir", None, "DCGM_HPC_JOB_MAPPING_DIR", Takes::Value(""), REMOVE),
    Other("web-systemd-socket", None, "DCGM_EXPORTER_SYSTEMD_SOCKET", Takes::Nothing, REMOVE),
];

fn command() -> Command {
    Flags::command().args(
        OTHERS
            .iter()
            .map(|Other(name, letter, variable, takes, _)| {
                let flag = Arg::new(name)
                    .long(name)
                    .short(*letter)
                    .env(variable)
                    .hide(true);
                match takes {
                    Takes::Nothing => switch::valued(flag.action(clap::ArgAction::SetTrue)),
                    Takes::Value(_) => flag,
                }
            }),
    )
}

/// `skipped` is the number of arguments before the program's name.
pub(crate) fn main(skipped: usize) -> Result<ExitCode> {
    let matches = command().get_matches_from(switch::go_arguments().skip(skipped));
    run(&matches).map(|()| ExitCode::SUCCESS)
}

fn run(matches: &ArgMatches) -> Result<()> {
    let flags = Flags::from_arg_matches(matches).unwrap_or_else(|error| error.exit());
    if flags.debug {
        crate::log::set_level(tracing::Level::DEBUG);
    }
    crate::log::become_daemon()?;
    refuse_unsupported(matches)?;
    let exporter = ExporterFlags {
        addresses: flags.address,
        web_config: flags
            .web_config_file
            .filter(|path| !path.as_os_str().is_empty()),
        interval: Duration::from_millis(flags.collect_interval),
        dcgm: DcgmOptions {
            selection: selection(&flags.collectors)?,
            with_hostname: !flags.no_hostname,
            with_pods: flags.kubernetes,
            joins_model_name: flags.replace_blanks_in_model_name,
        },
        kubelet: match flags.kubernetes {
            true => Kubelet::At(flags.pod_resources_kubelet_socket),
            false => Kubelet::Never,
        },
        with_pod_labels: flags.kubernetes && flags.kubernetes_enable_pod_labels,
    };
    daemons::exporter(
        exporter,
        Location::find(None).load().intact()?.driver.clone(),
    )
}

fn refuse_unsupported(matches: &ArgMatches) -> Result<()> {
    for Other(name, _, variable, takes, effect) in &OTHERS {
        let is_set = match takes {
            Takes::Nothing => matches.get_flag(name),
            Takes::Value(default) => (matches.get_one::<String>(name))
                .is_some_and(|value| !value.is_empty() && value != default),
        };
        if let (true, Effect::Refused(remedy)) = (is_set, effect) {
            let cause = format!("gpukit does not support --{name}, or {variable}");
            return Err(Problem::new(cause, remedy).with_kind(ErrorKind::Unsupported));
        }
    }
    Ok(())
}

fn selection(path: &Path) -> Result<Selection> {
    let is_built_in = BUILT_IN.iter().any(|usual| path == Path::new(usual));
    if is_built_in && !lookup::has_name(path).map_err(lookup::problem)? {
        return Ok(Selection::default());
    }
    let mut warnings = Vec::new();
    let selection = Selection::read(path, &mut warnings);
    warnings
        .iter()
        .for_each(|warning| tracing::warn!("{warning}"));
    selection
}
