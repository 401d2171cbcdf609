//! One attempt to reach the declared layout. All of it blocks.

use std::path::PathBuf;
use std::time::Duration;

use gpukit_linux::host::Host;
use gpukit_mig::declared::{self, LABEL};
use gpukit_mig::parted::Configs;
use gpukit_mig::{Change, Declared, Obstacle, Origin, Resets};
use gpukit_model::inventory::DriverSettings;
use gpukit_model::{ErrorKind, Problem, Result};
use gpukit_settings::transaction;

use crate::supervisor::State;

#[derive(Debug, Clone)]
pub struct MigFlags {
    pub follows_label: bool,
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
}

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Progress {
    Undeclared,
    /// With the layout's name.
    Reached(String),
    /// With what it waits for, if that is known.
    Waiting(Option<Problem>),
    Failed(Problem),
}

impl Progress {
    /// Work that is in the way is no failure of the agent's.
    pub(super) fn state(&self, warnings: &mut Vec<String>) -> State {
        match self {
            Self::Undeclared => State::Off,
            Self::Reached(layout) => State::Ready(layout.clone()),
            Self::Waiting(why) => {
                warnings.extend(why.iter().map(|why| format!("the MIG layout waits: {why}")));
                State::Ready("it waits".to_owned())
            }
            Self::Failed(problem) => State::Failed(problem.clone()),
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
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.stored == Ok(None) && self.wanted == Ok(None)
    }

    pub(super) fn is_new(&self) -> bool {
        self.wanted != self.stored
    }

    /// `cordoned` is called once no device that is to end can be given out.
    pub(super) fn pursue(
        &self,
        settings: &DriverSettings,
        resets: Resets,
        cordoned: impl Fn(),
    ) -> Progress {
        let lock = match declared::lock(Duration::ZERO) {
            Ok(lock) => lock,
            Err(problem) if problem.kind == ErrorKind::TimedOut => return Progress::Waiting(None),
            Err(problem) => return Progress::Failed(problem),
        };
        if Declared::load() != self.stored {
            return Progress::Waiting(None);
        } else if self.is_withdrawn {
            return declared::forget(&lock)
                .map_or_else(Progress::Failed, |()| Progress::Undeclared);
        }
        let pursue = |declared: &Declared| {
            let change = Change::begin(declared, settings, &lock)?;
            cordoned();
            Ok(change
                .finish(resets)
                .map_or_else(Progress::Failed, |outcome| {
                    for plan in &outcome.done {
                        tracing::info!("GPU {}: {plan}", plan.gpu.index);
                    }
                    match outcome.result() {
                        Ok(()) => Progress::Reached(declared.to_string()),
                        Err(why)
                            if outcome
                                .obstacles
                                .values()
                                .all(|it| matches!(it, Obstacle::Held(_))) =>
                        {
                            Progress::Waiting(Some(why))
                        }
                        Err(problem) => Progress::Failed(problem),
                    }
                }))
        };
        let stored = || {
            self.stored
                .clone()?
                .as_ref()
                .map_or(Ok(Progress::Undeclared), pursue)
        };
        let progress = match self.wanted.clone().transpose() {
            None => stored(),
            // A layout that cannot be had changes nothing, so the one before it stays in force.
            Some(wanted) => wanted
                .and_then(|it| pursue(&it))
                .inspect_err(|_| drop(self.is_new().then(stored))),
        };
        progress.unwrap_or_else(Progress::Failed)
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
    if !sources.is_empty() && !gpukit_health::is_driver_released() {
        sources.pursue(settings, flags.resets, || {});
    }
}
