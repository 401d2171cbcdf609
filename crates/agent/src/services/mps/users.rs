//! Whether a daemon may start or stop. Neither may happen under a pod that counts on the other.

use std::cell::OnceCell;

use gpukit_holders::{DeviceHolders, DeviceOverview, Holder, Overview};
use gpukit_kube::live_pods::{self, LiveDevice};
use gpukit_kube::pod_resources::PodDevice;
use gpukit_linux::host::Host;
use gpukit_model::inventory::{Driver, DriverSettings};
use gpukit_model::{ErrorKind, Problem, Result};
use gpukit_mps::{Daemon, Root};

/// Who uses the GPUs, which is read when it is first needed.
pub(super) struct Users<'a> {
    settings: &'a DriverSettings,
    overview: OnceCell<Result<Overview>>,
    pods: OnceCell<Result<Vec<LiveDevice>>>,
}

pub(super) fn waits(cause: String) -> Problem {
    Problem::new(cause, "let that work end").with_kind(ErrorKind::Refused)
}

impl<'a> Users<'a> {
    pub(super) fn new(settings: &'a DriverSettings) -> Self {
        Self {
            settings,
            overview: OnceCell::new(),
            pods: OnceCell::new(),
        }
    }

    fn holders(&self, uuid: &str) -> Result<Option<&DeviceOverview>> {
        let overview = self.overview.get_or_init(|| Overview::read(self.settings));
        let mut rows = overview.as_ref().map_err(Problem::clone)?.devices.iter();
        Ok(rows.find(|row| row.device.uuid == uuid))
    }

    /// The pods that have been given the device in that way, whether or not their containers run.
    fn pods(&self, uuid: &str, has_mps: bool) -> Result<Vec<&PodDevice>> {
        let pods = self
            .pods
            .get_or_init(|| live_pods::devices(Host::visible().as_ref()));
        let all = pods.as_ref().map_err(Problem::clone)?.iter();
        Ok(all
            .filter(|it| it.is_of(uuid) && it.has_mps == has_mps)
            .map(|it| &it.device)
            .collect())
    }

    fn check_pods(&self, uuid: &str, has_mps: bool, action: &str) -> Result<()> {
        self.pods(uuid, has_mps)?
            .first()
            .map_or(Ok(()), |PodDevice { namespace, pod, .. }| {
                Err(waits(format!(
                    "its MPS daemon {action} while it is held by {namespace}/{pod}"
                )))
            })
    }

    /// Work that began without MPS would lose the GPU to the daemon. A pod that has a share and no
    /// process on the GPU does not count, since it is waiting for this daemon, as after a reboot.
    pub(super) fn admit_start(&self, uuid: &str) -> Result<()> {
        self.check_pods(uuid, false, "does not start")?;
        let sharing = self.pods(uuid, true)?;
        let is_in_the_way = |Holder {
                                 identity,
                                 leader,
                                 pids,
                                 ..
                             }: &Holder| {
            let is_it = |it: &&PodDevice| {
                (Some(&it.namespace), Some(&it.pod))
                    == (identity.namespace.as_ref(), identity.pod.as_ref())
            };
            !pids.is_empty() || (leader.is_some() && !sharing.iter().any(is_it))
        };
        let is_busy = |held: &DeviceHolders| {
            held.unattributed.is_work() || held.blocking().any(is_in_the_way)
        };
        let busy = self
            .holders(uuid)?
            .filter(|row| row.holders.as_ref().is_some_and(is_busy));
        (busy.and_then(DeviceOverview::who_holds)).map_or(Ok(()), |who| {
            Err(waits(format!(
                "its MPS daemon does not start while it {who}"
            )))
        })
    }

    /// A pod that is no client now may become one, and would then have no limits. For shares this needs
    /// no NVML, so that a module whose libraries have been replaced can be let go of.
    pub(super) fn admit_stop(&self, daemon: &Daemon, driver: Option<&Driver>) -> Result<()> {
        self.check_pods(&daemon.name, true, "stays as it is")?;
        // One that does not answer is of no use to anyone.
        let clients = driver.and_then(|driver| daemon.clients(driver).ok());
        match clients.unwrap_or_default().len() {
            0 => Ok(()),
            count => Err(waits(format!(
                "its MPS daemon stays as it is while it has {count} clients"
            ))),
        }
    }

    /// Without an agent the kubelet lists a claim's pod for ever, so only containers count.
    fn admit_stop_of_claim(&self, daemon: &Daemon) -> Result<()> {
        let devices = daemon
            .spec()?
            .into_iter()
            .flat_map(|(spec, _)| spec.devices);
        for device in devices {
            let row = self.holders(&device.uuid)?;
            let mut holders = row
                .into_iter()
                .flat_map(|row| &row.holders)
                .flat_map(|held| held.blocking());
            if let Some(pod) = holders.find(|it| it.identity.pod.is_some() && it.leader.is_some()) {
                return Err(waits(format!(
                    "its MPS daemon stays as it is while it is held by {pod}"
                )));
            }
        }
        Ok(())
    }

    pub(super) fn stop_if_unused(&self, daemon: &Daemon, driver: Result<&Driver>) -> Result<()> {
        if !daemon.is_for_shares() {
            self.admit_stop_of_claim(daemon)?;
        }
        self.admit_stop(daemon, driver.clone().ok())?;
        daemon.stop(driver)
    }
}

/// Stops each daemon that no pod uses, those of claims too. Returns, by name, what became of each.
pub fn stop_unused(
    root: &Root,
    driver: &Result<Driver>,
    settings: &DriverSettings,
) -> Result<Vec<(String, Result<()>)>> {
    let users = Users::new(settings);
    let stop = |daemon: Daemon| {
        let stopped = users.stop_if_unused(&daemon, driver.as_ref().map_err(Problem::clone));
        (daemon.name, stopped)
    };
    Ok(root.daemons()?.into_iter().map(stop).collect())
}
