//! Searches files whose format is unknown or broken for the names of our programs.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use gpukit_config::Config;
use gpukit_linux::file::{self, MIB};
use gpukit_model::{Problem, Remedy, Result};
use gpukit_node::kernel;

use crate::UNREADABLE;

/// Empty if there is no regular file at `path`, or one too large to be a config.
pub(crate) fn text_of(path: &Path) -> Result<String> {
    use ErrorKind::{FileTooLarge, InvalidInput, IsADirectory, NotADirectory, NotFound};
    file::read_text(path, 64 * MIB).or_else(|error| match error.kind() {
        NotFound | NotADirectory | IsADirectory | InvalidInput | FileTooLarge => Ok(String::new()),
        _ => Err(Problem::io(&error, UNREADABLE)),
    })
}

pub(crate) fn files(patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Vec<PathBuf>> {
    let matches = patterns
        .into_iter()
        .flat_map(|pattern| glob::glob(pattern.as_ref()))
        .flatten();
    // A container's directory goes when the container ends.
    let has_gone = |error: &glob::GlobError| error.error().kind() == ErrorKind::NotFound;
    let present = matches.filter(|found| !found.as_ref().is_err_and(has_gone));
    present.collect::<Result<_, _>>().remedy(UNREADABLE)
}

/// The files in the usual directories for CDI specs.
pub(crate) fn specs() -> Result<Vec<PathBuf>> {
    let mut specs = Vec::new();
    for directory in Config::default().spec_dirs {
        specs.extend(kernel::list(directory).remedy(UNREADABLE)?);
    }
    Ok(specs)
}
