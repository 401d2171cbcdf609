//! Where distributions put the driver. This is the only such list in gpukit.

use std::collections::HashSet;
use std::env::consts::ARCH;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use gpukit_linux::{Root, ldcache, ldconf};
use gpukit_model::Version;
use gpukit_node::lookup;

use crate::tree::hint;

/// Programs that are found here keep their path. Others appear in /usr/bin, where `PATH` looks.
pub(crate) const STANDARD_PROGRAM_DIRECTORIES: [&str; 6] = [
    "/usr/bin",
    "/usr/sbin",
    "/bin",
    "/sbin",
    "/usr/local/bin",
    "/usr/local/sbin",
];

/// How the names of the driver's libraries begin. The CUDA toolkit has others that begin `libnv`.
const DRIVER_LIBRARIES: [&str; 5] = [
    "libcuda.so",
    "libcudadebugger",
    "libnvcuvid",
    "libnvidia-",
    "libnvoptix",
];

fn kernel_release() -> String {
    rustix::system::uname()
        .release()
        .to_string_lossy()
        .into_owned()
}

pub(crate) fn library_directories(
    root: &Root,
    module: Option<&Version>,
    warnings: &mut Vec<String>,
) -> io::Result<Vec<PathBuf>> {
    let mut directories = Vec::new();
    for lib in ["/usr/lib", "/lib"] {
        for triplet in [&format!("{ARCH}-linux-gnu"), "i386-linux-gnu"] {
            directories.push(format!("{lib}/{triplet}"));
            directories.push(format!("{lib}/{triplet}/nvidia/current")); // Debian
        }
        directories.extend(["64", "", "32"].map(|bits| format!("{lib}{bits}")));
    }
    directories.extend(
        [
            "/home/kubernetes/bin/nvidia/lib64", // GKE
            "/usr/local/nvidia/lib64",           // GKE, seen from a pod
            "/usr/lib/nvidia/tesla",             // Bottlerocket
            &format!("/{ARCH}-bottlerocket-linux-gnu/sys-root/usr/lib/nvidia/tesla"),
            "/usr/local/glibc/usr/lib", // Talos, which has moved it between releases
            "/usr/local/glibc/lib",
            "/usr/local/glibc/lib64",
            "/usr/local/lib",
            "/run/opengl-driver/lib", // NixOS
            "/run/opengl-driver-32/lib",
            "/opt/nvidia/current/usr/lib64", // Flatcar
        ]
        .map(str::to_owned),
    );
    directories.extend(module.map(|v| format!("/opt/nvidia/{v}/{}/usr/lib64", kernel_release())));
    let mut directories: Vec<_> = directories.into_iter().map(PathBuf::from).collect();
    // A root may be the library directory itself. That of a whole system, which has /etc, is not
    // searched, because it changes too often to be part of the fingerprint.
    if lookup::found(root.find("/etc"))?.is_none() {
        directories.push("/".into());
    }
    let (configured, errors) = ldconf::directories_and_errors(root, Path::new(ldconf::PATH));
    for error in errors {
        hint::<()>(Err(error))?;
    }
    let cache = hint(root.read(ldcache::PATH, ldcache::MAX_SIZE))?.unwrap_or_default();
    let with_driver = ldcache::directories_with(&cache, &DRIVER_LIBRARIES);
    let mut seen: HashSet<_> = directories.iter().cloned().collect();
    let others = configured.into_iter().chain(ldcache::directories(&cache));
    for directory in others.filter(|directory| seen.insert(directory.clone())) {
        // Another program's directory may be on a network share that is stale or closed to root.
        // That must not cost the node its GPUs, unless the linker cache lists the driver there.
        match root.find(&directory).and_then(|entry| entry.list()) {
            Err(error) if is_out_of_reach(&error) && !with_driver.contains(&directory) => {
                warnings.push(format!("{error}, so no driver library is taken from there"));
            }
            _ => directories.push(directory),
        }
    }
    Ok(directories)
}

fn is_out_of_reach(error: &io::Error) -> bool {
    [
        ErrorKind::PermissionDenied,
        ErrorKind::StaleNetworkFileHandle,
    ]
    .contains(&error.kind())
}

