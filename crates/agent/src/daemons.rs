//! Which services each daemon runs. A new job is one file in `services`, and one line here.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::routing::get;
use gpukit_cluster::ReportOptions;
use gpukit_health::{HealthConfig, Monitor};
use gpukit_install::pid_file::PidFile;
use gpukit_install::reconcile::withdraw;
use gpukit_install::{Desired, Outcome, Pass, reconcile};
use gpukit_kube::cri::Cri;
use gpukit_kube::nri::{NriPlugin, Rules};
use gpukit_kube::plugin::{ConfigFile, PluginOptions};
use gpukit_linux::host::Host;
use gpukit_model::Result;
use gpukit_model::inventory::DriverSettings;
use gpukit_mps::Root;
use gpukit_node::platform::has_gpu_hardware;
use gpukit_settings::{PLUGIN_CONFIG, transaction};
use tokio::sync::watch;

use crate::api::socket::Socket;
use crate::api::web_config::Protection;
use crate::metrics::{DcgmOptions, Exporter, Kubelet};
use crate::services::config_link::LinkOptions;
use crate::services::device_plugin::{Inputs, Role};
use crate::services::feature_labels::FeatureOptions;
use crate::services::mig::MigFlags;
use crate::services::node_watch::{NodeAddress, Watched};
use crate::services::nri::NriFlags;
use crate::services::{
    api, boot_test, cdi_refresh, config_link, device_plugin, dra, driver_config, driver_pause,
    events, feature_labels, health, install_repair, metrics, mig, mps, node_report, node_watch,
    nri, pod_labels, ready_file, settings, settings_recovery, xid_filter,
};
use crate::supervisor::{Shutdown, Supervisor, supervise};

/// SIGHUP asks NVIDIA's daemons to read their config again, which ours do every second. Kubernetes
/// kills a pod after 30 seconds.
const SHUTDOWN: Shutdown = Shutdown {
    on_hangup: false,
    grace: Some(Duration::from_secs(20)),
};

/// The flags of `gpukit agent`, which outrank the settings.
pub struct AgentFlags {
    pub socket: PathBuf,
    pub socket_gid: Option<u32>,
    /// The first that can be bound is used.
    pub metrics_addresses: Option<Vec<SocketAddr>>,
    pub quiet_period: Option<Duration>,
    pub probe_interval: Option<Duration>,
    pub expected_gpus: Option<u16>,
    pub tests_at_boot: bool,
    pub refreshes_cdi_spec: bool,
    pub plugin_config: Option<PathBuf>,
    pub plugin_configs: Option<PathBuf>,
    pub install_hook: Option<PathBuf>,
    pub hands_over: bool,
    pub idles_without_gpu: bool,
    pub node: Option<NodeFlags>,
    pub cri_socket: Option<PathBuf>,
    pub nri: NriFlags,
    pub mig: MigFlags,
}

/// What the agent tells the API server.
pub struct NodeFlags {
    pub address: NodeAddress,
    pub report: ReportOptions,
    pub events: bool,
}

