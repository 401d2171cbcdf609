//! A container made of this executable and the libraries that it runs on, so that it needs no image.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use gpukit_linux::Context;
use gpukit_model::request::{MOUNT_REQUEST_DIRECTORY, RequestRules, VISIBLE_DEVICES};
use gpukit_node::kernel;

use super::own_files::{self, LIBRARIES, PROGRAM};

/// Followed by the id of the process, this names both the directory and the container.
const PREFIX: &str = "gpukit-smoke-";
const PARENT: &str = "/run";

/// Its directory is removed when this is dropped.
pub(super) struct Container {
    pub(super) id: String,
    pub(super) command: Vec<String>,
    pub(super) env: Vec<String>,
    /// The host's files, by their path in the container.
    pub(super) files: BTreeMap<PathBuf, PathBuf>,
    pub(super) needs_sys_admin: bool,
}

/// The ids of the containers that runs which were killed have left.
pub(super) fn leftovers() -> Vec<String> {
    let paths = kernel::list(PARENT).unwrap_or_default();
    let names = paths.iter().filter_map(|path| path.file_name()?.to_str());
    let has_ended =
        |pid: u32| pid == std::process::id() || !Path::new(&format!("/proc/{pid}")).exists();
    let is_left = |name: &&str| {
        (name.strip_prefix(PREFIX)).is_some_and(|pid| pid.parse().is_ok_and(has_ended))
    };
    names.filter(is_left).map(str::to_owned).collect()
}

pub(super) fn directory_of(id: &str) -> PathBuf {
    Path::new(PARENT).join(id)
}

impl Container {
    /// One that runs this executable with `arguments`.
    pub(super) fn new(arguments: [&str; 2]) -> io::Result<Self> {
        let container = Self {
            id: format!("{PREFIX}{}", std::process::id()),
            command: [PROGRAM]
                .into_iter()
                .chain(arguments)
                .map(str::to_owned)
                .collect(),
            env: vec![
                format!("LD_LIBRARY_PATH={LIBRARIES}"),
                "NVIDIA_DRIVER_CAPABILITIES=compute,utility".to_owned(),
            ],
            files: own_files::list()?,
            needs_sys_admin: false,
        };
        let (directory, etc) = (container.directory(), container.rootfs().join("etc"));
        (DirBuilder::new().mode(0o700).create(&directory)).cannot("make", &directory)?;
        fs::create_dir_all(&etc).cannot("make", &etc)?;
        Ok(container)
    }

    pub(super) fn directory(&self) -> PathBuf {
        directory_of(&self.id)
    }

    pub(super) fn rootfs(&self) -> PathBuf {
        self.directory().join("rootfs")
    }

    /// Asks a GPU runtime or the hook for `device`, in a way that the administrator's rules accept,
    /// and with the least privilege.
    pub(super) fn ask_for(&mut self, device: &str, rules: &RequestRules) {
        let is_ignored = rules.unprivileged_env.is_ignored();
        if is_ignored && rules.accept_volume_mounts && !device.contains('/') {
            let request = Path::new(MOUNT_REQUEST_DIRECTORY).join(device);
            self.files.insert(request, "/dev/null".into());
        } else {
            self.env.push(format!("{VISIBLE_DEVICES}={device}"));
            self.needs_sys_admin = is_ignored;
        }
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        // If this fails, the next run tries again.
        let _ = fs::remove_dir_all(self.directory());
    }
}
