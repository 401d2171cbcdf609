//! Chooses the low-level runtime.

use std::path::{Path, PathBuf};

use gpukit_linux::program;
use gpukit_model::{ErrorKind, Problem, Result};

use crate::effective::{Effective, State};
use crate::keys::RUNTIMES;

#[derive(Debug)]
pub struct LowLevel {
    /// As the config has it.
    pub name: String,
    pub path: PathBuf,
}

impl LowLevel {
    /// The first of the config's `runtimes` that is installed.
    pub fn find(effective: &Effective) -> Result<Self> {
        let runtimes = &effective.config.runtimes;
        Self::first(runtimes).ok_or_else(|| {
            let cause = match runtimes.is_empty() {
                true => "cannot tell which low-level runtime to use".to_owned(),
                false => format!(
                    "cannot find a low-level runtime: tried {}",
                    runtimes.join(", ")
                ),
            };
            match &effective.state {
                State::Damaged(problem) => problem
                    .clone()
                    .within(format!("{cause}, and the config is damaged")),
                State::Good | State::Absent => {
                    let (key, file) = (RUNTIMES.name, effective.path.display());
                    Problem::new(cause, format!("install one, or set {key} in {file}"))
                        .with_kind(ErrorKind::NotFound)
                }
            }
        })
    }

    pub fn first(runtimes: &[String]) -> Option<Self> {
        // Running this program again, under any of its names, would loop for ever.
        let ourselves = Path::new("/proc/self/exe");
        runtimes.iter().find_map(|name| {
            let path = program::find_all(name).find(|path| !program::is_same(path, ourselves))?;
            Some(Self {
                name: name.clone(),
                path,
            })
        })
    }
}
