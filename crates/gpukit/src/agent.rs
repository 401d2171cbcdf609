//! The flags of `gpukit agent`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use gpukit_agent::api::DEFAULT_SOCKET;
use gpukit_agent::daemons::{self, AgentFlags, NodeFlags};
use gpukit_agent::{MigFlags, NodeAddress, NriFlags, addresses};
use gpukit_cluster::ReportOptions;
use gpukit_health::parse_period;
use gpukit_kube::nri;
use gpukit_mig::Resets;
use gpukit_model::{Result, comma_list};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Serve the API on this Unix socket
    #[arg(long, short, value_name = "PATH", default_value = DEFAULT_SOCKET)]
    socket_path: PathBuf,
    /// Let this group use the socket, and so change the node's settings
    #[arg(long, value_name = "GID")]
    socket_gid: Option<u32>,
    /// Also serve /metrics and /healthz, and nothing else, on this TCP address; :PORT is every address [default: the setting metrics.address]
    #[arg(long, value_name = "[HOST]:PORT", value_parser = addresses)]
    metrics_address: Option<Addresses>,
    /// How long a transient fault must stay away before it clears [default: 5m]
    #[arg(long, value_name = "PERIOD", value_parser = parse_period)]
    health_quiet_period: Option<Duration>,
    /// How often to read the GPUs' sensors [default: 15s]
    #[arg(long, value_name = "PERIOD", value_parser = parse_period)]
    health_probe_interval: Option<Duration>,
    /// Report a fatal fault while the node has fewer GPUs than this
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..=256))]
    expected_gpus: Option<u16>,
    /// Run `gpukit test` once after each boot, before any GPU is offered
    #[arg(long)]
    test_at_boot: bool,
    /// Leave /var/run/cdi/nvidia.yaml alone
    #[arg(long)]
    no_cdi_spec: bool,
    /// Reset an idle GPU whose declared MIG mode needs that, as on an A100 or an A30
    #[arg(long)]
    mig_resets: bool,
    #[command(flatten)]
    kubernetes: KubernetesArgs,
    #[command(flatten)]
    node: NodeArgs,
}

#[derive(clap::Args)]
#[command(
    next_help_heading = "The Node (the agent removes what it wrote for a flag that is no longer given)"
)]
struct NodeArgs {
    /// Watch this Node, and follow its labels for the config and for the GPU Operator's pauses
    #[arg(long, value_name = "NAME")]
    node_name: Option<String>,
    /// Reach the API server with this file [default: the pod's service account]
    #[arg(long, value_name = "FILE", requires = "node_name")]
    kubeconfig: Option<PathBuf>,
    /// Write the labels of gpu-feature-discovery
    #[arg(long, requires = "node_name")]
    node_labels: bool,
    /// Write the condition GPUHealthy
    #[arg(long, requires = "node_name")]
    node_condition: bool,
    /// Create events on the Node and on pods when a GPU's health changes
    #[arg(long, requires = "node_name")]
    node_events: bool,
    /// Also write a condition of this type, which only a fatal fault makes false
    #[arg(long, value_name = "TYPE", requires = "node_name", value_parser = condition_type)]
    fatal_condition: Option<String>,
    /// Taint the Node with nvidia.com/gpu.unhealthy while a GPU has a fatal fault
    #[arg(long, requires = "node_name")]
    fatal_taint: bool,
    /// Give the GPUs the MIG layout that the label nvidia.com/mig.config names, and write its .state
    #[arg(long, requires = "node_name")]
    mig_label: bool,
    /// A file in mig-parted's format, with more layouts that the label can name
    #[arg(long, value_name = "FILE", requires = "mig_label")]
    mig_configs: Option<PathBuf>,
    /// Record this name on the Node, for `gpukit clean-nodes`
    #[arg(long, value_name = "NAME", requires = "node_name")]
    release: Option<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Kubernetes (each flag outranks the settings)")]
struct KubernetesArgs {
    /// Run the device plugin from this file, which is read again when it changes
    #[arg(long, value_name = "FILE")]
    device_plugin_config: Option<PathBuf>,
    /// Use the file of this directory that the Node's label nvidia.com/device-plugin.config names
    #[arg(long, value_name = "DIR", requires_all = ["device_plugin_config", "node_name"])]
    device_plugin_configs: Option<PathBuf>,
    /// Stand by while another device plugin serves the node, and hand over to an agent that stands by
    #[arg(long, requires = "device_plugin_config")]
    hand_over: bool,
    /// Be ready on a node that has no NVIDIA GPU
    #[arg(long)]
    idle_without_gpu: bool,
    /// Keep a copy of gpukit-runtime at this path of the host, as the hook of the plugin's CDI specs
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    install_hook: Option<PathBuf>,
    /// The engine's socket on the host, to learn whether it acts on CDI devices [default: search for it]
    #[arg(long, value_name = "PATH")]
    cri_socket: Option<PathBuf>,
    /// Run the NRI plugin
    #[arg(long)]
    nri: bool,
    /// The engine's NRI socket on the host
    #[arg(long, value_name = "PATH", default_value = nri::DEFAULT_SOCKET)]
    nri_socket: PathBuf,
    /// Only pods in these namespaces, and in the management ones, may ask for devices by annotation; * means all
    #[arg(long, value_name = "NAMES")]
    nri_allowed_namespaces: Option<String>,
    /// Pods in these namespaces may ask for any device, also for management.nvidia.com/gpu
    #[arg(long, value_name = "NAMES")]
    nri_management_namespaces: Option<String>,
}

/// The alias keeps clap from taking the flag for one that is repeated.
pub(crate) type Addresses = Vec<SocketAddr>;

fn absolute(text: &str) -> Result<PathBuf, &'static str> {
    let path = PathBuf::from(text);
    let is_file = path.is_absolute() && path.file_name().is_some();
    is_file.then_some(path).ok_or("give a file's full path")
}

