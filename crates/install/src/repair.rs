//! Decides when the installer's daemon reconciles each part of an install again.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use gpukit_model::{ErrorKind, Problem, Result};
use tracing::{debug, warn};

use crate::desired::{Desired, Part};
use crate::reconcile::{Outcome, Pass, reconcile};

/// How often [`Watcher::repair_due`] should be called. It compares the files' attributes.
pub const INTERVAL: Duration = Duration::from_secs(1);
/// How often the files are read whole, for damage that changes no attribute.
const FULL_CHECK: Duration = Duration::from_secs(300);
const MAX_BACK_OFF: Duration = Duration::from_secs(300);
/// After this long without trouble, the back-off starts again from its shortest.
const QUIET: Duration = Duration::from_secs(900);

/// Inode, size and time of the last change, for each path that exists.
type Stamps = Vec<Option<(u64, u64, i64, i64)>>;

pub struct Watcher([Watch; 3]);

struct Watch {
    part: Part,
    /// Taken before the last check, so that no change during it is missed.
    stamps: Option<Stamps>,
    checked: Instant,
    state: Result<()>,
    troubled: Instant,
    back_off: Duration,
}

impl Watcher {
    /// `first` is the outcome of the install.
    pub fn new(first: Outcome) -> Self {
        Self(Part::ALL.map(|part| Watch {
            part,
            stamps: None,
            checked: Instant::now(),
            state: if part == Part::Engines {
                state_after(first)
            } else {
                Ok(())
            },
            troubled: Instant::now(),
            back_off: Duration::ZERO,
        }))
    }

    /// Why the install is not ready, as of the last check.
    pub fn state(&self) -> Result<()> {
        self.0.iter().try_for_each(|watch| watch.state.clone())
    }

    /// Repairs what may have changed.
    pub fn repair_due(&mut self, desired: &Desired) {
        let [toolkit, rest @ ..] = &mut self.0;
        toolkit.repair_if_due(desired);
        // No spec or engine may be made to name a toolkit that is damaged.
        if toolkit.state.is_ok() {
            rest.iter_mut()
                .for_each(|watch| watch.repair_if_due(desired));
        }
    }
}

impl Watch {
    fn repair_if_due(&mut self, desired: &Desired) {
        let stamps = Some(stamps(&desired.watched(self.part)));
        let is_due =
            self.state.is_err() || stamps != self.stamps || self.checked.elapsed() > FULL_CHECK;
        if !is_due || self.troubled.elapsed() < self.back_off {
            return;
        }
        let result = reconcile(desired, Pass::Repair(self.part));
        let changed = result.as_ref().is_ok_and(|outcome| outcome.changed);
        (self.stamps, self.checked) = (stamps, Instant::now());
        self.state = result.clone().and_then(state_after);
        // Each repair of an engine restarts it, and whatever reset its config may do so again.
        if self.state.is_err() || (changed && self.part == Part::Engines) {
            self.back_off = next_back_off(self.back_off, self.troubled.elapsed());
            self.troubled = Instant::now();
        }
        match result {
            Err(problem) => warn!("trying again in {} s: {problem}", self.back_off.as_secs()),
            Ok(_) if !changed => debug!("{:?}: nothing to repair", self.part),
            Ok(_) => {}
        }
    }
}

fn state_after(outcome: Outcome) -> Result<()> {
    let cause = "the engine has yet to be restarted, because that would stop containers";
    match outcome.awaits_restart {
        true => Err(Problem::new(cause, "read the installer's log").with_kind(ErrorKind::Busy)),
        false => Ok(()),
    }
}

fn next_back_off(last: Duration, since_last_trouble: Duration) -> Duration {
    let last = if since_last_trouble > QUIET {
        Duration::ZERO
    } else {
        last
    };
    (2 * last).clamp(2 * INTERVAL, MAX_BACK_OFF)
}

fn stamps(paths: &[PathBuf]) -> Stamps {
    let files = paths.iter().map(|path| path.metadata().ok());
    let stamp =
        |file: std::fs::Metadata| (file.ino(), file.size(), file.ctime(), file.ctime_nsec());
    files.map(|file| file.map(stamp)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_back_off_doubles_up_to_a_limit_and_is_forgotten_after_a_quiet_time() {
        let waits = std::iter::successors(Some(Duration::ZERO), |last| {
            Some(next_back_off(*last, *last))
        });
        let seconds: Vec<_> = waits.take(11).map(|wait| wait.as_secs()).collect();
        assert_eq!(seconds, [0, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]);
        assert_eq!(next_back_off(MAX_BACK_OFF, 2 * QUIET).as_secs(), 2);
    }
}
