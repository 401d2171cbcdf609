//! A restart that is due, in the words that every command uses for it.

use gpukit_model::text::abridged;
use gpukit_model::{ErrorKind, Problem};
use serde::Serialize;

use super::Feature;
use super::impact::Method;
use crate::target::{Caller, Restart, Target};

/// A message names this many containers, and counts the rest.
const MAX_NAMES: usize = 20;
const WITHOUT_RESTART: &str = "docker run --runtime=nvidia -e NVIDIA_VISIBLE_DEVICES=all";

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct PendingRestart {
    /// Those that the restart would stop. `None` if they could not be listed.
    pub containers: Option<Vec<String>>,
    pub cause: String,
    pub remedy: String,
}

/// What the running engine has yet to take up.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Missing {
    Config,
    /// Docker has its config, and lacks a feature. The handler `nvidia` works meanwhile.
    Feature {
        feature: Feature,
        has_handler: bool,
    },
}

impl PendingRestart {
    pub fn stops_nothing(&self) -> bool {
        self.containers.as_ref().is_some_and(Vec::is_empty)
    }

    pub fn problem(&self) -> Problem {
        Problem::new(&self.cause, &self.remedy).with_kind(ErrorKind::Busy)
    }
}

impl Target {
    pub(super) fn describe_restart(&self, method: &Method, missing: Missing) -> PendingRestart {
        let (name, stopped) = (&self.name, self.containers_stopped_by(method));
        let mut cause = match missing {
            Missing::Config => format!("{name} must be restarted before it can use its new config"),
            Missing::Feature { feature, .. } => {
                let feature = match feature {
                    Feature::Gpus => "--gpus",
                    Feature::Cdi => "CDI devices",
                };
                format!("{name} does not offer {feature} until it is restarted")
            }
        };
        let (again, forced) = self.service.caller.commands();
        let by_hand = match method {
            Method::Unit(unit) => format!("run `sudo systemctl restart {unit}`"),
            _ => "restart the engine".to_owned(),
        };
        let now = match forced.filter(|_| *method != Method::ByHand) {
            Some(forced) => format!(", or {forced} to stop them now"),
            None => String::new(),
        };
        let mut remedy = match (&stopped, again) {
            (Ok(names), _) if !names.is_empty() => {
                cause += &format!(", which would stop {}", containers(names));
                format!("{by_hand} once they have ended{now}")
            }
            (Err(error), _) => {
                cause += &format!(", which may stop containers that cannot be listed: {error}");
                format!("{by_hand} once no container runs{now}")
            }
            (Ok(_), Some(again)) if *method == Method::Reload => {
                format!("run {again}, which only reloads it")
            }
            (Ok(_), Some(again)) if *method != Method::ByHand => {
                format!("restart the engine; {again} does that, and stops no container")
            }
            (Ok(_), _) => by_hand,
        };
        remedy += &match missing {
            Missing::Config => ". Until then it runs on its old config".to_owned(),
            Missing::Feature {
                has_handler: true, ..
            } => {
                format!(". Until then, `{WITHOUT_RESTART}` gives a container the GPUs")
            }
            Missing::Feature {
                has_handler: false, ..
            } => {
                format!(". Without a restart, `sudo gpukit install` makes `{WITHOUT_RESTART}` work")
            }
        };
        PendingRestart {
            containers: stopped.ok(),
            cause,
            remedy,
        }
    }

    /// The restart that is due, as `gpukit install` would make it.
    pub(crate) fn pending_restart(&self, missing: Missing, needs_start: bool) -> PendingRestart {
        let mut target = self.clone();
        target.service.restart = Restart::Auto;
        target.describe_restart(&target.method(None, needs_start), missing)
    }
}

impl Caller {
    /// The command that makes a harmless restart, and the way to allow any restart.
    fn commands(self) -> (Option<&'static str>, Option<&'static str>) {
        match self {
            Self::Install => (
                Some("`sudo gpukit install`"),
                Some("run `sudo gpukit install --restart`"),
            ),
            Self::Uninstall => (
                Some("`sudo gpukit uninstall`"),
                Some("run `sudo gpukit uninstall --restart`"),
            ),
            Self::Installer => (None, Some("give --restart or set RUNTIME_RESTART_MODE")),
            Self::PackageRemoval => (None, None),
        }
    }
}

/// As in "the containers db, web".
pub(crate) fn containers(names: &[String]) -> String {
    listed("container", names)
}

pub(crate) fn listed(noun: &str, names: &[String]) -> String {
    let plural = if names.len() == 1 { "" } else { "s" };
    format!("the {noun}{plural} {}", abridged(names, MAX_NAMES))
}
