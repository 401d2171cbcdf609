//! The paths of config files, on a host and within a toolkit.

use std::path::{Path, PathBuf};

use gpukit_linux::file::MIB;
use gpukit_linux::installed;

/// The limit on a config.toml.
pub const MAX_SIZE: u64 = MIB;
/// The administrator's config, which a package's programs and those of `gpukit install` read.
pub const SYSTEM_CONFIG: &str = "/etc/nvidia-container-runtime/config.toml";
/// Where a toolkit is installed unless another directory is named.
pub const DEFAULT_INSTALL_DIRECTORY: &str = "/usr/local/nvidia";
/// Within a toolkit that has a config of its own, as the GPU Operator expects.
pub const INSTALLED_PATH: &str = ".config/nvidia-container-runtime/config.toml";
/// Within any other toolkit: a link to [`SYSTEM_CONFIG`].
pub const SYSTEM_LINK: &str = "config.toml";
/// Within a toolkit: the list of what its installer put there.
pub const MANIFEST: &str = ".manifest.json";
pub const MANIFEST_LIMIT: u64 = 4 * MIB;

/// The toolkit in [`DEFAULT_INSTALL_DIRECTORY`].
pub fn default_toolkit() -> PathBuf {
    Path::new(DEFAULT_INSTALL_DIRECTORY).join(installed::LINK)
}

/// The toolkit whose own config this is. The end of the path does not tell, because a user's config
/// in `~/.config` ends in the same way.
pub(crate) fn toolkit_of(config: &Path) -> Option<&Path> {
    let toolkit = (config.ancestors().nth(3)).filter(|_| config.ends_with(INSTALLED_PATH))?;
    // Seen from a container, the path has its links resolved.
    let is_generation =
        (toolkit.parent()).is_some_and(|parent| parent.ends_with(installed::GENERATIONS));
    (toolkit.ends_with(installed::LINK) || is_generation).then_some(toolkit)
}
