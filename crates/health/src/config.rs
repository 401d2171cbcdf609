//! The parameters of a monitor or a check.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use gpukit_model::inventory::DriverSettings;
use gpukit_node::faults::XidFilter;

use crate::directories::Directories;

const PERIODS: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_hours(24);

#[derive(Debug, Clone)]
pub struct HealthConfig {
    pub driver: DriverSettings,
    pub(crate) directories: Directories,
    /// The name under which a monitor stores `xids` in the ledger.
    pub(crate) program: String,
    pub xids: XidFilter,
    /// How long a transient fault must stay away before it clears.
    pub quiet_period: Duration,
    /// How often the sensors are read.
    pub probe_interval: Duration,
    /// How many GPUs the node is meant to have.
    pub expected_gpus: Option<u16>,
}

impl HealthConfig {
    /// The defaults, with the two `DP_*_HEALTHCHECKS` variables of this process.
    pub fn new(driver: DriverSettings) -> Self {
        let program = PathBuf::from(std::env::args_os().next().unwrap_or_default());
        Self {
            driver,
            directories: Directories::find(),
            program: program
                .file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned(),
            xids: xid_filter(""),
            quiet_period: Duration::from_secs(5 * 60),
            probe_interval: Duration::from_secs(15),
            expected_gpus: None,
        }
    }
}

/// That of this process's variables, with the XIDs in `also_disabled`.
pub fn xid_filter(also_disabled: &str) -> XidFilter {
    let variable = |name| std::env::var(name).unwrap_or_default();
    let disabled = format!("{},{also_disabled}", variable("DP_DISABLE_HEALTHCHECKS"));
    XidFilter::parse(&disabled, &variable("DP_ENABLE_HEALTHCHECKS"))
}

/// Parses a quiet period, a probe interval or the length of a release. The error is a remedy.
pub fn parse_period(text: &str) -> Result<Duration, String> {
    let period = humantime::parse_duration(text.trim()).ok();
    (period.filter(|period| PERIODS.contains(period)))
        .ok_or_else(|| "give a period from 100ms to 24h with its unit, such as 30s or 5m".into())
}
