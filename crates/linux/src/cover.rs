//! Shows a container a file of ours at a path that cannot be written, by mounting it there.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{
    FileType, Mode, OFlags, PROC_SUPER_MAGIC, StatVfsMountFlags, fchmod, fstat, fstatfs, fstatvfs,
    openat, symlinkat,
};
use rustix::mount::{
    MountFlags, UnmountFlags, mount_bind, mount_bind_recursive, mount_remount, unmount,
};

use crate::Context;
use crate::confined::{
    Directory, Writer, by_descriptor, make_directory_at, make_file_at, mount_id, split,
};
use crate::file::optional;
use crate::mount_table;

/// Our directory on the container's own /dev, which is writable when nothing else is.
pub const SCRATCH_DIRECTORY: &str = "/dev/.gpukit";
/// The most entries of a read-only directory that are mounted again to add one to it.
const MAX_REMOUNTED: usize = 1024;
const MODE: u32 = 0o444;

/// Makes `path` read as `content` in the caller's mount namespace, and changes no file of the
/// image or of a volume. A file that does not exist can only be added to a read-only directory.
pub fn cover(writer: &Writer<'_>, path: &Path, content: &[u8]) -> io::Result<()> {
    let (directory, name) = split(path)?;
    let directory = writer.directory(directory)?;
    let cover = || match optional(handle(&directory, name))? {
        Some((old, FileType::RegularFile)) => {
            if !directory.is_own || directory.is_mounted_here(&old) {
                refuse_shared(&old)?;
            }
            cover_file(writer, &old, content)?;
            make_read_only(handle(&directory, name)?.0)
        }
        _ => cover_directory(writer, &directory, name, content),
    };
    cover().cannot("mount a file at", path)
}

fn cover_file(writer: &Writer<'_>, old: &OwnedFd, content: &[u8]) -> io::Result<()> {
    let has_own_dev = writer.has_own_dev();
    let scratch = writer.make_directory(if has_own_dev { SCRATCH_DIRECTORY } else { "/" })?;
    let (name, new) = scratch.new_file(content, MODE)?;
    let mounted = mount_bind(by_descriptor(&new), by_descriptor(old));
    // On /dev the file keeps its name, since a later hook could not mount over an unlinked file.
    if !has_own_dev {
        scratch.remove(&name)?;
    }
    Ok(mounted?)
}

/// Mounts a new directory with our file over `directory`, and each old entry at its place in that.
/// overlayfs would hide what is mounted there, such as /etc/resolv.conf.
fn cover_directory(
    writer: &Writer<'_>,
    directory: &Directory,
    name: &OsStr,
    content: &[u8],
) -> io::Result<()> {
    let mut entries = directory.list()?;
    entries.retain(|(entry, _)| entry != name);
    if !fstatvfs(directory)?
        .f_flag
        .contains(StatVfsMountFlags::RDONLY)
        || directory.path() == Path::new("/")
        || entries.len() > MAX_REMOUNTED
        || !writer.has_own_dev()
    {
        return Err(io::Error::other("there is no regular file to mount it on"));
    }
    if !directory.is_own {
        refuse_shared(directory)?;
    }
    let scratch = writer.make_directory(SCRATCH_DIRECTORY)?;
    let (_, new) = scratch.under_new_name(|name| make_directory_at(scratch.as_fd(), name))?;
    let mut file = File::from(make_file_at(new.as_fd(), name)?);
    file.write_all(content)?;
    fchmod(file, MODE.into())?;

    mount_bind(by_descriptor(&new), by_descriptor(directory))?;
    let top = writer.directory(directory.path())?;
    let (made, found) = (fstat(&new)?, fstat(&top)?);
    if (made.st_dev, made.st_ino) != (found.st_dev, found.st_ino) {
        return Err(io::Error::other("its directory was moved meanwhile"));
    }
    let carry = |entry: &OsStr| {
        let (old, kind) = handle(directory, entry)?;
        match kind {
            FileType::Symlink => {
                let target = rustix::fs::readlinkat(&old, "", Vec::new())?;
                return Ok(symlinkat(target, &top, entry)?);
            }
            FileType::Directory => drop(make_directory_at(top.as_fd(), entry)?),
            _ => drop(make_file_at(top.as_fd(), entry)?),
        }
        let (place, _) = handle(&top, entry)?;
        Ok(mount_bind_recursive(
            by_descriptor(&old),
            by_descriptor(&place),
        )?)
    };
    (entries.iter().try_for_each(|(entry, _)| carry(entry)))
        .and_then(|()| make_read_only(&top))
        .inspect_err(|_| _ = unmount(by_descriptor(&top), UnmountFlags::DETACH))
}

fn handle(directory: &Directory, name: &OsStr) -> io::Result<(OwnedFd, FileType)> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let fd = openat(directory, name, flags, Mode::empty())?;
    let kind = FileType::from_raw_mode(fstat(&fd)?.st_mode);
    Ok((fd, kind))
}

/// In a user namespace a remount may add these flags but not drop them, so it names them all.
fn make_read_only(mount: impl AsFd) -> io::Result<()> {
    let limits = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    let path = by_descriptor(&mount);
    Ok(mount_remount(path, MountFlags::BIND | limits, "")?)
}

/// What is mounted in a volume with shared propagation would appear on the host.
pub(crate) fn refuse_shared(place: impl AsFd) -> io::Result<()> {
    // A /proc that is not the host's is the container's own, which spares us the mount table.
    if fstatfs(&place)?.f_type == PROC_SUPER_MAGIC
        && fstat(&place)?.st_dev != rustix::fs::stat("/proc")?.st_dev
    {
        return Ok(());
    }
    let id = mount_id(place.as_fd())?;
    let is_shared = (mount_table::read()?.iter()).any(|mount| mount.id == id && mount.is_shared);
    if is_shared {
        return Err(io::Error::other("its volume shares mounts with the host"));
    }
    Ok(())
}
