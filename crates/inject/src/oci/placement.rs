//! Keeps driver files from being mounted where that would fail, or would change the host.
//!
//! To mount a file, the runtime makes an empty one to mount it on. That fails on a read-only file
//! system. In a volume, the empty file lands on the host, and an image can steer it there with a
//! link. In a volume with shared propagation, the mount itself reaches the host and outlives the
//! container.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::path::{Component, Path, PathBuf};

use gpukit_linux::cover::SCRATCH_DIRECTORY;
use gpukit_linux::program;
use gpukit_linux::root::MAX_LINKS;
use gpukit_model::edits::Mount;
use gpukit_model::plan::Plan;
use gpukit_model::{Problem, Result, beneath};
use rustix::fs::{StatVfsMountFlags, statvfs};

use super::{Bundle, MountSpec};

/// Limits the work that an image's links can cause, in bytes of the paths that they lead through.
const BUDGET: usize = 16 << 20;
/// Steps beneath a path this long count against the budget too, since a link may have led there.
const LONG_PATH: usize = 1024;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Free,
    /// A volume already provides the very same file there.
    Served,
    Blocked,
}

/// Moves libraries and programs whose place is blocked, drops other such files, and says which.
pub fn fit(plan: &mut Plan, bundle: &Bundle, warnings: &mut Vec<String>) -> Result<()> {
    let mut layout = Layout::new(bundle);
    let program_directories = fit_by(plan, |mount| layout.place(mount), warnings);
    if layout.image.is_exhausted() {
        return Err(Problem::invalid(
            "the image's links on the way to its mounts and the driver's are too long to follow",
            "make /usr, /etc and the directories in them plain directories in the image",
        ));
    }
    if !program_directories.is_empty()
        && let Some(path) = bundle.container().variable("PATH")
    {
        let added: Vec<_> = program_directories
            .iter()
            .map(|directory| directory.to_string_lossy())
            .collect();
        plan.edits
            .env
            .push(format!("PATH={path}:{}", added.join(":")));
    }
    Ok(())
}

/// Returns the directories that programs were moved to.
pub(crate) fn fit_by(
    plan: &mut Plan,
    mut place: impl FnMut(&Mount) -> Place,
    warnings: &mut Vec<String>,
) -> Vec<PathBuf> {
    let mut blocked = Vec::new();
    plan.edits.mounts.retain(|mount| match place(mount) {
        Place::Free => true,
        Place::Served => false,
        Place::Blocked => {
            blocked.push(mount.clone());
            false
        }
    });
    let mut program_directories = Vec::new();
    for mut mount in blocked {
        let directory = mount
            .container_path
            .parent()
            .unwrap_or(Path::new("/"))
            .to_owned();
        let moved = beneath(SCRATCH_DIRECTORY, &directory);
        let is_program = directory.ends_with("bin") || directory.ends_with("sbin");
        let is_library = [&directory, &moved]
            .iter()
            .any(|f| plan.rootfs.library_directories.contains(f));
        let path = mount.container_path.clone();
        mount.container_path = beneath(SCRATCH_DIRECTORY, &path);
        if !(is_library || is_program) || place(&mount) != Place::Free {
            warnings.push(format!(
                "leaving out {}: its place is read-only, in a volume or taken by another kind of file",
                path.display()
            ));
            continue;
        }
        plan.edits.mounts.push(mount);
        if is_library {
            move_library_directory(plan, &directory, &moved);
        } else if !program_directories.contains(&moved) {
            program_directories.push(moved);
        }
    }
    program_directories
}

/// The libraries of a directory move together, because their links are relative.
fn move_library_directory(plan: &mut Plan, from: &Path, to: &Path) {
    let in_directory = |path: &Path| path.parent() == Some(from);
    let mounts = (plan.edits.mounts.iter_mut()).map(|mount| &mut mount.container_path);
    let links = plan.rootfs.links.iter_mut().map(|link| &mut link.path);
    let is_its_link = |path: &Path| in_directory(path) || path.parent() == Some(&from.join("gbm"));
    let mounts = mounts.filter(|path| in_directory(path));
    for path in mounts.chain(links.filter(|path| is_its_link(path))) {
        *path = beneath(SCRATCH_DIRECTORY, &path);
    }
    let directories = plan.rootfs.library_directories.iter_mut();
    for directory in directories.filter(|directory| *directory == from) {
        *directory = to.to_owned();
    }
    let [old, new] = [from, to].map(|path| format!("NVIDIA_CTK_LIBCUDA_DIR={}", path.display()));
    for entry in plan.edits.env.iter_mut().filter(|entry| **entry == old) {
        entry.clone_from(&new);
    }
}

