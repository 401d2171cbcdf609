//! Mounts the host's files and device nodes into a container's root, by descriptor.
//!
//! Nothing is made in a volume, which is the host's, and nothing is mounted where the mount would
//! propagate to the host. The caller is in the container's mount namespace.

use std::cell::OnceCell;
use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{
    AtFlags, FileType, Gid, Mode, OFlags, PROC_SUPER_MAGIC, Stat, StatVfsMountFlags, Uid, chownat,
    fstat, fstatfs, fstatvfs, mknodat, openat, unlinkat,
};
use rustix::io::Errno;
use rustix::mount::{
    MountFlags, MountPropagationFlags, mount, mount_bind_recursive, mount_change, mount_remount,
};

use crate::Context;
use crate::confined::{
    Writer, by_descriptor, in_a_volume, make_directory_at, make_file_at, mount_id, split,
};
use crate::cover::refuse_shared;
use crate::file::optional;
use crate::mount_table::{self, MountLine};
use crate::root::Entry;

/// A file of the host, held open so that it can be mounted after our rights are given up.
#[derive(Debug)]
pub struct Source {
    fd: OwnedFd,
    stat: Stat,
    path: PathBuf,
}

impl Source {
    /// The kernel binds a source only within one mount namespace, so it is opened in the
    /// container's. Comparing it with `seen_on_host` makes sure that the path does not lead into
    /// the image there.
    pub fn open(path: &Path, seen_on_host: &Stat) -> io::Result<Self> {
        let open = || {
            let fd = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            let stat = fstat(&fd)?;
            if !is_same(&stat, seen_on_host) {
                let cause = "the container's mount namespace has another file there";
                return Err(io::Error::other(cause));
            }
            let path = path.to_owned();
            Ok(Self { fd, stat, path })
        };
        open().cannot("open", path)
    }

    fn file_type(&self) -> FileType {
        FileType::from_raw_mode(self.stat.st_mode)
    }
}

pub struct Mounter<'a> {
    writer: &'a Writer<'a>,
    table: OnceCell<Vec<MountLine>>,
}

impl<'a> Mounter<'a> {
    pub fn new(writer: &'a Writer<'a>) -> Self {
        let table = OnceCell::new();
        Self { writer, table }
    }

    /// Finds or makes something to mount `source` on. `None` if it is mounted there already.
    pub fn mount_point(&self, source: &Source, path: &Path) -> io::Result<Option<Entry>> {
        let prepare = || {
            let point = match optional(self.find(path))? {
                Some(point) => point,
                None => self.make_point(path, source.file_type() == FileType::Directory)?,
            };
            let is_own = self.writer.owns(mount_id(point.as_fd())?);
            if !is_own && is_same(&point.stat, &source.stat) {
                return Ok(None);
            }
            // With a link, an image could have us cover /dev/null, or a file in /proc through
            // which the runtime is yet to confine the container.
            let fits = match (source.file_type(), point.file_type()) {
                (FileType::Directory, FileType::Directory) => point.path != Path::new("/"),
                (FileType::Directory, _) => false,
                (FileType::CharacterDevice, FileType::CharacterDevice) => point.path == path,
                (source, point) => point == FileType::RegularFile || point == source,
            };
            let in_kernel_files = ["/proc", "/sys"].iter().any(|k| point.path.starts_with(k));
            if !fits || in_kernel_files || point.path == Path::new("/dev") {
                let cause = format!("{} is in the way", point.path.display());
                return Err(io::Error::other(cause));
            }
            if !is_own {
                refuse_shared(&point)?;
            }
            Ok(Some(point))
        };
        prepare().cannot("mount at", path)
    }

    /// Makes a private bind mount with at least the limits of `flags`.
    pub fn bind(&self, source: &Source, point: &Entry, flags: MountFlags) -> io::Result<()> {
        let bind = || {
            mount_bind_recursive(by_descriptor(&source.fd), by_descriptor(point))?;
            let top = self.find(&point.path)?;
            if !is_same(&top.stat, &source.stat) {
                return Err(moved());
            }
            restrict(top.as_fd(), flags)
        };
        bind().cannot("mount", &source.path)
    }

    /// Gives the container the character device `source`. A node of its own belongs to `owner`;
    /// where none can be made, as in a user namespace, the host's is mounted.
    pub fn add_node(
        &self,
        source: &Source,
        path: &Path,
        owner: (u32, u32),
        mode: Option<u32>,
    ) -> io::Result<()> {
        let is_it = |node: Entry| {
            node.file_type() == FileType::CharacterDevice
                && node.stat.st_rdev == source.stat.st_rdev
        };
        if self.make_node(source, path, owner, mode).is_ok() || self.find(path).is_ok_and(is_it) {
            return Ok(());
        }
        self.mount_point(source, path)?.map_or(Ok(()), |point| {
            self.bind(source, &point, MountFlags::NOSUID | MountFlags::NOEXEC)
        })
    }

