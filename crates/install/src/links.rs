//! Links that put a toolkit's programs in `PATH`, which is where Docker looks for the hook.

use std::path::Path;

use gpukit_linux::host::Host;
use gpukit_linux::{atomic, program};
use gpukit_model::{Remedy, Result};
use tracing::info;

use crate::journal::Journal;
use crate::toolkit::{HOOK, RUNTIME, Toolkit};
use crate::{LINK_DIRECTORY, NOT_WRITABLE, Run};

/// Links the hook, and the other programs where no package provides them. Replaces no file.
pub(crate) fn add(toolkit: &Toolkit, run: Run) -> Result<bool> {
    let mut changed = false;
    for name in [HOOK, RUNTIME, "nvidia-ctk", "gpukit"] {
        let (link, target) = (
            Path::new(LINK_DIRECTORY).join(name),
            toolkit.path().join(name),
        );
        let mut directories = program::SYSTEM_DIRECTORIES.iter();
        let is_provided = directories.any(|directory| Path::new(directory).join(name).exists());
        if link.read_link().is_ok_and(|is| is == target) {
            Journal::claim(toolkit, &Host::here(), &link, run)?;
        } else if name == HOOK && link.exists() {
            info!(
                "note: `docker run --gpus` keeps using {}, which is not this toolkit's",
                link.display()
            );
        } else if name == HOOK || !is_provided {
            changed = true;
            if run.step(format_args!(
                "link {} to {}",
                link.display(),
                target.display()
            )) {
                Journal::claim(toolkit, &Host::here(), &link, run)?;
                atomic::symlink(target, link).remedy(NOT_WRITABLE)?;
            }
        }
    }
    Ok(changed)
}
