//! A worker's connection to the driver.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use gpukit_model::{Remedy, Result};
use libloading::Library;
use nvml_wrapper::{Device, Nvml};

use crate::errors;

/// Only a worker has one, so no other process can answer a request.
pub struct Session {
    library: PathBuf,
    nvml: OnceLock<Result<Nvml>>,
}

impl Session {
    pub(crate) fn new(library: PathBuf) -> Self {
        let nvml = OnceLock::new();
        Self { library, nvml }
    }

    /// Loads and starts NVML on first use, which wakes the GPUs.
    pub(crate) fn nvml(&self) -> Result<&Nvml> {
        let started = self.nvml.get_or_init(|| {
            let started = Nvml::builder().lib_path(self.library.as_os_str()).init();
            started.map_err(|error| errors::cannot_start(&self.library, &error))
        });
        started.as_ref().map_err(Clone::clone)
    }

    pub(crate) fn gpu(&self, uuid: &str) -> Result<Device<'_>> {
        let found = self.nvml()?.device_by_uuid(uuid);
        found.map_err(|error| errors::refusal(&format!("open {uuid}"), &error))
    }

    /// For a worker that was started on another library than NVML.
    #[expect(unsafe_code, reason = "loading a library runs its code")]
    pub(crate) fn load(&self, remedy: &str) -> Result<&'static Library> {
        // SAFETY: this is the driver's own library, in a process that does nothing else. It may
        // start threads, so it is never unloaded.
        let library = unsafe { Library::new(&self.library) }.remedy(remedy)?;
        Ok(Box::leak(Box::new(library)))
    }

    pub(crate) fn library(&self) -> &Path {
        &self.library
    }
}
