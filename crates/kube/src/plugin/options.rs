//! Where the device plugin runs, and what its flags say.

use std::path::{Path, PathBuf};

use gpukit_linux::host::Host;
use gpukit_model::inventory::Inventory;
use gpukit_model::plan::PlanOptions;
use gpukit_mps::Root;

use super::config_file::ConfigFile;
use crate::proto::device_plugin::KUBELET_SOCKET;
use gpukit_config::plugin::Config;

pub struct PluginOptions {
    pub config_file: ConfigFile,
    /// `None` serves without registering.
    pub kubelet_socket: Option<PathBuf>,
    /// A path on the host. Without it, the usual sockets are tried.
    pub cri_socket: Option<PathBuf>,
    /// Keep a copy of `gpukit-runtime` at this path of the host, and make it the CDI hook.
    pub install_hook: Option<PathBuf>,
    pub cdi: PlanOptions,
    /// Stand by while another plugin serves the node, and hand over to one that stands by.
    pub hands_over: bool,
    /// Whether this process can offer the GPUs that a config gives to DRA.
    pub has_dra_driver: bool,
    /// Whether /mps counts, where the pods of NVIDIA's programs have the MPS daemons' directory.
    pub may_have_mps_mounted: bool,
    /// `None` in a container that cannot see the host.
    pub(super) host: Option<Host>,
    /// The host's driver root and dev root, if they are mounted at other paths here.
    roots_on_host: Option<(PathBuf, PathBuf)>,
}

impl PluginOptions {
    pub fn new(config_file: ConfigFile) -> Self {
        Self {
            config_file,
            kubelet_socket: Some(KUBELET_SOCKET.into()),
            cri_socket: None,
            install_hook: None,
            cdi: PlanOptions::default(),
            hands_over: false,
            has_dra_driver: false,
            may_have_mps_mounted: false,
            host: Host::visible(),
            roots_on_host: None,
        }
    }

    /// NVIDIA's chart mounts the driver root instead of the host. If that is the case here, this
    /// adopts the mount and returns its path.
    pub fn adopt_mounted_driver_root(&mut self, config: &Config) -> Option<PathBuf> {
        let mounted = &config.container_driver_root;
        let sees_host = self.host.as_ref().is_some_and(|host| !host.is_here());
        if sees_host || mounted == Path::new("/") || !mounted.is_dir() {
            return None;
        }
        let root = config.driver_root.clone().unwrap_or("/".into());
        let dev_root = config.dev_root.clone().unwrap_or(root.clone());
        self.host = (root == Path::new("/")).then(|| Host::at(mounted));
        self.roots_on_host = Some((root, dev_root));
        Some(mounted.clone())
    }

    pub(super) fn mps_root(&self, config: &Config) -> Root {
        match self.may_have_mps_mounted {
            true => Root::find(config.mps_root.as_deref()),
            false => Root::of_host(),
        }
    }

    pub(super) fn as_on_host(&self, mut inventory: Inventory) -> Inventory {
        if let Some(on_host) = self.roots_on_host.clone() {
            let roots = &mut inventory.driver.roots;
            (roots.root_on_host, roots.dev_root_on_host) = on_host;
        }
        inventory
    }
}