fn condition_type(text: &str) -> Result<String, &'static str> {
    let taken = [
        "GPUHealthy",
        "Ready",
        "MemoryPressure",
        "DiskPressure",
        "PIDPressure",
        "NetworkUnavailable",
    ];
    let is_free = !text.is_empty() && !taken.contains(&text);
    is_free
        .then(|| text.to_owned())
        .ok_or("give a type of its own, such as AcceleratedHardwareReady")
}

impl NodeArgs {
    fn flags(&self) -> Option<NodeFlags> {
        Some(NodeFlags {
            address: NodeAddress {
                name: self.node_name.clone()?,
                kubeconfig: self.kubeconfig.clone(),
            },
            report: ReportOptions {
                labels: self.node_labels,
                health_condition: self.node_condition,
                fatal_condition: self.fatal_condition.clone(),
                taint: self.fatal_taint,
                release: self.release.clone(),
            },
            events: self.node_events,
        })
    }
}

pub(crate) fn run(args: &Args) -> Result<()> {
    crate::log::become_daemon()?;
    let kubernetes = &args.kubernetes;
    let names = |list: &Option<String>| Some(comma_list(list.as_ref()?).map(Into::into).collect());
    daemons::agent(AgentFlags {
        socket: args.socket_path.clone(),
        socket_gid: args.socket_gid,
        metrics_addresses: args.metrics_address.clone(),
        quiet_period: args.health_quiet_period,
        probe_interval: args.health_probe_interval,
        expected_gpus: args.expected_gpus,
        tests_at_boot: args.test_at_boot,
        refreshes_cdi_spec: !args.no_cdi_spec,
        plugin_config: kubernetes.device_plugin_config.clone(),
        plugin_configs: kubernetes.device_plugin_configs.clone(),
        hands_over: kubernetes.hand_over,
        idles_without_gpu: kubernetes.idle_without_gpu,
        node: args.node.flags(),
        install_hook: kubernetes.install_hook.clone(),
        cri_socket: kubernetes.cri_socket.clone(),
        mig: MigFlags {
            follows_label: args.node.mig_label,
            is_of_chart: kubernetes.hand_over,
            configs: args.node.mig_configs.clone(),
            resets: if args.mig_resets {
                Resets::Allowed
            } else {
                Resets::Forbidden
            },
        },
        nri: NriFlags {
            enabled: kubernetes.nri,
            socket: kubernetes.nri_socket.clone(),
            namespaces: names(&kubernetes.nri_allowed_namespaces),
            management_namespaces: names(&kubernetes.nri_management_namespaces),
        },
    })
}
