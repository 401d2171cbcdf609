//! Updates the device plugin every second, and whenever a GPU's health changes.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpukit_config::plugin::{CONFIG_LABEL, Config};
use gpukit_health::Snapshot;
use gpukit_kube::claims::{ClaimOffer, records};
use gpukit_kube::plugin::{Choice, DevicePlugin, PluginOptions, SocketWatch};
use gpukit_model::{Problem, Remedy, Result};
use gpukit_settings::Settings;
use tokio::sync::watch;

use super::mig::Clearance;
use super::node_watch::Watched;
use super::settings::Stored;
use crate::supervisor::{REPORT_BUG, Service, State, blocking};

const INTERVAL: Duration = Duration::from_secs(1);
/// The least time between updates, so that a storm of events does not cause a storm of updates.
const MIN_INTERVAL: Duration = Duration::from_millis(50);
/// How long a start waits for the label that chooses the config.
const LABEL_WAIT: Duration = Duration::from_secs(3);
/// The last lists stand for this long while a changed node is checked against its MIG layout.
const CLEARANCE_WAIT: Duration = Duration::from_secs(10);
/// A socket exists for a moment before the kubelet listens on it.
const LISTEN_TIME: Duration = Duration::from_millis(5);

pub(super) const STANDS_BY: &str = "it stands by with the device plugin";

/// What the other services must know of the plugin.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Role {
    /// Whether this agent is the node's. It is not while it stands by, or once it has handed over.
    pub(crate) leads: bool,
    /// The node has no GPU, and need not have one.
    pub(crate) is_idle: bool,
    /// The GPUs are to stay idle for the test that follows a boot.
    pub(crate) awaits_test: bool,
    /// The config that the labels describe.
    pub(crate) config: Option<Config>,
    /// `None` until the driver has answered or failed, and on a node that is idle.
    pub(crate) claims: Option<Arc<ClaimOffer>>,
}

pub(crate) struct Inputs {
    pub(crate) snapshots: watch::Receiver<Snapshot>,
    /// If given, the settings switch the plugin on and off. Its values always come from its config
    /// file, because stored settings take effect only once they have been applied to all files.
    pub(crate) stored: Option<Stored>,
    pub(crate) nodes: Option<watch::Receiver<Watched>>,
    /// The UUIDs of the GPUs that the node's ResourceSlices list.
    pub(crate) in_slices: watch::Receiver<BTreeSet<String>>,
    /// `None` in a process that keeps no MIG layout.
    pub(crate) clearance: Option<watch::Receiver<Clearance>>,
    /// Whether this boot has had its test, or needs none.
    pub(crate) is_tested: watch::Receiver<bool>,
    /// There is no GPU on the PCI bus, and that is no failure.
    pub(crate) may_idle: bool,
}

pub(crate) async fn run(
    service: Service,
    options: PluginOptions,
    mut inputs: Inputs,
    roles: watch::Sender<Role>,
) -> Result<()> {
    let mut plugin = None;
    tokio::select! {
        biased;
        () = service.stopping() => {}
        failed = serve(&service, Arc::new(options), &mut inputs, &roles, &mut plugin) => return failed,
    }
    if let Some(plugin) = plugin {
        match plugin.hand_over().await {
            Ok(has_successor) => roles.send_modify(|role| role.leads &= !has_successor),
            Err(problem) => tracing::warn!("cannot hand over to the next agent: {problem}"),
        }
    }
    Ok(())
}

