//! The host's file system, which is at /host when gpukit runs in a container.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::process::Command;

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};

use crate::{Root, program};

const HOST_MOUNT: &str = "/host";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Host {
    /// Where we see the host's `/`.
    pub view: PathBuf,
}

impl Host {
    pub fn here() -> Self {
        Self { view: "/".into() }
    }

    /// The views to try, likeliest first. No sign of a container is certain, so both are tried.
    pub fn candidates() -> Vec<Self> {
        let mounted = Self {
            view: HOST_MOUNT.into(),
        };
        match mounted.view.metadata() {
            Ok(directory) if directory.is_dir() => {
                // Kernels before 5.8 do not tell a mount's root, but another device is a sign too.
                let is_mount = statx(CWD, HOST_MOUNT, AtFlags::empty(), StatxFlags::empty())
                    .is_ok_and(|file| file.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
                    || Path::new("/")
                        .metadata()
                        .is_ok_and(|top| top.dev() != directory.dev());
                let in_container = is_mount
                    || ["/.dockerenv", "/run/.containerenv"]
                        .iter()
                        .any(|f| Path::new(f).exists())
                    || std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
                if in_container {
                    vec![mounted, Self::here()]
                } else {
                    vec![Self::here(), mounted]
                }
            }
            _ => vec![Self::here()],
        }
    }

    pub fn likeliest() -> Self {
        Self::candidates()
            .into_iter()
            .next()
            .unwrap_or_else(Self::here)
    }

    pub fn is_here(&self) -> bool {
        *self == Self::here()
    }

    /// A path of the host, with links and `..` resolved as the host would, if it exists.
    pub fn resolve(&self, path: &Path) -> Option<PathBuf> {
        self.try_resolve(path).ok()
    }

    /// Like [`Host::resolve`], but tells why a path cannot be resolved.
    pub fn try_resolve(&self, path: &Path) -> io::Result<PathBuf> {
        Ok(Root::open(&self.view)?.find(path)?.path)
    }

    /// For a path that does not exist: `..` must still not lead out of the host's view.
    pub fn normal(path: &Path) -> PathBuf {
        let mut normal = PathBuf::from("/");
        for component in path.components() {
            match component {
                Component::Normal(name) => normal.push(name),
                Component::ParentDir => _ = normal.pop(),
                _ => {}
            }
        }
        normal
    }

    /// The host's name for a path that a user gave either way.
    pub fn on_host(&self, path: &Path) -> PathBuf {
        Path::new("/").join(path.strip_prefix(&self.view).unwrap_or(path))
    }

    /// Where we see a path of the host.
    pub fn seen(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        let relative = path.strip_prefix("/").unwrap_or(path);
        self.view
            .components()
            .chain(relative.components())
            .collect()
    }

    /// Where we see a file of the host, whose links lead where they would there.
    pub fn find(&self, path: &Path) -> Option<PathBuf> {
        self.resolve(path).map(|path| self.seen(path))
    }

    /// Like [`Host::find`], for a file that may not exist. Our own paths stay as they are written.
    pub fn reach(&self, path: impl AsRef<Path>) -> PathBuf {
        let found = (!self.is_here()).then(|| self.find(path.as_ref()));
        found.flatten().unwrap_or_else(|| self.seen(path))
    }

    /// Runs one of the host's programs.
    pub fn command(&self, name: &str) -> Command {
        program::command_in(&self.view, name)
    }
}
