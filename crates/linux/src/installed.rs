//! Tells an installed program where it is, by nothing but its own path.
//!
//! An install directory holds numbered generations, and a link to the one in use. A generation may be
//! removed while a program from it still runs, so only paths through the link are ever handed on.

use std::path::{Path, PathBuf};

/// The link, in the install directory.
pub const LINK: &str = "toolkit";
/// In the install directory.
pub const GENERATIONS: &str = ".gpukit/generations";

/// The link of the install directory that the running program came from, if it came from one.
pub fn toolkit() -> Option<PathBuf> {
    toolkit_of(&std::env::current_exe().ok()?)
}

/// `program` has its links resolved. Neither it nor its generation need exist any more.
pub fn toolkit_of(program: &Path) -> Option<PathBuf> {
    let generations = program.parent()?.parent()?;
    let directory = generations.parent()?.parent()?;
    generations
        .ends_with(GENERATIONS)
        .then(|| directory.join(LINK))
}
