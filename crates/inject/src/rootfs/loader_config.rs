//! The files that tell ldconfig and musl's loader where to search.

use std::collections::{HashMap, HashSet};
use std::env::consts::ARCH;
use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gpukit_linux::file::optional;
use gpukit_linux::{Root, ldcache, ldconf};
use rustix::fs::{StatVfsMountFlags, fstatvfs};

use super::container::{Container, FILE_MODE};
use super::scan::Found;

/// These two names sort where the files of NVIDIA's hooks do, which images rely on.
pub(super) const COMPAT_FILE: &str = "/etc/ld.so.conf.d/00-compat-gpukit.conf";
pub(super) const DIRECTORIES_FILE: &str = "/etc/ld.so.conf.d/00-nvcr-gpukit.conf";
const PINS_FILE: &str = "/etc/ld.so.conf.d/00-0-gpukit.conf";
/// Where [`pin`] puts its links: in the first place that can be written, one directory for each
/// ABI.
const PIN_PLACES: [&str; 2] = ["/usr/lib/gpukit-driver", "/dev/.gpukit/driver-links"];
const ABI_DIRECTORIES: [&str; 2] = ["lib", "lib32"];
/// What musl searches if there is no path file.
const MUSL_DEFAULT_PATH: &[u8] = b"/lib:/usr/local/lib:/usr/lib";

fn multiarch_directories() -> [String; 2] {
    ["/lib", "/usr/lib"].map(|lib| format!("{lib}/{ARCH}-linux-gnu"))
}

/// Whether the image has Debian's layout. A distroless one may lack the file that says so.
pub(super) fn is_debian(root: &Root) -> bool {
    let has_libc = |lib: &String| root.find(format!("{lib}/libc.so.6")).is_ok();
    root.find("/etc/debian_version").is_ok() || multiarch_directories().iter().any(has_libc)
}

/// The directories that the image's own ldconfig searches after the configured ones.
pub(super) fn system_directories(root: &Root) -> Vec<PathBuf> {
    let multiarch = multiarch_directories();
    let directories: &[&str] = if is_debian(root) {
        &[&multiarch[0], &multiarch[1], "/lib", "/usr/lib"]
    } else {
        &["/lib", "/lib64", "/usr/lib", "/usr/lib64"]
    };
    directories.iter().map(PathBuf::from).collect()
}

/// Distroless images have files in ld.so.conf.d, but nothing that includes them.
pub(super) fn create_main_file(container: &Container<'_>) -> io::Result<()> {
    if optional(container.root.find(ldconf::PATH))?.is_some() {
        return Ok(());
    }
    let text = b"include /etc/ld.so.conf.d/*.conf\n";
    container.writer.write(ldconf::PATH, text, FILE_MODE)
}

/// Makes `file` name these directories. With none, there is no file.
pub(super) fn set_directories(
    container: &Container<'_>,
    file: &Path,
    directories: &[impl AsRef<Path>],
) -> io::Result<()> {
    if directories.is_empty() {
        return container.writer.remove(file);
    }
    let text = lines(
        directories
            .iter()
            .map(|f| f.as_ref().as_os_str().as_bytes()),
    );
    container.writer.write(file, &text, FILE_MODE)
}

fn lines<'a>(lines: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    lines.flat_map(|line| [line, b"\n"].concat()).collect()
}

pub(super) fn is_pinned(path: &[u8]) -> bool {
    (PIN_PLACES.iter()).any(|place| path.starts_with(place.as_bytes()))
}

/// Links the driver's libraries into directories that hold nothing else, and returns those. Putting
/// them first makes the driver win without reordering anything else.
pub(super) fn pin(container: &Container<'_>, pins: &[&Found]) -> io::Result<Vec<PathBuf>> {
    let [in_image, on_dev] = PIN_PLACES.map(Path::new);
    if pins.is_empty() && container.root.find(in_image).is_err() {
        return Ok(Vec::new());
    }
    pin_in(container, in_image, pins).or_else(|_| pin_in(container, on_dev, pins))
}

