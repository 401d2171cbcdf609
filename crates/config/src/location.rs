//! The one place that decides which config.toml is in force.

use std::path::{Path, PathBuf};

use gpukit_linux::host::Host;
use gpukit_linux::installed;

use crate::paths::toolkit_of;
pub use crate::paths::{
    DEFAULT_INSTALL_DIRECTORY, INSTALLED_PATH, MANIFEST, MANIFEST_LIMIT, MAX_SIZE, SYSTEM_CONFIG,
    SYSTEM_LINK, default_toolkit,
};
use crate::record::Record;

/// The remedy for a toolkit of `gpukit install` that has lost a file.
pub const REINSTALL: &str = "run `sudo gpukit install`, with the gpukit that you installed from";
/// The same for one of the GPU Operator's installer.
pub const RESTART_INSTALLER: &str = "restart the toolkit's pod, or run nvidia-ctk-installer again";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Location {
    /// As this process sees it.
    pub path: PathBuf,
    /// The file was named, so its absence is damage instead of a request for the defaults.
    pub required: bool,
    /// The toolkit that reads the system config. Its installer found the engine's low-level runtime,
    /// which is the default for `runtimes`: replacing the file must not take containers out of the
    /// engine's sandbox.
    pub(crate) toolkit: Option<PathBuf>,
}

impl Location {
    /// The config of the running program. `flag` outranks all else. An installed program ignores the
    /// variables, because its environment is the engine's.
    pub fn find(flag: Option<&Path>) -> Self {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        if let Some(path) = flag {
            Self::named(path)
        } else if let Some(toolkit) = installed::toolkit() {
            Self::of_toolkit(&Host::here(), &toolkit)
        } else if let Some(path) = variable("NVIDIA_CTK_CONFIG_FILE_PATH") {
            Self::named(path.as_ref())
        } else if let Some(directory) = variable("XDG_CONFIG_HOME") {
            Self::optional(Path::new(&directory).join("nvidia-container-runtime/config.toml"))
        } else {
            Self::system(&Host::here())
        }
    }

    /// The file in /etc.
    pub fn system(host: &Host) -> Self {
        Self::optional(host.reach(SYSTEM_CONFIG))
    }

    /// The config of the programs in one of the host's toolkits, ours or NVIDIA's.
    pub fn of_toolkit(host: &Host, toolkit: &Path) -> Self {
        let directory = host.reach(toolkit);
        // Either sign is enough, so that losing one does not change which config is in force.
        let follows_system = directory.join(SYSTEM_LINK).is_symlink()
            || matches!(Record::installed(&directory), Ok(Some(record)) if record.follows_system);
        match follows_system {
            true => Self {
                toolkit: Some(directory),
                ..Self::system(host)
            },
            false => Self::named(&host.reach(toolkit.join(INSTALLED_PATH))),
        }
    }

    /// The config of a host whose engines are not known: that of a toolkit in the usual place, or
    /// else the system config.
    pub fn of_node(host: &Host) -> Self {
        match host.reach(default_toolkit()).try_exists() {
            Ok(false) => Self::system(host),
            _ => Self::of_toolkit(host, &default_toolkit()),
        }
    }

    /// The config that one of the host's programs reads. Outside a toolkit, that program is assumed
    /// to have the same variables as this one.
    pub fn of_runtime(host: &Host, runtime: Option<&Path>) -> Self {
        let toolkit = runtime.and_then(|runtime| {
            let resolved = host.resolve(runtime)?;
            // NVIDIA's toolkit has no generations, and its wrappers name the same file as ours.
            let nvidias = (resolved.parent()).filter(|parent| parent.ends_with(installed::LINK));
            installed::toolkit_of(&resolved).or(nvidias.map(Path::to_owned))
        });
        if let Some(toolkit) = toolkit {
            return Self::of_toolkit(host, &toolkit);
        }
        let mut own = Self::find(None);
        if !own.required && !host.is_here() {
            own.path = host.reach(&own.path);
        }
        own
    }

    /// Whether the file is a toolkit's own, which its installer writes.
    pub fn is_installed_copy(&self) -> bool {
        toolkit_of(&self.path).is_some()
    }

    /// The remedy for damage to the toolkit that reads this config.
    pub fn reinstall(&self) -> &'static str {
        match self.is_installed_copy() {
            true => RESTART_INSTALLER,
            false => REINSTALL,
        }
    }

    fn named(path: &Path) -> Self {
        Self {
            required: true,
            ..Self::optional(std::path::absolute(path).unwrap_or_else(|_| path.to_owned()))
        }
    }

    fn optional(path: PathBuf) -> Self {
        Self {
            path,
            required: false,
            toolkit: None,
        }
    }
}
