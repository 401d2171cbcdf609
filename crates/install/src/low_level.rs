//! Chooses the low-level runtime, such as runc, to which the toolkit hands containers over.

use gpukit_model::Result;

use crate::journal::Journal;
use crate::target::Target;
use crate::toolkit::Toolkit;

/// The candidates on this engine, best first.
///
/// An engine's config that cannot be read must not stop a repair, so the last install's choice then
/// holds. A first install fails instead, since a guess could bypass a sandbox.
pub(crate) fn runtimes(toolkit: &Toolkit, target: &Target) -> Result<Vec<String>> {
    of_engine(toolkit, target).or_else(|problem| toolkit.runtimes().ok_or(problem))
}

fn of_engine(toolkit: &Toolkit, target: &Target) -> Result<Vec<String>> {
    let entry = Journal::load(toolkit)?.take(&target.on_host()?);
    let undo = entry.map(|entry| entry.undo).unwrap_or_default();
    // Planning the takeover of NVIDIA's drop-in uncovers the default that the drop-in hides.
    let plan = (target.engine).configure(&toolkit.request("nvidia", true), &undo);
    let state = (target.engine).inspect(&plan.map_or(undo, |plan| plan.undo))?;
    let mut runtimes = state.low_level_runtimes.clone();
    let is_default_lost = state
        .default_program()
        .is_some_and(|one| toolkit.holds(one))
        && runtimes.first().is_some_and(|first| first == "runc");
    // If the former default was overwritten, the toolkit's config still names its program.
    let last = toolkit.runtimes().unwrap_or_default().into_iter().next();
    if let Some(last) =
        last.filter(|last| is_default_lost && state.programs().any(|one| one == last))
    {
        runtimes.retain(|program| *program != last);
        runtimes.insert(0, last);
    }
    Ok(runtimes)
}
