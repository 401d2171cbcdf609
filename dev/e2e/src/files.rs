//! File operations that make missing directories, and name the file when they fail.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

use gpukit_sim::{in_sandbox, must};

#[track_caller]
fn make_room(path: &Path) {
    assert!(
        in_sandbox(),
        "{} may be written only inside a sandbox",
        path.display()
    );
    must(path, fs::create_dir_all(path.parent().unwrap_or(path)));
}

#[track_caller]
pub fn read(path: impl AsRef<Path>) -> String {
    must(&path, fs::read_to_string(&path))
}

#[track_caller]
pub fn write(path: impl AsRef<Path>, contents: impl AsRef<[u8]>) {
    make_room(path.as_ref());
    must(&path, fs::write(&path, contents));
}

/// Writes an executable file, in place of any file or link of that name.
#[track_caller]
pub fn write_program(path: impl AsRef<Path>, contents: impl AsRef<[u8]>) {
    make_room(path.as_ref());
    let _ = fs::remove_file(&path);
    write(&path, contents);
    must(
        &path,
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)),
    );
}

/// Makes `link` point to `target`, in place of any file or link of that name.
#[track_caller]
pub fn symlink(target: impl AsRef<Path>, link: impl AsRef<Path>) {
    make_room(link.as_ref());
    let _ = fs::remove_file(&link);
    must(&link, std::os::unix::fs::symlink(target, &link));
}

/// A new directory that any user can read, and that ends with the sandbox.
pub fn scratch(label: &str) -> PathBuf {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let name = format!(
        "{label}-{}-{}",
        std::process::id(),
        NEXT.fetch_add(1, Ordering::Relaxed)
    );
    let directory = Path::new("/srv/e2e").join(name);
    make_room(&directory);
    must(&directory, fs::create_dir(&directory));
    directory
}