    fn make_node(
        &self,
        source: &Source,
        path: &Path,
        (uid, gid): (u32, u32),
        mode: Option<u32>,
    ) -> io::Result<()> {
        let (directory, name) = split(path)?;
        let directory = self.writer.make_directory(directory)?;
        // On the root's own file system a node would outlive the container.
        if Some(mount_id(directory.as_fd())?) != self.writer.dev_mount()
            || fstatvfs(&directory)?
                .f_flag
                .contains(StatVfsMountFlags::NODEV)
        {
            return Err(Errno::PERM.into());
        }
        let mode = Mode::from_raw_mode(mode.unwrap_or(source.stat.st_mode) & 0o777);
        let umask = rustix::process::umask(Mode::empty());
        let made = mknodat(
            &directory,
            name,
            source.file_type(),
            mode,
            source.stat.st_rdev,
        );
        rustix::process::umask(umask);
        made?;
        let (uid, gid) = (Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)));
        Ok(chownat(
            &directory,
            name,
            uid,
            gid,
            AtFlags::SYMLINK_NOFOLLOW,
        )?)
    }

    /// Hides all that is in the directory `path` but the subdirectories that `keep` accepts.
    pub fn show_only(&self, path: &Path, keep: impl Fn(&OsStr) -> bool) -> io::Result<()> {
        let hide = || {
            let Some(directory) = optional(self.find(path))?.filter(|found| found.path == path)
            else {
                return Ok(());
            };
            let names = directory.list()?;
            if names.iter().all(|(name, _)| keep(name)) {
                return Ok(());
            }
            refuse_shared(&directory)?;
            let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
            mount(
                "tmpfs",
                by_descriptor(&directory),
                "tmpfs",
                flags,
                c"mode=755",
            )?;
            let top = self.find(path)?;
            if top.stat.st_dev == directory.stat.st_dev || fstatfs(&top)?.f_type == PROC_SUPER_MAGIC
            {
                return Err(moved());
            }
            for (name, _) in names.iter().filter(|(name, _)| keep(name)) {
                let handle = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                let old = openat(&directory, name, handle, Mode::empty())?;
                let new = make_directory_at(top.as_fd(), name)?;
                mount_bind_recursive(by_descriptor(&old), by_descriptor(&new))?;
                let mounted = openat(&top, name, handle, Mode::empty())?;
                restrict(mounted.as_fd(), flags | MountFlags::RDONLY)?;
            }
            restrict(top.as_fd(), flags | MountFlags::RDONLY)
        };
        hide().cannot("hide a part of", path)
    }

    fn find(&self, path: &Path) -> io::Result<Entry> {
        (self.writer.root()).walk(path, |_, _| Err(Errno::NOENT.into()))
    }

    fn make_point(&self, path: &Path, is_directory: bool) -> io::Result<Entry> {
        let (directory, name) = split(path)?;
        let directory = self.writer.root().walk(directory, |parent, name| {
            self.refuse_volume(parent)?;
            unless_raced(make_directory_at(parent, name))
        })?;
        self.refuse_volume(directory.as_fd())?;
        // What has the name now is a dangling link, if anything.
        if rustix::fs::readlinkat(&directory, name, Vec::new()).is_ok() {
            unlinkat(&directory, name, AtFlags::empty())?;
        }
        let make = if is_directory {
            make_directory_at
        } else {
            make_file_at
        };
        unless_raced(make(directory.as_fd(), name))?;
        self.find(&directory.path.join(name))
    }

    /// Fails if `directory` is in a volume. A tmpfs that is mounted only once is the container's
    /// own: until the root is switched, this namespace also shows all mounts of the host.
    fn refuse_volume(&self, directory: BorrowedFd<'_>) -> io::Result<()> {
        let id = mount_id(directory)?;
        if self.writer.owns(id) {
            return Ok(());
        }
        let table = (self.table).get_or_init(|| mount_table::read().unwrap_or_default());
        let is_own = |mount: &MountLine| {
            let alike = table.iter().filter(|other| other.device == mount.device);
            mount.id == id && mount.kind == "tmpfs" && alike.count() == 1
        };
        if table.iter().any(is_own) {
            Ok(())
        } else {
            Err(in_a_volume())
        }
    }
}

/// Makes a bind mount private and adds `flags`. It starts with its source's flags and propagation.
fn restrict(mount: BorrowedFd<'_>, mut flags: MountFlags) -> io::Result<()> {
    let path = by_descriptor(mount);
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    mount_change(&path, private)?;
    match mount_remount(&path, MountFlags::BIND | flags, "") {
        Err(Errno::PERM) => {}
        remounted => return Ok(remounted?),
    }
    // In a user namespace a remount may add limits, but not drop those of the host's mount.
    let present = fstatvfs(mount)?.f_flag;
    for (limit, flag) in [
        (StatVfsMountFlags::RDONLY, MountFlags::RDONLY),
        (StatVfsMountFlags::NODEV, MountFlags::NODEV),
        (StatVfsMountFlags::NOEXEC, MountFlags::NOEXEC),
    ] {
        if present.contains(limit) {
            flags |= flag;
        }
    }
    Ok(mount_remount(&path, MountFlags::BIND | flags, "")?)
}

/// Another container may share this root, and may have just made the same file.
fn unless_raced(made: rustix::io::Result<OwnedFd>) -> io::Result<()> {
    match made {
        Ok(_) | Err(Errno::EXIST) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

fn is_same(one: &Stat, other: &Stat) -> bool {
    (one.st_dev, one.st_ino) == (other.st_dev, other.st_ino)
}

fn moved() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "its place was moved meanwhile")
}
