//! Decides when a daemon starts and stops. Neither may happen under a pod that counts on the other.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::time::{Duration, Instant};

use gpukit_health::{hold_driver, is_driver_released};
use gpukit_holders::{DeviceHolders, HolderKind, Overview};
use gpukit_linux::lock::Lock;
use gpukit_model::inventory::{Driver, DriverSettings};
use gpukit_model::{ErrorKind, Problem, Result};
use gpukit_mps::{Daemon, Root, Spec};

use crate::supervisor::State;

/// Between looks at a device's holders, each of which starts NVML. The first look before a stop waits
/// as long, since the kubelet may be admitting a pod with a share that has just been withdrawn.
const RECHECK: Duration = Duration::from_secs(3);
/// A daemon that has failed for this long, and has no pod, is replaced with its servers.
const GIVE_UP: Duration = Duration::from_secs(60);

pub(super) struct Keeper {
    root: Root,
    /// The keeper's lock, and the monitors' lock on the driver.
    locks: Option<(Lock, Option<File>)>,
    /// As it last answered.
    driver: Option<Driver>,
    /// By UUID, when the holders were last looked at, and what was in the way.
    waiting: BTreeMap<String, (Instant, Problem)>,
    failing_since: BTreeMap<String, Instant>,
}

/// The holders, which are read when they are first needed.
struct Holders<'a> {
    settings: &'a DriverSettings,
    overview: OnceCell<Result<Overview>>,
}

impl<'a> Holders<'a> {
    fn new(settings: &'a DriverSettings) -> Self {
        Self {
            settings,
            overview: OnceCell::new(),
        }
    }

    /// Fails if `counts` says that the device's holders are in the way of `action`.
    fn check(
        &self,
        uuid: &str,
        action: &str,
        counts: impl Fn(&DeviceHolders) -> bool,
    ) -> Result<()> {
        let overview = self.overview.get_or_init(|| Overview::read(self.settings));
        let mut rows = overview.as_ref().map_err(Problem::clone)?.devices.iter();
        let held = rows
            .find(|row| row.device.uuid == uuid)
            .filter(|row| row.holders.as_ref().is_some_and(&counts));
        held.and_then(|row| row.who_holds()).map_or(Ok(()), |who| {
            Err(waits(format!("its MPS daemon {action} while it {who}")))
        })
    }

    /// Work that began without MPS would lose the GPU to the daemon's compute mode. A pod that only
    /// has its allocation does not count, since after a reboot it is waiting for this daemon.
    fn admit_start(&self, uuid: &str) -> Result<()> {
        self.check(uuid, "does not start", |held| {
            held.unattributed.is_work() || held.blocking().any(|it| it.leader.is_some())
        })
    }

    /// A pod that is no client now may become one, and would then have no limits.
    fn admit_stop(&self, daemon: &Daemon, driver: &Driver) -> Result<()> {
        self.check(&daemon.name, "stays as it is", |held| {
            held.blocking().any(|it| it.kind == HolderKind::Container)
        })?;
        // One that does not answer is of no use to anyone.
        match daemon.clients(driver).unwrap_or_default().len() {
            0 => Ok(()),
            count => Err(waits(format!(
                "its MPS daemon stays as it is while it has {count} clients"
            ))),
        }
    }
}

fn waits(cause: String) -> Problem {
    Problem::new(cause, "let that work end").with_kind(ErrorKind::Refused)
}

fn daemons(root: &Root) -> Result<Vec<Daemon>> {
    Ok(root
        .daemons()?
        .into_iter()
        .filter(Daemon::is_for_shares)
        .collect())
}

/// Stops each daemon of shares that no pod holds. Returns, by UUID, what became of each.
pub fn stop_unused(
    root: &Root,
    driver: &Driver,
    settings: &DriverSettings,
) -> Result<Vec<(String, Result<()>)>> {
    let holders = Holders::new(settings);
    let stop = |daemon: Daemon| {
        let stopped = holders
            .admit_stop(&daemon, driver)
            .and_then(|()| daemon.stop(driver));
        (daemon.name, stopped)
    };
    Ok(daemons(root)?.into_iter().map(stop).collect())
}

impl Keeper {
    pub(super) fn new(root: Root) -> Self {
        Self {
            root,
            locks: None,
            driver: None,
            waiting: BTreeMap::new(),
            failing_since: BTreeMap::new(),
        }
    }

    /// While `wanted` is not known, the daemons that exist are kept as they are. Also returns warnings.
    pub(super) fn update(
        &mut self,
        wanted: Option<BTreeMap<String, Spec>>,
        driver: Option<Driver>,
        settings: &DriverSettings,
    ) -> (State, Vec<String>) {
        self.driver = driver.or(self.driver.take());
        let results = match self.keep_all(wanted, settings) {
            Ok(results) => results,
            Err(problem) => return (State::Failed(problem), Vec::new()),
        };
        let problems = results
            .iter()
            .filter_map(|(uuid, result)| Some(result.clone().err()?.within(uuid)));
        let (waiting, others): (Vec<_>, Vec<_>) =
            problems.partition(|it| it.kind == ErrorKind::Refused);
        let state = match others.iter().find(|it| it.kind != ErrorKind::Busy) {
            Some(failure) => State::Failed(failure.clone()),
            None if !others.is_empty() => State::Starting,
            None if results.is_empty() => State::Off,
            None => State::Ready(format!("devices: {}", results.len())),
        };
        (state, waiting.iter().map(ToString::to_string).collect())
    }

