//! Brings the daemons of shares in line with the config.

use std::collections::BTreeMap;
use std::fs::File;
use std::time::{Duration, Instant};

use gpukit_health::{hold_driver, is_driver_released};
use gpukit_linux::lock::Lock;
use gpukit_model::inventory::{Driver, DriverSettings};
use gpukit_model::{ErrorKind, Problem, Result};
use gpukit_mps::{Daemon, Root, Spec};

use super::users::{Users, waits};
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

fn daemons(root: &Root) -> Result<Vec<Daemon>> {
    Ok(root
        .daemons()?
        .into_iter()
        .filter(Daemon::is_for_shares)
        .collect())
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
        let (users, mut results) = (Users::new(settings), BTreeMap::new());
        let names = existing
            .into_iter()
            .map(|it| it.name)
            .chain(wanted.iter().flatten().map(|(uuid, _)| uuid.clone()));
        for name in std::collections::BTreeSet::from_iter(names) {
            let (daemon, spec) = (
                self.root.daemon(&name),
                wanted.as_ref().map(|all| all.get(&name)),
            );
            let result = self.keep(&daemon, spec, &driver, &users, is_released);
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
        users: &Users<'_>,
        is_urgent: bool,
    ) -> Result<()> {
        let uuid = &daemon.name;
        let Some((present, version)) = daemon.spec()? else {
            return match wanted.flatten() {
                Some(spec) => self
                    .when_due(uuid, || users.admit_start(uuid))
                    .and_then(|()| daemon.keep(spec, driver)),
                None => daemon.stop(Ok(driver)),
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
        match self.when_due(uuid, || users.admit_stop(daemon, Some(driver))) {
            Err(why) => daemon.keep(&present, driver).and(Err(why)),
            Ok(()) => {
                self.failing_since.remove(uuid);
                daemon.stop(Ok(driver))?;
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
        let users = Users::new(settings);
        for daemon in daemons(&self.root)
            .inspect_err(|problem| tracing::warn!("{problem}"))
            .into_iter()
            .flatten()
        {
            let stopped = match self.root.is_in_pod() {
                true => daemon.stop(Ok(driver)),
                false => users.stop_if_unused(&daemon, Ok(driver)),
            };
            if let Err(problem) = stopped {
                tracing::warn!("{}: {problem}", daemon.name);
            }
        }
    }
}