fn pin_in(container: &Container<'_>, place: &Path, pins: &[&Found]) -> io::Result<Vec<PathBuf>> {
    let writer = &container.writer;
    let mut directories = Vec::new();
    for (abi_directory, is_native) in ABI_DIRECTORIES.into_iter().zip([true, false]) {
        let path = place.join(abi_directory);
        let links: HashMap<&OsStr, &Path> = (pins.iter())
            .filter(|pin| (pin.flags == ldcache::NATIVE_FLAGS) == is_native)
            .filter_map(|pin| Some((OsStr::from_bytes(&pin.name), pin.file.as_deref()?)))
            .collect();
        if let Some(old) = optional(writer.directory(&path))? {
            for (name, kind) in old.list()? {
                if kind.is_symlink() && !links.contains_key(&*name) {
                    old.remove(&name)?;
                }
            }
        }
        if links.is_empty() {
            writer.remove(&path)?;
            continue;
        }
        let directory = writer.make_directory(&path)?;
        for (name, file) in links {
            directory.link(name, file.as_os_str())?;
        }
        directories.push(path);
    }
    if directories.is_empty() {
        writer.remove(place)?;
    }
    Ok(directories)
}

/// Makes ldconfig search `directories` before all others.
pub(super) fn put_first(container: &Container<'_>, directories: &[PathBuf]) -> io::Result<()> {
    set_directories(container, Path::new(PINS_FILE), directories)?;
    if directories.is_empty() || ldconf::directories(container.root).starts_with(directories) {
        return Ok(());
    }
    let mut text = format!("include {PINS_FILE}\n").into_bytes();
    let old = read_config(container.root, ldconf::PATH)?.unwrap_or_default();
    text.extend(ldconf::without_bom(&old));
    container.writer.write(ldconf::PATH, &text, FILE_MODE)
}

/// `None` where there is nothing to keep: no file, or a special one.
fn read_config(root: &Root, path: &str) -> io::Result<Option<Vec<u8>>> {
    match optional(root.read(path, ldconf::MAX_SIZE)) {
        Err(e) if matches!(e.kind(), ErrorKind::InvalidInput | ErrorKind::IsADirectory) => Ok(None),
        read => read,
    }
}

pub(super) fn is_etc_writable(root: &Root) -> bool {
    let etc = root.find("/etc").or_else(|_| root.find("/"));
    let mount = etc.ok().and_then(|etc| fstatvfs(etc).ok());
    mount.is_some_and(|mount| !mount.f_flag.contains(StatVfsMountFlags::RDONLY))
}

pub(super) fn has_musl(root: &Root) -> bool {
    root.find(format!("/lib/ld-musl-{ARCH}.so.1")).is_ok()
        || root.find("/etc/alpine-release").is_ok()
}

/// musl has no cache, and takes the first directory of its path that has the name.
pub(super) fn extend_musl_path(
    container: &Container<'_>,
    first: &[PathBuf],
    last: &[PathBuf],
) -> io::Result<()> {
    fn bytes(directories: &[PathBuf]) -> impl Iterator<Item = &[u8]> {
        directories
            .iter()
            .map(|directory| directory.as_os_str().as_bytes())
    }
    let file = format!("/etc/ld-musl-{ARCH}.path");
    let old = read_config(container.root, &file)?;
    let old = (old.as_deref().unwrap_or(MUSL_DEFAULT_PATH))
        .split(|byte| b":\n".contains(byte))
        .filter(|directory| !directory.is_empty() && !is_pinned(directory));
    let mut seen = HashSet::new();
    // musl gives up at a library of another ABI instead of searching on, so `lib32` is left out.
    let first = bytes(first).filter(|directory| directory.ends_with(ABI_DIRECTORIES[0].as_bytes()));
    let directories = first.chain(old).chain(bytes(last));
    let text = lines(directories.filter(|directory| seen.insert(*directory)));
    container.write_or_cover(Path::new(&file), &text)
}
