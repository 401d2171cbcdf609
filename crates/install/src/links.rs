//! Links that put a toolkit's programs in `PATH`, where Docker looks for the hook, and enroot, LXC
//! and Apptainer for `nvidia-container-cli`.

use std::path::Path;

use gpukit_linux::host::Host;
use gpukit_linux::{atomic, program};
use gpukit_model::programs::CONTAINER_CLI;
use gpukit_model::{Remedy, Result};
use tracing::{info, warn};

use crate::journal::Journal;
use crate::toolkit::{HOOK, RUNTIME, Toolkit, place};
use crate::{LINK_DIRECTORY, NOT_WRITABLE, Run};

/// These give containers their GPUs, so ours must come before those of NVIDIA's packages.
const ROUTES: [&str; 2] = [HOOK, CONTAINER_CLI];
/// These are linked only where no package provides them.
const OTHERS: [&str; 3] = [RUNTIME, "nvidia-ctk", "gpukit"];

pub fn can_link() -> bool {
    !place::is_read_only(LINK_DIRECTORY)
}

/// Replaces no file.
pub(crate) fn add(toolkit: &Toolkit, run: Run) -> Result<bool> {
    if !can_link() {
        warn!(
            "{LINK_DIRECTORY} is read-only, so `docker run --gpus` and {CONTAINER_CLI} work only \
             with {} in the caller's PATH",
            toolkit.path().display()
        );
        return Ok(false);
    }
    let mut changed = false;
    for name in ROUTES.into_iter().chain(OTHERS) {
        let (link, target) = (
            Path::new(LINK_DIRECTORY).join(name),
            toolkit.path().join(name),
        );
        let mut directories = program::SYSTEM_DIRECTORIES.iter();
        let is_provided = directories.any(|directory| Path::new(directory).join(name).exists());
        if link.read_link().is_ok_and(|is| is == target) {
            Journal::claim(toolkit, &Host::here(), &link, run)?;
        } else if ROUTES.contains(&name) && link.exists() {
            let user = if name == HOOK {
                "`docker run --gpus`"
            } else {
                "whatever calls it"
            };
            info!(
                "note: {user} keeps using {}, which is not this toolkit's",
                link.display()
            );
        } else if ROUTES.contains(&name) || !is_provided {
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
