//! The host's file system, which is at /host when gpukit runs in a container.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::process::Command;

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};
use serde::{Deserialize, Serialize};

use crate::{Root, file, mount_table, program};

pub const HOST_MOUNT: &str = "/host";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Host {
    /// Where we see the host's `/`.
    pub view: PathBuf,
}

impl Host {
    pub fn at(view: impl Into<PathBuf>) -> Self {
        Self { view: view.into() }
    }

    pub fn here() -> Self {
        Self::at("/")
    }

    /// The views to try, likeliest first. There is no sure way to detect a container, so if /host
    /// exists, both are tried.
    pub fn candidates() -> Vec<Self> {
        let mounted = Self::at(HOST_MOUNT);
        match mounted.view.metadata() {
            Ok(directory) if directory.is_dir() => {
                // Kernels before 5.8 do not report mount roots, but a different device also shows one.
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

    /// `None` in a pod that does not mount the host.
    pub fn visible() -> Option<Self> {
        let in_pod = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
        Some(Self::likeliest()).filter(|host| !(in_pod && host.is_here()))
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

    /// Resolves `..` by text, so that a path that does not exist cannot lead out of the host's view.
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

    /// Like [`Host::find`], for a file that may not exist. On the host itself, links stay unresolved.
    pub fn reach(&self, path: impl AsRef<Path>) -> PathBuf {
        let found = (!self.is_here()).then(|| self.find(path.as_ref()));
        found.flatten().unwrap_or_else(|| self.seen(path))
    }

    /// The host's path of a file in a volume that is mounted at `path` in our pod. It is `path` if
    /// the host does not see the file.
    pub fn source_of(&self, path: &Path) -> io::Result<PathBuf> {
        if self.is_here() {
            return Ok(path.to_owned());
        }
        let mounts = mount_table::read()?;
        let find = || {
            let directory = path.parent()?.canonicalize().ok()?;
            let around = (mounts.iter()).filter(|mount| directory.starts_with(&mount.point));
            let volume = around.max_by_key(|mount| mount.point.len())?;
            let source = Path::new(&volume.root).join(directory.strip_prefix(&volume.point).ok()?);
            mounts.iter().find_map(|mount| {
                let seen = Path::new(&mount.point).join(source.strip_prefix(&mount.root).ok()?);
                let is_it = seen.starts_with(&self.view) && program::is_same(&seen, &directory);
                is_it.then_some(self.on_host(&seen).join(path.file_name()?))
            })
        };
        Ok(find().unwrap_or_else(|| path.to_owned()))
    }

    /// A socket of the host: beneath the host's root, or else mounted at its own path.
    pub fn socket(&self, path: &Path) -> PathBuf {
        self.find(path).unwrap_or_else(|| path.to_owned())
    }

    /// Finds root's sockets in unusual places. `locate` gets the path at which each socket on the
    /// host was bound, and returns the path to try, if any.
    ///
    /// This only adds to the usual places, so a socket table that cannot be read gives nothing.
    pub fn find_sockets(&self, locate: impl Fn(&Path) -> Option<PathBuf>) -> Vec<PathBuf> {
        // Each network namespace has its own table, and the host's first process is in the host's.
        let Ok(table) = file::read_text(self.seen("/proc/1/net/unix"), 64 * file::MIB) else {
            return Vec::new();
        };
        // The path is the last column, and no other column has a slash.
        let bound = (table.lines()).filter_map(|line| line.get(line.find(" /")? + 1..));
        let paths: BTreeSet<_> = bound.filter_map(|path| locate(Path::new(path))).collect();
        // Any user can bind a socket of such a name, or link the name to another socket of root's.
        let trusted = |path: &PathBuf| {
            let seen = self.socket(path);
            let is_roots = seen.symlink_metadata().is_ok_and(|file| file.uid() == 0);
            (is_roots && seen.file_name() == path.file_name()).then_some(seen)
        };
        paths.iter().filter_map(trusted).collect()
    }

    /// The host's path of one of its programs, given by name or by path.
    pub fn program(&self, name: impl AsRef<Path>) -> Option<PathBuf> {
        let name = name.as_ref();
        if self.is_here() {
            return program::find(name.to_str()?);
        }
        let mut paths = (program::SYSTEM_DIRECTORIES.iter()).map(|path| Path::new(path).join(name));
        paths.find(|path| program::is_executable(&self.reach(path)))
    }

    /// Runs one of the host's programs.
    pub fn command(&self, name: impl AsRef<OsStr>) -> Command {
        let name = Path::new(name.as_ref());
        let found = self.program(name);
        if self.is_here() {
            return Command::new(found.unwrap_or(name.into()));
        }
        // Given a name without a slash, busybox's chroot would run its own applet of that name.
        let path = found.unwrap_or_else(|| Path::new("/usr/bin").join(name));
        let mut command = Self::here().command("chroot");
        command.arg(&self.view).arg(path);
        command.env("PATH", program::SYSTEM_DIRECTORIES.join(":"));
        command
    }
}