    fn keep_all(
        &mut self,
        wanted: Option<BTreeMap<String, Spec>>,
        settings: &DriverSettings,
    ) -> Result<BTreeMap<String, Result<()>>> {
        let existing = daemons(&self.root)?;
        let has_none = wanted.as_ref().is_none_or(BTreeMap::is_empty);
        let Some(driver) = self
            .driver
            .clone()
            .filter(|_| !has_none || !existing.is_empty())
        else {
            self.locks = None;
            return Ok(BTreeMap::new());
        };
        if self.locks.is_none() {
            self.locks = self.root.try_lock()?.map(|lock| (lock, hold_driver()));
        }
        if self.locks.is_none() {
            let busy = || {
                Err(waits(
                    "another agent or plugin keeps this node's MPS daemons".into(),
                ))
            };
            return Ok(wanted
                .into_iter()
                .flatten()
                .map(|(uuid, _)| (uuid, busy()))
                .collect());
        }
        // A server keeps the driver in use.
        let is_released = is_driver_released();
        let wanted = if is_released {
            Some(BTreeMap::new())
        } else {
            wanted
        };
        let (holders, mut results) = (Holders::new(settings), BTreeMap::new());
        let names = existing
            .into_iter()
            .map(|it| it.name)
            .chain(wanted.iter().flatten().map(|(uuid, _)| uuid.clone()));
        for name in std::collections::BTreeSet::from_iter(names) {
            let (daemon, spec) = (
                self.root.daemon(&name),
                wanted.as_ref().map(|all| all.get(&name)),
            );
            let result = self.keep(&daemon, spec, &driver, &holders, is_released);
            match &result {
                Err(problem) if problem.kind != ErrorKind::Refused => {
                    _ = self
                        .failing_since
                        .entry(name.clone())
                        .or_insert_with(Instant::now)
                }
                _ => _ = self.failing_since.remove(&name),
            }
            results.insert(name, result);
        }
        // A keeper that only clears up must not keep out one that has shares.
        self.locks.take_if(|_| has_none || is_released);
        Ok(results)
    }

    /// `wanted` is `None` if it is not known.
    fn keep(
        &mut self,
        daemon: &Daemon,
        wanted: Option<Option<&Spec>>,
        driver: &Driver,
        holders: &Holders<'_>,
        is_urgent: bool,
    ) -> Result<()> {
        let uuid = &daemon.name;
        let Some((present, version)) = daemon.spec()? else {
            return match wanted.flatten() {
                Some(spec) => self
                    .when_due(uuid, || holders.admit_start(uuid))
                    .and_then(|()| daemon.keep(spec, driver)),
                None => daemon.stop(driver),
            };
        };
        let is_hopeless = self
            .failing_since
            .get(uuid)
            .is_some_and(|since| since.elapsed() > GIVE_UP);
        if wanted
            .is_none_or(|spec| spec == Some(&present) && version == driver.version && !is_hopeless)
        {
            self.waiting.remove(uuid);
            return daemon.keep(&present, driver);
        }
        if !is_urgent {
            let first = || {
                (
                    Instant::now(),
                    waits("its MPS daemon is about to change".into()),
                )
            };
            self.waiting.entry(uuid.clone()).or_insert_with(first);
        }
        match self.when_due(uuid, || holders.admit_stop(daemon, driver)) {
            Err(why) => daemon.keep(&present, driver).and(Err(why)),
            Ok(()) => {
                self.failing_since.remove(uuid);
                daemon.stop(driver)?;
                wanted
                    .flatten()
                    .map_or(Ok(()), |spec| daemon.keep(spec, driver))
            }
        }
    }

    /// Gives the last refusal again until it is time for another look.
    fn when_due(&mut self, uuid: &str, look: impl FnOnce() -> Result<()>) -> Result<()> {
        if let Some((_, why)) = self
            .waiting
            .get(uuid)
            .filter(|(at, _)| at.elapsed() < RECHECK)
        {
            return Err(why.clone());
        }
        self.waiting.remove(uuid);
        look().inspect_err(|why| {
            _ = self
                .waiting
                .insert(uuid.to_owned(), (Instant::now(), why.clone()))
        })
    }

    /// For a keeper that has no successor. A daemon that pods hold stays, unless it must end with ours.
    pub(super) fn finish(self, settings: &DriverSettings) {
        let Some(driver) = self.driver.as_ref().filter(|_| self.locks.is_some()) else {
            return;
        };
        let results = match self.root.is_in_pod() {
            true => daemons(&self.root).map(|all| {
                all.into_iter()
                    .map(|it| (it.name.clone(), it.stop(driver)))
                    .collect()
            }),
            false => stop_unused(&self.root, driver, settings),
        };
        for (uuid, result) in results.unwrap_or_else(|problem| vec![("MPS".into(), Err(problem))]) {
            if let Err(problem) = result {
                tracing::warn!("{uuid}: {problem}");
            }
        }
    }
}
