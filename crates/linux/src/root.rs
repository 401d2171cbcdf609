//! Paths beneath a root that we do not trust: a container image or a driver tree.
//!
//! The walk opens one name at a time with `O_NOFOLLOW`, follows links itself as if the root were
//! `/`, and goes up by returning to a descriptor that it already holds. The kernel never resolves
//! a link or `..` for us, so nothing leads out, whatever is renamed meanwhile.
//!
//! We use neither `openat2` nor the `pathrs` crate. Some seccomp profiles and old kernels lack
//! `openat2`, so this walk would be needed anyway. `pathrs` needs /proc, does not return the
//! resolved path and cannot make directories behind a dangling link.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{FileType, Mode, OFlags, RawDir, Stat, fstat, openat, readlinkat};
use rustix::io::Errno;

use crate::Context;
use crate::budget::{BYTES_PER_STEP, Budget, IMAGE_STEPS, OPEN_STEPS};
use crate::file::{self, READ_FLAGS};
use crate::host_error::FirstHostError;

/// The kernel's own limit on links in one path.
pub const MAX_LINKS: usize = 40;
/// Bounds the descriptors that one walk holds.
const MAX_DEPTH: usize = 128;
/// The most names that are read from one directory.
pub const MAX_DIRECTORY_ENTRIES: usize = 200_000;

const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

#[derive(Debug)]
pub struct Root {
    fd: OwnedFd,
    path: PathBuf,
    budget: Budget,
    host_error: FirstHostError,
}

/// Something found beneath a [`Root`]. It is never a link.
#[derive(Debug)]
pub struct Entry {
    /// An `O_PATH` descriptor.
    fd: OwnedFd,
    /// Absent for a directory.
    parent: Option<OwnedFd>,
    /// Absolute beneath the root, with no link in it.
    pub path: PathBuf,
    pub stat: Stat,
    pub(crate) budget: Budget,
    pub(crate) host_error: FirstHostError,
}

