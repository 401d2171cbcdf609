//! Keeps an install whole until a signal comes.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::nri::NriPlugin;
use super::pid_file::PidFile;
use super::signals::Signals;
use super::{Duty, Installer};
use crate::output;

/// How often the files' attributes are compared.
const TICK: Duration = Duration::from_secs(1);
/// How often they are read whole, for damage that changes no attribute.
const FULL_CHECK: Duration = Duration::from_secs(300);
const MAX_BACK_OFF: Duration = Duration::from_secs(300);
/// After this long without trouble, the back-off starts again from its shortest.
const QUIET: Duration = Duration::from_secs(900);

/// Inode, size and time of the last change, for each path that exists.
type Stamps = Vec<Option<(u64, u64, i64, i64)>>;

struct Watch {
    duty: Duty,
    /// From before the last check, so that nothing during it is missed.
    stamps: Option<Stamps>,
    checked: Instant,
    failed: bool,
    troubled: Instant,
    back_off: Duration,
}

pub(super) fn run(installer: &Installer, pid_file: &PidFile, signals: &Signals) {
    let now = Instant::now();
    let mut watches = Duty::ALL.map(|duty| Watch {
        duty,
        stamps: None,
        checked: now,
        failed: false,
        troubled: now,
        back_off: Duration::ZERO,
    });
    let nri_serves = || installer.options.nri.iter().all(NriPlugin::is_serving);
    pid_file.set_ready(nri_serves() && !installer.awaits_restart.get());
    output::note("Watching the install until a signal comes");
    while !signals.arrive_within(TICK) {
        let [toolkit, rest @ ..] = &mut watches;
        let mut ready = toolkit.tend(installer);
        // Nothing may be made to name a toolkit that is not whole.
        if ready {
            rest.iter_mut()
                .for_each(|watch| ready &= watch.tend(installer));
        }
        pid_file.set_ready(ready && nri_serves());
    }
}

impl Watch {
    /// Checks and repairs its part if that is due, and tells whether the last check left it right.
    fn tend(&mut self, installer: &Installer) -> bool {
        let stamps = Some(stamps(&installer.watched(self.duty)));
        let is_due = self.failed || stamps != self.stamps || self.checked.elapsed() > FULL_CHECK;
        if !is_due || self.troubled.elapsed() < self.back_off {
            return !self.failed;
        }
        let result = installer
            .toolkit()
            .lock()
            .and_then(|_lock| installer.keep(self.duty));
        let waits = self.duty == Duty::Engine && installer.awaits_restart.get();
        (self.stamps, self.checked) = (stamps, Instant::now());
        self.failed = result.is_err() || waits;
        // Each repair of an engine restarts it, and whatever reset its config may do so again.
        if self.failed || (self.duty == Duty::Engine && result == Ok(true)) {
            self.back_off = next_back_off(self.back_off, self.troubled.elapsed());
            self.troubled = Instant::now();
        }
        match result {
            Err(problem) => {
                let seconds = self.back_off.as_secs();
                output::warn(format_args!("trying again in {seconds} s: {problem}"));
            }
            Ok(false) if installer.options.debug => {
                output::note(format_args!("{:?}: nothing to repair", self.duty));
            }
            Ok(_) => {}
        }
        !self.failed
    }
}

fn next_back_off(last: Duration, since_last_trouble: Duration) -> Duration {
    let last = if since_last_trouble > QUIET {
        Duration::ZERO
    } else {
        last
    };
    (2 * last).clamp(2 * TICK, MAX_BACK_OFF)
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
