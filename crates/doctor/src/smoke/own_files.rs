//! The files that the running executable needs, to run in an empty root.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use gpukit_linux::{Context, elf, program};
use gpukit_node::kernel;

pub const PROGRAM: &str = "/smoke/gpukit";
/// Only these are found by a variable. The driver must be found as in any image.
pub const LIBRARIES: &str = "/smoke/lib";
/// The driver's libraries need these, whether or not this executable does.
const BESIDE_LIBC: [&str; 4] = ["libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1"];

/// The host's files, by their path in the container.
pub fn list() -> io::Result<BTreeMap<PathBuf, PathBuf>> {
    let (own, running) = (program::this_one()?, "/proc/self/exe");
    let loader = File::open(running)
        .and_then(|file| elf::interpreter(&file))
        .cannot("read", running)?;
    let mut files = BTreeMap::from([(PROGRAM.into(), own)]);
    files.extend(loader.map(|loader| (loader.clone(), loader)));

    let maps = kernel::read("/proc/self/maps")?.unwrap_or_default();
    let mapped = maps
        .lines()
        .filter_map(|line| Some(&line[line.find('/')?..]));
    for path in mapped.map(Path::new) {
        let library = File::open(path).and_then(|file| elf::Library::read(&file));
        let Some(name) = library.ok().and_then(|library| library.soname) else {
            continue;
        };
        if name.starts_with("libc.so") {
            let siblings = BESIDE_LIBC
                .map(|name| (Path::new(LIBRARIES).join(name), path.with_file_name(name)));
            files.extend(siblings.into_iter().filter(|(_, source)| source.exists()));
        }
        files.insert(Path::new(LIBRARIES).join(name), path.to_owned());
    }
    Ok(files)
}
