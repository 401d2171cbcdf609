//! The parameters of a search for the driver.

use std::path::PathBuf;

use gpukit_model::inventory::DriverSettings;

#[derive(Debug, Clone)]
pub struct Search {
    pub settings: DriverSettings,
    /// Load missing modules, and make missing device nodes and links. Otherwise nothing is changed.
    pub prepare: bool,
    /// Without NVML the inventory has the driver but no GPU.
    pub use_nvml: bool,
    /// If not empty, these directories beneath the root replace the usual ones.
    pub library_directories: Vec<PathBuf>,
    pub config_directories: Vec<PathBuf>,
}

impl Search {
    pub fn new(settings: DriverSettings) -> Self {
        Self {
            settings,
            prepare: true,
            use_nvml: true,
            library_directories: Vec::new(),
            config_directories: Vec::new(),
        }
    }
}