/// The image and the container's own mounts, which together decide whether a place is free.
struct Layout<'a> {
    image: Image,
    read_only: bool,
    /// The container's own mounts by where they really land, with their position in the list.
    mounts: HashMap<PathBuf, (usize, &'a MountSpec)>,
}

impl<'a> Layout<'a> {
    fn new(bundle: &'a Bundle) -> Self {
        let mut image = Image {
            rootfs: bundle.rootfs(),
            resolved: HashMap::new(),
            spent: 0,
        };
        let read_only =
            statvfs(&image.rootfs).is_ok_and(|fs| fs.f_flag.contains(StatVfsMountFlags::RDONLY));
        let mounts = bundle.spec.mounts.iter().enumerate();
        let mounts = mounts
            .map(|listed| (image.resolve(&listed.1.destination), listed))
            .collect();
        Self {
            image,
            read_only,
            mounts,
        }
    }

    fn place(&mut self, mount: &Mount) -> Place {
        let path = self.image.resolve(&mount.container_path);
        let above = path
            .ancestors()
            .skip(1)
            .filter_map(|directory| Some((directory, self.mounts.get(directory)?)));
        let Some((directory, (_, volume))) = above.max_by_key(|(_, (position, _))| *position)
        else {
            let blocked = self.read_only && !beneath(&self.image.rootfs, &path).exists();
            return if blocked { Place::Blocked } else { Place::Free };
        };
        let Some(source) = volume.source.as_deref().filter(|_| volume.is_bind()) else {
            return if volume.has_any(&["ro"]) {
                Place::Blocked
            } else {
                Place::Free
            };
        };
        let there = source.join(path.strip_prefix(directory).unwrap_or(&path));
        // Sockets belong in /run and /tmp, which are often volumes, and /var/run is a link.
        let users_choice = mount.container_path.starts_with(&volume.destination)
            || (!mount.has_option("ro") && path == mount.container_path);
        if volume.has_any(&["shared", "rshared"]) {
            if program::is_same(&there, &mount.host_path) {
                Place::Served
            } else {
                Place::Blocked
            }
        } else if there.exists() || (users_choice && !volume.has_any(&["ro", "rro"])) {
            Place::Free
        } else {
            Place::Blocked
        }
    }
}

/// Works out where a path will lead once the runtime has made what is missing. It only reads links.
struct Image {
    rootfs: PathBuf,
    /// Keyed by text, which is quicker to hash than a path. Each path has only one spelling here.
    resolved: HashMap<OsString, PathBuf>,
    spent: usize,
}

impl Image {
    /// Once this is true, the results of `resolve` are wrong.
    fn is_exhausted(&self) -> bool {
        self.spent > BUDGET
    }

    fn resolve(&mut self, path: &Path) -> PathBuf {
        self.walk(PathBuf::from("/"), path, &mut 0)
    }

    fn walk(&mut self, mut place: PathBuf, path: &Path, links: &mut usize) -> PathBuf {
        let is_in_a_link = *links > 0;
        for component in path.components() {
            let length = place.as_os_str().len();
            if is_in_a_link || length > LONG_PATH {
                self.spent += length + size_of::<[PathBuf; 4]>();
            }
            if self.is_exhausted() {
                return PathBuf::from("/");
            }
            match component {
                Component::RootDir => place = PathBuf::from("/"),
                Component::ParentDir => _ = place.pop(),
                Component::Normal(name) => place = self.step(place.join(name), links),
                Component::CurDir | Component::Prefix(_) => {}
            }
        }
        place
    }

    /// All of `path` but its last name is free of links.
    fn step(&mut self, path: PathBuf, links: &mut usize) -> PathBuf {
        if let Some(known) = self.resolved.get(path.as_os_str()) {
            return known.clone();
        }
        let place = match (fs::read_link(beneath(&self.rootfs, &path)), path.parent()) {
            (Ok(target), Some(directory)) if *links < MAX_LINKS => {
                *links += 1;
                self.walk(directory.to_owned(), &target, links)
            }
            _ => path.clone(),
        };
        self.resolved.insert(path.into(), place.clone());
        place
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_volumes_relative_source_is_in_the_bundle() {
        let directory = tempfile::tempdir().unwrap();
        fs::create_dir(directory.path().join("tools")).unwrap();
        fs::write(directory.path().join("tools/smi"), "").unwrap();
        let config = r#"{"root": {"path": "rootfs"},
            "mounts": [{"destination": "/usr/bin", "source": "tools", "options": ["bind", "ro"]}]}"#;
        let bundle = Bundle::parse(directory.path(), config.into()).unwrap();
        let places = ["/usr/bin/smi", "/usr/bin/other"]
            .map(|path| Layout::new(&bundle).place(&Mount::read_only(path.into(), path.into())));
        assert_eq!(places, [Place::Free, Place::Blocked]);
    }
}