impl Root {
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        let path = path.as_ref().to_owned();
        let flags = HANDLE | OFlags::DIRECTORY;
        let fd = rustix::fs::open(&path, flags, Mode::empty()).cannot("open", &path)?;
        Ok(Self {
            fd,
            path,
            budget: Budget::new(usize::MAX),
            host_error: FirstHostError::default(),
        })
    }

    /// For one container's start. Once the budget is exhausted, every step beneath the root fails.
    pub fn open_image(path: impl AsRef<Path>) -> io::Result<Self> {
        Ok(Self {
            budget: Budget::new(IMAGE_STEPS),
            ..Self::open(path)?
        })
    }

    /// Charges the budget for memory that the caller is about to fill with data from the image.
    pub fn reserve(&self, bytes: usize) -> io::Result<()> {
        self.budget.spend(bytes / BYTES_PER_STEP)
    }

    /// Pass each read of a file from beneath this root through here, for [`Self::check_reads`].
    pub fn note_read<T>(&self, result: io::Result<T>) -> io::Result<T> {
        self.host_error.note(result)
    }

    /// Fails if anything beneath the root could not be read through a fault of the host.
    pub fn check_reads(&self) -> io::Result<()> {
        self.host_error.check().cannot("read all of", &self.path)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Resolves `path`, following links inside the root.
    pub fn find(&self, path: impl AsRef<Path>) -> io::Result<Entry> {
        self.walk(path.as_ref(), |_, _| Err(Errno::NOENT.into()))
            .cannot("open", path)
    }

    /// Reads a regular file of at most `limit` bytes.
    pub fn read(&self, path: impl AsRef<Path>, limit: u64) -> io::Result<Vec<u8>> {
        self.find(path)?.read(limit)
    }

    /// Resolves `path`. Where a name is absent, `missing` may make it in the directory given.
    pub(crate) fn walk(
        &self,
        path: &Path,
        missing: impl FnMut(BorrowedFd<'_>, &OsStr) -> io::Result<()>,
    ) -> io::Result<Entry> {
        self.host_error.note(self.walk_names(path, missing))
    }

    fn walk_names(
        &self,
        path: &Path,
        mut missing: impl FnMut(BorrowedFd<'_>, &OsStr) -> io::Result<()>,
    ) -> io::Result<Entry> {
        let mut pending = Vec::new();
        push_names(&mut pending, path);
        let mut directories: Vec<OwnedFd> = Vec::new();
        let mut resolved = PathBuf::from("/");
        let mut links = 0;
        // The `Stat` of the innermost directory, if `open_name` returned one.
        let mut directory_stat = None;
        while let Some(name) = pending.pop() {
            self.budget.spend_on(name.as_bytes())?;
            directory_stat = None;
            if name == ".." {
                directories.pop();
                resolved.pop();
                continue;
            }
            let directory = directories.last().unwrap_or(&self.fd).as_fd();
            let open = || open_name(directory, &name, !pending.is_empty());
            let (fd, stat) = match open() {
                Err(Errno::NOENT) => missing(directory, &name).and_then(|()| Ok(open()?))?,
                opened => opened?,
            };
            match stat.map(|stat| (FileType::from_raw_mode(stat.st_mode), stat)) {
                Some((FileType::Symlink, _)) if links == MAX_LINKS => {
                    return Err(Errno::LOOP.into());
                }
                Some((FileType::Symlink, _)) => {
                    links += 1;
                    let target = readlinkat(&fd, "", Vec::new())?;
                    // Every name of the target is pushed and takes memory, even if the first is
                    // absent.
                    self.budget.spend(target.count_bytes() / 4)?;
                    let target = PathBuf::from(OsString::from_vec(target.into_bytes()));
                    if target.is_absolute() {
                        directories.clear();
                        resolved = PathBuf::from("/");
                    }
                    push_names(&mut pending, &target);
                }
                None | Some((FileType::Directory, _)) => {
                    if directories.len() == MAX_DEPTH {
                        return Err(Errno::NAMETOOLONG.into());
                    }
                    directories.push(fd);
                    resolved.push(name);
                    directory_stat = stat;
                }
                Some((_, stat)) if pending.is_empty() => {
                    let parent = Some(self.innermost(directories)?);
                    let path = resolved.join(name);
                    return Ok(Entry {
                        fd,
                        parent,
                        path,
                        stat,
                        budget: self.budget.clone(),
                        host_error: self.host_error.clone(),
                    });
                }
                _ => return Err(Errno::NOTDIR.into()),
            }
        }
        let fd = self.innermost(directories)?;
        let stat = directory_stat.map_or_else(|| fstat(&fd), Ok)?;
        Ok(Entry {
            fd,
            parent: None,
            path: resolved,
            stat,
            budget: self.budget.clone(),
            host_error: self.host_error.clone(),
        })
    }

    fn innermost(&self, mut directories: Vec<OwnedFd>) -> io::Result<OwnedFd> {
        directories.pop().map_or_else(|| self.fd.try_clone(), Ok)
    }
}

/// Opens one name without following it. A directory on the way to something else comes without a
/// [`Stat`], which spares a third of a walk's system calls.
fn open_name(
    directory: BorrowedFd<'_>,
    name: &OsStr,
    is_on_the_way: bool,
) -> rustix::io::Result<(OwnedFd, Option<Stat>)> {
    let flags = HANDLE | OFlags::NOFOLLOW;
    if is_on_the_way {
        match openat(directory, name, flags | OFlags::DIRECTORY, Mode::empty()) {
            Err(Errno::NOTDIR) => {}
            opened => return Ok((opened?, None)),
        }
    }
    let fd = openat(directory, name, flags, Mode::empty())?;
    let stat = fstat(&fd)?;
    Ok((fd, Some(stat)))
}

/// Stacks the names of `path` so that the first is popped first.
fn push_names(pending: &mut Vec<OsString>, path: &Path) {
    let names = path.components().rev();
    let names = names.filter(|name| matches!(name, Component::Normal(_) | Component::ParentDir));
    pending.extend(names.map(|name| name.as_os_str().to_owned()));
}

impl Entry {
    pub fn file_type(&self) -> FileType {
        FileType::from_raw_mode(self.stat.st_mode)
    }

    /// Opens a regular file for reading. A device or FIFO is refused before it is opened.
    pub fn open(&self) -> io::Result<File> {
        let open = || {
            let (FileType::RegularFile, Some(parent), Some(name)) =
                (self.file_type(), &self.parent, self.path.file_name())
            else {
                return Err(file::not_regular(self.parent.is_none()));
            };
            self.budget.spend(OPEN_STEPS)?;
            let fd = openat(parent, name, READ_FLAGS | OFlags::NOFOLLOW, Mode::empty())?;
            let opened = fstat(&fd)?;
            if (opened.st_dev, opened.st_ino) != (self.stat.st_dev, self.stat.st_ino) {
                return Err(io::Error::other("it was replaced meanwhile"));
            }
            Ok(File::from(fd))
        };
        self.host_error.note(open()).cannot("read", &self.path)
    }

    pub fn read(&self, limit: u64) -> io::Result<Vec<u8>> {
        let size = u64::try_from(self.stat.st_size).unwrap_or(0);
        let read = file::read_sized(self.open()?, size, limit);
        self.host_error.note(read).cannot("read", &self.path)
    }

    /// The names in a directory, sorted. The type is `Unknown` on file systems that do not tell it.
    pub fn list(&self) -> io::Result<Vec<(OsString, FileType)>> {
        let list = || {
            let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
            let fd = openat(&self.fd, ".", flags, Mode::empty())?;
            let mut buffer = Vec::with_capacity(32 << 10);
            let mut entries = RawDir::new(fd, buffer.spare_capacity_mut());
            let mut names = Vec::new();
            while let Some(entry) = entries.next() {
                let entry = entry?;
                let name = OsStr::from_bytes(entry.file_name().to_bytes());
                if names.len() == MAX_DIRECTORY_ENTRIES {
                    let cause = format!("it has more than {MAX_DIRECTORY_ENTRIES} entries");
                    return Err(io::Error::new(io::ErrorKind::FileTooLarge, cause));
                }
                self.budget.spend_on(name.as_bytes())?;
                if name != "." && name != ".." {
                    names.push((name.to_owned(), entry.file_type()));
                }
            }
            names.sort_unstable_by(|a, b| a.0.cmp(&b.0));
            // A name that is replaced meanwhile may come twice.
            names.dedup_by(|a, b| a.0 == b.0);
            Ok(names)
        };
        self.host_error.note(list()).cannot("list", &self.path)
    }
}

impl AsFd for Entry {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_and_dots_stay_beneath_the_root() {
        let dir = tempfile::tempdir().unwrap();
        let inside = dir.path().join("root");
        fs::create_dir_all(inside.join("usr/lib")).unwrap();
        fs::write(dir.path().join("secret"), "outside").unwrap();
        fs::write(inside.join("secret"), "inside").unwrap();
        symlink("/secret", inside.join("usr/absolute")).unwrap();
        symlink("../../../secret", inside.join("usr/lib/climbing")).unwrap();
        symlink("usr/lib", inside.join("lib")).unwrap();
        symlink("loop", inside.join("loop")).unwrap();

        let root = Root::open(&inside).unwrap();
        for path in [
            "../secret",
            "/usr/absolute",
            "lib/climbing",
            "/lib/../../secret",
        ] {
            assert_eq!(root.read(path, 100).unwrap(), b"inside", "{path}");
        }
        assert_eq!(root.find("/lib/..").unwrap().path, Path::new("/usr"));
        let error = root.find("/loop").unwrap_err().to_string();
        assert!(
            error.starts_with("cannot open /loop: Too many levels"),
            "{error}"
        );
        assert!(root.find("/secret/below").is_err());
    }
}
