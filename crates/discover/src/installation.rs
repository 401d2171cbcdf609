//! A driver that has been located, on any platform.

use std::fmt::{self, Display};
use std::time::Instant;

use gpukit_grant::cache::Discovery;
use gpukit_model::inventory::Roots;
use gpukit_model::{Problem, Result};
use gpukit_node::fingerprint::{Aspect, Fingerprint};
use gpukit_node::{kernel, lookup};
use gpukit_nvml::{DriverLibrary, Worker};

use crate::roots::Located;
use crate::search::Search;
use crate::tegra::Board;
use crate::wsl2::Store;
use crate::{linux, modules};

#[derive(Debug)]
pub enum Installation {
    Linux(Located),
    Wsl2(Store),
    Tegra(Board),
}

impl Installation {
    pub fn roots(&self) -> &Roots {
        match self {
            Self::Linux(located) => &located.roots,
            Self::Wsl2(store) => &store.place.roots,
            Self::Tegra(board) => &board.place.roots,
        }
    }

    /// What a worker loads to describe the GPUs. That is NVML, if the inventory names one.
    pub fn library(&self) -> DriverLibrary {
        match self {
            Self::Linux(located) => located.nvml(),
            Self::Wsl2(store) => store.nvml(),
            Self::Tegra(board) => board.library(),
        }
    }

    /// What the administrator should correct, although the driver can be used.
    pub fn flaws(&self) -> &[Problem] {
        match self {
            Self::Tegra(board) => &board.flaws,
            Self::Linux(_) | Self::Wsl2(_) => &[],
        }
    }

    /// Discovery through the caller's worker, so that further requests need no second start of NVML.
    pub fn describe(
        &self,
        search: &Search,
        mut fingerprint: Fingerprint,
        worker: &mut Worker,
    ) -> Result<Discovery> {
        // The majors change when a module is loaded again.
        fingerprint.watch(Aspect::Content, kernel::BOOT_ID);
        fingerprint.watch(Aspect::Content, kernel::PROC_DEVICES);
        match self {
            Self::Linux(located) => linux::describe(search, located, fingerprint, worker),
            Self::Wsl2(store) => store.describe(search, fingerprint, worker),
            Self::Tegra(board) => board.describe(search, fingerprint, worker),
        }
    }

    pub(crate) fn discover(&self, search: &Search, fingerprint: Fingerprint) -> Result<Discovery> {
        let host_of_modules = match self {
            Self::Linux(located) => located.may_load_modules.then_some(&located.host),
            Self::Wsl2(_) => None,
            Self::Tegra(board) => board.needs_uvm(search).then_some(&board.place.host),
        };
        let loaded = host_of_modules.map(modules::load_companions).transpose();
        let warnings = loaded.map_err(lookup::problem)?.unwrap_or_default();
        let timeout = search.settings.timeout;
        let deadline = Instant::now() + timeout;
        let mut worker = Worker::start(&self.library())?;
        let described = self.describe(search, fingerprint, &mut worker);
        // Whoever runs next may want to unload the driver.
        worker.stop(deadline);
        let mut discovery = described.map_err(|mut problem| {
            if problem == gpukit_nvml::hung() {
                problem.cause = format!("NVML hangs: no answer within {} s", timeout.as_secs());
                problem.remedy += " or raise gpukit.discovery-timeout-seconds";
            }
            problem
        })?;
        discovery.warnings.splice(..0, warnings);
        Ok(discovery)
    }
}

impl Display for Installation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let root = self.roots().root.display();
        match self {
            Self::Linux(located) => write!(f, "{} in {root}", located.version),
            Self::Wsl2(store) => write!(f, "Windows' driver in {}", store.directory.display()),
            Self::Tegra(board) => write!(f, "JetPack's driver {} in {root}", board.version),
        }
    }
}
