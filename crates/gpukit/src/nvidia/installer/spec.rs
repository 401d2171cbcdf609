//! The CDI spec by which the GPU Operator's own pods get the whole driver.

use std::path::{Path, PathBuf};

use gpukit_cdi::specs::Format;
use gpukit_config::Config;
use gpukit_config::location::Location;
use gpukit_config::options;
use gpukit_discover::cdi::{self, Generator};
use gpukit_discover::{Search, discover};
use gpukit_install::Run;
use gpukit_install::journal::Journal;
use gpukit_install::toolkit::Toolkit;
use gpukit_model::Result;
use gpukit_model::inventory::DriverSettings;
use gpukit_model::rootfs::HOOK_NAME;

use super::flags::{self, Flags};
use crate::driver;

pub(super) struct ManagementSpec {
    pub path: PathBuf,
    kind: String,
    search: Search,
    root_on_host: PathBuf,
    dev_root_on_host: PathBuf,
}

impl ManagementSpec {
    /// `None` if CDI is off.
    pub(super) fn new(flags: &Flags) -> Result<Option<Self>> {
        let nodes = flags.list(flags::CREATE_DEVICE_NODES);
        if let Some(other) = nodes
            .iter()
            .find(|mode| *mode != "control" && *mode != "none")
        {
            return Err(flags::CREATE_DEVICE_NODES.refuse(other, "use control or none"));
        }
        let directory = flags.exact(flags::CDI_OUTPUT_DIR);
        if !flags.switch(flags::CDI_ENABLED)? || directory.is_empty() {
            return Ok(None);
        }
        let kind = flags.text(flags::CDI_KIND);
        let parts = kind.split_once('/');
        let parts = parts.filter(|(vendor, class)| !vendor.is_empty() && !class.contains('/'));
        let Some((vendor, class)) = parts else {
            return Err(flags::CDI_KIND.refuse(&kind, "write it as VENDOR/CLASS"));
        };
        let path = flags.path(flags::CDI_OUTPUT_DIR).unwrap_or_default();
        let path = path.join(format!("{vendor}-{class}.yaml"));

        let root_on_host = flags.path(flags::DRIVER_ROOT).unwrap_or_default();
        let dev_root_on_host = flags
            .path(flags::DEV_ROOT)
            .unwrap_or_else(|| root_on_host.clone());
        let root = flags
            .path(flags::DRIVER_ROOT_HERE)
            .unwrap_or_else(|| root_on_host.clone());
        let usual_dev_root = if dev_root_on_host == root_on_host {
            &root
        } else {
            &dev_root_on_host
        };
        let settings = DriverSettings {
            dev_root: flags
                .path(flags::DEV_ROOT_HERE)
                .or(Some(usual_dev_root.clone())),
            root: Some(root),
            // That is for the driver container, or the Operator's validator.
            load_modules: false,
            ..Config::default().driver
        };
        Ok(Some(Self {
            path,
            kind,
            search: Search {
                prepare: nodes.iter().any(|mode| mode == "control"),
                use_nvml: false,
                ..Search::new(settings)
            },
            root_on_host,
            dev_root_on_host,
        }))
    }

    pub(super) fn write(&self, toolkit: &Toolkit, host_root: &Path, run: Run<'_>) -> Result<bool> {
        let mut inventory = driver::inventory_of(discover(&self.search).reply)?;
        let roots = &mut inventory.driver.roots;
        roots.root_on_host.clone_from(&self.root_on_host);
        roots.dev_root_on_host.clone_from(&self.dev_root_on_host);
        let loaded = Location::find(Some(&toolkit.config_path())).load();
        let options = options::from_config(loaded.intact()?, false)?;
        let generator = Generator {
            kind: self.kind.clone(),
            ..Generator::new(toolkit.path().join(HOOK_NAME), options)
        };
        let spec = generator.management(&inventory)?;
        Journal::claim(
            toolkit,
            &gpukit_linux::host::Host::at(host_root),
            &self.path,
            run,
        )?;
        let changed = cdi::write(&self.path, &spec, Format::Yaml)?;
        if changed {
            run.step(format_args!("write {}", self.path.display()));
        }
        Ok(changed)
    }
}