/// The directories above those of the libraries. A driver outside /usr has `bin` and `share` there.
pub(crate) fn prefixes(library_directories: &[PathBuf]) -> Vec<&Path> {
    let above = library_directories
        .iter()
        .filter_map(|directory| directory.parent());
    above
        .filter(|prefix| !prefix.starts_with("/usr/lib") && !prefix.starts_with("/lib"))
        .collect()
}

/// Users mount volumes over these directories, which would hide a driver there, or fill with its
/// mount points.
pub(crate) fn is_where_volumes_go(path: &Path) -> bool {
    let places = ["/data", "/home", "/mnt", "/opt", "/srv", "/var"];
    places.iter().any(|place| path.starts_with(place))
}

/// A library's path in a container.
pub(crate) fn clear_of_volumes(path: PathBuf) -> PathBuf {
    match is_where_volumes_go(&path) {
        true => gpukit_model::beneath(Path::new("/usr/lib/nvidia/host"), &path),
        false => path,
    }
}

/// The entries of `PATH` keep their place before or after the standard directories.
pub(crate) fn program_directories(prefixes: &[&Path], on_path: &[PathBuf]) -> Vec<PathBuf> {
    let others = [
        "/usr/lib/nvidia/current", // Debian, where the alternatives links are missing
        "/usr/libexec/nvidia/tesla/bin", // Bottlerocket
        &format!("/{ARCH}-bottlerocket-linux-gnu/sys-root/usr/libexec/nvidia/tesla/bin"),
        "/opt/bin",                   // Flatcar
        "/run/current-system/sw/bin", // NixOS
    ];
    let beside_libraries = prefixes.iter().map(|prefix| prefix.join("bin"));
    let usual = STANDARD_PROGRAM_DIRECTORIES.iter().chain(&others);
    let is_standard = |path: &PathBuf| {
        STANDARD_PROGRAM_DIRECTORIES
            .iter()
            .any(|one| path == Path::new(one))
    };
    let first_standard = on_path.iter().position(is_standard);
    let (before, after) = on_path.split_at(first_standard.unwrap_or(on_path.len()));
    (before.iter().cloned().chain(beside_libraries))
        .chain(usual.map(PathBuf::from))
        .chain(after.iter().cloned())
        .collect()
}

pub(crate) fn config_directories(prefixes: &[&Path]) -> Vec<PathBuf> {
    let usual = [
        "/etc",
        "/usr/local/share",
        "/usr/share",
        "/run/opengl-driver/share",
    ];
    let beside_libraries = prefixes
        .iter()
        .flat_map(|prefix| [prefix.join("share"), prefix.join("")]);
    usual
        .into_iter()
        .map(PathBuf::from)
        .chain(beside_libraries)
        .collect()
}

/// Where the kernel searches for firmware, in its order.
pub(crate) fn firmware_directories() -> io::Result<Vec<PathBuf>> {
    let release = kernel_release();
    let custom = lookup::text("/sys/module/firmware_class/parameters/path")?;
    let directories = [
        custom.trim().to_owned(),
        format!("/lib/firmware/updates/{release}"),
        "/lib/firmware/updates".to_owned(),
        format!("/lib/firmware/{release}"),
        "/lib/firmware".to_owned(),
    ];
    let directories = directories.into_iter().map(PathBuf::from);
    Ok(directories
        .filter(|directory| directory.is_absolute())
        .collect())
}

pub(crate) fn xorg_directories(library_directories: &[PathBuf]) -> Vec<PathBuf> {
    let mut directories: Vec<_> = library_directories
        .iter()
        .map(|lib| lib.join("nvidia/xorg"))
        .collect();
    let usual = [
        "/usr/lib/xorg",
        "/usr/lib64/xorg",
        "/usr/X11R6/lib",
        "/usr/X11R6/lib64",
    ];
    let bases = library_directories
        .iter()
        .map(|lib| lib.join("xorg"))
        .chain(usual.map(PathBuf::from));
    for base in bases {
        for modules in ["modules", "modules/updates"] {
            directories.extend(["drivers", "extensions"].map(|kind| base.join(modules).join(kind)));
        }
    }
    directories
}