/// `gpukit agent`.
pub fn agent(flags: AgentFlags) -> Result<()> {
    let socket = Socket::claim(&flags.socket, flags.socket_gid)?;
    supervise(SHUTDOWN, |all| {
        let listener = flags
            .metrics_addresses
            .as_deref()
            .map(|addresses| metrics::listen(addresses, "--metrics-address"))
            .transpose()?;
        // A damaged config must not stop the agent, through which it can be fixed.
        let mut config = HealthConfig::new(gpukit_config::effective(&Host::here()).config.driver);
        config.quiet_period = flags.quiet_period.unwrap_or(config.quiet_period);
        config.probe_interval = flags.probe_interval.unwrap_or(config.probe_interval);
        config.expected_gpus = flags.expected_gpus;
        let interval = config.probe_interval;
        config.xids = transaction::stored().map_or(config.xids, |it| xid_filter::of(&it));
        let xids = config.xids.clone();
        if !flags.hands_over {
            mig::restore(&config.driver, &flags.mig);
        }
        // On a host the engines and the kubelet wait for this start. The service reports a failure.
        let (tested, is_tested) = watch::channel(match (flags.tests_at_boot, flags.hands_over) {
            (false, _) => true,
            (true, true) => gpukit_health::is_tested(&config) == Ok(true),
            (true, false) => boot_test::test_at_start(&config),
        });
        let monitor = &Arc::new(Monitor::start(config)?);
        let exporter = &Exporter::new(monitor.clone(), DcgmOptions::default(), Kubelet::Search);
        let (publisher, stored) = watch::channel(None);
        let has_own_file = flags.plugin_config.is_some();
        let mut plugin = PluginOptions::new(ConfigFile {
            path: Some(flags.plugin_config.unwrap_or(PLUGIN_CONFIG.into())),
            named: flags.plugin_configs,
            flags: Box::new(|_| {}),
        });
        let cri = Cri {
            host: Host::visible(),
            socket: flags.cri_socket.clone(),
        };
        (plugin.cri_socket, plugin.install_hook) = (flags.cri_socket, flags.install_hook);
        (plugin.hands_over, plugin.has_dra_driver) = (flags.hands_over, true);
        let (role, roles) = watch::channel(Role {
            leads: !flags.hands_over,
            ..Role::default()
        });

        all.spawn("the health monitor", |it| health::run(it, monitor.clone()));
        all.spawn("the driver config", |it| {
            driver_config::run(it, monitor.clone(), interval)
        });
        all.spawn("the settings store", |it| settings::run(it, publisher));
        all.spawn("the settings recovery", settings_recovery::run);
        all.spawn("the XID filter", |it| {
            xid_filter::run(it, monitor.clone(), xids, stored.clone())
        });
        if flags.refreshes_cdi_spec {
            all.spawn_graceful("the CDI refresh", |it| {
                cdi_refresh::run(it, monitor.subscribe(), interval)
            });
        }
        let address = flags.node.as_ref().map(|node| node.address.clone());
        let (sliced, in_slices) = watch::channel(Default::default());
        all.spawn_graceful("the DRA driver", |it| {
            dra::run(it, address, flags.hands_over, roles.clone(), sliced)
        });
        let sends_events = flags.node.as_ref().is_some_and(|node| node.events);
        let nodes = (flags.node).map(|node| spawn_node_services(all, node, monitor, &cri, &roles));
        let (cleared, clearance) = watch::channel(Default::default());
        let layout = mig::Inputs {
            flags: flags.mig,
            monitor: monitor.clone(),
            roles: roles.clone(),
            nodes: nodes.clone(),
            sends_events,
        };
        all.spawn("the MIG layout", |it| mig::run(it, layout, cleared));
        if flags.tests_at_boot {
            all.spawn("the boot test", |it| {
                boot_test::run(it, monitor.clone(), clearance.clone(), tested)
            });
        }
        all.spawn_graceful("MPS", |it| {
            mps::run(it, Root::of_host(), monitor.clone(), roles.clone())
        });
        let inputs = Inputs {
            in_slices,
            clearance: Some(clearance),
            is_tested,
            snapshots: monitor.subscribe(),
            stored: (!has_own_file).then(|| stored.clone()),
            nodes,
            may_idle: flags.idles_without_gpu && matches!(has_gpu_hardware(), Ok(false)),
        };
        all.spawn_graceful("the device plugin", |it| {
            device_plugin::run(it, plugin, inputs, role)
        });
        all.spawn("the NRI plugin", |it| {
            nri::run_if_enabled(it, flags.nri, cri, stored.clone(), roles)
        });
        // Not graceful, since any client on the network could delay the shutdown.
        match listener {
            Some(listener) => all.spawn("the metrics endpoint", |it| {
                let routes = exporter.clone().routes(it.statuses());
                metrics::run(it, listener, routes, None)
            }),
            None => all.spawn("the metrics endpoint", |it| {
                metrics::run_if_enabled(it, exporter.clone(), stored)
            }),
        }
        all.spawn_graceful("the API", |it| {
            api::run(it, socket, monitor.clone(), exporter.clone())
        });
        Ok(())
    })
}

fn spawn_node_services(
    all: &mut Supervisor,
    flags: NodeFlags,
    monitor: &Arc<Monitor>,
    cri: &Cri,
    roles: &watch::Receiver<Role>,
) -> watch::Receiver<Watched> {
    let (publisher, nodes) = watch::channel(Watched::default());
    let name = flags.address.name.clone();
    all.spawn("the Node watch", |it| {
        node_watch::run(it, flags.address, publisher)
    });
    all.spawn_graceful("the Node report", |it| {
        node_report::run(
            it,
            flags.report,
            monitor.clone(),
            nodes.clone(),
            roles.clone(),
        )
    });
    all.spawn("the driver pause", |it| {
        driver_pause::run(it, monitor.clone(), nodes.clone())
    });
    if flags.events {
        all.spawn("the event sender", |it| {
            events::run(
                it,
                name,
                cri.clone(),
                monitor.subscribe(),
                nodes.clone(),
                roles.clone(),
            )
        });
    }
    nodes
}

/// `gpu-feature-discovery`.
pub fn feature_discovery(options: FeatureOptions, driver: DriverSettings) -> Result<()> {
    supervise(SHUTDOWN, |all| {
        let monitor = Arc::new(Monitor::start(HealthConfig::new(driver))?);
        all.spawn_graceful("the labeller", |it| {
            feature_labels::run(it, options, monitor)
        });
        Ok(())
    })
}

/// `config-manager`.
pub fn config_manager(options: LinkOptions, is_oneshot: bool) -> Result<()> {
    supervise(SHUTDOWN, |all| {
        if is_oneshot {
            all.spawn("the config link", |it| config_link::once(it, options));
        } else {
            let (publisher, nodes) = watch::channel(Watched::default());
            all.spawn("the Node watch", |it| {
                node_watch::run(it, options.node.clone(), publisher)
            });
            all.spawn("the config link", |it| config_link::run(it, options, nodes));
        }
        Ok(())
    })
}

