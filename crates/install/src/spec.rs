//! The CDI spec by which the GPU Operator's own pods get the whole driver.

use std::path::PathBuf;

use gpukit_cdi::{Format, Generator};
use gpukit_config::location::Location;
use gpukit_config::options;
use gpukit_discover::{Search, discover};
use gpukit_linux::host::Host;
use gpukit_model::Result;
use gpukit_model::rootfs::HOOK_NAME;
use tracing::warn;

use crate::Run;
use crate::journal::Journal;
use crate::toolkit::Toolkit;

pub struct ManagementSpec {
    pub path: PathBuf,
    pub kind: String,
    /// For the driver, as this process sees it.
    pub search: Search,
    pub root_on_host: PathBuf,
    pub dev_root_on_host: PathBuf,
    /// An install goes on without it, and leaves it to a repair.
    pub is_optional: bool,
}

impl ManagementSpec {
    /// Tells whether the file changed.
    pub(crate) fn write(&self, toolkit: &Toolkit, host: &Host, run: Run) -> Result<bool> {
        let step = || run.step(format_args!("write {}", self.path.display()));
        // Its content depends on the installed config, and the search may create device nodes.
        if run.dry {
            return Ok(!step());
        }
        let found = discover(&self.search).reply;
        let mut found = found.map_err(|unavailable| unavailable.problem)?;
        found.warnings.iter().for_each(|warning| warn!("{warning}"));
        let roots = &mut found.inventory.driver.roots;
        roots.root_on_host.clone_from(&self.root_on_host);
        roots.dev_root_on_host.clone_from(&self.dev_root_on_host);
        let loaded = Location::find(Some(&toolkit.config_path())).load();
        let options = options::from_config(loaded.intact()?, false)?;
        let generator = Generator {
            kind: self.kind.clone(),
            ..Generator::new(toolkit.path().join(HOOK_NAME), options)
        };
        let spec = generator.management(&found.inventory)?;
        Journal::claim(toolkit, host, &self.path, run)?;
        Ok(gpukit_cdi::write(&self.path, &spec, Format::Yaml)? && step())
    }
}
