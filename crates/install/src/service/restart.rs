//! Makes an engine take up its config, unless that would stop containers.

use std::time::Duration;

use gpukit_model::{Problem, Remedy, Result};
use nix::sys::signal::Signal;
use tracing::{info, warn};

use super::impact::Method;
use super::pending::{self, Missing, PendingRestart};
use super::process::{Instance, retry};
use super::{Feature, docker};
use crate::Run;
use crate::engine::Kind;
use crate::target::{Restart, Target};

/// A process that is still there this long after SIGHUP has not exited for a restart.
const EXIT_TIME: Duration = Duration::from_secs(3);

/// How far a restart has got. What is left to do has been logged as a warning.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Restarted {
    Fully,
    /// Docker has its new config, and still needs a restart for `--gpus` or CDI.
    OnlyReloaded,
    No,
}

fn with_handler(feature: Feature) -> Missing {
    Missing::Feature {
        feature,
        has_handler: true,
    }
}

impl Target {
    /// Makes the engine read its config again, and waits until it serves as it did. Every restart
    /// goes through here, and one that would stop containers is made only if it was allowed.
    pub(crate) fn restart(&self, needs_cri: bool, run: Run) -> Result<Restarted> {
        let name = &self.name;
        let before = match (self.service.restart, self.running()) {
            (Restart::None, _) => {
                info!("note: {name} uses its new config once it is restarted");
                return Ok(Restarted::Fully);
            }
            (Restart::Auto | Restart::Later, Ok(None)) => {
                info!("note: {name} is not running; it uses its new config at its start");
                return Ok(Restarted::Fully);
            }
            (Restart::Auto | Restart::Later, Err(error)) => {
                warn!("{name} must be restarted, but does not answer: {error}");
                return Ok(Restarted::No);
            }
            (Restart::Signal, Err(error)) => {
                let cause = format!("{name} does not answer: {error}");
                return Err(Problem::new(cause, self.read_its_log()));
            }
            (_, before) => before.ok().flatten(),
        };
        let feature = self.needs_restart_for(run);
        let needs_start = feature.is_some();
        if self.service.restart == Restart::Later {
            warn!(
                "{}",
                self.pending_restart(Missing::Config, needs_start).problem()
            );
            return Ok(Restarted::No);
        }
        let method = self.method(before.clone(), needs_start);
        let missing = feature.map_or(Missing::Config, with_handler);
        let pending = self.describe_restart(&method, missing);
        if !self.may_restart(&method, &pending) {
            if needs_start {
                self.hang_up(before, needs_cri, run)?;
            }
            warn!("{}", pending.problem());
            return Ok(match needs_start {
                true => Restarted::OnlyReloaded,
                false => Restarted::No,
            });
        }
        if let Some(names) = pending.containers.filter(|names| !names.is_empty()) {
            warn!(
                "the restart of {name} stops {}",
                pending::containers(&names)
            );
        }
        let Method::Unit(unit) = method else {
            self.hang_up(before, needs_cri, run)?;
            return Ok(Restarted::Fully);
        };
        if run.step(format_args!("restart {name}: systemctl restart {unit}")) {
            self.systemctl(&["restart", &unit])
                .remedy(self.read_its_log())?;
            // CRI-O's socket is not mounted into the GPU Operator's pod.
            if before.is_some() {
                self.await_service(needs_cri)?;
            }
        }
        Ok(Restarted::Fully)
    }

    /// For a Docker that lacks only a feature: why it cannot be restarted now, if it cannot.
    pub(crate) fn held_back_restart(&self, feature: Feature) -> Option<PendingRestart> {
        let pending = self.pending_restart(with_handler(feature), true);
        (!self.may_restart(&self.method(None, true), &pending)).then_some(pending)
    }

    fn may_restart(&self, method: &Method, pending: &PendingRestart) -> bool {
        *method != Method::ByHand && (pending.stops_nothing() || self.service.may_stop_containers)
    }

    /// Brings the engine back once its old config is restored.
    pub(crate) fn revive(&self, needs_cri: bool, run: Run) -> Result<()> {
        // After several failures in a row systemd gives up, and refuses a plain restart too.
        if let Some(unit) = self.unit("is-failed") {
            let _ = self.systemctl(&["reset-failed", unit]);
            self.systemctl(&["start", unit])
                .remedy(self.read_its_log())?;
        } else if self.instance().is_ok() || self.service.restart == Restart::Systemd {
            return match self.restart(needs_cri, run)? {
                Restarted::Fully | Restarted::OnlyReloaded => Ok(()),
                Restarted::No => Err(Problem::new(
                    format!("{} has yet to be restarted for it", self.name),
                    "restart the engine",
                )),
            };
        }
        self.await_service(needs_cri)
    }

    fn hang_up(&self, before: Option<Instance>, needs_cri: bool, run: Run) -> Result<()> {
        let Some(before) = before else {
            // Its next process reads the config anyway.
            return self.await_service(needs_cri);
        };
        let (name, pid) = (&self.name, before.pid);
        let is_docker = self.engine.kind == Kind::Docker;
        let verb = if is_docker { "reload" } else { "restart" };
        if !run.step(format_args!("{verb} {name}: SIGHUP to process {pid}")) {
            return Ok(());
        }
        before.signal(Some(Signal::SIGHUP))?;
        if is_docker {
            self.await_service(false)?;
            return docker::await_reload(self);
        }
        let gone = || {
            self.instance()
                .ok()
                .filter(|now| *now == before)
                .map_or(Ok(()), Err)
        };
        if retry(EXIT_TIME, gone).is_err() {
            warn!("{name} is still the same process; restart it if it ignores SIGHUP");
        }
        self.await_service(needs_cri)
    }
}