/// The flags of `dcgm-exporter`.
pub struct ExporterFlags {
    pub addresses: Vec<SocketAddr>,
    pub web_config: Option<PathBuf>,
    pub interval: Duration,
    pub dcgm: DcgmOptions,
    pub kubelet: Kubelet,
    pub with_pod_labels: bool,
}

/// `dcgm-exporter`: the agent's metrics and its health monitor, alone.
pub fn exporter(flags: ExporterFlags, driver: DriverSettings) -> Result<()> {
    flags
        .web_config
        .as_deref()
        .map(Protection::read)
        .transpose()?;
    supervise(SHUTDOWN, |all| {
        let listener = metrics::listen(&flags.addresses, "--address")?;
        let mut config = HealthConfig::new(driver);
        config.probe_interval = flags.interval;
        let monitor = Arc::new(Monitor::start(config)?);
        let exporter = Exporter::new(monitor.clone(), flags.dcgm, flags.kubelet);
        all.spawn("the health monitor", |it| health::run(it, monitor));
        if flags.with_pod_labels {
            all.spawn("the pod labels", |it| pod_labels::run(it, exporter.clone()));
        }
        all.spawn("the metrics endpoint", |it| {
            // The probes of NVIDIA's chart use this path.
            let routes = exporter
                .routes(it.statuses())
                .route("/health", get(async || "OK"));
            metrics::run(it, listener, routes, flags.web_config)
        });
        Ok(())
    })
}

/// `nvidia-device-plugin`.
pub fn device_plugin(
    plugin: PluginOptions,
    driver: DriverSettings,
    needs_driver: bool,
) -> Result<()> {
    supervise(SHUTDOWN, |all| {
        let monitor = Arc::new(Monitor::start(HealthConfig::new(driver))?);
        let (mut snapshots, (role, roles)) = (monitor.subscribe(), watch::channel(Role::default()));
        // With /mps mounted, the daemons are those of another pod.
        if let Some(root) = Some(Root::find(None)).filter(|root| !root.is_in_pod()) {
            all.spawn_graceful("MPS", |it| mps::run(it, root, monitor.clone(), roles));
        }
        all.spawn("the health monitor", |it| health::run(it, monitor));
        all.spawn("the device plugin", |it| async move {
            if needs_driver {
                device_plugin::require_driver(&mut snapshots).await?;
            }
            let inputs = Inputs {
                snapshots,
                stored: None,
                nodes: None,
                clearance: None,
                is_tested: watch::channel(true).1,
                in_slices: watch::channel(Default::default()).1,
                may_idle: false,
            };
            device_plugin::run(it, plugin, inputs, role).await
        });
        Ok(())
    })
}

/// `mps-control-daemon`.
pub fn mps_control_daemon(file: ConfigFile, driver: DriverSettings) -> Result<()> {
    supervise(SHUTDOWN, |all| {
        let monitor = Arc::new(Monitor::start(HealthConfig::new(driver))?);
        let (role, roles) = watch::channel(Role::default());
        all.spawn("the health monitor", |it| health::run(it, monitor.clone()));
        all.spawn("the config", |it| mps::follow_config(it, file, role));
        all.spawn_graceful("MPS", |it| mps::run(it, Root::find(None), monitor, roles));
        Ok(())
    })
}

/// What `nvidia-ctk-installer` does besides installing.
pub struct InstallerFlags {
    pub pid_file: PathBuf,
    pub is_daemon: bool,
    pub cleanup_on_exit: bool,
    pub nri: Option<(NriPlugin, Rules)>,
}

/// `nvidia-ctk-installer`. `installed` is called once the install has succeeded.
pub fn installer(
    desired: Desired,
    flags: InstallerFlags,
    installed: impl FnOnce(&Desired, Outcome) -> Result<()>,
) -> Result<()> {
    // A repair may be restarting the engine, and must not be cut short.
    let shutdown = Shutdown {
        on_hangup: true,
        grace: None,
    };
    let desired = Arc::new(desired);
    // No other installer may start until the cleanup is over.
    let mut _locks = None;
    supervise(shutdown, |all| {
        let pid_file = Arc::new(PidFile::acquire(flags.pid_file)?);
        _locks = Some((desired.toolkit.own()?, pid_file.clone()));
        let outcome = reconcile(&desired, Pass::Install)?;
        installed(&desired, outcome)?;
        if !flags.is_daemon {
            return Ok(());
        }
        all.spawn_graceful("the installer", |it| {
            install_repair::run(it, desired.clone(), outcome)
        });
        if let Some((plugin, rules)) = flags.nri {
            all.spawn("the NRI plugin", |it| {
                nri::run(it, plugin, move || rules.clone())
            });
        }
        all.spawn("the ready file", |it| ready_file::run(it, pid_file));
        Ok(())
    })?;
    match flags.is_daemon && flags.cleanup_on_exit {
        true => withdraw(&desired),
        false => Ok(()),
    }
}
