//! Changes inside a container's root that can reach nothing of the host's.
//!
//! [`Root`] keeps a path inside. That is not enough for writing, since volumes and the host's own
//! files are mounted in there too. So we change only directories on the root's own mount or on the
//! container's private /dev, and never open an existing file for writing: a new one is renamed
//! over the name, which follows no link, symbolic or hard, and which the kernel refuses for a
//! mount point.

use std::cell::OnceCell;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, StatxFlags, fchmod, fstatfs, mkdirat, openat, readlinkat_raw,
    renameat, statat, statx, symlinkat, unlinkat,
};
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, unmount};

use crate::budget::OPEN_STEPS;
use crate::file::{self, KIB, READ_FLAGS, optional};
use crate::root::Entry;
use crate::{Context, Root};

const DIRECTORY_MODE: Mode = Mode::from_raw_mode(0o755);

#[derive(Debug)]
pub struct Writer<'a> {
    root: &'a Root,
    root_mount: u64,
    dev_mount: OnceCell<Option<u64>>,
}

/// An open directory beneath the root. Its methods take single names and follow no link.
#[derive(Debug)]
pub struct Directory {
    entry: Entry,
    mount: u64,
    pub(crate) is_own: bool,
}

impl<'a> Writer<'a> {
    pub fn new(root: &'a Root) -> io::Result<Self> {
        let root_mount = mount_id(root.find("/")?.as_fd());
        Ok(Self {
            root,
            root_mount: root_mount.cannot("identify the mount of", root.path())?,
            dev_mount: OnceCell::new(),
        })
    }

    pub fn root(&self) -> &'a Root {
        self.root
    }

    /// Whether /dev is a tmpfs that lives and dies with the container, and not the host's.
    pub fn has_own_dev(&self) -> bool {
        self.dev_mount().is_some()
    }

    pub(crate) fn dev_mount(&self) -> Option<u64> {
        *self.dev_mount.get_or_init(|| {
            let dev = self.root.find("/dev").ok()?;
            let mount = mount_id(dev.as_fd()).ok()?;
            let is_own = dev.path == Path::new("/dev")
                && mount != self.root_mount
                && fstatfs(&dev).ok()?.f_type == libc::TMPFS_MAGIC
                && rustix::fs::stat("/dev").ok()?.st_dev != dev.stat.st_dev;
            is_own.then_some(mount)
        })
    }

    pub(crate) fn owns(&self, mount: u64) -> bool {
        mount == self.root_mount || Some(mount) == self.dev_mount()
    }

    pub fn directory(&self, path: impl AsRef<Path>) -> io::Result<Directory> {
        self.adopt(self.root.find(&path)?).cannot("open", path)
    }

    /// Opens a directory, making what is missing of its path with mode 0755 whatever the umask.
    pub fn make_directory(&self, path: impl AsRef<Path>) -> io::Result<Directory> {
        let entry = self.root.walk(path.as_ref(), |parent, name| {
            if !self.owns(mount_id(parent)?) {
                return Err(in_a_volume());
            }
            match make_directory_at(parent, name) {
                Err(Errno::EXIST) => Ok(()),
                made => Ok(made.map(drop)?),
            }
        });
        (entry.and_then(|entry| self.adopt(entry))).cannot("make the directory", path)
    }

    fn adopt(&self, entry: Entry) -> io::Result<Directory> {
        if entry.file_type() != FileType::Directory {
            return Err(Errno::NOTDIR.into());
        }
        let mount = mount_id(entry.as_fd())?;
        Ok(Directory {
            entry,
            mount,
            is_own: self.owns(mount),
        })
    }

    /// [`Directory::write`], making the directory first.
    pub fn write(&self, path: impl AsRef<Path>, content: &[u8], mode: u32) -> io::Result<()> {
        let (directory, name) = split(path.as_ref())?;
        self.make_directory(directory)?.write(name, content, mode)
    }

    /// Removes a file or link, if it is there.
    pub fn remove(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let (directory, name) = split(path.as_ref())?;
        optional(self.directory(directory))?.map_or(Ok(()), |directory| directory.remove(name))
    }

    /// Removes a device node, which in a user namespace is a mount.
    pub fn remove_node(&self, path: &Path) -> io::Result<()> {
        let (directory, name) = split(path)?;
        let directory = self.directory(directory)?;
        let point =
            by_descriptor(&directory).join(directory.changing(name).cannot("remove", path)?);
        match unmount(&point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
            Ok(()) | Err(Errno::INVAL | Errno::NOENT) => directory.remove(name),
            Err(error) => Err(error).cannot("unmount", path),
        }
    }

    /// Changes a mode, unless the file is in a volume or has other hard links.
    pub fn set_mode(&self, path: impl AsRef<Path>, mode: u32) -> io::Result<()> {
        let entry = self.root.find(&path)?;
        let change = || {
            if entry.stat.st_mode & 0o7777 == mode {
                return Ok(());
            }
            if !self.owns(mount_id(entry.as_fd())?) {
                return Err(in_a_volume());
            }
            if entry.file_type() != FileType::Directory && entry.stat.st_nlink > 1 {
                let cause = "it has another name, which may be outside the container";
                return Err(io::Error::new(ErrorKind::PermissionDenied, cause));
            }
            Ok(rustix::fs::chmod(by_descriptor(&entry), mode.into())?)
        };
        change().cannot("change the mode of", path)
    }
}

