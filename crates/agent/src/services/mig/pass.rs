//! One attempt to reach the declared layout. All of it blocks.

use std::path::PathBuf;
use std::time::Duration;

use gpukit_linux::host::Host;
use gpukit_mig::declared::{self, LABEL};
use gpukit_mig::parted::Configs;
use gpukit_mig::{Change, Declared, Obstacle, Origin, Outcome, Resets};
use gpukit_model::inventory::DriverSettings;
use gpukit_model::{ErrorKind, Problem, Result};
use gpukit_settings::transaction;

use crate::supervisor::State;

#[derive(Debug, Clone)]
pub struct MigFlags {
    pub follows_label: bool,
    /// This is the chart's agent, so no other would follow the label.
    pub is_of_chart: bool,
    /// The layouts that the label can name, besides the default ones.
    pub configs: Option<PathBuf>,
    pub resets: Resets,
}

pub(super) enum Label {
    /// The Node has not been seen, or its label is not followed.
    Unknown,
    Absent,
    Named(String),
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Sources {
    pub(super) stored: Result<Option<Declared>>,
    /// What the label or the settings ask for.
    pub(super) wanted: Result<Option<Declared>>,
    /// The label or the setting from which `stored` came is gone.
    is_withdrawn: bool,
    pub(super) has_label: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Progress {
    Undeclared,
    /// With the layout's name.
    Reached(String),
    /// With what it waits for, if that is known.
    Waiting(Option<Problem>),
    Failed(Problem),
    /// A failure that costs the GPUs nothing to try again soon.
    Blocked(Problem),
    /// The label names no layout, or one that does not fit. The one before it stays in force.
    Rejected(Problem),
}

impl Progress {
    /// Work that is in the way is no failure of the agent's. Nor is a wrong label, which would stop
    /// an upgrade of the whole cluster if the agent were not ready.
    pub(super) fn state(&self, warnings: &mut Vec<String>) -> State {
        match self {
            Self::Undeclared => State::Off,
            Self::Reached(layout) => State::Ready(layout.clone()),
            Self::Waiting(why) => {
                warnings.extend(why.iter().map(|why| format!("the MIG layout waits: {why}")));
                State::Ready("it waits".to_owned())
            }
            Self::Rejected(why) => {
                warnings.push(format!("keeping the MIG layout as it is: {why}"));
                State::Ready("it keeps the last one".to_owned())
            }
            Self::Failed(problem) | Self::Blocked(problem) => State::Failed(problem.clone()),
        }
    }
}

impl Sources {
    pub(super) fn read(label: &Label, flags: &MigFlags) -> Self {
        let stored = Declared::load();
        let origin = stored.iter().flatten().next().map(|it| it.origin);
        // A pod does not have the host's settings.
        let has_settings = Host::visible().is_some_and(|host| host.is_here());
        let (wanted, source) = match label {
            Label::Named(name) => (by_label(name, flags).map(Some), Some(Origin::Label)),
            _ if origin == Some(Origin::Label) => (
                Ok(None),
                matches!(label, Label::Absent).then_some(Origin::Label),
            ),
            _ if has_settings => (by_settings(), Some(Origin::Settings)),
            _ => (Ok(None), None),
        };
        let is_withdrawn = wanted == Ok(None) && origin.is_some() && origin == source;
        // The service of the settings reports it if they cannot be read.
        let wanted = wanted.or_else(|problem| {
            if source == Some(Origin::Label) {
                Err(problem)
            } else {
                Ok(None)
            }
        });
        Self {
            stored,
            wanted,
            is_withdrawn,
            has_label: matches!(label, Label::Named(_)),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.stored == Ok(None) && self.wanted == Ok(None)
    }

    pub(super) fn is_new(&self) -> bool {
        self.wanted != self.stored
    }

    /// `clear` is called once no device can be given out that the stored layout would end.
    pub(super) fn pursue(
        &self,
        settings: &DriverSettings,
        resets: Resets,
        clear: impl Fn(),
    ) -> Progress {
        let lock = match declared::lock(Duration::ZERO) {
            Ok(lock) => lock,
            Err(problem) if problem.kind == ErrorKind::TimedOut => return Progress::Waiting(None),
            Err(problem) => return Progress::Blocked(problem),
        };
        if Declared::load() != self.stored {
            return Progress::Waiting(None);
        } else if self.is_withdrawn {
            return gpukit_mig::forget(settings, &lock).map_or_else(Progress::Blocked, |warning| {
                warning.inspect(|problem| tracing::warn!("{problem}"));
                clear();
                Progress::Undeclared
            });
        }
        let pursue = |declared: &Declared| {
            let change = Change::begin(declared, settings, &lock)?;
            clear();
            Ok(change
                .finish(resets)
                .map_or_else(Progress::Failed, |outcome| judge(outcome, declared)))
        };
        let stored = || {
            let Some(declared) = self.stored.clone()? else {
                clear();
                return Ok(Progress::Undeclared);
            };
            // A layout that no longer fits, as after a change of GPUs, must not keep them all out of use.
            pursue(&declared).inspect_err(|problem| _ = is_lasting(problem).then(&clear))
        };
        let progress = match self.wanted.clone().transpose() {
            Some(wanted) if self.is_new() => {
                // A layout that cannot be had changes nothing, so the one before it stays in force.
                (wanted.and_then(|it| pursue(&it))).inspect_err(|_| drop(stored()))
            }
            _ => stored(),
        };
        progress.unwrap_or_else(|problem| match is_lasting(&problem) {
            true if self.has_label => Progress::Rejected(problem),
            true => Progress::Failed(problem),
            false => Progress::Blocked(problem),
        })
    }
}

fn is_lasting(problem: &Problem) -> bool {
    problem.kind == ErrorKind::InvalidInput
}

/// A lost GPU is the health monitor's to report. Its return brings a new pass.
fn judge(mut outcome: Outcome, declared: &Declared) -> Progress {
    for plan in &outcome.done {
        tracing::info!("GPU {}: {plan}", plan.gpu.index);
    }
    (outcome.obstacles).retain(|_, it| it.problem().kind != ErrorKind::FaultyGpu);
    let count =
        |is_it: fn(&Obstacle) -> bool| outcome.obstacles.values().filter(|it| is_it(it)).count();
    let (held, failed) = (
        count(|it| matches!(it, Obstacle::Held(_))),
        count(|it| matches!(it, Obstacle::Failed(_))),
    );
    match outcome.result() {
        Ok(()) => Progress::Reached(declared.to_string()),
        Err(why) if held == outcome.obstacles.len() => Progress::Waiting(Some(why)),
        Err(problem) if held > 0 && failed == 0 => Progress::Blocked(problem),
        Err(problem) => Progress::Failed(problem),
    }
}

fn by_label(name: &str, flags: &MigFlags) -> Result<Declared> {
    let configs = flags.configs.as_deref().map(Configs::load).transpose()?;
    let selected = configs.unwrap_or_default().select(Some(name));
    let (name, layout) =
        selected.map_err(|problem| problem.within(format!("the label {LABEL}")))?;
    Ok(Declared {
        origin: Origin::Label,
        name,
        layout,
    })
}

fn by_settings() -> Result<Option<Declared>> {
    Ok(transaction::stored()?
        .partitioning()
        .map(Declared::by_settings))
}

/// For the agent's start on the host, which the engines and the kubelet wait for. The service reports
/// what this leaves.
pub(crate) fn restore(settings: &DriverSettings, flags: &MigFlags) {
    let sources = Sources::read(&Label::Unknown, flags);
    if !sources.is_empty() && !gpukit_mig::is_released_by_others() {
        sources.pursue(settings, flags.resets, || {});
    }
}
