//! What a monitor or a check is told.

use std::path::PathBuf;
use std::time::Duration;

use gpukit_model::config::DriverSettings;

use crate::XidFilter;

#[derive(Debug, Clone)]
pub struct Options {
    pub driver: DriverSettings,
    /// Where faults are kept. Monitors that share it share their faults.
    pub state_folder: PathBuf,
    pub xids: XidFilter,
    /// How long a passing fault must stay away before it clears.
    pub quiet_period: Duration,
    /// How often the sensors are read.
    pub probe_interval: Duration,
}

impl Options {
    pub const STATE_FOLDER: &str = gpukit_node::faults::DIRECTORY;

    /// The defaults, with the two `DP_*_HEALTHCHECKS` variables of this process.
    pub fn new(driver: DriverSettings) -> Self {
        let variable = |name| std::env::var(name).unwrap_or_default();
        Self {
            driver,
            state_folder: Self::STATE_FOLDER.into(),
            xids: XidFilter::parse(
                &variable("DP_DISABLE_HEALTHCHECKS"),
                &variable("DP_ENABLE_HEALTHCHECKS"),
            ),
            quiet_period: Duration::from_secs(5 * 60),
            probe_interval: Duration::from_secs(15),
        }
    }
}