impl Directory {
    /// Absolute beneath the root, with no link in it.
    pub fn path(&self) -> &Path {
        &self.entry.path
    }

    /// The names in it, sorted.
    pub fn list(&self) -> io::Result<Vec<(OsString, FileType)>> {
        let mut names = self.entry.list()?;
        for (name, kind) in &mut names {
            if *kind == FileType::Unknown
                && let Ok(stat) = statat(self, &*name, AtFlags::SYMLINK_NOFOLLOW)
            {
                *kind = FileType::from_raw_mode(stat.st_mode);
            }
        }
        Ok(names)
    }

    pub fn read_link(&self, name: &OsStr) -> Option<OsString> {
        let mut buffer = [MaybeUninit::uninit(); libc::PATH_MAX as usize];
        let (target, _) = readlinkat_raw(self, single(name).ok()?, &mut buffer).ok()?;
        self.entry.budget.spend_on(target).ok()?;
        Some(OsStr::from_bytes(target).to_owned())
    }

    /// Opens what [`list`](Self::list) called a regular file, and gives its size.
    pub fn open(&self, name: &OsStr) -> io::Result<(File, u64)> {
        let open = || {
            self.entry.budget.spend(OPEN_STEPS)?;
            let flags = READ_FLAGS | OFlags::NOFOLLOW;
            let file = File::from(openat(self, single(name)?, flags, Mode::empty())?);
            file::regular_size(&file).map(|size| (file, size))
        };
        self.naming("read", name, self.entry.host_error.note(open()))
    }

    /// Whether `file`, opened in this directory, was mounted there.
    pub fn is_mounted_here(&self, file: impl AsFd) -> bool {
        mount_id(file.as_fd()).is_ok_and(|mount| mount != self.mount)
    }

    /// Makes `name` a regular file with this content and mode. It is not synced: the next start
    /// writes it again.
    pub fn write(&self, name: &OsStr, content: &[u8], mode: u32) -> io::Result<()> {
        if self.holds(name, content, mode) {
            return Ok(());
        }
        let write = || {
            let (temporary, _) = self.new_file(content, mode)?;
            self.rename(&temporary, name)
        };
        self.naming("write", name, write())
    }

    fn holds(&self, name: &OsStr, content: &[u8], mode: u32) -> bool {
        let size = content.len() as u64;
        let alike = statat(self, name, AtFlags::SYMLINK_NOFOLLOW).is_ok_and(|old| {
            old.st_mode == FileType::RegularFile.as_raw_mode() | mode
                && u64::try_from(old.st_size) == Ok(size)
        });
        let read = |(file, _)| file::read_sized(file, size, size);
        alike && (self.open(name).and_then(read)).is_ok_and(|old| old == content)
    }

    /// Makes `name` a link to `target`, unless something else has that name.
    pub fn add_link(&self, name: &OsStr, target: &OsStr) -> io::Result<()> {
        match (self.changing(name)).and_then(|name| Ok(symlinkat(target, self, name)?)) {
            Err(_) if self.read_link(name).is_some_and(|old| old == target) => Ok(()),
            made => self.naming("make the link", name, made),
        }
    }

