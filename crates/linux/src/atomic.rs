//! The one way in which gpukit changes a file on a node: whole or not at all.

use std::ffi::OsString;
use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, XattrFlags, fsetxattr, getxattr, linkat, listxattr};

use crate::Context;
use crate::confined::by_descriptor;
use crate::file::{self, optional};
use crate::root::MAX_LINKS;

const TEMPORARY_MARK: &str = ".gpukit-tmp-";

/// Makes `path` hold `content`, durably, and tells whether that changed anything.
///
/// An existing file keeps its mode, owner and extended attributes, and a symbolic link stays a
/// link. A new file gets `mode`, and its directories are made.
pub fn write(path: impl AsRef<Path>, content: &[u8], mode: u32) -> io::Result<bool> {
    let path = follow_links(path.as_ref())?;
    let limit = content.len() as u64;
    if file::read(&path, limit).is_ok_and(|old| old == content) {
        return Ok(false);
    }
    create_directories(parent(&path))?;
    replace(&path, content, mode, true).cannot("write", &path)?;
    sync_directory(parent(&path))?;
    Ok(true)
}

/// Like [`write`] without the syncs, for files that mean nothing after a reboot.
pub fn write_volatile(path: impl AsRef<Path>, content: &[u8], mode: u32) -> io::Result<()> {
    let path = follow_links(path.as_ref())?;
    replace(&path, content, mode, false).cannot("write", &path)
}

/// Makes `path` a link to `target`, durably, and tells whether that changed anything.
pub fn symlink(target: impl AsRef<Path>, path: impl AsRef<Path>) -> io::Result<bool> {
    let (target, path) = (target.as_ref(), path.as_ref());
    if fs::read_link(path).is_ok_and(|old| old == target) {
        return Ok(false);
    }
    create_directories(parent(path))?;
    put_in_place(path, |temporary| {
        std::os::unix::fs::symlink(target, temporary)
    })
    .cannot("make the link", path)?;
    sync_directory(parent(path))?;
    Ok(true)
}

/// Has `make` create something under a temporary name, and renames that to `path`. Does not sync.
pub fn place(path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    create_directories(parent(path))?;
    put_in_place(path, make)
}

/// Removes a file or link, durably, and tells whether it was there.
pub fn remove(path: impl AsRef<Path>) -> io::Result<bool> {
    let path = path.as_ref();
    let removed = optional(fs::remove_file(path).cannot("remove", path))?.is_some();
    if removed {
        sync_directory(parent(path))?;
    }
    Ok(removed)
}

/// Makes a directory and its parents, durably, with mode 0755 whatever the umask.
pub fn create_directories(path: impl AsRef<Path>) -> io::Result<()> {
    let path = path.as_ref();
    if path.is_dir() {
        return Ok(());
    }
    if parent(path) != path {
        create_directories(parent(path))?;
    }
    match fs::DirBuilder::new().mode(0o755).create(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists && path.is_dir() => {}
        made => made
            .and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o755)))
            .cannot("make the directory", path)?,
    }
    sync_directory(parent(path))
}

pub fn sync_directory(path: impl AsRef<Path>) -> io::Result<()> {
    File::open(&path)
        .and_then(|directory| directory.sync_all())
        .cannot("sync", path)
}

/// Removes what killed writers left in `directory`. Call it under a lock that all writers there hold.
pub fn remove_leftovers(directory: impl AsRef<Path>) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().contains(TEMPORARY_MARK) {
            // A leftover that cannot be removed does no harm.
            let _ = fs::remove_file(entry.path());
        }
    }
}

fn parent(path: &Path) -> &Path {
    match path.parent() {
        Some(parent) if parent != Path::new("") => parent,
        _ => Path::new("."),
    }
}

/// Unlike `canonicalize`, this also follows a link whose target does not exist yet.
fn follow_links(start: &Path) -> io::Result<PathBuf> {
    let mut path = start.to_owned();
    for _ in 0..MAX_LINKS {
        match fs::read_link(&path) {
            Ok(target) => path = parent(&path).join(target),
            Err(_) => return Ok(path),
        }
    }
    Err(rustix::io::Errno::LOOP).cannot("write", start)
}

