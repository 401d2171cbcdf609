//! The hook file by which CRI-O runs the toolkit's hook. Changing it needs no restart.

use std::path::Path;

use gpukit_edit::change::FileChange;
use gpukit_linux::atomic;
use gpukit_linux::host::Host;
use gpukit_model::{Remedy, Result};

use crate::engine::hook;
use crate::journal::Journal;
use crate::toolkit::{HOOK, Toolkit};
use crate::{NOT_WRITABLE, Run};

/// Tells whether the file changed.
pub(crate) fn add(toolkit: &Toolkit, host: &Host, file: &Path, run: Run) -> Result<bool> {
    let text = hook::text(&toolkit.path().join(HOOK).to_string_lossy())?;
    let Some(change) = FileChange::to(file, Some(text))? else {
        return Journal::claim(toolkit, host, file, run).map(|()| false);
    };
    if run.step(format_args!("write {}", file.display())) {
        toolkit.sync()?;
        // The host's path of the file is found through its directory.
        atomic::create_directories(file.with_file_name("")).remedy(NOT_WRITABLE)?;
        Journal::claim(toolkit, host, file, run)?;
        change.apply()?;
    }
    Ok(true)
}

/// Removes the file if it runs this toolkit's hook.
pub(crate) fn remove(toolkit: &Toolkit, host: &Host, file: &Path, run: Run) -> Result<()> {
    let hook = toolkit.path().join(HOOK).display().to_string();
    if let Some(change) = FileChange::to(file, None)?
        && change.old.as_ref().is_some_and(|text| text.contains(&hook))
        && run.step(format_args!("remove {}", file.display()))
    {
        change.apply()?;
        Journal::release(toolkit, host, file, run)?;
    }
    Ok(())
}