    /// Makes `name` a link to `target`, in place of whatever it was.
    pub fn link(&self, name: &OsStr, target: &OsStr) -> io::Result<()> {
        match self.add_link(name, target) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                let made = self.under_new_name(|name| symlinkat(target, self, name));
                let renamed = made.and_then(|(temporary, ())| self.rename(&temporary, name));
                self.naming("make the link", name, renamed)
            }
            made => made,
        }
    }

    /// Removes a file, a link or an empty directory, if it is there.
    pub fn remove(&self, name: &OsStr) -> io::Result<()> {
        let remove = || {
            let stat = statat(self, single(name)?, AtFlags::SYMLINK_NOFOLLOW)?;
            let mut flags = AtFlags::empty();
            let is_directory = FileType::from_raw_mode(stat.st_mode) == FileType::Directory;
            flags.set(AtFlags::REMOVEDIR, is_directory);
            Ok(unlinkat(self, self.changing(name)?, flags)?)
        };
        self.naming("remove", name, optional(remove()).map(drop))
    }

    pub(crate) fn new_file(&self, content: &[u8], mode: u32) -> io::Result<(OsString, File)> {
        let (name, fd) = self.under_new_name(|name| make_file_at(self.as_fd(), name))?;
        let mut file = File::from(fd);
        (file.write_all(content))
            .and_then(|()| Ok(fchmod(&file, mode.into())?))
            .inspect_err(|_| drop(self.remove(&name)))?;
        Ok((name, file))
    }

    /// Calls `make` with an unused temporary name. The name comes from the clock, because hooks in
    /// different PID namespaces can have the same PID.
    pub(crate) fn under_new_name<T>(
        &self,
        make: impl Fn(&OsStr) -> rustix::io::Result<T>,
    ) -> io::Result<(OsString, T)> {
        for _ in 0..16 {
            let now = SystemTime::now().duration_since(UNIX_EPOCH);
            let name = OsString::from(format!(".gpukit-{:x}", now.unwrap_or_default().as_nanos()));
            match make(self.changing(&name)?) {
                Err(Errno::EXIST) => {}
                made => return Ok((name, made?)),
            }
        }
        Err(Errno::EXIST.into())
    }

    fn rename(&self, temporary: &OsStr, name: &OsStr) -> io::Result<()> {
        let rename = || match renameat(self, temporary, self, single(name)?) {
            // Engines leave an empty directory where a file was to be mounted and did not exist.
            Err(Errno::ISDIR) if unlinkat(self, name, AtFlags::REMOVEDIR).is_ok() => {
                Ok(renameat(self, temporary, self, name)?)
            }
            renamed => Ok(renamed?),
        };
        rename().inspect_err(|_: &io::Error| drop(self.remove(temporary)))
    }

    /// Checks that `name` may be changed. Every method that changes the directory calls this.
    fn changing<'n>(&self, name: &'n OsStr) -> io::Result<&'n OsStr> {
        if self.is_own {
            single(name)
        } else {
            Err(in_a_volume())
        }
    }

    fn naming<T>(&self, action: &str, name: &OsStr, result: io::Result<T>) -> io::Result<T> {
        result.or_else(|error| Err(error).cannot(action, self.path().join(name)))
    }
}

impl AsFd for Directory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.entry.as_fd()
    }
}

/// A path's directory and last name.
pub fn split(path: &Path) -> io::Result<(&Path, &OsStr)> {
    let parts = path.parent().zip(path.file_name());
    parts.ok_or(Errno::ISDIR).cannot("replace", path)
}

/// A name may come from an image, as a SONAME does, and the kernel would resolve a path in it.
fn single(name: &OsStr) -> io::Result<&OsStr> {
    if name.is_empty() || name == "." || name == ".." || name.as_bytes().contains(&b'/') {
        return Err(io::Error::new(ErrorKind::InvalidInput, "not a file name"));
    }
    Ok(name)
}

pub(crate) fn in_a_volume() -> io::Error {
    io::Error::new(ErrorKind::PermissionDenied, "it is in a mounted volume")
}

pub(crate) fn make_file_at(parent: BorrowedFd<'_>, name: &OsStr) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    openat(parent, name, flags, Mode::RUSR)
}

pub(crate) fn make_directory_at(
    parent: BorrowedFd<'_>,
    name: &OsStr,
) -> rustix::io::Result<OwnedFd> {
    mkdirat(parent, name, DIRECTORY_MODE)?;
    let flags = READ_FLAGS | OFlags::DIRECTORY | OFlags::NOFOLLOW;
    let directory = openat(parent, name, flags, Mode::empty())?;
    fchmod(&directory, DIRECTORY_MODE)?;
    Ok(directory)
}

/// A path to exactly what `fd` holds, for calls that take no descriptor. This is the /proc of the
/// runtime, not the container's: hooks run before the root is switched.
pub(crate) fn by_descriptor(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

/// Device numbers would not do: a volume is often on the same file system as the root.
pub(crate) fn mount_id(fd: BorrowedFd<'_>) -> io::Result<u64> {
    if let Ok(stat) = statx(fd, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)
        && stat.stx_mask & StatxFlags::MNT_ID.bits() != 0
    {
        return Ok(stat.stx_mnt_id);
    }
    // Before Linux 5.8.
    let info = file::read_text(format!("/proc/self/fdinfo/{}", fd.as_raw_fd()), 64 * KIB)?;
    let id = info.lines().find_map(|line| line.strip_prefix("mnt_id:"));
    id.and_then(|id| id.trim().parse().ok())
        .ok_or_else(|| io::Error::other("the kernel tells no mount id"))
}