fn replace(path: &Path, content: &[u8], mode: u32, durable: bool) -> io::Result<()> {
    let old = optional(fs::metadata(path))?;
    if let Some(old) = old.as_ref().filter(|old| !old.is_file()) {
        // Renaming over /dev/null, say, would break the whole machine.
        return Err(file::not_regular(old.is_dir()));
    }
    let fill = |mut new: &File| {
        new.write_all(content)?;
        match &old {
            Some(old) => inherit(new, path, old)?,
            None => new.set_permissions(Permissions::from_mode(mode))?,
        }
        if durable { new.sync_all() } else { Ok(()) }
    };
    // Even a new file is renamed into place, because engines that watch a CDI directory get no
    // event for a hard link.
    put_in_place(path, |temporary| {
        if durable && link_when_whole(temporary, fill)? {
            return Ok(());
        }
        let mut options = OpenOptions::new();
        options.write(true).create_new(true).mode(0o600);
        fill(&options.open(temporary)?)
    })
}

/// Gives a new file its name only once `fill` is done, since CRI-O reads every file in a directory
/// and does not start if one is cut short. False where the file system cannot, or /proc is absent.
fn link_when_whole(path: &Path, fill: impl Fn(&File) -> io::Result<()>) -> io::Result<bool> {
    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
    let Ok(new) = rustix::fs::open(parent(path), flags, Mode::RUSR | Mode::WUSR) else {
        return Ok(false);
    };
    let new = File::from(new);
    fill(&new)?;
    if linkat(CWD, by_descriptor(&new), CWD, path, AtFlags::SYMLINK_FOLLOW).is_err() {
        return Ok(false);
    }
    // Sync again: its link count has changed, and btrfs may not log a file that has no links.
    new.sync_all().map(|()| true)
}

/// The temporary name ends in no extension that a reader of the directory would pick up.
fn put_in_place(path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    let nanos = SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .subsec_nanos();
    let mut name = OsString::from(".");
    name.push(path.file_name().unwrap_or_default());
    name.push(format!("{TEMPORARY_MARK}{}-{nanos}", std::process::id()));
    let temporary = path.with_file_name(name);
    make(&temporary)
        .and_then(|()| fs::rename(&temporary, path))
        .inspect_err(|_| drop(fs::remove_file(&temporary)))
}

fn inherit(new: &File, old_path: &Path, old: &Metadata) -> io::Result<()> {
    let ours = new.metadata()?;
    if (ours.uid(), ours.gid()) != (old.uid(), old.gid()) {
        fchown(new, Some(old.uid()), Some(old.gid()))?;
    }
    new.set_permissions(old.permissions())?;
    // SELinux labels and ACLs. A file system that refuses one has given the new file its default.
    let mut names = [0; 1024];
    let length = listxattr(old_path, &mut names).unwrap_or(0);
    for name in names[..length]
        .split(|byte| *byte == 0)
        .filter(|name| !name.is_empty())
    {
        let mut value = [0; 4096];
        if let Ok(length) = getxattr(old_path, name, &mut value) {
            let _ = fsetxattr(new, name, &value[..length], XattrFlags::empty());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_the_link_and_the_mode_and_skips_an_equal_write() {
        let dir = tempfile::tempdir().unwrap();
        let (real, link) = (dir.path().join("new/real"), dir.path().join("link"));
        std::os::unix::fs::symlink("new/real", &link).unwrap();
        assert!(write(&link, b"one", 0o640).unwrap());
        assert!(write(&link, b"two", 0o666).unwrap());
        let before = fs::metadata(&real).unwrap();
        assert!(!write(&link, b"two", 0o666).unwrap());

        assert!(link.is_symlink());
        assert_eq!(fs::read(&real).unwrap(), b"two");
        assert_eq!(before.mode() & 0o777, 0o640);
        assert_eq!(fs::metadata(&real).unwrap().ino(), before.ino());
        assert_eq!(fs::read_dir(dir.path().join("new")).unwrap().count(), 1);
    }

    #[test]
    fn leaves_a_special_file_alone() {
        use rustix::fs::{FileType, mknodat};
        let dir = tempfile::tempdir().unwrap();
        let fifo = dir.path().join("fifo");
        mknodat(CWD, &fifo, FileType::Fifo, Mode::RWXU, 0).unwrap();
        let error = write(&fifo, b"text", 0o644).unwrap_err();
        assert!(error.to_string().ends_with("it is not a regular file"));
        assert!(!fifo.is_file());
    }
}
