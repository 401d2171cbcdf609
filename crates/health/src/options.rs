//! What a monitor or a check is told.

use std::path::PathBuf;
use std::time::Duration;

use gpukit_model::inventory::DriverSettings;

use crate::{Directories, XidFilter};

#[derive(Debug, Clone)]
pub struct Options {
    pub driver: DriverSettings,
    pub directories: Directories,
    /// Under this name a monitor stores its exceptions.
    pub program: String,
    pub xids: XidFilter,
    /// How long a transient fault must stay away before it clears.
    pub quiet_period: Duration,
    /// How often the sensors are read.
    pub probe_interval: Duration,
}

impl Options {
    /// The defaults, with the two `DP_*_HEALTHCHECKS` variables of this process.
    pub fn new(driver: DriverSettings) -> Self {
        let variable = |name| std::env::var(name).unwrap_or_default();
        let program = PathBuf::from(std::env::args_os().next().unwrap_or_default());
        Self {
            driver,
            directories: Directories::find(),
            program: program
                .file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned(),
            xids: XidFilter::parse(
                &variable("DP_DISABLE_HEALTHCHECKS"),
                &variable("DP_ENABLE_HEALTHCHECKS"),
            ),
            quiet_period: Duration::from_secs(5 * 60),
            probe_interval: Duration::from_secs(15),
        }
    }
}