async fn serve(
    service: &Service,
    options: Arc<PluginOptions>,
    inputs: &mut Inputs,
    roles: &watch::Sender<Role>,
    plugin: &mut Option<DevicePlugin>,
) -> Result<()> {
    let publish = |role: Role| roles.send_if_modified(|old| std::mem::replace(old, role) != *old);
    if let Some(nodes) = inputs
        .nodes
        .as_mut()
        .filter(|_| options.config_file.named.is_some())
    {
        let answered = nodes.wait_for(|watched| !matches!(watched, Watched::Waiting));
        let _ = tokio::time::timeout(LABEL_WAIT, answered).await;
    }
    let (mut sockets, mut has_own_unit) = (SocketWatch::default(), false);
    let mut uncleared = None;
    loop {
        let mut warnings = Vec::new();
        let (mut has_only_dra, mut has_only_old_claims) = (false, false);
        if let Some(stored) = &mut inputs.stored {
            if plugin.is_none() {
                stored.changed().await.remedy(REPORT_BUG)?;
            }
            has_only_dra = (stored.borrow().as_ref()).is_some_and(|it| it.agent().dra_driver);
            let has_old_claims =
                records::are_left_by_settings(has_only_dra).unwrap_or_else(|problem| {
                    warnings.push(problem.to_string());
                    false
                });
            let is_off =
                !has_only_dra && !is_switched_on(stored, &mut has_own_unit, &mut warnings).await?;
            has_only_old_claims = is_off && has_old_claims;
            if is_off && !has_old_claims {
                *plugin = None;
                publish(Role {
                    leads: true,
                    is_idle: false,
                    awaits_test: false,
                    config: Some(Config::default()),
                    claims: None,
                });
                service.report_with(State::Off, warnings);
                continue;
            }
        }
        let plugin = plugin.get_or_insert_with(|| {
            service.report_with(State::Starting, warnings.clone());
            DevicePlugin::new(options.clone())
        });
        // It is read first, so that the snapshot has what the test has found.
        let is_tested = *inputs.is_tested.borrow();
        let mut snapshot = inputs.snapshots.borrow_and_update().clone();
        let mut is_starting = snapshot.is_starting();
        if !is_tested && snapshot.inventory.is_ok() && !snapshot.devices.is_empty() {
            snapshot.inventory = Err(Problem::new(
                "the GPUs have yet to be tested",
                "wait a moment",
            ));
            is_starting = true;
        }
        let choice = inputs.follow_node(&mut snapshot);
        let is_cleared = match (&mut inputs.clearance, &snapshot.inventory) {
            (Some(clearance), Ok(inventory)) => clearance.borrow_and_update().covers(inventory),
            _ => true,
        };
        if is_cleared {
            uncleared = None;
        } else if uncleared.get_or_insert_with(Instant::now).elapsed() > CLEARANCE_WAIT {
            let cause = "it is not known whether the GPUs have the declared MIG layout";
            snapshot.inventory = Err(Problem::new(cause, "see `gpukit mig`"));
        } else if let Some(clearance) = &mut inputs.clearance {
            let _ = tokio::time::timeout(INTERVAL, clearance.changed()).await;
            continue;
        }
        let is_idle = inputs.may_idle && snapshot.devices.is_empty();
        let choice = if has_only_dra || has_only_old_claims {
            Choice::OnlyDra
        } else {
            choice
        };
        let in_slices = inputs.in_slices.borrow().clone();
        let state = match plugin
            .update(snapshot, choice, &in_slices, &mut warnings)
            .await
        {
            Err(_) if is_starting => State::Starting,
            Err(_) if is_idle => State::Ready("it is idle, as the node has no NVIDIA GPU".into()),
            result => result.into(),
        };
        service.report_with(state, warnings);
        publish(Role {
            leads: plugin.leads(),
            is_idle,
            config: plugin.config().cloned(),
            awaits_test: !is_tested,
            claims: plugin
                .claims()
                .filter(|_| !is_starting && !is_idle)
                .cloned()
                .map(|offer| {
                    if has_only_old_claims {
                        offer.closed()
                    } else {
                        offer
                    }
                })
                .map(Arc::new),
        });
        tokio::select! {
            changed = inputs.snapshots.changed() => changed.remedy(REPORT_BUG)?,
            () = sockets.changed() => {
                // The next update reports a failure.
                if plugin.maintain_sockets().await.is_err() {
                    tokio::time::sleep(LISTEN_TIME).await;
                    let _ = plugin.maintain_sockets().await;
                }
                continue;
            }
            () = tokio::time::sleep(INTERVAL) => continue,
        }
        tokio::time::sleep(MIN_INTERVAL).await;
    }
}

impl Inputs {
    /// Returns the config that the Node asks for. While it is paused, no GPU is offered.
    fn follow_node(&self, snapshot: &mut Snapshot) -> Choice {
        let Some(watched) = self.nodes.as_ref().map(watch::Receiver::borrow) else {
            return Choice::Default;
        };
        let Some(node) = watched.last_seen() else {
            return Choice::Unknown;
        };
        if let Some(pause) = gpukit_cluster::pause(node) {
            snapshot.inventory = Err(pause);
        }
        gpukit_cluster::label(node, CONFIG_LABEL)
            .map_or(Choice::Default, |name| Choice::Named(name.into()))
    }
}

async fn is_switched_on(
    stored: &mut Stored,
    has_own_unit: &mut bool,
    warnings: &mut Vec<String>,
) -> Result<bool> {
    if !(stored.borrow_and_update().as_ref()).is_some_and(Settings::runs_plugin) {
        return Ok(false);
    }
    match blocking(gpukit_settings::plugin_unit).await? {
        Ok(unit) => *has_own_unit = unit.is_some(),
        // The last answer holds. If it is wrong, our plugin still yields its socket.
        Err(problem) => warnings.push(problem.to_string()),
    }
    if *has_own_unit {
        warnings.push("leaving the device plugin to its own systemd unit".to_owned());
    }
    Ok(!*has_own_unit)
}

/// Waits for the driver's first answer, and fails if there is no driver. NVML takes many seconds to
/// start on idle GPUs. If it hangs, the monitor's timeout ends the wait.
pub(crate) async fn require_driver(snapshots: &mut watch::Receiver<Snapshot>) -> Result<()> {
    let first = snapshots.wait_for(|snapshot| !snapshot.is_starting()).await;
    let Err(problem) = &first.remedy(REPORT_BUG)?.inventory else {
        return Ok(());
    };
    let or_wait = "to wait for the driver instead, give --fail-on-init-error=false";
    Err((problem.clone()).with_remedy(format!("{}; {or_wait}", problem.remedy)))
}
