//! Wall-clock time, which is shown to people, and uptime, by which periods are measured.

use std::fmt::{self, Display};
use std::time::{Duration, SystemTime};

use gpukit_model::{Problem, Remedy, Result};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::kernel;

/// The last second of the year 9999, beyond which RFC 3339 cannot go.
const LATEST: u64 = 253_402_300_799;

/// Wall-clock time, to the second, written as RFC 3339.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(u64);

impl Time {
    pub fn now() -> Self {
        Self::ago(Duration::ZERO)
    }

    pub fn unix_seconds(self) -> u64 {
        self.0
    }

    pub fn distance(self, other: Self) -> Duration {
        Duration::from_secs(self.0.abs_diff(other.0))
    }

    pub fn ago(age: Duration) -> Self {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self(now.saturating_sub(age).as_secs().min(LATEST))
    }
}

impl Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_secs(self.0))
            .fmt(f)
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let time = humantime::parse_rfc3339(&String::deserialize(deserializer)?)
            .map_err(serde::de::Error::custom)?;
        let since = time.duration_since(SystemTime::UNIX_EPOCH);
        Ok(Self(since.unwrap_or_default().as_secs()))
    }
}

/// Time since the boot. Nobody can set this clock, and all processes share it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Uptime(pub Duration);

impl Uptime {
    pub fn now() -> Self {
        Self(
            clock_gettime(ClockId::Monotonic)
                .try_into()
                .unwrap_or_default(),
        )
    }

    pub fn plus(self, period: Duration) -> Self {
        Self(self.0.saturating_add(period))
    }

    pub fn time(self) -> Time {
        Time::ago(Self::now().0.saturating_sub(self.0))
    }
}

/// Says which boot an [`Uptime`] belongs to. A failed read must never pass for a reboot.
pub fn boot_id() -> Result<String> {
    let remedy = "check that /proc is mounted, and that the limit on open files is not reached";
    let text = kernel::read(kernel::BOOT_ID).remedy(remedy)?;
    match text.as_deref().map(str::trim) {
        None | Some("") => Err(Problem::new(
            format!("{} is absent or empty", kernel::BOOT_ID),
            remedy,
        )),
        Some(id) => Ok(id.to_owned()),
    }
}
