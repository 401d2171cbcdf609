//! What a power cut may leave of a directory, worked out from the syncs that a program makes.
//!
//! The model is what POSIX promises and no more. A file's content and mode are on disk once that
//! file is synced. A directory's names are on disk once that directory is synced, and until then it may
//! have either its old names or its new ones, whatever other directories have.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;

use gpukit_sim::{in_sandbox, must};
use rustix::fs::{Mode, OFlags};

use crate::crash::{Context, traced};

/// All that is in a directory: names, links, contents and modes.
#[derive(Clone, PartialEq, Eq)]
pub struct Snapshot {
    root: PathBuf,
    items: BTreeMap<PathBuf, Item>,
}

#[derive(Clone, PartialEq, Eq)]
enum Item {
    File(Rc<Vec<u8>>, u32),
    Link(PathBuf),
    Directory,
}

type Names = BTreeMap<OsString, u64>;

/// By inode number.
#[derive(Default)]
struct Disk {
    /// Files as they were last synced.
    items: HashMap<u64, Item>,
    /// Files that were synced before they had a name, by device and inode number.
    unnamed: HashMap<(u64, u64), Item>,
    synced: HashMap<u64, Names>,
    latest: HashMap<u64, Names>,
    /// They keep the number of a removed inode from being used again.
    handles: Vec<OwnedFd>,
}

/// Runs `command` once. Then puts each distinct state that a power cut during the run could leave
/// in `directory`, calls `check` on it, and returns how many there were.
///
/// `check` is told whether the command had already succeeded when the power went.
pub fn after_each_power_cut(
    directory: impl AsRef<Path>,
    command: &mut Command,
    mut check: impl FnMut(bool),
) -> usize {
    let root = directory.as_ref();
    let mut disk = Disk::default();
    disk.look(root, true);
    let mut states: Vec<(Snapshot, Option<usize>)> = Vec::new();
    let mut note = |disk: &Disk, call| {
        for state in disk.survivals(root) {
            match states.iter_mut().find(|(known, _)| *known == state) {
                Some((_, earlier)) => *earlier = call,
                None => states.push((state, call)),
            }
        }
    };
    let outcome = traced(command, |call| {
        disk.look(root, false);
        note(&disk, Some(call.number));
        match (call.name, &call.file) {
            ("fsync", Some(file)) => disk.sync(file),
            ("syncfs", _) => drop(disk.look(root, true)),
            _ => {}
        }
        None
    });
    outcome.ok();
    disk.look(root, false);
    note(&disk, None);
    for (state, call) in &states {
        let when = call.map_or("the end".to_owned(), |call| format!("call {call}"));
        let point = format!("a power cut at {when}, leaving {state:#?}");
        let _context = Context(&point);
        state.restore();
        check(call.is_none());
    }
    states.len()
}

impl Snapshot {
    pub fn of(directory: impl AsRef<Path>) -> Self {
        let mut disk = Disk::default();
        disk.look(directory.as_ref(), true);
        disk.snapshot(directory.as_ref(), &[])
    }

    /// Makes the directory hold this again, and nothing else.
    pub fn restore(&self) {
        assert!(in_sandbox(), "a snapshot is restored only in a sandbox");
        for path in list(&self.root) {
            must(
                &path,
                fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)),
            );
        }
        for (path, item) in &self.items {
            let made = match item {
                Item::Directory => fs::create_dir(path),
                Item::Link(target) => symlink(target, path),
                Item::File(bytes, mode) => fs::write(path, &**bytes)
                    .and_then(|()| fs::set_permissions(path, Permissions::from_mode(*mode))),
            };
            must(path, made);
        }
    }
}

impl std::fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let line = |(path, item): (&PathBuf, &Item)| match item {
            Item::File(bytes, mode) => {
                format!("{} {mode:o}, {} bytes", path.display(), bytes.len())
            }
            Item::Link(target) => format!("{} -> {}", path.display(), target.display()),
            Item::Directory => format!("{}/", path.display()),
        };
        f.debug_list().entries(self.items.iter().map(line)).finish()
    }
}

impl Disk {
    /// Notes what is at `path` now, and returns its inode number.
    fn look(&mut self, path: &Path, synced: bool) -> u64 {
        let found = must(path, path.symlink_metadata());
        let inode = found.ino();
        if !self.items.contains_key(&inode) {
            let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let handle = rustix::fs::open(path, flags, Mode::empty());
            self.handles
                .push(must(path, handle.map_err(std::io::Error::from)));
            let item = match path.read_link() {
                Ok(target) => Item::Link(target),
                Err(_) if found.is_dir() => Item::Directory,
                Err(_) => (self.unnamed.remove(&(found.dev(), inode)))
                    .unwrap_or_else(|| Item::File(Rc::default(), found.mode())),
            };
            self.items.insert(inode, item);
        }
        if found.is_dir() {
            let name = |path: &Path| path.file_name().unwrap_or_default().to_owned();
            let paths = list(path).into_iter();
            let names = paths
                .map(|path| (name(&path), self.look(&path, synced)))
                .collect();
            self.latest.insert(inode, names);
        }
        if synced && !found.is_symlink() {
            self.sync(path);
        }
        inode
    }

    fn sync(&mut self, path: &Path) {
        let found = must(path, path.metadata());
        let inode = found.ino();
        let content = || Item::File(Rc::new(must(path, fs::read(path))), found.mode());
        if found.is_file() && found.nlink() == 0 {
            self.handles.push(must(path, fs::File::open(path)).into());
            self.unnamed.insert((found.dev(), inode), content());
        } else if let Some(names) = self.latest.get(&inode).filter(|_| found.is_dir()) {
            self.synced.insert(inode, names.clone());
        } else if let Some(item) = self.items.get_mut(&inode).filter(|_| found.is_file()) {
            *item = content();
        }
    }

    /// A state for each choice of the directories whose new names reached the disk unasked.
    fn survivals(&self, root: &Path) -> Vec<Snapshot> {
        let none = Names::new();
        let is_dirty =
            |(inode, names): &(&u64, &Names)| self.synced.get(inode).unwrap_or(&none) != *names;
        let dirty: Vec<_> = self
            .latest
            .iter()
            .filter(is_dirty)
            .map(|(inode, _)| *inode)
            .collect();
        assert!(
            dirty.len() <= 10,
            "too many directories are unsynced at once"
        );
        let chosen = |bits: usize| -> Vec<u64> {
            let picked = (0..dirty.len()).filter(|index| bits >> index & 1 == 1);
            picked.map(|index| dirty[index]).collect()
        };
        (0..1 << dirty.len())
            .map(|bits| self.snapshot(root, &chosen(bits)))
            .collect()
    }

    fn snapshot(&self, root: &Path, written_early: &[u64]) -> Snapshot {
        let mut items = BTreeMap::new();
        let mut directories = vec![(root.to_owned(), must(root, root.metadata()).ino())];
        while let Some((directory, inode)) = directories.pop() {
            let names = if written_early.contains(&inode) {
                &self.latest
            } else {
                &self.synced
            };
            for (name, inode) in names.get(&inode).into_iter().flatten() {
                items.insert(directory.join(name), self.items[inode].clone());
                directories.push((directory.join(name), *inode));
            }
        }
        let root = root.to_owned();
        Snapshot { root, items }
    }
}

fn list(directory: &Path) -> Vec<PathBuf> {
    let entries = must(directory, directory.read_dir());
    entries.map(|entry| must(directory, entry).path()).collect()
}
