//! The parameters of a search for the driver.

use std::path::{Path, PathBuf};

use gpukit_model::inventory::DriverSettings;

#[derive(Debug, Clone)]
pub struct Search {
    pub settings: DriverSettings,
    /// Load missing modules, and make missing device nodes and links. Otherwise nothing is changed.
    pub prepare: bool,
    /// Without NVML an ordinary node's inventory has the driver but no GPU.
    pub use_nvml: bool,
    /// If not empty, these directories replace the usual ones. Each is beneath the driver root,
    /// whether or not its path starts with that root.
    pub library_directories: Vec<PathBuf>,
    pub config_directories: Vec<PathBuf>,
    /// The entries of `PATH`, which are searched as well as the usual directories.
    pub program_directories: Vec<PathBuf>,
    /// On Jetson, if not empty, these CSV files replace the usual ones.
    pub csv_files: Vec<PathBuf>,
    /// Patterns for the `sym` rows to leave out.
    pub csv_ignored: Vec<String>,
}

impl Search {
    pub fn new(settings: DriverSettings) -> Self {
        Self {
            settings,
            prepare: true,
            use_nvml: true,
            library_directories: Vec::new(),
            config_directories: Vec::new(),
            program_directories: Vec::new(),
            csv_files: Vec::new(),
            csv_ignored: Vec::new(),
        }
    }
}

/// `directories` as they are named from inside `root`.
pub(crate) fn inside(root: &Path, directories: &[PathBuf]) -> Vec<PathBuf> {
    let inside = |path: &PathBuf| Path::new("/").join(path.strip_prefix(root).unwrap_or(path));
    directories.iter().map(inside).collect()
}
