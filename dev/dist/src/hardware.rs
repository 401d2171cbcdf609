//! The archive that tries gpukit on a machine with a real GPU and no network.

use std::io;
use std::path::{Path, PathBuf};

use crate::files::Files;
use crate::licences;
use crate::tools::{gzip, write};

/// The archive's one directory, and the program in it.
pub const NAME: &str = "gpukit-hardware";
/// It must be easy to copy to a machine that is lent for minutes.
const MAX_SIZE: usize = 60_000_000;

pub struct Sources<'a> {
    /// The directory of both executables.
    pub programs: &'a Path,
    pub runner: &'a Path,
    /// A conda prefix. Its runc needs only an old glibc, and the libseccomp that apt, rpm and systemd
    /// need too.
    pub runc: &'a Path,
    pub licences: &'a str,
}

pub fn archive(sources: &Sources<'_>, directory: &Path) -> io::Result<PathBuf> {
    let mut files = Files::default();
    files.add_product("bin", sources.programs)?;
    files.copy(format!("bin/{NAME}"), sources.runner)?;
    files.copy("bin/runc", &sources.runc.join("bin/runc"))?;
    files.add_data(licences::FILE, sources.licences);
    files.add_data("README", README);
    let bytes = gzip(&files.beneath(NAME).tar()?, 1)?;
    if bytes.len() > MAX_SIZE {
        let cause = format!(
            "the archive has {} bytes, and may have {MAX_SIZE}",
            bytes.len()
        );
        return Err(io::Error::other(cause));
    }
    let path = directory.join(format!("{NAME}.tar.gz"));
    write(&path, bytes)?;
    Ok(path)
}

const README: &str = "\
Run `sudo bin/gpukit-hardware`. It tries gpukit on this machine's GPUs, in private namespaces,
and changes none of their settings. It prints a table and fills ./gpukit-record, in which the
GPUs' serial numbers and UUIDs are replaced.

bin/runc is conda-forge's build of runc (Apache-2.0). It needs the machine's libseccomp 2.5 or later.
";
